#pragma once

#include "../../link.hpp"
#include "../membership/membership.hpp"
#include "../reduce/host_reducer.hpp"
#include "queue.hpp"

namespace ccl::inline v1::detail {

/// A function that waits for the end of a call. It outlives the call, and so copies its error.
struct Callback {
  Function<void(const MaybeError&)> run;
  MaybeError error{};
  bool is_due = false;
  Callback* next = nullptr;
};

/// A queued call. Its owner must keep it at the same address until it is done.
struct HostCall {
  // With a constructor, compilers set the members one by one and do not first clear the whole.
  explicit HostCall(const Reducer& own = {}) : reducer{own} {}

  /// Any thread may call this. Acquire: it pairs with `mark_done`, and shows the call's results.
  [[nodiscard]] bool is_done() const { return done.load(std::memory_order_acquire); }
  /// The owner may destroy the call from here on.
  void mark_done() { done.store(true, std::memory_order_release); }

  /// Returns whether a thread is waiting for the call or testing it. This needs a turn.
  [[nodiscard]] bool is_awaited() const {
    return !in_background || has_waiter.load(std::memory_order_relaxed);
  }
  /// Returns whether the program counts on a receive, which it might otherwise still cancel.
  [[nodiscard]] bool is_needed() const { return callback != nullptr || is_awaited(); }

  Call call;
  Reducer reducer;
  HostCall* next = nullptr;
  MaybeError error;
  std::atomic<bool> done{false};
  /// Whether the call has returned to its caller, who need not be waiting for it.
  bool in_background = false;
  /// A request sets this. It is relaxed, since the thread that sets it takes the turn that matters.
  std::atomic<bool> has_waiter{false};
  /// Whether it is worth waking the progress thread for.
  bool is_urgent = false;
  bool withdrawn = false;
  /// The rank whose message a receive or a probe has found.
  int source = -1;
  Callback* callback = nullptr;

  /// The bytes of a transfer that are sent or received, or the size that a probe has found.
  std::uint64_t bytes_done = 0;
  /// A receive is numbered when it is queued. Either end of an offered message has its number.
  std::uint64_t number = 0;
  /// Its slice in the trace, if it has begun and the rank is traced.
  int slice = -1;
};

using CallQueue = IntrusiveQueue<HostCall>;

/// Describes a call, with its file and line, for an error message.
[[gnu::cold]] inline CallRecord record_of(const Call& call, const Signature& signature,
                                          Activity activity, bool numbered) {
  return {activity,  signature,  numbered,
          call.peer, call.sends, call_site_text(call.where.file_name(), call.where.line())};
}

[[gnu::cold]] inline CallRecord record_of(const Call& call) {
  return record_of(call, call.signature, Activity::host, !call.is_transfer());
}

/// What a call is waiting for.
struct Blocker {
  Link* link = nullptr;
  int peer = -1;
  Need need = Need::message;
};

/// Ends an engine's calls, and counts what the threads that drive it need to know of them.
struct CallTracker {
  void finish(HostCall& task) {
    changed = true;
    if (has_status && traced != nullptr) end_slice(task);
    if (task.in_background) {
      --background_calls;
      if (task.is_urgent) finish_urgent(task);
    }
    task.mark_done();
  }

  [[gnu::cold]] void fail(HostCall& task, const MaybeError& error) {
    task.error = error;
    has_failed_call.store(true, std::memory_order_relaxed);
    finish(task);
  }

  [[gnu::noinline]] void finish_urgent(HostCall& task) {
    --urgent_calls;
    task.is_urgent = false;
    Callback* const callback = std::exchange(task.callback, nullptr);
    if (callback == nullptr) return;
    callback->error = task.error;
    callback->is_due = true;
    ++due_callbacks;
  }

  /// A wait belongs to its call, so it ends first.
  [[gnu::cold, gnu::noinline]] void end_slice(HostCall& task) const {
    traced->end_wait();
    const Timeline& timeline = *traced->timeline();
    // A collective that finds the communicator failed never starts.
    if (task.slice < 0) task.slice = timeline.begin_call(task.call, {});
    timeline.end_call(std::exchange(task.slice, -1), task.error);
  }

  /// Null unless the rank is traced.
  Monitor* traced = nullptr;
  /// Whether a call has been queued or has ended, which a sleeping thread must hear of.
  bool changed = false;
  int background_calls = 0;
  int urgent_calls = 0;
  int due_callbacks = 0;
  /// Any thread may read this. It is relaxed, since it guards no data.
  std::atomic<bool> has_failed_call{false};
};

/// Measures how long a queue has made no progress, without reading the clock while it does.
struct StallTimer {
  /// Call this while the engine is idle.
  Clock::time_point update(Clock::time_point now) {
    if (std::exchange(moved, false)) since = now;
    return since;
  }

  bool moved = false;
  Clock::time_point since;
};

/// Tells the diagnosis of the longest wait of one kind. A queue is known by its timer.
class StallReporter {
 public:
  StallReporter(Diagnosis& diagnosis, WaitKind kind) : diagnosis_{diagnosis}, kind_{kind} {}

  void note_progress(StallTimer& queue) {
    queue.moved = true;
    if (reported_ == &queue) clear();
  }

  [[gnu::cold]] void report(const StallTimer& queue, const CallRecord& call, int peer,
                            const std::source_location& where) {
    // A step that needs room at several peers can come to wait for another one without moving.
    const bool same_peer = std::exchange(peer_, peer) == peer;
    if (std::exchange(reported_, &queue) == &queue && same_peer) return;
    diagnosis_.report(kind_, Wait{call, peer, queue.since}, where);
  }

 private:
  [[gnu::cold]] void clear() {
    reported_ = nullptr;
    diagnosis_.report(kind_, {});
  }

  Diagnosis& diagnosis_;
  WaitKind kind_;
  const StallTimer* reported_ = nullptr;
  int peer_ = -1;
};

}  // namespace ccl::inline v1::detail
