#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

// Solves Poisson's equation on the unit square by conjugate gradients. Each rank owns a strip of
// the grid's rows. All communication goes through a `Ranks` object, as in ranks.hpp.
namespace solver {

/// One rank's rows of a grid. Rows 1 to `rows` are its own. The rows before and after them are the
/// halo, which holds copies of the neighbours' rows, or zeros at the grid's edge.
struct Strip {
  std::size_t width;
  std::size_t rows;
  std::vector<double> values = std::vector<double>((rows + 2) * width);

  std::span<double> row(std::size_t y) { return std::span{values}.subspan(y * width, width); }
  std::span<double> own() { return std::span{values}.subspan(width, rows * width); }
};

/// Applies the five-point Laplacian to row `y` of `in`.
inline void apply_to_row(Strip& in, Strip& out, std::size_t y) {
  const auto above = in.row(y - 1);
  const auto here = in.row(y);
  const auto below = in.row(y + 1);
  const auto result = out.row(y);
  for (std::size_t x = 0; x < in.width; ++x) {
    const double left = x > 0 ? here[x - 1] : 0;
    const double right = x + 1 < in.width ? here[x + 1] : 0;
    result[x] = 4 * here[x] - left - right - above[x] - below[x];
  }
}

/// Only the first and the last row need the halo, so the others are computed while it travels.
template <class Ranks>
void apply_laplacian(Ranks& ranks, Strip& in, Strip& out) {
  auto exchange = ranks.start_halo_exchange(in);
  for (std::size_t y = 2; y < in.rows; ++y) apply_to_row(in, out, y);
  exchange.wait();
  apply_to_row(in, out, 1);
  if (in.rows > 1) apply_to_row(in, out, in.rows);
}

template <class Ranks>
double dot(Ranks& ranks, Strip& a, Strip& b) {
  const auto own = a.own();
  return ranks.sum(std::transform_reduce(own.begin(), own.end(), b.own().begin(), 0.0));
}

/// Sets `out` to `a + factor * b`.
inline void add_scaled(Strip& out, Strip& a, double factor, Strip& b) {
  std::ranges::transform(a.own(), b.own(), out.own().begin(),
                         [factor](double x, double y) { return x + factor * y; });
}

struct Solution {
  Strip values;
  std::size_t iterations = 0;
};

/// Iterates until the residual has shrunk by 10^-12, or for `max_iterations`.
template <class Ranks>
Solution solve(Ranks& ranks, const Strip& source, std::size_t max_iterations) {
  Solution solution{{source.width, source.rows}};
  Strip residual = source;
  Strip direction = source;
  Strip product{source.width, source.rows};
  double square = dot(ranks, residual, residual);
  // Every rank gets the same bits from a sum, so all leave the loop together.
  for (const double goal = 1e-24 * square; square > goal && solution.iterations < max_iterations;
       ++solution.iterations) {
    apply_laplacian(ranks, direction, product);
    const double step = square / dot(ranks, direction, product);
    add_scaled(solution.values, solution.values, step, direction);
    add_scaled(residual, residual, -step, product);
    const double next_square = dot(ranks, residual, residual);
    add_scaled(direction, residual, next_square / square, direction);
    square = next_square;
  }
  return solution;
}

}  // namespace solver
