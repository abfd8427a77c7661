#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <climits>
#include <list>
#include <utility>
#include <vector>

#include "../membership/membership.hpp"
#include "../os/latch.hpp"
#include "../tuning/chooser.hpp"
#include "../tuning/executor_costs.hpp"
#include "operation.hpp"

namespace ccl::inline v1::detail {

/// A call from the time it is queued. Its owner keeps it in place until it is done.
struct HostJob {
  // With a constructor, compilers set the members one by one and do not first clear the whole.
  explicit HostJob(const Reducer& own = {}) : reducer{own} {}

  Call call;
  Reducer reducer;
  HostJob* next = nullptr;
  MaybeError error;
  /// For a job whose owner does not drive the engine.
  Latch* finished = nullptr;
  bool withdrawn = false;
};

/// Runs a communicator's host calls. Collectives take turns; so do the sends to one peer and the
/// receives from one peer; and none of these lines holds up another. One thread at a time.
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
                .internal = {worthwhile_link_bytes(routing.topology, membership.config)}},
               is_all_in_memory(routing.topology, link_kinds),
               network},
        completed_{routing.plan.first_count} {
    for (int channel = 0; channel < routing.plan.trees(); ++channel) {
      places_.push_back(routing.plan.place(control_.rank(), channel));
    }
    armed_.reserve(max_waits());
    blockers_.reserve(max_waits());
  }

  /// A reduced element must fit in one message.
  static std::size_t largest_element(const Config& config) {
    return min(static_cast<std::size_t>(config.host_chunk_size.value_or(INT_MAX)),
               largest_reducible_element);
  }

  /// For how many links and doorbells a collective usually waits at most. Room for them is kept, so
  /// that a call does not allocate just because it is the first to sleep.
  [[nodiscard]] std::size_t max_waits() const {
    return places_.size() + min<std::size_t>(static_cast<std::size_t>(control_.size()), 64);
  }

  [[nodiscard]] const Doorbell& doorbell() const { return control_.doorbell(); }
  [[nodiscard]] const CostModel& model() const { return chooser_.model(); }
  [[nodiscard]] std::uint32_t completed_calls() const {
    return completed_.load(std::memory_order_relaxed);
  }
  /// Any thread. Relaxed: it guards no data.
  [[nodiscard]] bool has_failed_call() const {
    return has_failed_call_.load(std::memory_order_relaxed);
  }

  [[nodiscard]] bool busy() const { return collectives_.first != nullptr || !transfers_.empty(); }

  void enqueue(HostJob& job) {
    job.next = nullptr;
    Line& line = job.call.is_transfer() ? transfer_line(job.call) : collectives_;
    (line.first == nullptr ? line.first : line.last->next) = &job;
    line.last = &job;
  }

  /// Ends a receive without its message, unless it has begun or is done.
  [[gnu::cold]] void withdraw(HostJob& job) {
    for (Line& line : transfers_) {
      HostJob* previous = nullptr;
      HostJob** place = &line.first;
      for (; *place != nullptr && *place != &job; place = &previous->next) previous = *place;
      if (*place == nullptr) continue;
      if (previous == nullptr && line.started) {
        if (line.operation.has_begun()) return;
        // What it remembers rests on links that may not have connected.
        line.operation = HostOperation{};
        line.started = false;
        if (reported(line).line == &line) withdraw_report(line);
      }
      *place = job.next;
      if (line.last == &job) line.last = previous;
      job.withdrawn = true;
      job.finished->open();
      // Retires the line, if that was its last job.
      advance();
      return;
    }
  }

  /// Returns whether anything moved.
  bool advance() {
    bool moved = advance(collectives_);
    for (auto line = transfers_.begin(); line != transfers_.end();) {
      moved = advance(*line) || moved;
      const auto current = line++;
      if (current->first == nullptr) spare_lines_.splice(spare_lines_.end(), transfers_, current);
    }
    return moved;
  }

  /// Prepares the links for a sleep, and lists what ends it.
  void arm(std::vector<pollfd>& wakeups) {
    armed_.clear();
    each_running([this](const Line& line) { line.operation.list_blockers(armed_); });
    for (const Blocker& blocker : armed_) {
      const Wakeup wakeup = blocker.link->arm(blocker.need);
      if (wakeup.descriptor >= 0) wakeups.push_back({wakeup.descriptor, wakeup.events, 0});
    }
    wakeups.push_back(doorbell().as_pollfd());
  }

  void disarm() {
    for (const Blocker& blocker : armed_) blocker.link->disarm();
    doorbell().silence();
  }

  /// Ends the waits that are hopeless, and reports the long ones. Call it when `advance` has found
  /// nothing to do.
  void inspect() {
    const auto now = Clock::now();
    each_running([&](Line& line) {
      if (std::exchange(line.moved, false)) line.stalled_since = now;
    });
    if (collectives_.started) check_departure();
    const Line* longest = nullptr;
    for (const Line& line : transfers_) {
      if (line.started && (longest == nullptr || line.stalled_since < longest->stalled_since))
        longest = &line;
    }
    if (collectives_.started) report(collectives_, now);
    if (longest != nullptr) report(*longest, now);
  }

 private:
  static_assert(Link::window >= schedule_window);
  /// One each way, so that a receive never waits for a send to drain.
  static constexpr int transfer_link_ids = 2;

  struct Line {
    HostJob* first = nullptr;
    HostJob* last = nullptr;
    bool started = false;
    bool moved = false;
    Clock::time_point stalled_since;
    HostOperation operation;
  };

  struct Report {
    const Line* line = nullptr;
    int peer = -1;
  };

  Line& transfer_line(const Call& call) {
    for (Line& line : transfers_) {
      if (line.first->call.peer == call.peer && line.first->call.sends == call.sends) return line;
    }
    if (spare_lines_.empty()) spare_lines_.emplace_back();
    transfers_.splice(transfers_.end(), spare_lines_, spare_lines_.begin());
    return transfers_.back();
  }

  template <class Visit>
  void each_running(const Visit& visit) {
    if (collectives_.started) visit(collectives_);
    for (Line& line : transfers_) {
      if (line.started) visit(line);
    }
  }

  bool advance(Line& line) {
    bool moved = false;
    while (line.first != nullptr) {
      if (!line.started && !control_.health().failed()) start(line);
      moved = (line.started && line.operation.advance()) || moved;
      if (line.operation.halted()) on_halt(line);
      if (line.started && !line.operation.halted() && line.operation.done()) {
        count(line.first->call);
      } else if (control_.health().failed()) {
        line.first->error = failure_of(line.first->call);
        has_failed_call_.store(true, std::memory_order_relaxed);
      } else {
        break;
      }
      line.started = false;
      Latch* const finished = std::exchange(line.first, line.first->next)->finished;
      if (finished != nullptr) finished->open();
      moved = true;
    }
    line.moved = line.moved || moved;
    if (moved && reported(line).line == &line) withdraw_report(line);
    return moved;
  }

  /// A link that finds its peer gone knows nothing of the send that is lost.
  [[nodiscard, gnu::cold]] MaybeError failure_of(const Call& call) const {
    MaybeError error = control_.health().failure();
    if (!call.sends || error->code() != Errc::peer_lost || error->culprit() != call.peer)
      return error;
    const std::string send = text("; rank {} never received rank {}'s {}", call.peer,
                                  control_.rank(), located(call).to_string());
    return Error{error->code(), error->what() + send, error->culprit(), error->culprit_in_job()};
  }

  void count(const Call& call) {
    if (call.is_transfer())
      return membership_.transfers.count(Activity::host, call.peer, call.sends, 1, call.where);
    // Relaxed: other threads read it only when the process exits.
    completed_.store(completed_calls() + 1, std::memory_order_relaxed);
  }

  void start(Line& line) {
    Call& call = line.first->call;
    const bool numbered = !call.is_transfer();
    if (numbered) call.signature.number(completed_calls() + 1);
    membership_.diagnosis.journals().host.record(call.signature, numbered, call.peer, call.sends,
                                                 call.where);
    if (!line.operation.repeat(call, line.first->reducer)) {
      line.operation.start(call, line.first->reducer, chooser_.choose(call), places_, links_,
                           first_link_id(call));
    }
    if (membership_.log.enabled(LogLevel::trace)) trace(line);
    line.started = line.moved = true;
  }

  [[nodiscard]] int first_link_id(const Call& call) const {
    if (!call.is_transfer()) return transfer_link_ids;
    return call.peer != control_.rank() && call.sends == (control_.rank() < call.peer) ? 1 : 0;
  }

  [[gnu::cold]] void trace(const Line& line) const {
    membership_.log.trace("host {}", describe(line.first->call, line.operation.pattern()));
  }

  static CallRecord call_record(const Call& call) {
    return {Activity::host, call.signature, !call.is_transfer(), call.peer, call.sends};
  }

  static CallRecord located(const Call& call) {
    CallRecord seen = call_record(call);
    seen.place = place_of(call.where.file_name(), call.where.line());
    return seen;
  }

  /// After a disagreement the line waits for the failure, which comes with the diagnosis.
  [[gnu::cold]] void on_halt(Line& line) {
    if (line.operation.error())
      control_.fail(own_failure(control_.rank(), *line.operation.error()));
    if (const std::optional<Disagreement> found = line.operation.take_disagreement()) {
      CallRecord own = located(line.first->call);
      own.call = found->own;
      membership_.diagnosis.mismatch_report(std::move(own), found->peer, found->other);
    }
  }

  void check_departure() {
    const Call& call = collectives_.first->call;
    const auto departure = control_.health().departures().host;
    if (departure && comes_before(departure->last_call, call.signature.sequence)) {
      control_.fail(departure_error(control_.rank(), located(call), departure->rank));
    }
  }

  Report& reported(const Line& line) { return reported_[&line == &collectives_ ? 0 : 1]; }

  [[nodiscard]] WaitLine wait_line(const Line& line) const {
    return &line == &collectives_ ? WaitLine::host_collective : WaitLine::host_transfer;
  }

  void report(const Line& line, Clock::time_point now) {
    if (now - line.stalled_since < Diagnosis::stall_threshold) return;
    blockers_.clear();
    line.operation.list_blockers(blockers_);
    if (blockers_.empty()) return;
    // A step that needs room at several peers can turn to the next one without moving.
    const Report current{&line, blockers_.front().peer};
    const Report before = std::exchange(reported(line), current);
    if (before.line == current.line && before.peer == current.peer) return;
    const Call& call = line.first->call;
    membership_.diagnosis.report(
        wait_line(line), Wait{call_record(call), current.peer, line.stalled_since}, call.where);
  }

  [[gnu::cold]] void withdraw_report(const Line& line) {
    reported(line) = {};
    membership_.diagnosis.report(wait_line(line), {});
  }

  Membership& membership_;
  ControlPlane& control_;

  std::vector<Position> places_;
  Chooser chooser_;
  LinkTable links_;
  std::atomic<std::uint32_t> completed_;
  std::atomic<bool> has_failed_call_{false};
  Line collectives_;
  std::list<Line> transfers_;
  std::list<Line> spare_lines_;
  std::vector<Blocker> armed_;
  /// The collectives and the transfers whose wait the diagnosis knows of.
  std::array<Report, 2> reported_{};
  std::vector<Blocker> blockers_;
};

}  // namespace ccl::inline v1::detail
