#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <span>
#include <vector>

#include "engine.hpp"

namespace ccl::inline v1::detail {

/// How a thread waits when nothing moves: it spins, then offers its core to others, then sleeps.
class Backoff {
 public:
  /// `crowded` means that the peer may need this very core.
  explicit Backoff(bool crowded) : crowded_{crowded} {}

  void reset() { idle_turns_ = 0; }

  /// Returns false once it is time to sleep.
  bool stay_awake() {
    const unsigned spins = crowded_ ? 0 : spin_turns;
    if (++idle_turns_ <= spins) {
      relax();
      return true;
    }
    const auto now = Clock::now();
    if (idle_turns_ == spins + 1) {
      sleep_after_ = now + (crowded_ ? crowded_yielding : yielding);
      nap_ = shortest_nap;
    }
    if (now >= sleep_after_) return false;
    ::sched_yield();
    return true;
  }

  /// Naps are bounded, since a link need not wake its rank, and grow to keep a long wait cheap.
  std::chrono::nanoseconds next_nap() {
    return std::exchange(nap_, std::min<std::chrono::nanoseconds>(2 * nap_, longest_nap));
  }

 private:
  static constexpr unsigned spin_turns = 512;
  static constexpr std::chrono::microseconds yielding{1000};
  static constexpr std::chrono::microseconds crowded_yielding{200};
  static constexpr std::chrono::microseconds shortest_nap{500};
  static constexpr std::chrono::milliseconds longest_nap{50};

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  bool crowded_;
  unsigned idle_turns_ = 0;
  Clock::time_point sleep_after_;
  std::chrono::nanoseconds nap_{};
};

/// Drives engines on the calling thread.
class Driver {
 public:
  explicit Driver(std::size_t max_waits = 0) { wakeups_.reserve(max_waits); }

  /// Returns when none of them has work left. `refill` may give them more at any turn.
  template <class Refill>
  void drive(std::span<HostEngine* const> engines, bool crowded, const Refill& refill) {
    Backoff backoff{crowded};
    while (true) {
      refill();
      const bool moved = advance(engines);
      if (!busy(engines)) return;
      if (moved || (!backoff.stay_awake() && sleep(engines, backoff.next_nap()))) backoff.reset();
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

  /// Returns true if the last look found work, and there was no sleep.
  [[gnu::noinline]] bool sleep(std::span<HostEngine* const> engines, std::chrono::nanoseconds nap) {
    wakeups_.clear();
    for (HostEngine* engine : engines) engine->arm(wakeups_);
    const bool moved = advance(engines);
    if (!moved) {
      for (HostEngine* engine : engines) engine->inspect();
      sleep_on(wakeups_, nap);
    }
    for (HostEngine* engine : engines) engine->disarm();
    return moved;
  }

  std::vector<pollfd> wakeups_;
};

}  // namespace ccl::inline v1::detail
