#pragma once

#include "driver.hpp"

namespace ccl::inline v1::detail {

/// Runs a communicator's host calls. The caller starts each call, and whoever waits for one drives
/// the engine. The progress thread drives only calls that their callers have left alone for a tick,
/// or that are urgent: so long that waking a thread costs nothing, or awaited by a callback.
///
/// Requests share the executor with the communicator, which they may outlive.
class HostExecutor : public SharedEngine, public std::enable_shared_from_this<HostExecutor> {
 public:
  HostExecutor(Membership& membership, const Routing& routing, LinkKinds link_kinds,
               bool oversubscribed, HostNetwork& network)
      : SharedEngine{membership, routing, link_kinds, network},
        control_{membership.control},
        oversubscribed_{oversubscribed} {}

  [[nodiscard]] bool oversubscribed() const { return oversubscribed_; }

  /// Returns when the task is done.
  void run(HostCall& task) {
    run([&task](HostEngine& engine) { engine.enqueue(task); }, [&task] { return task.is_done(); });
  }

  /// Calls `enqueue(engine)`, and drives the engine on this thread until `done()`.
  template <class Enqueue, class Done>
  void run(const Enqueue& enqueue, const Done& done) {
    {
      const Turn turn{*this};
      enqueue(*engine_);
      if (spin(done)) return;
    }
    drive([&done] { return done(); });
  }

  /// Begins a wait during a turn, and returns true if that was enough. Most short calls end here,
  /// without the cost of further turns.
  template <class Done>
  bool spin(const Done& done) {
    if (done()) return true;
    if (is_shared_) note_waiter();
    for (int turns = oversubscribed_ ? 1 : max_spin_turns; turns > 0; --turns) {
      const bool moved = engine_->advance();
      if (done()) {
        leave_in_turn();
        return true;
      }
      // A step may be long, and another thread may be waiting for its turn.
      if (moved) turns -= max_spin_turns / 4;
      if (!moved) cpu_relax();
    }
    return false;
  }

  /// Call this before a turn in which calls are submitted.
  void share() {
    if (!is_shared_) start_thread();
  }

  /// Starts a call that goes on in the background. Call this during a turn.
  void submit(HostCall& task) {
    const std::uint64_t bytes = max(task.call.read.bytes, task.call.written.bytes);
    task.in_background = true;
    ++tracker_.background_calls;
    if (bytes >= min_urgent_bytes) make_urgent(task);
    // In a burst of short calls, the two threads would otherwise switch once for each call.
    if (bytes <= max_short_bytes && tracker_.urgent_calls == 0) pause_thread();
    has_new_calls_ = true;
    starter_.store(::pthread_self(), std::memory_order_relaxed);
    engine_->enqueue(task);
    if (!task.call.is_transfer() && bytes <= max_started_bytes) engine_->advance_collectives();
    leave_in_turn();
  }

  /// Has the progress thread call `run` when a submitted task is done. Returns false if it is done.
  [[gnu::noinline]] bool call_when_done(HostCall& task,
                                        const Function<void(const MaybeError&)>& run) {
    const Turn turn{*this};
    if (task.is_done()) return false;
    task.callback = new Callback{run};
    callbacks_.push(*task.callback);
    make_urgent(task);
    leave_in_turn();
    return true;
  }

  /// Fails the communicator if calls are still pending, and ends the thread.
  [[gnu::cold]] void stop() {
    if (listed_in_ != nullptr) listed_in_->remove(*this);
    {
      const Turn turn{*this};
      while (engine_->advance()) continue;
      if (engine_->busy()) {
        control_.fail({Errc::aborted,
                       text("rank {} destroyed its communicator in mid-call", control_.rank()),
                       control_.rank()});
        engine_->advance();
      }
      tracker_.changed = true;
      set_state(ProgressState::stopping);
    }
    thread_ = {};
  }

  /// Closes the links, once no thread sleeps on them. Call this after `stop`.
  [[gnu::cold]] void close() {
    for (;; ::sched_yield()) {
      const Turn turn{*this};
      if (sleepers_ == 0) return engine_.reset();
    }
  }

 private:
  static constexpr int max_spin_turns = 64;
  static constexpr std::uint64_t max_short_bytes = 4 << 10;
  /// The caller takes the first steps of a collective of up to this size.
  static constexpr std::uint64_t max_started_bytes = 64 << 10;
  static constexpr std::uint64_t min_urgent_bytes = 1 << 20;
  /// Each tick takes a few microseconds from a caller that computes on the same core.
  static constexpr std::chrono::milliseconds tick{1};
  /// The thread parks after so many ticks without a new call. The next then pays for waking it.
  static constexpr int max_quiet_ticks = 16;

  [[gnu::noinline]] void drive(const Function<bool()>& done) {
    SharedEngine* const self = this;
    Driver{{&self, 1}, oversubscribed_}.drive(done);
    leave();
  }

  void make_urgent(HostCall& task) {
    if (!std::exchange(task.is_urgent, true)) ++tracker_.urgent_calls;
  }

  /// Without a thread the communicator fails, and so does the call as soon as it is advanced.
  [[gnu::cold]] void start_thread() {
    is_shared_ = true;
    listed_in_ = &BackgroundEngines::get();
    listed_in_->add(*this);
    // A callback may destroy the communicator.
    Result<Thread> thread =
        Thread::start("ccl-progress", [self = shared_from_this()] { self->progress_loop(); });
    if (thread) thread_ = std::move(*thread);
    if (!thread) control_.fail(own_failure(control_.rank(), thread.error()));
  }

  void progress_loop() {
    int quiet_ticks = 0;
    for (ProgressState state = ProgressState::parked; state != ProgressState::stopping;) {
      const bool is_woken =
          state == ProgressState::driving || await_wakeup(state == ProgressState::watching);
      // The lock is held by a caller that this thread may just have interrupted.
      if (!is_woken && lock_.is_locked()) continue;
      {
        const Turn turn{*this};
        const bool has_had_waiter = std::exchange(has_had_waiter_, false);
        quiet_ticks = std::exchange(has_new_calls_, false) ? 0 : min(quiet_ticks + 1, INT16_MAX);
        if (state_ == ProgressState::watching && !is_woken) {
          if (tracker_.background_calls == 0 || sleepers_ != 0) {
            if (quiet_ticks >= max_quiet_ticks) state_ = ProgressState::parked;
          } else if (!has_had_waiter) {
            state_ = ProgressState::driving;
          }
        }
        state = state_;
      }
      if (state == ProgressState::driving) state = drive_in_background();
      run_callbacks();
    }
  }

  /// Returns true if the thread was woken, and false if a tick has passed.
  bool await_wakeup(bool ticks) {
    std::unique_lock lock{wakeup_mutex_};
    const auto is_woken = [this] { return is_woken_; };
    ticks ? void(wakeup_.wait_for(lock, tick, is_woken)) : wakeup_.wait(lock, is_woken);
    return std::exchange(is_woken_, false);
  }

  /// Returns the thread's next state, which is to go on driving if it only has callbacks to run.
  ProgressState drive_in_background() {
    ProgressState state{};
    const auto should_pause = [&] {
      const Turn turn{*this};
      if (state_ == ProgressState::driving && tracker_.background_calls == 0)
        state_ = ProgressState::watching;
      state = state_;
      return state != ProgressState::driving || tracker_.due_callbacks != 0;
    };
    SharedEngine* const self = this;
    // This thread never spins, since the caller may be computing on this core.
    Driver{{&self, 1}, true, false}.drive(should_pause);
    return state;
  }

  void run_callbacks() {
    while (const std::unique_ptr<Callback> callback{take_due_callback()})
      callback->run(callback->error);
  }

  Callback* take_due_callback() {
    const Turn turn{*this};
    if (tracker_.due_callbacks == 0) return nullptr;
    --tracker_.due_callbacks;
    return callbacks_.take_if([](const Callback& one) { return one.is_due; });
  }

  ControlPlane& control_;
  bool oversubscribed_;
  BackgroundEngines* listed_in_ = nullptr;
  // These two need a turn.
  bool has_new_calls_ = false;
  OwningQueue<Callback> callbacks_;
  Thread thread_;
};

}  // namespace ccl::inline v1::detail
