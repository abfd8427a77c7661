#pragma once

#include <cstddef>
#include <cstdint>

#if !defined(CCL_EMULATOR)
#include "ptx.cuh"
#endif

#define CCL_DEVICE __device__ __forceinline__

// The lines of the LL protocol, in which data and flags travel together and so need no fence.
namespace ccl::inline v1::detail::kernels {

using Word = std::uint64_t;

inline constexpr int warp_size = 32;

CCL_DEVICE int warp() { return static_cast<int>(threadIdx.x / warp_size); }
CCL_DEVICE int lane() { return static_cast<int>(threadIdx.x % warp_size); }

/// A line holds one word of data, with a flag beside each half. PTX keeps each 8 bytes of a vector
/// access whole, so a half has arrived if its flag is right.
struct Line {
  Word low;
  Word high;

  CCL_DEVICE bool has(std::uint32_t flag) const {
    return static_cast<std::uint32_t>(low >> 32) == flag &&
           static_cast<std::uint32_t>(high >> 32) == flag;
  }
  CCL_DEVICE Word word() const { return (low & 0xffffffffU) | high << 32; }
};

CCL_DEVICE void store_line(std::byte* lines, std::uint32_t index, Word word, std::uint32_t flag) {
  const Word mark = Word{flag} << 32;
  store_pair(lines + index * sizeof(Line), (word & 0xffffffffU) | mark, word >> 32 | mark);
}

template <bool Acquire = false>
CCL_DEVICE Line load_line(const std::byte* lines, std::uint32_t index) {
  Line line;
  load_pair<Acquire>(lines + index * sizeof(Line), line.low, line.high);
  return line;
}

}  // namespace ccl::inline v1::detail::kernels
