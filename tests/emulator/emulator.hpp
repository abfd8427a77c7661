#pragma once

#include <vector_types.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

// What kernels call in the emulator's library. They do so through builtins.hpp and
// access_hooks.cpp.

namespace ccl::emulator {

/// Where the running thread is in its kernel.
struct Coordinates {
  uint3 thread;
  uint3 block;
  dim3 block_size;
  dim3 grid_size;
};

extern Coordinates coordinates;

/// What cudaLaunchKernel has to know of a kernel, given only its address.
struct KernelSignature {
  void (*call)(const void* kernel, void* const* arguments);
  std::vector<std::size_t> parameter_bytes;
};

void register_kernel(const void* kernel, KernelSignature signature);

enum class Order { relaxed, acquire };

/// Accesses 4 or 8 bytes of global memory.
std::uint64_t atomic_load(const void* address, std::size_t bytes, Order order);
void atomic_store(void* address, std::size_t bytes, std::uint64_t value);

/// Replaces a value by `update(value)` in one relaxed atomic step, and returns the old one.
using Update = std::function<std::uint64_t(std::uint64_t)>;
std::uint64_t atomic_update(void* address, std::size_t bytes, const Update& update);

/// Must come right before a plain access to global memory.
void before_load(const void* address, std::size_t bytes);
void before_store(void* address, std::size_t bytes);

void fence();
/// Returns whether any thread of the block has passed true.
bool barrier(bool vote);
/// A barrier for `threads` of the block. Each warp has one of its own, from `first_warp_barrier`
/// on.
inline constexpr unsigned first_warp_barrier = 16;
bool named_barrier(unsigned id, unsigned threads, bool waits, bool vote);
/// These access a word of shared memory.
void store_shared(std::uint32_t* address, std::uint32_t value);
std::uint32_t wait_for_change(const std::uint32_t* address, std::uint32_t old);
void sleep(std::uint64_t nanoseconds);
std::uint64_t nanoseconds();
/// Returns the block's storage for the variable that `key` stands for.
void* shared_memory(const void* key, std::size_t bytes);
[[noreturn]] void fail_in_kernel(const char* what);

/// Whether the calling thread of the host is running a kernel's code.
extern __thread bool in_kernel;

/// All stacks and shared memory lie in one range of addresses, which needs no memory model.
extern std::uintptr_t private_memory_begin;
inline constexpr std::size_t private_memory_bytes = std::size_t{256} << 30;

}  // namespace ccl::emulator
