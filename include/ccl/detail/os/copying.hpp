#pragma once

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "../base/host_device.hpp"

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

/// Copies to memory past the caches, where the CPU can. That spares fetching what it overwrites.
inline void copy_streaming(std::byte* to, const std::byte* from, std::size_t bytes) {
#if defined(__x86_64__)
  const std::size_t head = smaller(-reinterpret_cast<std::uintptr_t>(to) % cache_line, bytes);
  std::memcpy(to, from, head);
  std::size_t done = head;
  for (; bytes - done >= cache_line; done += cache_line) {
    asm volatile(
        "movdqu (%1), %%xmm0; movdqu 16(%1), %%xmm1; movdqu 32(%1), %%xmm2; movdqu 48(%1), %%xmm3;"
        "movntdq %%xmm0, (%0); movntdq %%xmm1, 16(%0); movntdq %%xmm2, 32(%0); movntdq %%xmm3, "
        "48(%0)"
        :
        : "r"(to + done), "r"(from + done)
        : "xmm0", "xmm1", "xmm2", "xmm3", "memory");
  }
  std::memcpy(to + done, from + done, bytes - done);
  // No later store, a releasing one included, is ordered after these without it.
  asm volatile("sfence" ::: "memory");
#else
  copy_cached(to, from, bytes);
#endif
}

/// Asks for a line that this core will soon write.
inline void prefetch_for_writing(const void* line) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(line));
#else
  __builtin_prefetch(line, 1);
#endif
}

/// Of the largest cache, or a guess.
inline std::uint64_t cache_bytes() {
#if defined(_SC_LEVEL3_CACHE_SIZE)
  if (const long bytes = ::sysconf(_SC_LEVEL3_CACHE_SIZE); bytes > 0)
    return static_cast<std::uint64_t>(bytes);
#endif
  return 32 << 20;
}

}  // namespace ccl::inline v1::detail
