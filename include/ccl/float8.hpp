#pragma once

#include <cstdint>

#include "float16.hpp"

namespace ccl::inline v1 {
namespace detail::formats {

/// The two 8-bit formats of the Open Compute Project. What is too large saturates, infinity too.
template <unsigned MantissaBits>
struct ByteFormat {
  using Bits = std::uint8_t;

  static constexpr unsigned dropped = 23 - MantissaBits;
  static constexpr unsigned bias = MantissaBits == 3 ? 7 : 15;
  static constexpr unsigned rebias = (127 - bias) << 23;
  static constexpr unsigned largest = MantissaBits == 3 ? 0x7e : 0x7b;
  static constexpr float subnormal_step = MantissaBits == 3 ? 0x1p-9F : 0x1p-16F;

  CCL_HOST_DEVICE static float widen(Bits bits) {
    // E5M2 is the upper half of a binary16. E4M3 has no infinity, and one NaN.
    if constexpr (MantissaBits == 2) {
      return HalfFormat::widen(static_cast<std::uint16_t>(bits << 8));
    } else {
      const unsigned magnitude = bits & 0x7fU;
      const unsigned half = magnitude == 0x7f ? 0x7fffU : magnitude << 7 | (bits & 0x80U) << 8;
      return HalfFormat::widen(static_cast<std::uint16_t>(half)) * 256.0F;
    }
  }

  CCL_HOST_DEVICE static Bits narrow(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    std::uint16_t pair;
    if constexpr (MantissaBits == 3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    }
    return static_cast<Bits>(pair);
#else
    const auto wide = same_bits<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & 0x7fffffffU;
    // Adding this lets the hardware round to a multiple of the subnormal step.
    const float pivot = subnormal_step * 0x1p23F;
    const std::uint32_t subnormal = same_bits<std::uint32_t>(same_bits<float>(magnitude) + pivot) -
                                    same_bits<std::uint32_t>(pivot);
    const std::uint32_t half_step = (1U << (dropped - 1)) - 1 + (magnitude >> dropped & 1U);
    const std::uint32_t normal = min((magnitude - rebias + half_step) >> dropped, largest);
    const std::uint32_t bits = magnitude < rebias + (1U << 23) ? subnormal : normal;
    return static_cast<Bits>(magnitude > 0x7f800000U ? 0x7fU : bits | (wide >> 24 & 0x80U));
#endif
  }
};

}  // namespace detail::formats

/// 8-bit floats with 4 or 5 bits of exponent. They convert to and from `float`, and saturate.
using float8_e4m3 = detail::formats::ShortFloat<detail::formats::ByteFormat<3>>;
using float8_e5m2 = detail::formats::ShortFloat<detail::formats::ByteFormat<2>>;

}  // namespace ccl::inline v1
