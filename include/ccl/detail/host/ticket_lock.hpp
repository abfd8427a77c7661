#pragma once

#include <sched.h>

#include <atomic>

#include "../os/spinning.hpp"

namespace ccl::inline v1::detail {

/// A lock that is held only briefly. It takes one atomic instruction where a mutex takes two, and
/// is fair, so a thread that takes it in a loop cannot keep another out.
class TicketLock {
 public:
  // `serving_` is acquired and released like any lock. `next_` only hands out numbers.

  [[gnu::always_inline]] void lock() {
    const unsigned ticket = next_.fetch_add(1, std::memory_order_relaxed);
    if (serving_.load(std::memory_order_acquire) != ticket) await(ticket);
  }

  [[nodiscard]] bool is_locked() const {
    return next_.load(std::memory_order_relaxed) != serving_.load(std::memory_order_relaxed);
  }

  [[gnu::always_inline]] void unlock() {
    serving_.store(serving_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }

 private:
  /// The holder may need this very core.
  [[gnu::cold, gnu::noinline]] void await(unsigned ticket) const {
    constexpr unsigned spin_turns = 32;
    for (unsigned turn = 0; serving_.load(std::memory_order_acquire) != ticket; ++turn)
      turn < spin_turns ? cpu_relax() : void(::sched_yield());
  }

  std::atomic<unsigned> next_{0};
  std::atomic<unsigned> serving_{0};
};

}  // namespace ccl::inline v1::detail
