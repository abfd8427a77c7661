#pragma once

#include <bit>
#include <ccl/ccl.hpp>
#include <cmath>
#include <cstring>
#include <span>
#include <vector>

// Serial references for the reproducible orders.
namespace ccl::testing {

inline constexpr std::size_t awkward_period = 251;

/// Values whose sum depends on the order. They repeat, so that each is seen at many offsets.
inline float awkward(int rank, std::size_t index) {
  const auto seed =
      static_cast<unsigned>(index % awkward_period * 31) + static_cast<unsigned>(rank) * 7919;
  const unsigned bits = seed * seed * 2654435761U;
  return std::ldexp(static_cast<float>(bits >> 8) - 8e6F, static_cast<int>(bits % 13) - 26);
}

inline float factor_of(int rank) { return 0.3F * static_cast<float>(rank + 1); }

/// Repeats a period's values, and starts with the one at `first`.
template <class T>
std::vector<T> repeated(const std::vector<T>& period, std::size_t count, std::size_t first = 0) {
  std::vector<T> values;
  values.reserve(count);
  for (std::size_t at = first % period.size(); values.size() < count; at = 0) {
    const std::span next = std::span{period}.subspan(at);
    const std::span part = next.first(std::min(next.size(), count - values.size()));
    values.insert(values.end(), part.begin(), part.end());
  }
  return values;
}

template <class T>
std::vector<T> awkward_input(int rank, std::size_t count) {
  std::vector<T> period(awkward_period);
  for (std::size_t i = 0; i < period.size(); ++i) period[i] = static_cast<T>(awkward(rank, i));
  return repeated(period, count);
}

/// Folds `term(first)` to `term(end - 1)` as `ccl::Order` defines it, for results of type `Out`.
template <class Out, class Term, class Op>
// NOLINTNEXTLINE(misc-no-recursion): so is the definition.
float fold_serially(ccl::Order order, int first, int end, const Term& term, const Op& op) {
  if (end - first == 1) return term(first);
  const bool pairwise = order == ccl::Order::pairwise;
  const int split =
      pairwise ? first + static_cast<int>(std::bit_floor(static_cast<unsigned>(end - first - 1)))
               : end - 1;
  const float total = op(fold_serially<Out>(order, first, split, term, op),
                         fold_serially<Out>(order, split, end, term, op));
  return pairwise ? static_cast<float>(static_cast<Out>(total)) : total;
}

/// Returns a period of the results for `awkward_input`, which is scaled by `factor(rank)`.
template <class In, class Out, class Op, class Factor>
std::vector<Out> serial_results(ccl::Order order, int ranks, const Op& op, const Factor& factor) {
  std::vector<Out> results(awkward_period);
  for (std::size_t i = 0; i < results.size(); ++i) {
    const auto term = [&](int rank) {
      // It keeps the compiler from fusing the product with a sum.
      const volatile float scaled =
          static_cast<float>(static_cast<In>(awkward(rank, i))) * factor(rank);
      return static_cast<float>(scaled);
    };
    results[i] = static_cast<Out>(fold_serially<Out>(order, 0, ranks, term, op));
  }
  return results;
}

template <class In, class Out>
std::vector<Out> serial_sums(ccl::Order order, int ranks) {
  return serial_results<In, Out>(order, ranks, std::plus{}, [](int) { return 1.0F; });
}

template <class T>
bool has_same_bits(std::span<const T> a, std::span<const T> b) {
  return a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size_bytes()) == 0);
}

}  // namespace ccl::testing
