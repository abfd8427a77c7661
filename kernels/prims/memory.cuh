#pragma once

#include <cstddef>
#include <cstdint>

// Accesses that another GPU may observe. All are at system scope, wherever the peer is.
namespace ccl::inline v1::detail::kernels {

using Word = std::uint64_t;

/// A word of data, with a flag beside each half. PTX keeps each 8 bytes of a vector access whole,
/// so a half whose flag is right has arrived.
struct Line {
  Word low;
  Word high;

  __device__ __forceinline__ bool has(std::uint32_t flag) const {
    return static_cast<std::uint32_t>(low >> 32) == flag &&
           static_cast<std::uint32_t>(high >> 32) == flag;
  }
  __device__ __forceinline__ Word word() const { return (low & 0xffffffffU) | high << 32; }
};

__device__ __forceinline__ void store_line(std::byte* lines, std::uint32_t index, Word word,
                                           std::uint32_t flag) {
  const Word mark = Word{flag} << 32;
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(lines + index * sizeof(Line)),
               "l"((word & 0xffffffffU) | mark), "l"(word >> 32 | mark)
               : "memory");
}

template <bool Acquire = false>
__device__ __forceinline__ Line load_line(const std::byte* lines, std::uint32_t index) {
  Line line;
  const std::byte* const address = lines + index * sizeof(Line);
  if constexpr (Acquire) {
    asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(line.low), "=l"(line.high)
                 : "l"(address)
                 : "memory");
  } else {
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(line.low), "=l"(line.high)
                 : "l"(address)
                 : "memory");
  }
  return line;
}

__device__ __forceinline__ std::uint32_t load_relaxed(const std::uint32_t* address) {
  std::uint32_t value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ __forceinline__ std::uint64_t load_relaxed(const std::uint64_t* address) {
  std::uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

__device__ __forceinline__ void store_relaxed(std::uint32_t* address, std::uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

__device__ __forceinline__ void store_relaxed(std::uint64_t* address, std::uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

/// With a relaxed store after it, a release of all that the block did before its last barrier.
__device__ __forceinline__ void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

__device__ __forceinline__ std::uint64_t nanoseconds() {
  std::uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

/// The block's one `T`. The storage is raw, because a shared variable cannot have initialisers.
template <class T>
__device__ __forceinline__ T& shared_variable() {
  alignas(T) __shared__ std::byte storage[sizeof(T)];
  return *reinterpret_cast<T*>(storage);
}

/// A pointer that came through shared memory would otherwise be used as a generic one.
template <class T, class Byte>
__device__ __forceinline__ T* global(Byte* address) {
  __builtin_assume(__isGlobal(address));
  return reinterpret_cast<T*>(address);
}

}  // namespace ccl::inline v1::detail::kernels
