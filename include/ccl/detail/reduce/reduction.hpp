#pragma once

#include "../../ops.hpp"
#include "arithmetic.hpp"

// A reduction is an op bound to an element type, in the form that both executors run:
//   to_accumulator(element, weight) -> accumulator
//   combine(accumulator, accumulator) -> accumulator
//   to_element(accumulator) -> element, for a partial result that travels on
//   finish(accumulator) -> element, for the complete one
namespace ccl::inline v1::detail {

template <class T, template <class...> class Template>
inline constexpr bool is_instance = false;
template <template <class...> class Template, class... Types>
inline constexpr bool is_instance<Template<Types...>, Template> = true;

/// A rank's factor in a `scaled_sum`, NCCL's PreMulSum. It travels beside the unscaled input, so
/// that whoever reduces the input rounds only once. Zero stands for a factor of one.
using Weight = std::uint64_t;

template <class Factor>
CCL_HOST_DEVICE Weight to_weight(Factor factor) {
  using Bits = UnsignedOfSize<sizeof(Factor)>;
  return static_cast<Bits>(same_bits<Bits>(factor) ^ same_bits<Bits>(Factor{1}));
}

template <class Factor>
CCL_HOST_DEVICE Factor from_weight(Weight weight) {
  using Bits = UnsignedOfSize<sizeof(Factor)>;
  return same_bits<Factor>(static_cast<Bits>(weight ^ same_bits<Bits>(Factor{1})));
}

template <class T, OpCode Code>
struct PlainReduction {
  using Value = T;
  using Accumulator = typename Element<T>::Wide;

  CCL_HOST_DEVICE static Accumulator to_accumulator(Value value, Weight /*weight*/) {
    if constexpr (Code == OpCode::logical_and || Code == OpCode::logical_or) {
      return static_cast<Accumulator>(value != Value{});
    } else {
      return widen(value);
    }
  }

  CCL_HOST_DEVICE static Accumulator combine(Accumulator a, Accumulator b) {
    if constexpr (Code == OpCode::sum) {
      return add(a, b);
    } else if constexpr (Code == OpCode::prod) {
      return multiply(a, b);
    } else if constexpr (Code == OpCode::min) {
      return (static_cast<int>(b < a) | static_cast<int>(is_nan(b))) != 0 ? b : a;
    } else if constexpr (Code == OpCode::max) {
      return (static_cast<int>(a < b) | static_cast<int>(is_nan(b))) != 0 ? b : a;
    } else if constexpr (Code == OpCode::bit_and || Code == OpCode::logical_and) {
      return static_cast<Accumulator>(a & b);
    } else if constexpr (Code == OpCode::bit_or || Code == OpCode::logical_or) {
      return static_cast<Accumulator>(a | b);
    } else {
      return static_cast<Accumulator>(a ^ b);
    }
  }

  CCL_HOST_DEVICE static Value to_element(Accumulator total) { return narrow<T>(total); }
  CCL_HOST_DEVICE static Value finish(Accumulator total) { return narrow<T>(total); }
};

template <class T>
struct FactorOf {
  using type = typename Element<T>::Wide;
};
template <class Real>
struct FactorOf<Complex<Real>> {
  using type = Real;
};

template <class T>
struct WeightedSumReduction : PlainReduction<T, OpCode::sum> {
  using Factor = typename FactorOf<T>::type;

  CCL_HOST_DEVICE static typename Element<T>::Wide to_accumulator(T value, Weight weight) {
    const auto factor = from_weight<Factor>(weight);
    if constexpr (ComplexElement<T>) {
      return {multiply(value.re, factor), multiply(value.im, factor)};
    } else {
      return multiply(widen(value), factor);
    }
  }
};

/// This has no `combine`: each executor calls `op` itself, since a functor that cannot run on the
/// device is a compile error only when it is called from device-only code.
template <class T, class Op>
struct FunctorReduction {
  using Value = T;
  using Accumulator = T;
  Op op;

  CCL_HOST_DEVICE static T to_accumulator(const T& value, Weight /*weight*/) { return value; }
  CCL_HOST_DEVICE static T to_element(const T& total) { return total; }
  CCL_HOST_DEVICE static T finish(const T& total) { return total; }
};

template <class Reduction>
inline constexpr bool is_functor_reduction = is_instance<Reduction, FunctorReduction>;

/// Names the kernels that fold pairwise with `Inner`, or that first convert their `Input` to the
/// floats which `Inner` takes. It has the bytes of an `Inner`, so the host never makes one.
template <class Inner, class Input = typename Inner::Value>
struct OrderedReduction {
  using Value = Input;
  Inner inner;
};

template <class Reduction>
inline constexpr bool is_ordered_reduction = is_instance<Reduction, OrderedReduction>;

/// How many times larger a result is than an input.
template <class Reduction>
inline constexpr std::uint32_t growth_of = 1;
template <class Inner, class Input>
inline constexpr std::uint32_t growth_of<OrderedReduction<Inner, Input>> =
    static_cast<std::uint32_t>(divide_up(sizeof(typename Inner::Value), sizeof(Input)));

/// The one byte of a stateless reduction means nothing, and must not be compared.
template <class Reduction>
inline constexpr bool is_stateless = std::is_empty_v<Reduction>;
template <class T, class Op>
inline constexpr bool is_stateless<FunctorReduction<T, Op>> = std::is_empty_v<Op>;

template <class Reduction>
struct BoundReduction {
  Reduction reduction;
  Weight weight = 0;
};

}  // namespace ccl::inline v1::detail
