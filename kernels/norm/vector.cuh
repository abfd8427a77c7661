#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <ccl/detail/device/norm_work.hpp>

#include "../prims/memory.cuh"

// Sixteen bytes of a row, as bits and as floats.
namespace ccl::inline v1::detail::kernels {

struct alignas(norm_vector_bytes) RowVector {
  std::uint32_t words[4];
};

template <class T>
using PairOf = std::conditional_t<std::is_same_v<T, bfloat16>, __nv_bfloat162, __half2>;

template <class Pair>
CCL_DEVICE std::uint32_t word_of(const Pair& pair) {
  std::uint32_t word;
  memcpy(&word, static_cast<const void*>(&pair), sizeof word);
  return word;
}

/// Gives the same bits as adding floats and rounding, since those have over twice the digits.
template <class T>
CCL_DEVICE RowVector add_vectors(const RowVector& a, const RowVector& b) {
  RowVector sum;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      sum.words[i] = word_of(same_bits<float>(a.words[i]) + same_bits<float>(b.words[i]));
    } else {
      PairOf<T> pairs[2];
      memcpy(static_cast<void*>(&pairs[0]), &a.words[i], sizeof a.words[i]);
      memcpy(static_cast<void*>(&pairs[1]), &b.words[i], sizeof b.words[i]);
      sum.words[i] = word_of(__hadd2(pairs[0], pairs[1]));
    }
  }
  return sum;
}

template <class T>
struct Floats {
  static constexpr int count = norm_vector_bytes / sizeof(T);
  float values[count];

  CCL_DEVICE static Floats of(const RowVector& bits) {
    Floats wide;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        wide.values[i] = same_bits<float>(bits.words[i]);
      } else if constexpr (std::is_same_v<T, bfloat16>) {
        const std::uint32_t pair = bits.words[i / 2];
        wide.values[i] = same_bits<float>(i % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
      } else {
        const auto half = static_cast<std::uint16_t>(bits.words[i / 2] >> i % 2 * 16);
        wide.values[i] = formats::HalfFormat::widen(half);
      }
    }
    return wide;
  }

  CCL_DEVICE void add(const RowVector& bits) {
    const Floats other = of(bits);
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] += other.values[i];
  }

  /// A GPU rounds a pair several times as fast as two single values.
  CCL_DEVICE RowVector rounded() const {
    RowVector bits;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        bits.words[i] = same_bits<std::uint32_t>(values[i]);
      } else if constexpr (std::is_same_v<T, bfloat16>) {
        bits.words[i] = word_of(__floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
      } else {
        bits.words[i] = word_of(__floats2half2_rn(values[2 * i], values[2 * i + 1]));
      }
    }
    return bits;
  }
};

/// These two move the first `bytes` of a vector that need not be aligned. The rest reads as zero.
template <class Unit>
__device__ __noinline__ RowVector load_elements(const std::byte* address, std::uint32_t bytes) {
  constexpr std::uint32_t units_in_word = 4 / sizeof(Unit);
  RowVector bits{};
#pragma unroll
  for (std::uint32_t i = 0; i < sizeof bits / sizeof(Unit); ++i) {
    const std::uint32_t unit = i * sizeof(Unit) < bytes ? global<const Unit>(address)[i] : 0;
    bits.words[i / units_in_word] |= unit << i % units_in_word * 16;
  }
  return bits;
}

template <class Unit>
__device__ __noinline__ void store_elements(std::byte* address, std::uint32_t bytes,
                                            RowVector bits) {
  constexpr std::uint32_t units_in_word = 4 / sizeof(Unit);
#pragma unroll
  for (std::uint32_t i = 0; i < sizeof bits / sizeof(Unit); ++i) {
    const auto unit = static_cast<Unit>(bits.words[i / units_in_word] >> i % units_in_word * 16);
    if (i * sizeof(Unit) < bytes) global<Unit>(address)[i] = unit;
  }
}

}  // namespace ccl::inline v1::detail::kernels
