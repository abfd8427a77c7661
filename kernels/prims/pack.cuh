#pragma once

#include <ccl/detail/reduce/mean.hpp>

namespace ccl::inline v1::detail::kernels {

template <class Reduction>
concept Reduces = requires { typename Reduction::Value; };

/// Device-only, so that a functor that cannot run here is a compile error and not an empty kernel.
template <class Reduction, class Accumulator>
__device__ __forceinline__ Accumulator combine(const Reduction& reduction, const Accumulator& a,
                                               const Accumulator& b) {
  if constexpr (is_functor_reduction<Reduction>) {
    return static_cast<Accumulator>(reduction.op(a, b));
  } else {
    return reduction.combine(a, b);
  }
}

/// Holds a `T`, which need not have a default constructor.
template <class T>
union Uninitialised {
  __device__ __forceinline__ Uninitialised() {}
  T value;
};

/// The fewest `Unit`s of memory that hold whole elements, and their running totals.
template <class Reduction, class Unit>
class Pack {
  using Value = typename Reduction::Value;

 public:
  static constexpr std::uint32_t bytes = common_multiple(sizeof(Value), sizeof(Unit));
  static constexpr int units = bytes / sizeof(Unit);
  static constexpr int elements = bytes / sizeof(Value);
  /// Of the registers that the totals take.
  static constexpr std::uint32_t total_bytes =
      elements * round_up<std::uint32_t>(sizeof(typename Reduction::Accumulator), 4);

  struct Bits {
    Unit unit[units];
  };

  /// A functor sees only the first `valid` elements: the rest are padding.
  __device__ __forceinline__ void add(const Reduction& reduction, const Bits& bits, Weight weight,
                                      bool first, int valid = elements) {
#pragma unroll
    for (int i = 0; i < elements; ++i) {
      Uninitialised<Value> element;
      memcpy(&element.value, reinterpret_cast<const std::byte*>(&bits) + i * sizeof(Value),
             sizeof(Value));
      const auto lifted = reduction.lift(element.value, weight);
      const bool skip = first || (is_functor_reduction<Reduction> && i >= valid);
      totals_[i].value = skip ? lifted : combine(reduction, totals_[i].value, lifted);
    }
  }

  __device__ __forceinline__ Bits result(const Reduction& reduction, bool finish) const {
    Bits bits;
#pragma unroll
    for (int i = 0; i < elements; ++i) {
      const Value element =
          finish ? reduction.finish(totals_[i].value) : reduction.lower(totals_[i].value);
      memcpy(reinterpret_cast<std::byte*>(&bits) + i * sizeof(Value), &element, sizeof(Value));
    }
    return bits;
  }

  /// Of floats: 0 if all totals are finite, and else NaN.
  __device__ __forceinline__ auto times_zero() const {
    typename Reduction::Accumulator zero = 0;
#pragma unroll
    for (int i = 0; i < elements; ++i) zero = fma(totals_[i].value, decltype(zero){0}, zero);
    return zero;
  }

 private:
  Uninitialised<typename Reduction::Accumulator> totals_[elements];
};

}  // namespace ccl::inline v1::detail::kernels
