#pragma once

#include "background_engines.hpp"

namespace ccl::inline v1::detail {

/// Has a thread's idle time counted as a wait of the first of its engines that waits for a peer.
class WaitScope {
 public:
  WaitScope(std::span<SharedEngine* const> engines, bool is_waiter)
      : engines_{engines}, is_waiter_{is_waiter} {}
  WaitScope(const WaitScope&) = delete;
  WaitScope& operator=(const WaitScope&) = delete;
  ~WaitScope() { end(); }

  /// Call this before the thread gives up its core. Shorter waits are not worth reading the clock.
  void note(Clock::time_point now) {
    if (!has_status || (waiting_ != nullptr && waiting_->note_wait(is_waiter_, now))) return;
    end();
    for (SharedEngine* engine : engines_) {
      if (waiting_ == nullptr && engine->note_wait(is_waiter_, now)) waiting_ = engine;
    }
  }

  void end() {
    if (has_status && waiting_ != nullptr) std::exchange(waiting_, nullptr)->end_wait();
  }

 private:
  std::span<SharedEngine* const> engines_;
  bool is_waiter_;
  SharedEngine* waiting_ = nullptr;
};

/// Makes an idle thread spin, then yield its core, and then sleep.
class Backoff {
 public:
  /// `oversubscribed` means that a peer may need this very core, so the thread must not spin.
  explicit Backoff(bool oversubscribed) : oversubscribed_{oversubscribed} {}

  void reset() { idle_turns_ = 0; }

  /// Returns whether the thread has once been idle for longer than it takes to wake another.
  [[nodiscard]] bool has_waited_long() const { return has_waited_long_; }

  /// Returns false once it is time to sleep.
  bool spin_or_yield(WaitScope& wait) {
    const unsigned spins = oversubscribed_ ? 0 : spin_turns;
    if (++idle_turns_ <= spins) {
      cpu_relax();
      return true;
    }
    const auto now = Clock::now();
    if (idle_turns_ == spins + 1) {
      yielding_since_ = now;
      sleep_ = min_sleep;
    }
    if (now - yielding_since_ >= wake_time) has_waited_long_ = true;
    const bool must_sleep =
        now - yielding_since_ >= (oversubscribed_ ? oversubscribed_yield_time : yield_time);
    if (must_sleep || idle_turns_ == spins + 1) wait.note(now);
    if (must_sleep) return false;
    ::sched_yield();
    return true;
  }

  /// Sleeps are bounded, since a link need not wake its rank. They grow to keep a long wait cheap.
  std::chrono::nanoseconds next_sleep() {
    return std::exchange(sleep_, std::min<std::chrono::nanoseconds>(2 * sleep_, max_sleep));
  }

 private:
  static constexpr unsigned spin_turns = 512;
  static constexpr std::chrono::microseconds wake_time{20};
  static constexpr std::chrono::microseconds yield_time{1000};
  static constexpr std::chrono::microseconds oversubscribed_yield_time{200};
  static constexpr std::chrono::microseconds min_sleep{500};
  static constexpr std::chrono::milliseconds max_sleep{50};

  bool oversubscribed_;
  unsigned idle_turns_ = 0;
  bool has_waited_long_ = false;
  Clock::time_point yielding_since_;
  std::chrono::nanoseconds sleep_{};
};

/// Drives engines on the calling thread.
struct Driver {
  /// Returns true once `done()` does, or false at the deadline.
  bool drive(const Function<bool()>& done,
             Clock::time_point deadline = Clock::time_point::max()) const {
    Backoff backoff{oversubscribed};
    WaitScope wait{engines, is_waiter};
    bool may_hand_over = is_waiter;
    while (true) {
      if (backoff.has_waited_long() && std::exchange(may_hand_over, false))
        BackgroundEngines::get().hand_over(engines);
      bool moved = false;
      for (SharedEngine* engine : engines) moved = engine->advance(is_waiter) || moved;
      if (done()) return true;
      std::chrono::nanoseconds left = std::chrono::nanoseconds::max();
      if (deadline != Clock::time_point::max()) left = deadline - Clock::now();
      if (left.count() <= 0) {
        // Only a sleep looks for faults, and a series of short waits might never come to one.
        sleep({}, [] { return true; });
        return done();
      }
      if (moved ||
          (!backoff.spin_or_yield(wait) && sleep(std::min(backoff.next_sleep(), left), done))) {
        backoff.reset();
        wait.end();
      }
    }
  }

  /// Polls once more and then sleeps. Returns true if there was work, so it did not sleep.
  [[gnu::noinline]] bool sleep(std::chrono::nanoseconds duration,
                               const Function<bool()>& done) const {
    std::vector<pollfd> wakeups;
    engines.front()->swap_wakeups(wakeups);
    bool moved = false;
    for (SharedEngine* engine : engines) moved = engine->arm(wakeups) || moved;
    // Another thread that ends the calls from here on also ends the sleep.
    if (!moved && !done()) sleep_on(wakeups, duration);
    for (SharedEngine* engine : engines) engine->disarm(wakeups);
    wakeups.clear();
    engines.front()->swap_wakeups(wakeups);
    return moved;
  }

  std::span<SharedEngine* const> engines;
  bool oversubscribed;
  /// This is false on the progress thread.
  bool is_waiter = true;
};

}  // namespace ccl::inline v1::detail
