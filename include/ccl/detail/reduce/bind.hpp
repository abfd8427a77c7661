#pragma once

#include "mean.hpp"

namespace ccl::inline v1::detail {

/// Returns the reduction that applies `op` to elements of type `T`.
template <class T, class Op>
auto bind_reduction(const Op& op, [[maybe_unused]] int ranks) {
  constexpr OpCode code = op_code<Op>;
  if constexpr (code == OpCode::functor) {
    return BoundReduction<FunctorReduction<T, Op>>{{op}};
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
