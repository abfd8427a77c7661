#pragma once

#include "engine.hpp"

namespace ccl::inline v1::detail {

/// Makes an idle thread spin, then yield its core, and then sleep.
class Backoff {
 public:
  /// `oversubscribed` means that a peer may need this very core, so the thread must not spin.
  explicit Backoff(bool oversubscribed) : oversubscribed_{oversubscribed} {}

  void reset() { idle_turns_ = 0; }

  /// Returns false once it is time to sleep.
  bool spin_or_yield() {
    const unsigned spins = oversubscribed_ ? 0 : spin_turns;
    if (++idle_turns_ <= spins) {
      cpu_relax();
      return true;
    }
    const auto now = Clock::now();
    if (idle_turns_ == spins + 1) {
      sleep_after_ = now + (oversubscribed_ ? oversubscribed_yield_time : yield_time);
      sleep_ = min_sleep;
    }
    if (now >= sleep_after_) return false;
    ::sched_yield();
    return true;
  }

  /// Sleeps are bounded, since a link need not wake its rank. They grow to keep a long wait cheap.
  std::chrono::nanoseconds next_sleep() {
    return std::exchange(sleep_, std::min<std::chrono::nanoseconds>(2 * sleep_, max_sleep));
  }

 private:
  static constexpr unsigned spin_turns = 512;
  static constexpr std::chrono::microseconds yield_time{1000};
  static constexpr std::chrono::microseconds oversubscribed_yield_time{200};
  static constexpr std::chrono::microseconds min_sleep{500};
  static constexpr std::chrono::milliseconds max_sleep{50};

  static void cpu_relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  bool oversubscribed_;
  unsigned idle_turns_ = 0;
  Clock::time_point sleep_after_;
  std::chrono::nanoseconds sleep_{};
};

/// Drives engines on the calling thread.
class Driver {
 public:
  explicit Driver(std::size_t max_waits = 0) { wakeups_.reserve(max_waits); }

  /// Returns when no engine has work left. `refill` is called at every turn, and may add jobs.
  template <class Refill>
  void drive(std::span<HostEngine* const> engines, bool oversubscribed, const Refill& refill) {
    Backoff backoff{oversubscribed};
    while (true) {
      refill();
      const bool moved = advance(engines);
      if (!busy(engines)) return;
      if (moved || (!backoff.spin_or_yield() && sleep(engines, backoff.next_sleep())))
        backoff.reset();
    }
  }

 private:
  static bool advance(std::span<HostEngine* const> engines) {
    bool moved = false;
    for (HostEngine* engine : engines) moved = engine->advance() || moved;
    return moved;
  }

  static bool busy(std::span<HostEngine* const> engines) {
    bool any = false;
    for (const HostEngine* engine : engines) any = any || engine->busy();
    return any;
  }

  /// Polls once more and then sleeps. Returns true if that poll found work, so it did not sleep.
  [[gnu::noinline]] bool sleep(std::span<HostEngine* const> engines,
                               std::chrono::nanoseconds duration) {
    wakeups_.clear();
    for (HostEngine* engine : engines) engine->arm(wakeups_);
    const bool moved = advance(engines);
    if (!moved) {
      for (HostEngine* engine : engines) engine->inspect();
      sleep_on(wakeups_, duration);
    }
    for (HostEngine* engine : engines) engine->disarm();
    return moved;
  }

  std::vector<pollfd> wakeups_;
};

}  // namespace ccl::inline v1::detail
