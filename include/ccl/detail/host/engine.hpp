#pragma once

#include "../tuning/chooser.hpp"
#include "operation.hpp"

namespace ccl::inline v1::detail {

/// An engine's sends and receives. It is an interface so that a program which makes none does not
/// contain their code.
class AnyTransfers {
 public:
  AnyTransfers() = default;
  AnyTransfers(const AnyTransfers&) = delete;
  AnyTransfers& operator=(const AnyTransfers&) = delete;
  virtual ~AnyTransfers() = default;

  /// `HostEngine` documents these.
  virtual void enqueue(HostCall& task) = 0;
  virtual bool advance() = 0;
  virtual void list_blockers(std::vector<Blocker>& out) const = 0;
  virtual void inspect(Clock::time_point now) = 0;
  virtual void withdraw(HostCall& task) = 0;
  /// Returns a peer that a transfer needs, or -1 if there are only receives from any source.
  [[nodiscard]] virtual int awaited() const = 0;

  /// This is exact after `advance`.
  bool busy = false;
};

/// Runs a communicator's host calls. The collectives run in order, and hold up no transfer. Only
/// one thread may use the engine at a time.
class HostEngine {
 public:
  HostEngine(Membership& membership, const Routing& routing, LinkKinds link_kinds,
             HostNetwork& network, CallTracker& tracker)
      : membership_{membership},
        control_{membership.control},
        tracker_{tracker},
        chooser_{{routing.topology,
                  host_costs(routing.topology, link_kinds, membership.config.host_chunk_size,
                             count_cpus(membership.peer_infos)),
                  membership.config}},
        workers_{membership, is_all_in_memory(routing.topology, link_kinds)},
        links_{control_.rank(),
               control_.size(),
               transfer_link_ids + routing.plan.trees(),
               transfer_link_ids,
               {.largest_payload = std::max<std::size_t>(chooser_.model().largest_chunk(),
                                                         largest_element(membership.config)),
                .internal = {.preferred_buffer_bytes =
                                 preferred_link_bytes(routing.topology, membership.config),
                             .workers = &workers_.pool(),
                             .swap_buffers =
                                 swap_buffers_in_link(routing.topology, membership.config)}},
               is_all_in_memory(routing.topology, link_kinds),
               routing,
               network},
        completed_{routing.plan.first_count} {
    for (int channel = 0; channel < routing.plan.trees(); ++channel) {
      positions_.push_back(routing.plan.position(control_.rank(), channel));
    }
    armed_.reserve(max_waits());
    blockers_.reserve(max_waits());
    if (membership.monitor.timeline() != nullptr) tracker.traced = &membership.monitor;
  }

  /// A reduced element must fit in one message.
  static std::size_t largest_element(const Config& config) {
    return min(static_cast<std::size_t>(config.host_chunk_size.value_or(INT_MAX)),
               largest_reducible_element);
  }

  /// Returns the most links and doorbells that a collective usually waits for. Room for them is
  /// reserved, so that a call does not allocate just because it is the first to sleep.
  [[nodiscard]] std::size_t max_waits() const {
    return positions_.size() + min<std::size_t>(static_cast<std::size_t>(control_.size()), 64);
  }

  [[nodiscard]] LazyDoorbell& doorbell() const { return control_.doorbell(); }
  [[nodiscard]] const CostModel& model() const { return chooser_.model(); }
  [[nodiscard]] std::uint32_t completed_calls() const {
    return completed_.load(std::memory_order_relaxed);
  }
  /// Any thread may call this.
  [[nodiscard]] bool has_failed_call() const {
    return tracker_.has_failed_call.load(std::memory_order_relaxed);
  }

  [[nodiscard]] Membership& membership() const { return membership_; }
  [[nodiscard]] CallTracker& tracker() const { return tracker_; }
  [[nodiscard]] CallWorkers& workers() { return workers_; }
  [[nodiscard]] LinkTable& links() { return links_; }

  /// The caller sets this before its first transfer. It needs no turn to read it.
  [[nodiscard]] std::unique_ptr<AnyTransfers>& transfers() { return transfers_; }

  [[nodiscard]] bool busy() const { return !collectives_.empty() || has_transfers(); }

  /// A transfer may be done on return.
  void enqueue(HostCall& task) {
    tracker_.changed = true;
    task.call.is_transfer() ? transfers_->enqueue(task) : collectives_.push(task);
  }

  /// Cancels a receive, unless it has found its message.
  void withdraw(HostCall& task) { transfers_->withdraw(task); }

  /// Does a bounded amount of work, and returns whether anything moved.
  bool advance() {
    const bool moved = !collectives_.empty() && advance_collectives();
    return (has_transfers() && transfers_->advance()) || moved;
  }

  bool advance_collectives() {
    bool moved = false;
    while (!collectives_.empty()) {
      if (!started_ && !control_.health().failed()) start(collectives_.front());
      workers_.engage_for(collectives_.front());
      moved = (started_ && operation_.advance()) || moved;
      if (operation_.halted()) on_halt();
      if (started_ && !operation_.halted() && operation_.done()) {
        // Relaxed: other threads read it only when the process exits.
        completed_.store(completed_calls() + 1, std::memory_order_relaxed);
        tracker_.finish(collectives_.pop());
      } else if (control_.health().failed()) {
        tracker_.fail(collectives_.pop(), control_.health().failure());
      } else {
        break;
      }
      started_ = false;
      moved = true;
    }
    if (moved) stalls_.note_progress(timer_);
    return moved;
  }

  /// Tells the monitor whom the engine waits for, and returns whether there is anyone. A transfer
  /// may be pending for long on purpose, so it counts only while the program waits.
  bool note_wait(bool is_waiter, Clock::time_point now) {
    int peer = started_ ? operation_.awaited() : Monitor::nobody;
    if (!started_ && is_waiter && has_transfers()) peer = transfers_->awaited();
    if (peer != Monitor::nobody) membership_.monitor.wait_for(peer, is_waiter, now);
    return peer != Monitor::nobody;
  }

  /// Returns whether each call goes to the log or to the trace.
  [[nodiscard]] bool records_calls() const { return records_calls_; }

  /// Prepares the links for a sleep, and lists the descriptors that end the sleep.
  void arm(std::vector<pollfd>& wakeups) {
    armed_.clear();
    if (started_) operation_.list_blockers(armed_);
    if (has_transfers()) transfers_->list_blockers(armed_);
    for (const Blocker& blocker : armed_) {
      const Wakeup wakeup = blocker.link->arm(blocker.need);
      if (wakeup.descriptor >= 0) wakeups.push_back({wakeup.descriptor, wakeup.events, 0});
    }
    wakeups.push_back(doorbell().as_pollfd());
  }

  void disarm() {
    for (const Blocker& blocker : armed_) blocker.link->disarm();
    doorbell().clear();
  }

  /// Fails a call that waits for ranks that have left, and reports long waits to the diagnosis.
  /// Call this when `advance` has found nothing to do.
  void inspect() {
    const auto now = Clock::now();
    if (has_transfers()) transfers_->inspect(now);
    if (!started_) return;
    check_departure();
    if (now - timer_.update(now) >= Diagnosis::stall_threshold) report();
  }

 private:
  static_assert(Link::window >= schedule_window);
  /// Transfers have a link for each direction, so that a receive never waits for a send to drain.
  static constexpr int transfer_link_ids = 2;

  [[nodiscard]] bool has_transfers() const { return transfers_ && transfers_->busy; }

  void start(HostCall& task) {
    Call& call = task.call;
    call.signature.number(completed_calls() + 1);
    membership_.diagnosis.journals().host.record(call.signature, true, -1, false, call.where);
    if (!operation_.start_cached(call, task.reducer)) {
      operation_.start(call, task.reducer, chooser_.choose(call), positions_, links_,
                       transfer_link_ids);
    }
    if (records_calls_) trace(task);
    started_ = timer_.moved = true;
  }

  [[gnu::cold]] void trace(HostCall& task) const {
    if (membership_.log.enabled(LogLevel::trace))
      membership_.log.trace("host {}", describe(task.call, operation_.algorithm()));
    if (has_status && tracker_.traced != nullptr) {
      task.slice = membership_.monitor.timeline()->begin_call(
          task.call, algorithm_name(operation_.algorithm()));
    }
  }

  /// After a mismatch, the queue waits until the diagnosis fails the communicator.
  [[gnu::cold]] void on_halt() {
    if (operation_.error()) control_.fail(own_failure(control_.rank(), *operation_.error()));
    if (const std::optional<CallMismatch> found = operation_.take_mismatch()) {
      CallRecord own = record_of(collectives_.front().call);
      own.call = found->own;
      membership_.diagnosis.report_mismatch(std::move(own), found->peer, found->other);
    }
  }

  void check_departure() {
    const Call& call = collectives_.front().call;
    const auto departure = control_.health().departures().host;
    if (departure && comes_before(departure->last_call, call.signature.sequence)) {
      control_.fail(departure_error(control_.rank(), record_of(call), departure->rank));
    }
  }

  [[gnu::cold]] void report() {
    blockers_.clear();
    operation_.list_blockers(blockers_);
    if (blockers_.empty()) return;
    const Call& call = collectives_.front().call;
    stalls_.report(timer_, {Activity::host, call.signature, true}, blockers_.front().peer,
                   call.where);
  }

  Membership& membership_;
  ControlPlane& control_;
  CallTracker& tracker_;
  /// This outlives the links, which report to it.
  std::unique_ptr<AnyTransfers> transfers_;

  std::vector<Position> positions_;
  Chooser chooser_;
  CallWorkers workers_;
  LinkTable links_;
  std::atomic<std::uint32_t> completed_;
  CallQueue collectives_;
  /// Whether `operation_` is running the first collective.
  bool started_ = false;
  bool records_calls_ =
      membership_.log.enabled(LogLevel::trace) || membership_.monitor.timeline() != nullptr;
  HostOperation operation_{workers_.pool()};
  StallTimer timer_;
  StallReporter stalls_{membership_.diagnosis, WaitKind::host_collective};
  std::vector<Blocker> armed_;
  std::vector<Blocker> blockers_;
};

}  // namespace ccl::inline v1::detail
