#pragma once

#include <cstdint>

#include "detail/util/host_device.hpp"

namespace ccl::inline v1 {
// A namespace without functions, so that argument-dependent lookup finds none in users' calls.
namespace detail::formats {

// The host conversions select instead of branching, so that loops over them vectorise.
struct HalfFormat {
  using Bits = std::uint16_t;

  CCL_HOST_DEVICE static float widen(std::uint16_t bits) {
#if defined(__CUDA_ARCH__)
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const std::uint32_t magnitude = bits & 0x7fffU;
    const std::uint32_t rebias = magnitude >= 0x7c00U ? 224U << 23 : 112U << 23;
    const auto subnormal =
        same_bits<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    const std::uint32_t is_subnormal = magnitude < 0x400U ? ~0U : 0U;
    const std::uint32_t wide =
        (subnormal & is_subnormal) | (((magnitude << 13) + rebias) & ~is_subnormal);
    return same_bits<float>(wide | (bits & 0x8000U) << 16);
#endif
  }

  CCL_HOST_DEVICE static std::uint16_t narrow(float value) {
#if defined(__CUDA_ARCH__)
    std::uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const auto wide = same_bits<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & 0x7fffffffU;
    // Adding 0.5 lets the hardware round to a multiple of 2^-24, the subnormal step.
    const std::uint32_t subnormal =
        same_bits<std::uint32_t>(same_bits<float>(magnitude) + 0.5F) - 0x3f000000U;
    const std::uint32_t normal =
        min((magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1U)) >> 13, 0x7c00U);
    const std::uint32_t is_subnormal = magnitude < 113U << 23 ? ~0U : 0U;
    const std::uint32_t bits =
        (subnormal & is_subnormal) | (normal & ~is_subnormal) | (wide >> 16 & 0x8000U);
    const std::uint32_t is_nan = magnitude > 0x7f800000U ? ~0U : 0U;
    return static_cast<std::uint16_t>((0x7fffU & is_nan) | (bits & ~is_nan));
#endif
  }
};

struct BrainFormat {
  using Bits = std::uint16_t;

  CCL_HOST_DEVICE static float widen(std::uint16_t bits) {
    return same_bits<float>(static_cast<std::uint32_t>(bits) << 16);
  }

  CCL_HOST_DEVICE static std::uint16_t narrow(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    std::uint16_t bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const auto wide = same_bits<std::uint32_t>(value);
    const std::uint32_t rounded = (wide + 0x7fffU + (wide >> 16 & 1U)) >> 16;
    return static_cast<std::uint16_t>((wide & 0x7fffffffU) > 0x7f800000U ? 0x7fffU : rounded);
#endif
  }
};

/// A storage type: it converts to `float` for arithmetic, and rounds to nearest even on the way
/// back.
template <class Format>
class ShortFloat {
 public:
  ShortFloat() = default;
  CCL_HOST_DEVICE ShortFloat(float value) : bits_{Format::narrow(value)} {}
  CCL_HOST_DEVICE operator float() const { return Format::widen(bits_); }

 private:
  typename Format::Bits bits_;
};

}  // namespace detail::formats

/// IEEE 754 binary16. It converts to and from `float`, and rounds to nearest even.
using float16 = detail::formats::ShortFloat<detail::formats::HalfFormat>;

/// The upper half of a `float`. It converts as `float16` does.
using bfloat16 = detail::formats::ShortFloat<detail::formats::BrainFormat>;

}  // namespace ccl::inline v1
