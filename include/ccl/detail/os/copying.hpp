#pragma once

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "../util/host_device.hpp"

namespace ccl::inline v1::detail {

inline constexpr std::size_t cache_line = 64;

/// The C library moves long runs with an instruction that is 17 times slower on some AMD cores if
/// the target lies just past the source within a page, as consecutive allocations do. Short runs
/// avoid it.
inline void copy_cached(std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr std::size_t short_run = 2048;
  const std::uintptr_t lead =
      (reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from)) % 4096;
  // The barrier keeps a compiler from putting the instruction back.
  for (std::size_t run = short_run; bytes > short_run && lead != 0 && lead < cache_line;
       bytes -= run) {
    asm("" : "+r"(run));
    std::memcpy(std::exchange(to, to + run), std::exchange(from, from + run), run);
  }
  std::memcpy(to, from, bytes);
}

#if defined(__x86_64__)
template <bool Streaming>
[[gnu::always_inline]] inline void copy_quarter_line(std::byte* to, const std::byte* from) {
  using Quarter = long long __attribute__((vector_size(16), may_alias));
  auto* const target = reinterpret_cast<Quarter*>(to);
  Quarter quarter;
  std::memcpy(&quarter, from, sizeof quarter);
  if constexpr (Streaming) {
    asm volatile("movntdq %1, %0" : "=m"(*target) : "x"(quarter));
  } else {
    asm volatile("movdqa %1, %0" : "=m"(*target) : "x"(quarter));
  }
}

/// `to` is the start of a line. Written out, since nvcc and GCC share no pragma to unroll.
template <bool Streaming>
[[gnu::always_inline]] inline void copy_line(std::byte* to, const std::byte* from) {
  copy_quarter_line<Streaming>(to, from);
  copy_quarter_line<Streaming>(to + 16, from + 16);
  copy_quarter_line<Streaming>(to + 32, from + 32);
  copy_quarter_line<Streaming>(to + 48, from + 48);
}
#endif

/// Copies four stretches side by side, since a core fetches only so far ahead in each. `Streaming`
/// writes past the caches, where the CPU can, which spares fetching what is overwritten.
template <bool Streaming>
void copy_abreast(std::byte* to, const std::byte* from, std::size_t bytes) {
#if defined(__x86_64__)
  constexpr std::size_t stretches = 4;
  const std::size_t head = min(-reinterpret_cast<std::uintptr_t>(to) % cache_line, bytes);
  const std::size_t stretch = (bytes - head) / (stretches * cache_line) * cache_line;
  std::memcpy(to, from, head);
  for (std::size_t line = head; line < head + stretch; line += cache_line) {
    for (std::size_t at = line; at < head + stretches * stretch; at += stretch)
      copy_line<Streaming>(to + at, from + at);
  }
  std::size_t done = head + stretches * stretch;
  for (; bytes - done >= cache_line; done += cache_line)
    copy_line<Streaming>(to + done, from + done);
  std::memcpy(to + done, from + done, bytes - done);
  // No later store, a releasing one included, is ordered after streaming ones without it.
  if constexpr (Streaming) asm volatile("sfence" ::: "memory");
#else
  copy_cached(to, from, bytes);
#endif
}

inline void copy_streaming(std::byte* to, const std::byte* from, std::size_t bytes) {
  copy_abreast<true>(to, from, bytes);
}

/// From or to memory that is in no cache of this core.
inline void copy_distant(std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr std::size_t min_abreast = 16 << 10;
  if (bytes < min_abreast) return copy_cached(to, from, bytes);
  copy_abreast<false>(to, from, bytes);
}

/// Asks for lines that this core will soon write.
inline void prefetch_for_writing(const void* lines, std::size_t bytes) {
  for (std::size_t offset = 0; offset < bytes; offset += cache_line) {
    const std::byte* const line = static_cast<const std::byte*>(lines) + offset;
#if defined(__x86_64__)
    asm volatile("prefetchw (%0)" : : "r"(line));
#else
    __builtin_prefetch(line, 1);
#endif
  }
}

/// Moves lines just written to the shared cache, where another core finds them sooner. CPUs that
/// lack the instruction take it for a no-op.
inline void hand_over([[maybe_unused]] const void* lines, [[maybe_unused]] std::size_t bytes) {
#if defined(__x86_64__)
  for (std::size_t offset = 0; offset < bytes; offset += cache_line)
    asm volatile("cldemote (%0)" : : "r"(static_cast<const std::byte*>(lines) + offset) : "memory");
#endif
}

/// What a job can count on of the largest cache, or a guess.
inline std::uint64_t cache_bytes() {
#if defined(_SC_LEVEL3_CACHE_SIZE)
  // A larger one serves so many cores that a few ranks were seen to get only this much of it.
  constexpr long largest_share = 96 << 20;
  if (const long bytes = ::sysconf(_SC_LEVEL3_CACHE_SIZE); bytes > 0)
    return static_cast<std::uint64_t>(min(bytes, largest_share));
#endif
  return 32 << 20;
}

}  // namespace ccl::inline v1::detail
