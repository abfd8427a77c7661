#pragma once

#include <bit>

#include "reduction.hpp"

// The reductions for `avg`. None overflows or underflows where the mean fits.
namespace ccl::inline v1::detail {

__extension__ using Int128 = __int128;

/// A partial sum would not fit the element, so all inputs must be reduced in one step.
template <class T>
struct IntegerMeanReduction {
  using Value = T;
  using Accumulator = std::conditional_t<sizeof(T) <= 4, std::int64_t, Int128>;

  int ranks;

  CCL_HOST_DEVICE static Accumulator to_accumulator(Value value, Weight /*weight*/) {
    return value;
  }
  CCL_HOST_DEVICE static Accumulator combine(Accumulator a, Accumulator b) { return a + b; }
  CCL_HOST_DEVICE static Value to_element(Accumulator total) { return static_cast<T>(total); }
  CCL_HOST_DEVICE Value finish(Accumulator total) const { return static_cast<T>(total / ranks); }
};

/// The plain sum, divided at the end. For float16 and float8 a partial sum would not fit the
/// element, so all inputs must be reduced in one step.
template <class T>
struct FloatMeanReduction : PlainReduction<T, OpCode::sum> {
  using Wide = typename Element<T>::Wide;

  Wide ranks;

  [[nodiscard]] CCL_HOST_DEVICE T finish(Wide total) const { return narrow<T>(total / ranks); }
};

/// The usual path of a `WideMeanReduction`, at the cost of a plain sum. Operands are scaled up,
/// which is exact, so that a total that is not finite shows that some value was huge. Any other
/// total gives the bits that the `WideMeanReduction` would.
template <class T>
struct FastMeanReduction {
  using Value = T;
  using Accumulator = typename Element<T>::Wide;

  /// Its square overflows.
  static constexpr auto huge =
      static_cast<Accumulator>(sizeof(Accumulator) == 4 ? 0x1p64 : 0x1p512);

  Accumulator ranks;

  CCL_HOST_DEVICE static Accumulator to_accumulator(T value, Weight /*weight*/) {
    return multiply(widen(value), huge);
  }
  CCL_HOST_DEVICE static Accumulator combine(Accumulator a, Accumulator b) { return a + b; }
  CCL_HOST_DEVICE static T to_element(Accumulator total) {
    return narrow<T>(multiply(total, 1 / huge));
  }
  [[nodiscard]] CCL_HOST_DEVICE T finish(Accumulator total) const {
    return narrow<T>(total / multiply(ranks, huge));
  }
};

/// The mean of types that have the whole range of their accumulator, in which the plain sum can
/// overflow and a scaled sum can underflow. It keeps both, and uses the plain one wherever that is
/// finite.
///
/// A partial sum travels as itself up to `threshold`, and scaled from `threshold * growth²` on. The
/// sums between those lose one bit, to share the exponents that are left.
template <class T>
struct WideMeanReduction {
  using Value = T;
  using Wide = typename Element<T>::Wide;
  using Bits = UnsignedOfSize<sizeof(Wide)>;
  struct Accumulator {
    Wide plain;
    Wide scaled;
  };

  static constexpr Wide threshold = FastMeanReduction<T>::huge;
  /// Tells a rank's input from a partial sum, whose weight is 0.
  static constexpr Weight input_weight = 1;

  FastMeanReduction<T> fast;
  /// The power of two that is at least the number of ranks, and its inverse.
  Wide growth;
  Wide scale;

  static WideMeanReduction of(int ranks) {
    const auto power = static_cast<Wide>(std::bit_ceil(static_cast<unsigned>(ranks)));
    return {{static_cast<Wide>(ranks)}, power, 1 / power};
  }

  CCL_HOST_DEVICE static bool is_finite(Wide value) {
    return magnitude(value) <= magnitude(Wide{Element<Wide>::largest});
  }

  [[nodiscard]] CCL_HOST_DEVICE Accumulator to_accumulator(T value, Weight weight) const {
    const Wide wide = widen(value);
    const Bits size = magnitude(wide);
    if (weight == input_weight || size < magnitude(threshold)) return {wide, multiply(wide, scale)};
    const Bits top = magnitude(threshold * growth);
    const Wide scaled = size < top ? with_magnitude(wide, 2 * size - top) : wide;
    return {multiply(scaled, growth), scaled};
  }

  CCL_HOST_DEVICE static Accumulator combine(Accumulator a, Accumulator b) {
    return {a.plain + b.plain, a.scaled + b.scaled};
  }

  [[nodiscard]] CCL_HOST_DEVICE T to_element(Accumulator total) const {
    const Wide plain = is_finite(total.plain) ? total.plain : multiply(total.scaled, growth);
    if (magnitude(plain) < magnitude(threshold)) return narrow<T>(plain);
    const Bits size = magnitude(total.scaled);
    const Bits top = magnitude(threshold * growth);
    // Halves with ties to even.
    const Bits halved = (size + top + (size >> 1 & 1)) / 2;
    return narrow<T>(size < top ? with_magnitude(total.scaled, halved) : total.scaled);
  }

  [[nodiscard]] CCL_HOST_DEVICE T finish(Accumulator total) const {
    constexpr Wide largest = Element<T>::largest;
    const bool fits = is_finite(total.plain);
    const Wide sum = fits ? total.plain : total.scaled;
    const Wide mean = sum / (fits ? fast.ranks : multiply(fast.ranks, scale));
    // Rounding may carry a mean of finite values just past the largest one.
    return narrow<T>(is_finite(sum) ? max(-largest, min(mean, largest)) : mean);
  }

 private:
  static constexpr Bits sign_bit = ~(~Bits{0} >> 1);

  /// Returns bits that are ordered like the absolute values, with NaN last, even under -ffast-math.
  CCL_HOST_DEVICE static Bits magnitude(Wide value) { return same_bits<Bits>(value) & ~sign_bit; }
  CCL_HOST_DEVICE static Wide with_magnitude(Wide value, Bits size) {
    return same_bits<Wide>((same_bits<Bits>(value) & sign_bit) | size);
  }
};

template <class Reduction>
inline constexpr bool needs_single_reduction =
    is_instance<Reduction, FloatMeanReduction> || is_instance<Reduction, IntegerMeanReduction>;

template <class Reduction>
inline constexpr bool is_wide_mean_reduction = is_instance<Reduction, WideMeanReduction>;

/// Only in these does `finish` differ from `to_element`.
template <class Reduction>
inline constexpr bool is_mean_reduction =
    needs_single_reduction<Reduction> || is_wide_mean_reduction<Reduction>;

/// Returns the reduction that a vector loop runs in place of this one.
template <class Reduction>
CCL_HOST_DEVICE const auto& fast_form(const Reduction& reduction) {
  if constexpr (is_wide_mean_reduction<Reduction>) {
    return reduction.fast;
  } else {
    return reduction;
  }
}

template <class Reduction>
using FastForm = std::remove_cvref_t<decltype(fast_form(*static_cast<const Reduction*>(nullptr)))>;

template <class T>
auto bind_mean(int ranks) {
  if constexpr (IntegerElement<T>) {
    return BoundReduction<IntegerMeanReduction<T>>{{ranks}};
  } else if constexpr (ComplexElement<T>) {
    return bind_mean<typename T::value_type>(ranks);
  } else if constexpr (std::floating_point<T> || std::same_as<T, bfloat16>) {
    return BoundReduction<WideMeanReduction<T>>{WideMeanReduction<T>::of(ranks),
                                                WideMeanReduction<T>::input_weight};
  } else {
    return BoundReduction<FloatMeanReduction<T>>{{{}, static_cast<float>(ranks)}};
  }
}

}  // namespace ccl::inline v1::detail
