#pragma once

#include "mean.hpp"

namespace ccl::inline v1::detail {

/// `min` or `max` of pairs, in their own order. As among floats, a NaN wins.
template <OpCode Code>
struct PairExtreme {
  template <class T>
  static bool wins(const T& a, const T& b) {
    if constexpr (is_pair<T>) {
      return wins(a.first, b.first) || (!wins(b.first, a.first) && wins(a.second, b.second));
    } else if constexpr (RealElement<T>) {
      const auto x = static_cast<typename Element<T>::Wide>(a);
      const auto y = static_cast<typename Element<T>::Wide>(b);
      return !is_nan(y) && (is_nan(x) || (Code == OpCode::min ? x < y : y < x));
    } else {
      return Code == OpCode::min ? a < b : b < a;
    }
  }

  template <class T>
  T operator()(const T& a, const T& b) const {
    return wins(b, a) ? b : a;
  }
};

/// Returns the reduction that applies `op` to elements of type `T`.
template <class T, class Op>
auto bind_reduction(const Op& op, [[maybe_unused]] int ranks) {
  constexpr OpCode code = op_code<Op>;
  if constexpr (code == OpCode::functor) {
    return BoundReduction<FunctorReduction<T, Op>>{{op}};
  } else if constexpr (is_std_array<T>) {
    return bind_reduction<typename T::value_type>(op, ranks);
  } else if constexpr (is_pair<T>) {
    return BoundReduction<FunctorReduction<T, PairExtreme<code>>>{};
  } else {
    using Stored = typename Element<T>::Stored;
    if constexpr (code == OpCode::scaled_sum) {
      using Factor = typename FactorOf<Stored>::type;
      return BoundReduction<WeightedSumReduction<Stored>>{
          {}, to_weight(static_cast<Factor>(op.factor))};
    } else if constexpr (code == OpCode::avg) {
      return bind_mean<Stored>(ranks);
    } else {
      return BoundReduction<PlainReduction<Stored, code>>{};
    }
  }
}

}  // namespace ccl::inline v1::detail
