#pragma once

namespace ccl::inline v1::detail {

/// Call this in each turn of a loop that waits for another core.
inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace ccl::inline v1::detail
