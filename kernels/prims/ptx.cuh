#pragma once

#include <cstddef>
#include <cstdint>

// All that the kernels need beyond standard CUDA C++. Accesses are at system scope, so they work
// for another GPU and for the CPU alike. tests/emulator/builtins.hpp has the same functions for the
// CPU.
namespace ccl::inline v1::detail::kernels {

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

__device__ __forceinline__ std::uint32_t load_acquire(const std::uint32_t* address) {
  std::uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ __forceinline__ void store_relaxed(std::uint32_t* address, std::uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

__device__ __forceinline__ void store_relaxed(std::uint64_t* address, std::uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

/// Loads 16 bytes with one instruction. Each half is atomic, but the pair is not.
template <bool Acquire>
__device__ __forceinline__ void load_pair(const std::byte* address, std::uint64_t& low,
                                          std::uint64_t& high) {
  // NOLINTNEXTLINE(bugprone-branch-clone): the check does not compare the instructions.
  if constexpr (Acquire) {
    asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(low), "=l"(high)
                 : "l"(address)
                 : "memory");
  } else {
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(low), "=l"(high)
                 : "l"(address)
                 : "memory");
  }
}

/// Stores 16 bytes with one relaxed instruction. The halves may arrive separately.
__device__ __forceinline__ void store_pair(std::byte* address, std::uint64_t low,
                                           std::uint64_t high) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(low), "l"(high)
               : "memory");
}

/// Loads data that is read only once, and so should not push anything else out of the cache.
template <class Unit>
__device__ __forceinline__ Unit load_once(const std::byte* address) {
#if defined(__CUDA_ARCH__)
  return __ldcs(reinterpret_cast<const Unit*>(address));
#else
  return *reinterpret_cast<const Unit*>(address);
#endif
}

/// Adds 1 to a counter of this GPU, or resets it to 0 if it has reached `last`. Unlike atomicInc,
/// it does not wait for the old value.
__device__ __forceinline__ void increment_wrapping(std::uint32_t* counter, std::uint32_t last) {
  asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(counter), "r"(last) : "memory");
}

/// A fence and a relaxed store after it release what this thread has written, and what other
/// threads of its block wrote before a barrier or a release that it has passed.
__device__ __forceinline__ void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

/// These order accesses within a block, through a word of its shared memory.
__device__ __forceinline__ std::uint32_t load_acquire_shared(const std::uint32_t* address) {
  std::uint32_t value;
  const auto offset = static_cast<std::uint32_t>(__cvta_generic_to_shared(address));
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(offset) : "memory");
  return value;
}

__device__ __forceinline__ void store_release_shared(std::uint32_t* address, std::uint32_t value) {
  const auto offset = static_cast<std::uint32_t>(__cvta_generic_to_shared(address));
  asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(offset), "r"(value) : "memory");
}

/// Acquires the next value of such a word.
__device__ __forceinline__ std::uint32_t wait_for_change(const std::uint32_t* address,
                                                         std::uint32_t old) {
  std::uint32_t value = old;
  while (value == old) value = load_acquire_shared(address);
  return value;
}

/// A barrier for some whole warps of a block, `threads` in all. A thread that does not wait only
/// counts itself in. Those that wait see what all of them wrote before.
template <int Id, bool Waits>
__device__ __forceinline__ void named_barrier(int threads) {
  // NOLINTNEXTLINE(bugprone-branch-clone): the check does not compare the instructions.
  if constexpr (Waits) {
    asm volatile("barrier.sync %0, %1;" ::"n"(Id), "r"(threads) : "memory");
  } else {
    asm volatile("barrier.arrive %0, %1;" ::"n"(Id), "r"(threads) : "memory");
  }
}

/// All threads of a warp call these two. Only the first orders their accesses.
__device__ __forceinline__ void sync_warp() { __syncwarp(); }
__device__ __forceinline__ bool warp_any(bool vote) { return __any_sync(~0U, vote) != 0; }

/// All threads of a warp call it, and get the same bits.
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

__device__ __forceinline__ float reciprocal_sqrt(float value) { return rsqrtf(value); }

/// Asks for a line to be brought into the L2 cache.
__device__ __forceinline__ void prefetch(const std::byte* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// A kernel of a call does this before any access to global memory, since it may have been started
/// while the stream's previous kernel was still ending.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Reads the GPU's clock.
__device__ __forceinline__ std::uint64_t nanoseconds() {
  std::uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

/// Returns the block's one `T` in shared memory. The storage is raw, because a shared variable
/// cannot have initialisers.
template <class T>
__device__ __forceinline__ T& shared_variable() {
  alignas(T) __shared__ std::byte storage[sizeof(T)];
  return *reinterpret_cast<T*>(storage);
}

/// Tells the compiler that an address is in global memory. It would otherwise use slower, generic
/// instructions for a pointer that was read from shared memory.
template <class T, class Byte>
__device__ __forceinline__ T* global(Byte* address) {
  __builtin_assume(__isGlobal(address));
  return reinterpret_cast<T*>(address);
}

/// States what must hold here. Only the emulator checks it, so it costs a GPU nothing.
__device__ __forceinline__ void invariant(bool /*holds*/) {}

}  // namespace ccl::inline v1::detail::kernels
