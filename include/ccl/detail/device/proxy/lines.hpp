#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace ccl::inline v1::detail {

// The CPU's side of the LL lines that kernels write and poll: each 8 bytes hold 4 of data and a
// flag.

inline constexpr std::size_t line_bytes = 16;

/// Returns false if the line has not arrived. Acquire: a simple payload is written before its
/// header.
inline bool read_line(std::byte* lines, std::size_t index, std::uint32_t flag,
                      std::uint64_t& word) {
  auto* const halves = reinterpret_cast<std::uint64_t*>(lines + index * line_bytes);
  const std::uint64_t low = std::atomic_ref{halves[0]}.load(std::memory_order_acquire);
  const std::uint64_t high = std::atomic_ref{halves[1]}.load(std::memory_order_acquire);
  word = (low & 0xffffffffU) | high << 32;
  return low >> 32 == flag && high >> 32 == flag;
}

/// Release: a kernel that sees a header must see its simple payload.
inline void write_line(std::byte* lines, std::size_t index, std::uint32_t flag,
                       std::uint64_t word) {
  auto* const halves = reinterpret_cast<std::uint64_t*>(lines + index * line_bytes);
  const std::uint64_t mark = std::uint64_t{flag} << 32;
  std::atomic_ref{halves[0]}.store((word & 0xffffffffU) | mark, std::memory_order_release);
  std::atomic_ref{halves[1]}.store(word >> 32 | mark, std::memory_order_release);
}

/// Stores to mapped device memory wait in write-combining buffers, which a release does not flush.
inline void drain_write_buffers() {
#if defined(__x86_64__)
  asm volatile("sfence" ::: "memory");
#elif defined(__aarch64__)
  asm volatile("dsb st" ::: "memory");
#else
  __sync_synchronize();
#endif
}

}  // namespace ccl::inline v1::detail
