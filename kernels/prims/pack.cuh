#pragma once

#include <ccl/detail/reduce/mean.hpp>

#include "memory.cuh"

namespace ccl::inline v1::detail::kernels {

/// Takes the place of the reduction in kernels that only move bytes.
struct NoReduction {};

template <class Reduction>
concept Reduces = requires { typename Reduction::Value; };

/// This function is device-only, so a functor that cannot run on the device is a compile error and
/// not an empty kernel.
template <class Reduction, class Accumulator>
CCL_DEVICE Accumulator combine(const Reduction& reduction, const Accumulator& a,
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
  CCL_DEVICE Uninitialised() {}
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
  /// The size of the registers that the totals take.
  static constexpr std::uint32_t total_bytes =
      elements * round_up<std::uint32_t>(sizeof(typename Reduction::Accumulator), 4);

  struct Bits {
    Unit unit[units];
  };

  /// A functor sees only the first `valid` elements: the rest are padding.
  CCL_DEVICE void add(const Reduction& reduction, const Bits& bits, Weight weight, bool first,
                      int valid = elements) {
#pragma unroll
    for (int i = 0; i < elements; ++i) {
      Uninitialised<Value> element;
      memcpy(&element.value, reinterpret_cast<const std::byte*>(&bits) + i * sizeof(Value),
             sizeof(Value));
      const auto lifted = reduction.to_accumulator(element.value, weight);
      const bool skip = first || (is_functor_reduction<Reduction> && i >= valid);
      totals_[i].value = skip ? lifted : combine(reduction, totals_[i].value, lifted);
    }
  }

  CCL_DEVICE Bits result(const Reduction& reduction, bool finish) const {
    Bits bits;
#pragma unroll
    for (int i = 0; i < elements; ++i) {
      const Value element =
          finish ? reduction.finish(totals_[i].value) : reduction.to_element(totals_[i].value);
      memcpy(reinterpret_cast<std::byte*>(&bits) + i * sizeof(Value), &element, sizeof(Value));
    }
    return bits;
  }

  /// For floats, returns 0 if all totals are finite, and NaN otherwise.
  CCL_DEVICE auto times_zero() const {
    typename Reduction::Accumulator zero = 0;
#pragma unroll
    for (int i = 0; i < elements; ++i) zero = fma(totals_[i].value, decltype(zero){0}, zero);
    return zero;
  }

 private:
  Uninitialised<typename Reduction::Accumulator> totals_[elements];
};

}  // namespace ccl::inline v1::detail::kernels
