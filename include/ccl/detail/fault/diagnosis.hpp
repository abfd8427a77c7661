#pragma once

#include <thread>

#include "../bootstrap/rendezvous_wire.hpp"
#include "mismatch_report.hpp"
#include "wait_chain.hpp"

// This folder finds the rank at fault when a call cannot finish. The executors only write their
// calls to a Journal, and report a stalled call or a message of a different call to the Diagnosis.
// The control thread does the rest, by asking other ranks for their state (StatusQuery). A
// MismatchReport decides which of two different calls is wrong, and a WaitChain follows a stall to
// the rank that causes it. RelatedComms extends both across a rank's communicators. TransferCounts
// finds sends that were never received, and shrink/ rebuilds a communicator after a failure.

namespace ccl::inline v1::detail {

/// Watches a rank's stalled calls, and fails the communicator in the name of the rank at fault.
class Diagnosis {
 public:
  /// Executors report a wait once it has lasted this long.
  static constexpr std::chrono::milliseconds stall_threshold = RelatedComms::stall_threshold;

  [[gnu::cold]] Diagnosis(ControlPlane& control, RelatedComms& related_comms, const Log& log,
                          std::chrono::milliseconds timeout, bool has_device)
      : control_{control},
        related_comms_{related_comms},
        log_{log},
        timeout_{timeout},
        journals_{has_device},
        status_query_{control, related_comms, journals_, timeout, [this] { check(); }} {}

  [[nodiscard]] Journals& journals() { return journals_; }

  /// Replaces the rank's wait of this kind. An empty `wait` means that the call has made progress.
  /// Any thread may call it. It does not allocate, so a caller that must not allocate either passes
  /// the file and line as `where`.
  [[gnu::cold]] void report(WaitKind kind, std::optional<Wait> wait,
                            const std::source_location& where = {}) {
    const std::lock_guard lock{reports_mutex_};
    Report& report = reports_[static_cast<std::size_t>(kind)];
    report.unread = true;
    report.progressed = report.progressed || !wait;
    report.wait = std::move(wait);
    report.where = where;
    control_.loop().post_preallocated(on_report_);
  }

  /// Queries a rank now and then, which reveals whether it is gone. Call it on the control thread.
  void probe(int rank) { status_query_.ask(rank, {}, std::chrono::seconds{1}); }

  /// Reports that `peer` sent a message of the call `other`. The communicator then fails within
  /// `MismatchReport::time_limit`. Any thread may call it.
  [[gnu::cold]] void report_mismatch(CallRecord call, int peer, const Signature& other) {
    control_.loop().post([this, own = std::move(call), peer, other]() noexcept {
      on_mismatch(own, peer, {own.activity, other, own.numbered, control_.rank(), true});
      check();
    });
  }

  /// Returns whether a receive from any source has found that every other rank is gone or refuses
  /// connections. Any thread may call it. Relaxed: no other data depends on it.
  [[nodiscard]] bool is_alone() const { return is_alone_.load(std::memory_order_relaxed); }

  /// Call it on the control thread.
  [[nodiscard]] std::chrono::milliseconds timeout() const { return timeout_; }

  /// Replaces the timeout, for the waits in progress too. Any thread may call it.
  [[gnu::cold]] void set_timeout(std::chrono::milliseconds timeout) {
    control_.loop().post([this, timeout]() noexcept { timeout_ = timeout; });
  }

  /// Returns the error with which the oldest wait would time out now, if any is reported. Any
  /// thread but the control thread may call it.
  [[gnu::cold]] MaybeError explain_wait() {
    std::optional<Clock::time_point> asked;
    MaybeError found;
    // The chain's end is known once the ranks on it have answered, or have been found silent.
    for (bool is_known = false; !is_known;) {
      if (asked) std::this_thread::sleep_for(check_interval / 10);
      Latch looked;
      control_.loop().post([&]() noexcept {
        if (!asked) asked = control_.loop().now();
        is_known = explain_oldest_wait(*asked, found);
        looked.open();
      });
      looked.wait();
    }
    return found;
  }

 private:
  struct Report {
    bool unread = false;
    bool progressed = false;
    std::optional<Wait> wait;
    std::source_location where;
  };

  /// The times are by the event loop's clock, which stands still while this rank is suspended.
  struct Stall {
    Clock::time_point began{};
    Clock::time_point next_related_check{};
    Clock::time_point next_sender_check{};
    bool warned = false;
    bool timed_out = false;
    std::optional<Clock::time_point> search_began{};
    std::optional<Clock::time_point> grace_end{};
  };

  static constexpr std::chrono::milliseconds check_interval{50};
  static constexpr std::chrono::milliseconds query_interval{250};
  /// Every waiting rank follows a chain, so before the timeout the chains are kept short.
  static constexpr std::size_t max_hops_before_timeout = 16;
  static constexpr int max_probed_senders = 16;

  [[nodiscard]] bool failed() const { return control_.health().failed(); }

  [[gnu::cold]] void read_reports() noexcept {
    const std::lock_guard lock{reports_mutex_};
    for (std::size_t kind = 0; kind < wait_kinds; ++kind) {
      auto& [unread, progressed, wait, where] = reports_[kind];
      if (!std::exchange(unread, false)) continue;
      const std::optional<RankWait>& old = related_comms_.own_waits()[kind];
      if (wait && (progressed || !old || wait->since > old->since + stall_threshold)) {
        stalls_[kind] = {control_.loop().time_at(wait->since), control_.loop().now()};
      }
      progressed = false;
      if (wait && where.line() != 0)
        wait->in.place = call_site_text(where.file_name(), where.line());
      related_comms_.set_wait(kind, std::exchange(wait, std::nullopt));
    }
  }

  [[gnu::cold]] void on_mismatch(const CallRecord& own, int peer,
                                 const CallRecord& other) noexcept {
    if (mismatch_) return;
    // A message left over from an earlier call shows that the ranks disagreed on that call.
    const bool is_left_over = own.numbered && comes_before(other.call.sequence, own.call.sequence);
    const std::optional<CallRecord> earlier =
        is_left_over ? journals_.find(other.activity, &other) : std::nullopt;
    const CallRecord& call = status_query_.mismatched_call.emplace(earlier ? *earlier : own);
    mismatch_.emplace(control_, call, peer, other);
  }

  /// Runs after every report and every answer, and at intervals while a call is stalled.
  [[gnu::cold]] void check() noexcept {
    bool stalled = false;
    bool stalled_on_device = false;
    for (std::size_t kind = 0; kind < wait_kinds; ++kind) {
      const std::optional<RankWait>& wait = related_comms_.own_waits()[kind];
      if (!wait) continue;
      stalled = true;
      stalled_on_device = stalled_on_device || wait->in.activity == Activity::device;
      if (mismatch_ || failed()) continue;
      if (wait->in.takes_any_source()) find_likely_sender(kind);
      check_same_call(*wait);
      if (mismatch_) continue;
      check_related_failure(*wait, stalls_[kind]);
      check_timeout(*wait, stalls_[kind]);
    }
    if (mismatch_ && !failed()) {
      if (const MaybeError error = mismatch_->poll(status_query_)) control_.fail(*error);
    }
    // When a failure ends a kernel, the program does not read the failure, so it is recorded here.
    if (check_timer_ && stalled_on_device && failed()) {
      related_comms_.record_failure(*control_.health().recorded());
    }
    if (failed() || !(stalled || mismatch_)) {
      check_timer_ = {};
    } else if (!check_timer_) {
      check_timer_ = control_.loop().every(check_interval, [this] { check(); });
    }
  }

  /// A receive from any source awaits one rank after another, and stays with one that is not
  /// waiting itself. Only if there is none can its chain end in a deadlock.
  [[gnu::cold]] void find_likely_sender(std::size_t kind) noexcept {
    Stall& stall = stalls_[kind];
    const Clock::time_point now = control_.loop().now();
    if (stall.search_began || now < stall.next_sender_check) return;
    Wait wait = *related_comms_.own_waits()[kind];
    const int first = wait.awaited;
    const auto can_send = [&] {
      return wait.awaited != control_.rank() && !control_.is_gone_or_refused(wait.awaited);
    };
    if (can_send() && status_query_.ask(first, {wait.in}, query_interval).state.waits.empty())
      return;
    const bool has_left = first != control_.rank() && !can_send();
    do {
      wait.awaited = (wait.awaited + 1) % control_.size();
    } while (wait.awaited != first && !can_send());
    if (!can_send()) is_alone_.store(true, std::memory_order_relaxed);
    related_comms_.set_wait(kind, wait);
    stall.next_sender_check = now + check_interval / 2;
    // Ranks tend to leave together, and over a network it takes a second to find that one has.
    for (int ahead = 1; has_left && ahead < min(control_.size(), max_probed_senders); ++ahead) {
      wait.awaited = (wait.awaited + 1) % control_.size();
      if (can_send()) status_query_.ask(wait.awaited, {wait.in}, std::chrono::seconds{1});
    }
  }

  /// Ranks in different calls may never exchange a message, so their calls are compared here too.
  [[gnu::cold]] void check_same_call(const RankWait& wait) noexcept {
    if (wait.awaited == control_.rank()) return;
    StatusQuery::Subjects subjects{wait.in};
    for (const std::optional<RankWait>& other : related_comms_.own_waits()) {
      if (other && &*other != &wait && other->in.numbered) subjects.push_back(other->in);
    }
    const CallRecord* other = status_query_.ask(wait.awaited, std::move(subjects), query_interval)
                                  .state.find_call(wait.in);
    if (other != nullptr && !is_same_call(other->call, wait.in.call)) {
      on_mismatch(wait.in, wait.awaited, *other);
    }
  }

  [[nodiscard, gnu::cold]] WaitChain follow(const RankWait& wait, Clock::time_point not_before,
                                            std::size_t max_hops, bool is_long) noexcept {
    using std::chrono::milliseconds;
    const milliseconds answer_timeout =
        timeout_.count() == 0 ? milliseconds{1000}
                              : std::clamp(timeout_, milliseconds{300}, milliseconds{1000});
    const WaitChain::Limits limits{not_before, answer_timeout, max_hops, is_long};
    return {wait, limits, status_query_, control_, related_comms_};
  }

  /// Returns false while answers are missing.
  [[gnu::cold]] bool explain_oldest_wait(Clock::time_point asked, MaybeError& found) noexcept {
    const RankWait* oldest = nullptr;
    for (const std::optional<RankWait>& wait : related_comms_.own_waits()) {
      if (wait && (oldest == nullptr || wait->since < oldest->since)) oldest = &*wait;
    }
    if (oldest == nullptr || failed()) return true;
    const WaitChain chain = follow(*oldest, asked, SIZE_MAX, true);
    if (chain.end() == WaitChain::End::unknown) return false;
    found = chain.to_error(
        std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - oldest->since));
    return true;
  }

  /// Ends a wait that can never finish because a related communicator has failed.
  [[gnu::cold]] void check_related_failure(const RankWait& wait, Stall& stall) noexcept {
    const Clock::time_point now = control_.loop().now();
    if (now < stall.next_related_check || !related_comms_.any_has_failed()) return;
    const WaitChain chain = follow(wait, stall.next_related_check, max_hops_before_timeout,
                                   now >= stall.began + warning_delay(timeout_));
    if (chain.end() == WaitChain::End::unknown) return;
    if (const MaybeError error = chain.related_failure()) control_.fail_explained(*error);
    stall.next_related_check = now + stall_threshold;
  }

  /// Warns of a long wait, and fails the communicator at the timeout.
  [[gnu::cold]] void check_timeout(const RankWait& wait, Stall& stall) noexcept {
    using End = WaitChain::End;
    const Clock::time_point now = control_.loop().now();
    const Clock::time_point real_now = Clock::now();
    const Clock::time_point lasted_until = now - (real_now - std::min(real_now, wait.confirmed));
    const bool timed_out = lasted_until >= deadline_after(timeout_, stall.began);
    const bool warning_due = !stall.warned && log_.enabled(LogLevel::warn) &&
                             lasted_until >= stall.began + warning_delay(timeout_);
    if (!timed_out && !warning_due) return;
    if (std::exchange(stall.timed_out, timed_out) != timed_out || !stall.search_began) {
      stall.search_began = now;
    }

    // A chain needs no limit, since it ends at the latest where it has been before.
    const WaitChain chain =
        follow(wait, *stall.search_began, timed_out ? SIZE_MAX : max_hops_before_timeout, true);
    if (chain.end() == End::unknown) return;
    const Error error = chain.to_error(timed_out ? timeout_ : warning_delay(timeout_));
    if (!timed_out) {
      log_.warn("{}", error.what());
      stall.warned = true;
      stall.search_began.reset();
    } else if (chain.end() == End::left || chain.end() == End::cycle) {
      // A better explanation may be on its way: why the rank has left, or that a rank in the cycle
      // cannot reach the next.
      if (chain.end() == End::cycle) control_.attribution().set_deadlock(error);
      control_.suspect(error, true);
      if (chain.end() == End::cycle) chain.notify_other_jobs(status_query_, error);
    } else if (chain.ends_in_joining()) {
      // The communicator that is being split may be about to fail. But the wait may also end, and
      // a communicator that has been joined must not fail for it afterwards.
      if (!stall.grace_end) stall.grace_end = now + ControlPlane::symptom_grace;
      if (now >= *stall.grace_end) control_.fail_explained(error);
    } else if (chain.end() != End::late || !control_.attribution().has_deadlock()) {
      // A rank that has already given up on a deadlock looks late, but the deadlock is the cause.
      control_.fail_explained(error);
    }
  }

  ControlPlane& control_;
  RelatedComms& related_comms_;
  const Log& log_;
  std::chrono::milliseconds timeout_;
  Journals journals_;
  std::atomic<bool> is_alone_{false};

  std::mutex reports_mutex_;
  std::array<Report, wait_kinds> reports_{};
  Function<void()> on_report_{[this] {
    read_reports();
    check();
  }};

  // Only the control thread uses these.
  StatusQuery status_query_;
  std::array<Stall, wait_kinds> stalls_{};
  std::optional<MismatchReport> mismatch_;
  Timer check_timer_;
};

}  // namespace ccl::inline v1::detail
