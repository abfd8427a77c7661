#pragma once

#include "../membership/membership.hpp"
#include "../tuning/chooser.hpp"
#include "operation.hpp"

namespace ccl::inline v1::detail {

/// A queued call. Its owner must keep it at the same address until it is done.
struct HostCall {
  // With a constructor, compilers set the members one by one and do not first clear the whole.
  explicit HostCall(const Reducer& own = {}) : reducer{own} {}

  Call call;
  Reducer reducer;
  HostCall* next = nullptr;
  MaybeError error;
  /// If another thread drives the engine, it opens this latch when the job is done.
  Latch* finished = nullptr;
  bool withdrawn = false;
};

/// Describes a call, with its file and line, for an error message.
[[gnu::cold]] inline CallRecord record_of(const Call& call, const Signature& signature,
                                          Activity activity, bool numbered) {
  return {activity,  signature,  numbered,
          call.peer, call.sends, call_site_text(call.where.file_name(), call.where.line())};
}

/// Runs a communicator's host calls. It has a queue for the collectives, one for the sends to each
/// peer and one for the receives from each peer. A queue runs its calls in order, and no queue
/// holds up another. Only one thread may use the engine at a time.
class HostEngine {
 public:
  HostEngine(Membership& membership, const Routing& routing, LinkKinds link_kinds, Network& network)
      : membership_{membership},
        control_{membership.control},
        chooser_{{routing.topology,
                  host_costs(routing.topology, link_kinds, membership.config.host_chunk_size),
                  membership.config}},
        links_{control_.size(),
               transfer_link_ids + routing.plan.trees(),
               transfer_link_ids,
               {.largest_payload = std::max<std::size_t>(chooser_.model().largest_chunk(),
                                                         largest_element(membership.config)),
                .nics = routing.nearest_nics(control_.rank()),
                .internal = {preferred_link_bytes(routing.topology, membership.config)}},
               is_all_in_memory(routing.topology, link_kinds),
               network},
        completed_{routing.plan.first_count} {
    for (int channel = 0; channel < routing.plan.trees(); ++channel) {
      positions_.push_back(routing.plan.place(control_.rank(), channel));
    }
    armed_.reserve(max_waits());
    blockers_.reserve(max_waits());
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

  [[nodiscard]] const Doorbell& doorbell() const { return control_.doorbell(); }
  [[nodiscard]] const CostModel& model() const { return chooser_.model(); }
  [[nodiscard]] std::uint32_t completed_calls() const {
    return completed_.load(std::memory_order_relaxed);
  }
  /// Any thread may call this. The load is relaxed, since the flag guards no data.
  [[nodiscard]] bool has_failed_call() const {
    return has_failed_call_.load(std::memory_order_relaxed);
  }

  [[nodiscard]] bool busy() const { return collectives_.first != nullptr || !transfers_.empty(); }

  void enqueue(HostCall& job) {
    job.next = nullptr;
    JobQueue& queue = job.call.is_transfer() ? transfer_queue(job.call) : collectives_;
    (queue.first == nullptr ? queue.first : queue.last->next) = &job;
    queue.last = &job;
  }

  /// Cancels a receive, unless it has begun or is done.
  [[gnu::cold]] void withdraw(HostCall& job) {
    for (JobQueue& queue : transfers_) {
      HostCall* previous = nullptr;
      HostCall** slot = &queue.first;
      for (; *slot != nullptr && *slot != &job; slot = &previous->next) previous = *slot;
      if (*slot == nullptr) continue;
      if (previous == nullptr && queue.started) {
        if (queue.operation.has_begun()) return;
        queue.operation.cancel();
        queue.started = false;
        if (reported(queue).queue == &queue) clear_report(queue);
      }
      *slot = job.next;
      if (queue.last == &job) queue.last = previous;
      job.withdrawn = true;
      job.finished->open();
      // This retires the queue if that was its last job.
      advance();
      return;
    }
  }

  /// Returns whether anything moved.
  bool advance() {
    bool moved = advance(collectives_);
    for (auto queue = transfers_.begin(); queue != transfers_.end();) {
      moved = advance(*queue) || moved;
      const auto current = queue++;
      if (current->first == nullptr) spare_queues_.splice(spare_queues_.end(), transfers_, current);
    }
    return moved;
  }

  /// Prepares the links for a sleep, and lists the descriptors that end the sleep.
  void arm(std::vector<pollfd>& wakeups) {
    armed_.clear();
    for_each_started([this](const JobQueue& queue) { queue.operation.list_blockers(armed_); });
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

  /// Fails a collective that waits for a rank that has left, and reports long waits to the
  /// diagnosis. Call this when `advance` has found nothing to do.
  void inspect() {
    const auto now = Clock::now();
    for_each_started([&](JobQueue& queue) {
      if (std::exchange(queue.moved, false)) queue.stalled_since = now;
    });
    if (collectives_.started) check_departure();
    const JobQueue* longest = nullptr;
    for (const JobQueue& queue : transfers_) {
      if (queue.started && (longest == nullptr || queue.stalled_since < longest->stalled_since))
        longest = &queue;
    }
    if (collectives_.started) report(collectives_, now);
    if (longest != nullptr) report(*longest, now);
  }

 private:
  static_assert(Link::window >= schedule_window);
  /// Transfers have a link for each direction, so that a receive never waits for a send to drain.
  static constexpr int transfer_link_ids = 2;

  struct JobQueue {
    HostCall* first = nullptr;
    HostCall* last = nullptr;
    bool started = false;
    bool moved = false;
    Clock::time_point stalled_since;
    HostOperation operation;
  };

  struct Report {
    const JobQueue* queue = nullptr;
    int peer = -1;
  };

  JobQueue& transfer_queue(const Call& call) {
    for (JobQueue& queue : transfers_) {
      if (queue.first->call.peer == call.peer && queue.first->call.sends == call.sends)
        return queue;
    }
    if (spare_queues_.empty()) spare_queues_.emplace_back();
    transfers_.splice(transfers_.end(), spare_queues_, spare_queues_.begin());
    return transfers_.back();
  }

  template <class Visit>
  void for_each_started(const Visit& visit) {
    if (collectives_.started) visit(collectives_);
    for (JobQueue& queue : transfers_) {
      if (queue.started) visit(queue);
    }
  }

  bool advance(JobQueue& queue) {
    bool moved = false;
    while (queue.first != nullptr) {
      if (!queue.started && !control_.health().failed()) start(queue);
      moved = (queue.started && queue.operation.advance()) || moved;
      if (queue.operation.halted()) on_halt(queue);
      if (queue.started && !queue.operation.halted() && queue.operation.done()) {
        count_completed(queue.first->call);
      } else if (control_.health().failed()) {
        queue.first->error = failure_of(queue.first->call);
        has_failed_call_.store(true, std::memory_order_relaxed);
      } else {
        break;
      }
      queue.started = false;
      Latch* const finished = std::exchange(queue.first, queue.first->next)->finished;
      if (finished != nullptr) finished->open();
      moved = true;
    }
    queue.moved = queue.moved || moved;
    if (moved && reported(queue).queue == &queue) clear_report(queue);
    return moved;
  }

  /// Adds the send that was lost to the error. The link that found its peer gone does not know it.
  [[nodiscard, gnu::cold]] MaybeError failure_of(const Call& call) const {
    MaybeError error = control_.health().failure();
    if (!call.sends || error->code() != Errc::peer_lost || error->culprit() != call.peer)
      return error;
    const std::string send = text("; rank {} never received rank {}'s {}", call.peer,
                                  control_.rank(), record_with_site(call).to_string());
    return Error{error->code(), error->what() + send, error->culprit(), error->culprit_in_job()};
  }

  void count_completed(const Call& call) {
    if (call.is_transfer())
      return membership_.transfers.count(Activity::host, call.peer, call.sends, 1, call.where);
    // Relaxed: other threads read it only when the process exits.
    completed_.store(completed_calls() + 1, std::memory_order_relaxed);
  }

  void start(JobQueue& queue) {
    Call& call = queue.first->call;
    const bool numbered = !call.is_transfer();
    if (numbered) call.signature.number(completed_calls() + 1);
    membership_.diagnosis.journals().host.record(call.signature, numbered, call.peer, call.sends,
                                                 call.where);
    if (!queue.operation.start_cached(call, queue.first->reducer)) {
      queue.operation.start(call, queue.first->reducer, chooser_.choose(call), positions_, links_,
                            first_link_id(call));
    }
    if (membership_.log.enabled(LogLevel::trace)) trace(queue);
    queue.started = queue.moved = true;
  }

  [[nodiscard]] int first_link_id(const Call& call) const {
    if (!call.is_transfer()) return transfer_link_ids;
    return call.peer != control_.rank() && call.sends == (control_.rank() < call.peer) ? 1 : 0;
  }

  [[gnu::cold]] void trace(const JobQueue& queue) const {
    membership_.log.trace("host {}", describe(queue.first->call, queue.operation.algorithm()));
  }

  static CallRecord record_with_site(const Call& call) {
    return record_of(call, call.signature, Activity::host, !call.is_transfer());
  }

  /// After a mismatch, the queue waits until the diagnosis fails the communicator.
  [[gnu::cold]] void on_halt(JobQueue& queue) {
    if (queue.operation.error())
      control_.fail(own_failure(control_.rank(), *queue.operation.error()));
    if (const std::optional<CallMismatch> found = queue.operation.take_mismatch()) {
      CallRecord own = record_with_site(queue.first->call);
      own.call = found->own;
      membership_.diagnosis.report_mismatch(std::move(own), found->peer, found->other);
    }
  }

  void check_departure() {
    const Call& call = collectives_.first->call;
    const auto departure = control_.health().departures().host;
    if (departure && comes_before(departure->last_call, call.signature.sequence)) {
      control_.fail(departure_error(control_.rank(), record_with_site(call), departure->rank));
    }
  }

  Report& reported(const JobQueue& queue) { return reported_[&queue == &collectives_ ? 0 : 1]; }

  [[nodiscard]] WaitKind wait_kind(const JobQueue& queue) const {
    return &queue == &collectives_ ? WaitKind::host_collective : WaitKind::host_transfer;
  }

  void report(const JobQueue& queue, Clock::time_point now) {
    if (now - queue.stalled_since < Diagnosis::stall_threshold) return;
    blockers_.clear();
    queue.operation.list_blockers(blockers_);
    if (blockers_.empty()) return;
    // A step that needs room at several peers can come to wait for another one without moving.
    const Report current{&queue, blockers_.front().peer};
    const Report before = std::exchange(reported(queue), current);
    if (before.queue == current.queue && before.peer == current.peer) return;
    const Call& call = queue.first->call;
    const CallRecord record{Activity::host, call.signature, !call.is_transfer(), call.peer,
                            call.sends};
    membership_.diagnosis.report(wait_kind(queue), Wait{record, current.peer, queue.stalled_since},
                                 call.where);
  }

  [[gnu::cold]] void clear_report(const JobQueue& queue) {
    reported(queue) = {};
    membership_.diagnosis.report(wait_kind(queue), {});
  }

  Membership& membership_;
  ControlPlane& control_;

  std::vector<Position> positions_;
  Chooser chooser_;
  LinkTable links_;
  std::atomic<std::uint32_t> completed_;
  std::atomic<bool> has_failed_call_{false};
  JobQueue collectives_;
  std::list<JobQueue> transfers_;
  std::list<JobQueue> spare_queues_;
  std::vector<Blocker> armed_;
  /// The waits that were reported to the diagnosis: one of a collective and one of a transfer.
  std::array<Report, 2> reported_{};
  std::vector<Blocker> blockers_;
};

}  // namespace ccl::inline v1::detail
