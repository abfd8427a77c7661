#pragma once

#include "../util/has_status.hpp"
#include "timeline.hpp"

// This folder lets an operator look into a running job. The executors tell a Monitor of their
// waits, which it adds up and, with CCL_TRACE_FILE, passes to a Timeline. ClockSync gives the
// ranks' traces one clock. `ccl-status` reaches a rank through its StatusServer, and that rank's
// Survey collects a RankReport from every other over the control plane.
//
// The atomics here are relaxed. They are only shown to the operator, and guard no other data.

namespace ccl::inline v1::detail {

/// How long a rank has waited for each other rank, in a communicator and in all its splits.
struct WaitTotals {
  /// Call this before the first wait.
  [[gnu::cold]] void start(const ControlPlane& control) {
    int job_size = 0;
    for (int rank = 0; rank < control.size(); ++rank)
      job_size = max(job_size, control.attribution().job_rank(rank) + 1);
    by_job_rank = std::vector<std::atomic<Clock::rep>>(static_cast<std::size_t>(job_size) + 1);
    since = Clock::now();
  }

  /// A negative job rank stands for any source, which has the last entry.
  void add(int job_rank, Clock::duration waited) {
    if (by_job_rank.empty()) return;
    (job_rank < 0 ? by_job_rank.back() : item(by_job_rank, job_rank))
        .fetch_add(waited.count(), std::memory_order_relaxed);
  }

  std::vector<std::atomic<Clock::rep>> by_job_rank;
  Clock::time_point since;
};

/// What one communicator of a rank records for the operator.
class Monitor {
 public:
  static constexpr int nobody = -2;

  Monitor(const ControlPlane& control, WaitTotals& totals) : control_{control}, totals_{totals} {}

  /// Returns null unless the rank is traced.
  [[nodiscard]] const Timeline* timeline() const { return has_status ? timeline_.get() : nullptr; }

  /// Call this before the executors start.
  void trace_to(TraceFile& file) { timeline_ = std::make_shared<Timeline>(file, control_); }

  /// Call this for each accepted call. Reading a clock would cost too much, so a count of the
  /// thread's calls tells which of its communicators it has called last.
  void on_call([[maybe_unused]] bool on_device) {
    if constexpr (has_status) {
      static thread_local std::uint64_t calls = 0;
      latest_call_.store((calls += 2) + (on_device ? 1 : 0), std::memory_order_relaxed);
    }
  }

  /// Returns a number that is larger for a later call, and is 0 if there was none.
  [[nodiscard]] std::uint64_t latest_call() const {
    return latest_call_.load(std::memory_order_relaxed);
  }
  [[nodiscard]] Activity latest_activity() const {
    return latest_call() % 2 == 0 ? Activity::host : Activity::device;
  }

  /// Returns the rank that a host call is waiting for, -1 for any source, or `nobody`.
  [[nodiscard]] int awaited() const { return awaited_.load(std::memory_order_relaxed); }
  [[nodiscard]] Clock::time_point awaited_since() const {
    return awaited_since_.load(std::memory_order_relaxed);
  }
  /// Returns whether a thread of the program is in that wait, and not only the progress thread.
  [[nodiscard]] bool has_waiter() const {
    return awaited() != nobody && has_waiter_.load(std::memory_order_relaxed);
  }

  // The functions of this group need a turn at the host engine.

  /// Begins a wait, or counts the time so far of one that goes on.
  void wait_for(int peer, bool is_waiter, Clock::time_point now) {
    has_waiter_.store(is_waiter, std::memory_order_relaxed);
    if (peer == awaited()) return count_until(now);
    end_wait();
    counted_until_ = now;
    awaited_since_.store(now, std::memory_order_relaxed);
    awaited_.store(peer, std::memory_order_relaxed);
    if (timeline_) slice_ = timeline_->begin_wait(peer);
  }

  void end_wait() {
    if (awaited() == nobody) return;
    count_until(Clock::now());
    awaited_.store(nobody, std::memory_order_relaxed);
    if (timeline_) timeline_->file.end(slice_);
  }

  /// The control thread calls this with what the kernels have waited since it last looked.
  [[gnu::cold]] void add_kernel_wait(int peer, std::chrono::nanoseconds waited) {
    totals_.add(control_.attribution().job_rank(peer), waited);
    if (timeline_) timeline_->kernel_waited(peer, waited);
  }

 private:
  void count_until(Clock::time_point now) {
    const int peer = awaited();
    if (now <= counted_until_) return;
    totals_.add(peer < 0 ? peer : control_.attribution().job_rank(peer),
                now - std::exchange(counted_until_, now));
  }

  const ControlPlane& control_;
  WaitTotals& totals_;
  /// A shared_ptr erases the destructor, so an embedded build has none of its code.
  std::shared_ptr<const Timeline> timeline_;
  std::atomic<std::uint64_t> latest_call_{0};
  std::atomic<bool> has_waiter_{false};
  std::atomic<int> awaited_{nobody};
  std::atomic<Clock::time_point> awaited_since_{};
  Clock::time_point counted_until_;
  int slice_ = 0;
};

}  // namespace ccl::inline v1::detail
