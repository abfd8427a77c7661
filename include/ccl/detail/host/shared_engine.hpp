#pragma once

#include <condition_variable>

#include "engine.hpp"
#include "ticket_lock.hpp"

namespace ccl::inline v1::detail {

/// What the progress thread is asked to do.
enum class ProgressState : std::uint8_t {
  /// It sleeps until it is woken.
  parked,
  /// It looks now and then whether the callers have left calls behind.
  watching,
  driving,
  stopping,
};

/// Lets threads take turns at an engine: the one that makes calls, those that wait for requests,
/// and the progress thread. Nobody sleeps during a turn, so a caller never has to wake a thread in
/// order to get one. Until the first asynchronous call there is only one thread, and no lock.
class SharedEngine {
 public:
  /// Gives its thread the engine for as long as it lives.
  class Turn {
   public:
    [[gnu::always_inline]] explicit Turn(SharedEngine& shared) : shared_{shared} {
      if (shared.is_shared_) shared.lock_.lock();
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    [[gnu::always_inline]] ~Turn() {
      if (!shared_.is_shared_) return;
      if (std::exchange(shared_.tracker_.changed, false) &&
          (shared_.has_sleeper_to_wake_ || shared_.tracker_.due_callbacks != 0))
        shared_.wake_others();
      shared_.lock_.unlock();
    }

   private:
    SharedEngine& shared_;
  };

  SharedEngine(Membership& membership, const Routing& routing, LinkKinds link_kinds,
               HostNetwork& network)
      : engine_{std::in_place, membership, routing, link_kinds, network, tracker_} {
    wakeups_.reserve(engine_->max_waits());
  }
  SharedEngine(const SharedEngine&) = delete;
  SharedEngine& operator=(const SharedEngine&) = delete;

  /// Most of the engine's members need a turn.
  [[nodiscard]] HostEngine& engine() { return *engine_; }

  /// Call this during a turn. Once it is true all calls are done, and the engine may be gone.
  [[nodiscard]] bool has_stopped() const { return state_ == ProgressState::stopping; }

  /// Takes a turn to advance the engine, and returns whether anything moved. `is_waiter` is false
  /// for a thread that may not come back, such as one that tests a request.
  bool advance(bool is_waiter) {
    const Turn turn{*this};
    if (has_stopped()) return false;
    if (is_waiter && is_shared_) note_waiter();
    return engine_->advance();
  }

  /// Takes a turn for `HostEngine::note_wait`. If it returns true, `end_wait` must follow.
  bool note_wait(bool is_waiter, Clock::time_point now) {
    const Turn turn{*this};
    return !has_stopped() && engine_->note_wait(is_waiter, now);
  }

  void end_wait() {
    const Turn turn{*this};
    if (engine_) engine_->membership().monitor.end_wait();
  }

  /// A waiter calls this when it stops waiting.
  void leave() {
    if (!is_shared_) return;
    const Turn turn{*this};
    leave_in_turn();
  }

  /// Makes sure that the calls in the background go on without this thread.
  void leave_in_turn() {
    if (tracker_.background_calls == 0 || state_ >= ProgressState::driving) return;
    if (state_ == ProgressState::parked || tracker_.urgent_calls != 0)
      set_state(tracker_.urgent_calls != 0 ? ProgressState::driving : ProgressState::watching);
  }

  /// Wakes the progress thread, if the latest call in the background is this thread's.
  void hand_over() {
    if (starter_.load(std::memory_order_relaxed) != ::pthread_self()) return;
    const Turn turn{*this};
    starter_.store({}, std::memory_order_relaxed);
    if (tracker_.background_calls != 0 && state_ < ProgressState::driving)
      set_state(ProgressState::driving);
  }

  /// Lends out a list for the descriptors of a sleep, so that a sleep does not allocate.
  void swap_wakeups(std::vector<pollfd>& list) {
    const Turn turn{*this};
    wakeups_.swap(list);
  }

  /// Prepares for a sleep on `wakeups`, and polls once more. Returns whether that found work.
  /// `disarm` must follow in either case.
  [[gnu::noinline]] bool arm(std::vector<pollfd>& wakeups) {
    const Turn turn{*this};
    if (sleepers_++ == 0 && engine_) engine_->doorbell().open();
    if (has_stopped()) return true;
    if (std::exchange(armed_for_, &wakeups) != nullptr) engine_->disarm();
    engine_->arm(wakeups);
    has_sleeper_to_wake_ = true;
    if (engine_->advance()) return true;
    engine_->inspect();
    return false;
  }

  /// Of several threads that sleep at once, only the last may undo what ends the others' sleep.
  [[gnu::noinline]] void disarm(const std::vector<pollfd>& wakeups) {
    const Turn turn{*this};
    has_sleeper_to_wake_ = --sleepers_ != 0;
    if (sleepers_ == 0 && engine_) engine_->doorbell().close();
    if (armed_for_ != &wakeups) return;
    armed_for_ = nullptr;
    engine_->disarm();
  }

  /// This belongs to `BackgroundEngines`.
  SharedEngine* next = nullptr;

 private:
  /// It adds the calls' side and the progress thread, which need a `Driver`.
  friend class HostExecutor;

  /// The progress thread makes way for a waiter, who reacts sooner.
  void note_waiter() {
    has_had_waiter_ = true;
    pause_thread();
  }

  /// Has the progress thread stop driving until its next tick.
  void pause_thread() {
    if (state_ != ProgressState::driving) return;
    state_ = ProgressState::watching;
    tracker_.changed = true;
  }

  [[gnu::noinline]] void set_state(ProgressState state) {
    state_ = state;
    wake_thread();
  }

  void wake_thread() {
    {
      const std::lock_guard lock{wakeup_mutex_};
      is_woken_ = true;
    }
    wakeup_.notify_one();
  }

  [[gnu::noinline]] void wake_others() {
    if (std::exchange(has_sleeper_to_wake_, false) && engine_) engine_->doorbell().ring();
    if (tracker_.due_callbacks != 0) wake_thread();
  }

  /// The caller sets this before any other thread knows of the engine.
  bool is_shared_ = false;
  TicketLock lock_;
  /// The thread that has started the latest call in the background. It is relaxed, since it only
  /// says whether to take a turn.
  std::atomic<pthread_t> starter_{};

  // These need a turn.
  ProgressState state_ = ProgressState::parked;
  /// Whether a waiter has taken a turn since the progress thread last looked.
  bool has_had_waiter_ = false;
  bool has_sleeper_to_wake_ = false;
  int sleepers_ = 0;
  /// The sleep for which the links are armed, if any.
  const void* armed_for_ = nullptr;
  CallTracker tracker_;
  std::optional<HostEngine> engine_;
  std::vector<pollfd> wakeups_;

  /// The progress thread sleeps on this while it does not drive.
  std::mutex wakeup_mutex_;
  std::condition_variable wakeup_;
  bool is_woken_ = false;
};

}  // namespace ccl::inline v1::detail
