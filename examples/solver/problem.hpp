#pragma once

#include <cmath>

#include "conjugate_gradient.hpp"

namespace solver {

/// One rank's share of a problem on a square grid, whose solution is u = (x - x²)(y - y³). The
/// five-point Laplacian is exact for cubics, so the grid's solution is u itself.
class Problem {
 public:
  /// The grid must have a row for each rank.
  Problem(std::size_t width, std::size_t rank, std::size_t ranks)
      : width_{width},
        first_row_{width * rank / ranks},
        rows_{width * (rank + 1) / ranks - first_row_} {}

  /// Returns the right-hand side, which is minus the Laplacian of u, times the spacing squared.
  [[nodiscard]] Strip source() const {
    return sample([this](double x, double y) {
      return (2 * (y - y * y * y) + 6 * y * (x - x * x)) * spacing_ * spacing_;
    });
  }

  /// Returns the largest distance from u in this rank's rows, or NaN if there is one.
  [[nodiscard]] double error_of(Strip& found) const {
    Strip errors = sample([](double x, double y) { return (x - x * x) * (y - y * y * y); });
    add_scaled(errors, errors, -1, found);
    double largest = 0;
    for (const double error : errors.own())
      largest = std::isnan(error) ? error : std::max(largest, std::abs(error));
    return largest;
  }

 private:
  template <class Function>
  [[nodiscard]] Strip sample(const Function& function) const {
    Strip strip{width_, rows_};
    for (std::size_t y = 1; y <= rows_; ++y) {
      for (std::size_t x = 0; x < width_; ++x) {
        strip.row(y)[x] = function(static_cast<double>(x + 1) * spacing_,
                                   static_cast<double>(first_row_ + y) * spacing_);
      }
    }
    return strip;
  }

  std::size_t width_;
  std::size_t first_row_;
  std::size_t rows_;
  double spacing_ = 1 / static_cast<double>(width_ + 1);
};

}  // namespace solver
