#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <optional>
#include <source_location>
#include <utility>
#include <vector>

#include "mismatch_report.hpp"
#include "wait_chain.hpp"

namespace ccl::inline v1::detail {

/// Finds out why a call does not finish, and fails the communicator in the name of the rank at
/// fault. The executors only report what they see; the work is done on the control thread.
class Diagnosis {
 public:
  /// Shorter waits are not worth a question.
  static constexpr std::chrono::milliseconds stall_threshold = RelatedComms::stall_threshold;

  Diagnosis(ControlPlane& control, RelatedComms& related_comms, const Log& log,
            std::chrono::milliseconds timeout, bool has_device)
      : control_{control},
        related_comms_{related_comms},
        log_{log},
        timeout_{timeout},
        journals_{has_device},
        status_query_{control, related_comms, journals_, timeout, [this] { review(); }} {}

  [[nodiscard]] Journals& journals() { return journals_; }

  /// Replaces the line's wait; an empty one means that it has moved. Any thread. It allocates
  /// nothing, so a caller that must not gives the wait's place as `where`.
  [[gnu::cold]] void report(WaitLine line, std::optional<Wait> wait,
                            const std::source_location& where = {}) {
    const std::lock_guard lock{reports_mutex_};
    Report& report = reports_[static_cast<std::size_t>(line)];
    report.unread = true;
    report.moved = report.moved || !wait;
    report.wait = std::move(wait);
    report.where = where;
    control_.loop().prompt(read_reports_);
  }

  /// Calls on a rank now and then, which shows whether it is gone. On the control thread.
  void probe(int rank) { status_query_.ask(rank, {}, std::chrono::seconds{1}); }

  /// The communicator fails within `MismatchReport::patience`. Any thread.
  [[gnu::cold]] void mismatch_report(CallRecord own, int peer, const Signature& other) {
    control_.loop().post([this, own = std::move(own), peer, other] {
      open_mismatch_report(own, peer, {own.activity, other, own.numbered, control_.rank(), true});
      review();
    });
  }

 private:
  struct Report {
    bool unread = false;
    bool moved = false;
    std::optional<Wait> wait;
    std::source_location where;
  };

  /// Its times are by the control thread's clock, which leaves out when this rank did not run.
  struct Progress {
    Clock::time_point began{};
    Clock::time_point next_doom_check{};
    bool warned = false;
    bool overdue = false;
    std::optional<Clock::time_point> search_began{};
  };

  static constexpr std::chrono::milliseconds review_interval{50};
  static constexpr std::chrono::milliseconds question_interval{250};
  static constexpr std::chrono::milliseconds longest_quiet_wait{30'000};
  /// Every waiting rank searches, so before the timeout those far from the culprit stop short.
  static constexpr std::size_t early_hops = 16;

  [[gnu::cold]] void read_reports() {
    const std::lock_guard lock{reports_mutex_};
    for (std::size_t line = 0; line < wait_lines; ++line) {
      Report& report = reports_[line];
      if (!std::exchange(report.unread, false)) continue;
      std::optional<RankWait>& kept = status_query_.waits[line];
      const bool moved = std::exchange(report.moved, false);
      if (!report.wait) {
        kept.reset();
        continue;
      }
      if (moved || !kept || report.wait->since > kept->since + stall_threshold)
        progress_[line] = {control_.loop().time_at(report.wait->since), control_.loop().now()};
      kept = related_comms_.describe(*report.wait);
      if (report.where.line() != 0)
        kept->in.place = place_of(report.where.file_name(), report.where.line());
    }
    std::vector<RankWait> waits;
    for (const std::optional<RankWait>& wait : status_query_.waits) {
      if (wait) waits.push_back(*wait);
    }
    related_comms_.set_waits(std::move(waits));
  }

  void open_mismatch_report(CallRecord own, int peer, const CallRecord& other) {
    if (mismatch_report_) return;
    // A message left over from an earlier call shows that the ranks disagreed on that one.
    if (own.numbered && comes_before(other.call.sequence, own.call.sequence)) {
      own = journals_.counterpart(other).value_or(own);
    }
    status_query_.disputed = own;
    mismatch_report_.emplace(control_.rank(), control_.size(), own, peer, other,
                             control_.loop().now());
  }

  [[gnu::cold]] void review() {
    bool watching = false;
    for (std::size_t line = 0;
         line < wait_lines && !mismatch_report_ && !control_.health().failed(); ++line) {
      if (!status_query_.waits[line]) continue;
      watching = true;
      compare(*status_query_.waits[line]);
      if (!mismatch_report_) check_doom(*status_query_.waits[line], progress_[line]);
      if (!mismatch_report_) judge(*status_query_.waits[line], progress_[line]);
    }
    if (mismatch_report_ && !control_.health().failed()) {
      if (const MaybeError verdict = mismatch_report_->settle(status_query_, control_))
        control_.fail(*verdict);
    }
    // A kernel that a failure ends tells the program nothing.
    if (reviews_ && control_.health().failed() && waits_on_device())
      related_comms_.note_failure(*control_.health().recorded());
    if (control_.health().failed() || !(watching || mismatch_report_)) {
      reviews_ = {};
    } else if (!reviews_) {
      reviews_ = control_.loop().every(review_interval, [this] { review(); });
    }
  }

  [[nodiscard]] bool waits_on_device() const {
    return std::any_of(
        status_query_.waits.begin(), status_query_.waits.end(),
        [](const auto& wait) { return wait && wait->in.activity == Activity::device; });
  }

  /// Ranks that disagree enough never exchange a message, so they compare their calls here.
  void compare(const RankWait& wait) {
    if (wait.awaited == control_.rank()) return;
    std::vector<CallRecord> subjects{wait.in};
    for (const std::optional<RankWait>& other : status_query_.waits) {
      if (other && &*other != &wait && other->in.numbered) subjects.push_back(other->in);
    }
    const Answer& answer = status_query_.ask(wait.awaited, subjects, question_interval).answer;
    const CallRecord* other = answer.counterpart_of(wait.in);
    if (other != nullptr && !is_same_call(other->call, wait.in.call)) {
      open_mismatch_report(wait.in, wait.awaited, *other);
    }
  }

  /// How long a wait lasts before it is warned of.
  [[nodiscard]] std::chrono::milliseconds quiet() const {
    return timeout_.count() == 0 ? longest_quiet_wait : std::min(longest_quiet_wait, timeout_ / 2);
  }

  [[nodiscard]] WaitChain follow(const RankWait& wait, Clock::time_point fresh, std::size_t hops,
                                 bool is_long) {
    using std::chrono::milliseconds;
    const milliseconds patience = timeout_.count() == 0
                                      ? milliseconds{1000}
                                      : std::clamp(timeout_, milliseconds{300}, milliseconds{1000});
    return {wait, {fresh, patience, hops, is_long}, status_query_, control_, related_comms_};
  }

  /// Ends a wait that the failure of a related communicator has made hopeless.
  void check_doom(const RankWait& wait, Progress& progress) {
    const Clock::time_point now = control_.loop().now();
    if (now < progress.next_doom_check || !related_comms_.any_has_failed()) return;
    const WaitChain wait_chain =
        follow(wait, progress.next_doom_check, early_hops, now >= progress.began + quiet());
    if (wait_chain.end() == WaitChain::End::unknown) return;
    if (const MaybeError doom = wait_chain.doom()) control_.fail_explained(*doom);
    progress.next_doom_check = now + stall_threshold;
  }

  void judge(const RankWait& wait, Progress& progress) {
    const Clock::time_point now = control_.loop().now();
    const Clock::time_point real_now = Clock::now();
    const Clock::time_point lasted_until = now - (real_now - std::min(real_now, wait.confirmed));
    const bool overdue = lasted_until >= deadline_after(timeout_, progress.began);
    if (!overdue && (progress.warned || lasted_until < progress.began + quiet() ||
                     !log_.enabled(LogLevel::warn)))
      return;
    if (std::exchange(progress.overdue, overdue) != overdue || !progress.search_began)
      progress.search_began = now;

    // A trail ends by itself, at the latest where it has been before.
    const WaitChain wait_chain =
        follow(wait, *progress.search_began, overdue ? SIZE_MAX : early_hops, true);
    if (wait_chain.end() == WaitChain::End::unknown) return;
    if (!overdue) {
      log_.warn("{}", wait_chain.to_error(quiet()).what());
      progress.warned = true;
      progress.search_began.reset();
    } else if (wait_chain.end() == WaitChain::End::left ||
               wait_chain.end() == WaitChain::End::circle || wait_chain.ends_in_joining()) {
      // Better news may be on its way: why the rank has left, that a rank in the circle cannot
      // reach the next, or that the communicator which is being split has failed.
      const Error verdict = wait_chain.to_error(timeout_);
      if (wait_chain.end() == WaitChain::End::circle) control_.attribution().set_deadlock(verdict);
      control_.suspect(verdict, true);
      wait_chain.tell_other_jobs(status_query_, verdict);
    } else {
      control_.fail_explained(wait_chain.to_error(timeout_));
    }
  }

  ControlPlane& control_;
  RelatedComms& related_comms_;
  const Log& log_;
  std::chrono::milliseconds timeout_;
  Journals journals_;

  std::mutex reports_mutex_;
  std::array<Report, wait_lines> reports_{};
  Function<void()> read_reports_{[this] {
    read_reports();
    review();
  }};

  // The control thread's own.
  StatusQuery status_query_;
  std::array<Progress, wait_lines> progress_{};
  std::optional<MismatchReport> mismatch_report_;
  Timer reviews_;
};

}  // namespace ccl::inline v1::detail
