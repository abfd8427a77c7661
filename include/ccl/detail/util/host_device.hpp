#pragma once

// This folder holds small helpers for text, time, hashing and serialisation. They know nothing of
// collectives, and include no other folder.

#include <cstddef>

// Marks what the host executor and the kernels share. Such code cannot call the standard library.
#if defined(__CUDACC__)
#define CCL_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define CCL_HOST_DEVICE [[gnu::always_inline]] inline
#endif

// Marks such a function if it is large, so that the host keeps one copy of it.
#if defined(__CUDA_ARCH__)
#define CCL_HOST_DEVICE_LARGE CCL_HOST_DEVICE
#elif defined(__CUDACC__)
#define CCL_HOST_DEVICE_LARGE __host__ __device__ inline
#else
#define CCL_HOST_DEVICE_LARGE inline
#endif

namespace ccl::inline v1::detail {

template <class T>
CCL_HOST_DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
CCL_HOST_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
CCL_HOST_DEVICE constexpr T divide_up(T value, T divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <class T>
CCL_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return divide_up(value, multiple) * multiple;
}

/// Returns the least common multiple. std::lcm is not a constant expression under nvcc.
CCL_HOST_DEVICE constexpr std::size_t common_multiple(std::size_t size, std::size_t power_of_two) {
  return size * (power_of_two / min(size & (~size + 1), power_of_two));
}

template <class To, class From>
CCL_HOST_DEVICE To same_bits(const From& from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace ccl::inline v1::detail
