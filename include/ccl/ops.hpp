#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "detail/util/element.hpp"
#include "order.hpp"

namespace ccl::inline v1 {
namespace detail {

/// These values are sent between ranks, so new ones go at the end.
enum class OpCode : std::uint8_t {
  none,
  functor,
  sum,
  prod,
  min,
  max,
  avg,
  bit_and,
  bit_or,
  bit_xor,
  logical_and,
  logical_or,
  scaled_sum,
};

// A namespace without functions, so that argument-dependent lookup finds none in users' calls.
namespace ops {

template <OpCode Code>
struct BuiltinOp {};

template <class Factor>
struct ScaledSum {
  Factor factor;
};

/// Only a call that names its order, and so has `AnyOrder`, needs the pairwise kernels.
template <class Op, bool AnyOrder>
struct Reproducible {
  Op op;
  Order order;
};

}  // namespace ops

using ops::BuiltinOp;
using ops::Reproducible;
using ops::ScaledSum;

template <class Op>
inline constexpr OpCode op_code = OpCode::functor;
template <OpCode Code>
inline constexpr OpCode op_code<BuiltinOp<Code>> = Code;
template <class Factor>
inline constexpr OpCode op_code<ScaledSum<Factor>> = OpCode::scaled_sum;

template <class Op>
inline constexpr bool is_reproducible = false;
template <class Op, bool AnyOrder>
inline constexpr bool is_reproducible<Reproducible<Op, AnyOrder>> = true;

template <class T, class Op>
consteval bool op_fits() {
  constexpr OpCode code = op_code<Op>;
  if constexpr (is_reproducible<Op>) {
    return op_fits<T, decltype(Op::op)>();
  } else if constexpr (code == OpCode::functor) {
#if defined(__NVCC__) && defined(__CUDACC_EXTENDED_LAMBDA__)
    // nvcc hides the signature of a __device__ lambda from host code. The kernel checks it.
    if constexpr (__nv_is_extended_device_lambda_closure_type(Op))
      return true;
    else
#endif
      return std::is_copy_constructible_v<Op> &&
             std::is_invocable_r_v<T, const Op&, const T&, const T&>;
  } else if constexpr (is_std_array<T>) {
    return std::tuple_size_v<T> != 0 && op_fits<typename T::value_type, Op>();
  } else if constexpr (is_pair<T>) {
    return (code == OpCode::min || code == OpCode::max) && requires(const T& pair) { pair < pair; };
  } else if constexpr (code == OpCode::sum || code == OpCode::prod) {
    return NumberElement<T> || BooleanElement<T>;
  } else if constexpr (code == OpCode::min || code == OpCode::max) {
    return IntegerElement<T> || RealElement<T> || BooleanElement<T>;
  } else if constexpr (code == OpCode::avg) {
    return NumberElement<T>;
  } else if constexpr (code == OpCode::scaled_sum) {
    return NumberElement<T> && (!IntegerElement<T> || std::integral<decltype(Op::factor)>);
  } else {
    return IntegerElement<T> || BooleanElement<T>;
  }
}

}  // namespace detail

/// The built-in ops. `min` and `max` propagate NaN, signed integers wrap, and the logical ops give
/// 0 or 1. `avg` does not overflow where the mean fits, and rounds integers towards zero.
/// On host memory, they also reduce a `std::array` element by element, and `min` and `max` pick a
/// `std::pair` by its own order.
inline constexpr detail::BuiltinOp<detail::OpCode::sum> sum{};
inline constexpr detail::BuiltinOp<detail::OpCode::prod> prod{};
inline constexpr detail::BuiltinOp<detail::OpCode::min> min{};
inline constexpr detail::BuiltinOp<detail::OpCode::max> max{};
inline constexpr detail::BuiltinOp<detail::OpCode::avg> avg{};
inline constexpr detail::BuiltinOp<detail::OpCode::bit_and> bit_and{};
inline constexpr detail::BuiltinOp<detail::OpCode::bit_or> bit_or{};
inline constexpr detail::BuiltinOp<detail::OpCode::bit_xor> bit_xor{};
inline constexpr detail::BuiltinOp<detail::OpCode::logical_and> logical_and{};
inline constexpr detail::BuiltinOp<detail::OpCode::logical_or> logical_or{};

/// The sum of each rank's input times that rank's `factor`.
template <class Factor>
  requires(detail::IntegerElement<Factor> || detail::RealElement<Factor>)
constexpr detail::ScaledSum<Factor> scaled_sum(Factor factor) {
  return {factor};
}

/// Makes one call fold with `op` in a fixed order, which is rank order unless another is named. An
/// element's result then does not depend on the size of the buffers, on its offset or on the
/// topology, and is the same on the host and on the GPU. All ranks must ask for the same order. It
/// replaces that of CCL_REPRODUCIBLE.
template <class Op>
constexpr detail::Reproducible<Op, false> reproducible(Op op) {
  return {std::move(op), Order::rank};
}
template <class Op>
constexpr detail::Reproducible<Op, true> reproducible(Op op, Order order) {
  return {std::move(op), order};
}

/// Whether `Op` can reduce elements of type `T`.
template <class T, class Op>
concept reducible = detail::is_plain<std::remove_cv_t<T>> &&
                    detail::op_fits<std::remove_cv_t<T>, std::decay_t<Op>>();

}  // namespace ccl::inline v1
