#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>

namespace ccl::inline v1::detail {

inline void futex(const void* word, int operation, std::uint32_t value) {
  (void)::syscall(SYS_futex, word, operation, value, nullptr, nullptr, 0);
}

/// A one-shot event. A waiter may destroy it as soon as it is open, which std::latch does not
/// allow.
class Latch {
 public:
  /// The acquire pairs with the release in `open`, so the opener's earlier writes are visible.
  [[nodiscard]] bool is_open() const { return state_.load(std::memory_order_acquire) == opened; }

  void open() {
    if (state_.exchange(opened, std::memory_order_release) == has_waiters) {
      futex(&state_, FUTEX_WAKE_PRIVATE, INT_MAX);
    }
  }

  void wait() {
    while (!is_open()) {
      std::uint32_t expected = closed;
      // Relaxed: this only asks for a wake-up, and the loop checks the state again.
      state_.compare_exchange_strong(expected, has_waiters, std::memory_order_relaxed);
      futex(&state_, FUTEX_WAIT_PRIVATE, has_waiters);
    }
  }

 private:
  static constexpr std::uint32_t closed = 0;
  static constexpr std::uint32_t has_waiters = 1;
  static constexpr std::uint32_t opened = 2;

  std::atomic<std::uint32_t> state_{closed};
};

}  // namespace ccl::inline v1::detail
