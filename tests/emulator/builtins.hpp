#pragma once

// Makes a host compiler accept CUDA C++. The build includes it before anything else.

// These come first, since they must not see the macros below.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstring>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "emulator.hpp"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.
#define CCL_EMULATOR
#define __CUDACC__
#undef __forceinline__
#define __forceinline__ inline
#undef __noinline__
#define __noinline__
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__
#undef __shared__
#define __shared__ use_shared_variable_instead
#define __builtin_assume(condition) ::ccl::detail::kernels::invariant(condition)

inline constexpr const uint3& threadIdx = ccl::emulator::coordinates.thread;
inline constexpr const uint3& blockIdx = ccl::emulator::coordinates.block;
inline constexpr const dim3& blockDim = ccl::emulator::coordinates.block_size;
inline constexpr const dim3& gridDim = ccl::emulator::coordinates.grid_size;

using std::fma;

inline void __syncthreads() { ccl::emulator::barrier(false); }
inline int __syncthreads_or(int vote) { return ccl::emulator::barrier(vote != 0) ? 1 : 0; }
inline void __nanosleep(unsigned nanoseconds) { ccl::emulator::sleep(nanoseconds); }

template <class T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  const auto update = [=](std::uint64_t old) { return old == expected ? value : old; };
  return static_cast<T>(ccl::emulator::atomic_update(address, sizeof(T), update));
}

template <class T>
T atomicExch(T* address, std::type_identity_t<T> value) {
  const auto update = [=](std::uint64_t /*old*/) { return value; };
  return static_cast<T>(ccl::emulator::atomic_update(address, sizeof(T), update));
}

template <class T>
T atomicAdd_system(T* address, std::type_identity_t<T> value) {
  const auto update = [=](std::uint64_t old) { return old + value; };
  return static_cast<T>(ccl::emulator::atomic_update(address, sizeof(T), update));
}
// NOLINTEND(readability-identifier-naming)

// These stand in for kernels/prims/ptx.cuh, which has their contracts.
namespace ccl::inline v1::detail::kernels {

using emulator::fence;
using emulator::nanoseconds;
using emulator::wait_for_change;

inline void invariant(bool holds) {
  if (!holds) emulator::fail_in_kernel("an invariant does not hold");
}

inline std::uint32_t load_relaxed(const std::uint32_t* address) {
  return static_cast<std::uint32_t>(emulator::atomic_load(address, 4, emulator::Order::relaxed));
}

inline std::uint64_t load_relaxed(const std::uint64_t* address) {
  return emulator::atomic_load(address, 8, emulator::Order::relaxed);
}

inline std::uint32_t load_acquire(const std::uint32_t* address) {
  return static_cast<std::uint32_t>(emulator::atomic_load(address, 4, emulator::Order::acquire));
}

inline void store_relaxed(std::uint32_t* address, std::uint32_t value) {
  emulator::atomic_store(address, 4, value);
}

inline void store_relaxed(std::uint64_t* address, std::uint64_t value) {
  emulator::atomic_store(address, 8, value);
}

template <bool Acquire>
void load_pair(const std::byte* address, std::uint64_t& low, std::uint64_t& high) {
  constexpr auto order = Acquire ? emulator::Order::acquire : emulator::Order::relaxed;
  invariant(reinterpret_cast<std::uintptr_t>(address) % 16 == 0);
  low = emulator::atomic_load(address, 8, order);
  high = emulator::atomic_load(address + 8, 8, order);
}

inline void store_pair(std::byte* address, std::uint64_t low, std::uint64_t high) {
  invariant(reinterpret_cast<std::uintptr_t>(address) % 16 == 0);
  emulator::atomic_store(address, 8, low);
  emulator::atomic_store(address + 8, 8, high);
}

template <class Unit>
Unit load_once(const std::byte* address) {
  invariant(reinterpret_cast<std::uintptr_t>(address) % sizeof(Unit) == 0);
  return *reinterpret_cast<const Unit*>(address);
}

inline void increment_wrapping(std::uint32_t* counter, std::uint32_t last) {
  emulator::atomic_update(counter, 4, [=](std::uint64_t old) { return old >= last ? 0 : old + 1; });
}

inline std::uint32_t load_acquire_shared(const std::uint32_t* address) { return *address; }

inline void store_release_shared(std::uint32_t* address, std::uint32_t value) {
  emulator::store_shared(address, value);
}

template <int Id, bool Waits>
void named_barrier(int threads) {
  emulator::named_barrier(Id, threads, Waits, false);
}

inline bool warp_any(bool vote) {
  return emulator::named_barrier(emulator::first_warp_barrier + threadIdx.x / 32, 32, true, vote);
}

inline void sync_warp() { warp_any(false); }

inline void wait_for_previous_kernel() {}

template <class T>
T& shared_variable() {
  static char key;
  return *static_cast<T*>(emulator::shared_memory(&key, sizeof(T)));
}

inline float warp_sum(float value) {
  struct Warps {
    float values[32][32];
  };
  float* const values = shared_variable<Warps>().values[threadIdx.x / 32];
  values[threadIdx.x % 32] = value;
  sync_warp();
  for (unsigned distance = 16; threadIdx.x % 32 == 0 && distance > 0; distance /= 2) {
    for (unsigned lane = 0; lane < distance; ++lane) values[lane] += values[lane + distance];
  }
  sync_warp();
  const float total = values[0];
  sync_warp();
  return total;
}

inline float reciprocal_sqrt(float value) { return 1 / std::sqrt(value); }

inline void prefetch(const std::byte* /*address*/) {}

template <class T, class Byte>
T* global(Byte* address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace ccl::inline v1::detail::kernels

namespace ccl::inline v1::detail {

/// Is more specialised than the library's own template, and so takes its place. nvcc would tell the
/// runtime a kernel's parameters; here this function does.
template <class... Parameters>
const void* kernel_address(void (*kernel)(Parameters...)) {
  constexpr auto call = [](const void* address, [[maybe_unused]] void* const* arguments) {
    const auto typed = reinterpret_cast<void (*)(Parameters...)>(const_cast<void*>(address));
    [&]<std::size_t... Index>(std::index_sequence<Index...>) {
      typed(*static_cast<const Parameters*>(arguments[Index])...);
    }(std::index_sequence_for<Parameters...>{});
  };
  const void* const address = reinterpret_cast<const void*>(kernel);
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a parameter may be a pointer.
  emulator::register_kernel(address, {call, {sizeof(Parameters)...}});
  return address;
}

}  // namespace ccl::inline v1::detail
