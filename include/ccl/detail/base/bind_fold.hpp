#pragma once

#include "fold.hpp"
#include "mean.hpp"

namespace ccl::inline v1::detail {

/// The fold that applies `op` to elements of type `T`.
template <class T, class Op>
auto bind_fold(const Op& op, [[maybe_unused]] int ranks) {
  constexpr OpCode code = op_code<Op>;
  if constexpr (code == OpCode::functor) {
    return BoundFold<FunctorFold<T, Op>>{{op}};
  } else {
    using Stored = typename Element<T>::Stored;
    if constexpr (code == OpCode::scaled_sum) {
      using Factor = typename FactorOf<Stored>::type;
      return BoundFold<WeightedSumFold<Stored>>{{}, to_weight(static_cast<Factor>(op.factor))};
    } else if constexpr (code == OpCode::avg) {
      return bind_mean<Stored>(ranks);
    } else {
      return BoundFold<PlainFold<Stored, code>>{};
    }
  }
}

}  // namespace ccl::inline v1::detail
