#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>

namespace ccl::inline v1::detail {

/// Opens once. A waiter may destroy it as soon as it is open, which std::latch does not allow.
class Latch {
 public:
  /// Acquire here and release in `open`: what the opener wrote before is then visible.
  [[nodiscard]] bool is_open() const { return state_.load(std::memory_order_acquire) == opened; }

  void open() {
    if (state_.exchange(opened, std::memory_order_release) == awaited) {
      futex(&state_, FUTEX_WAKE_PRIVATE, INT_MAX);
    }
  }

  void wait() {
    while (!is_open()) {
      std::uint32_t expected = shut;
      // Relaxed: it only asks for a wake-up, and the loop looks again.
      state_.compare_exchange_strong(expected, awaited, std::memory_order_relaxed);
      futex(&state_, FUTEX_WAIT_PRIVATE, awaited);
    }
  }

 private:
  static constexpr std::uint32_t shut = 0;
  static constexpr std::uint32_t awaited = 1;
  static constexpr std::uint32_t opened = 2;

  static void futex(const void* word, int operation, std::uint32_t value) {
    (void)::syscall(SYS_futex, word, operation, value, nullptr, nullptr, 0);
  }

  std::atomic<std::uint32_t> state_{shut};
};

}  // namespace ccl::inline v1::detail
