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

#include "dispute.hpp"
#include "trail.hpp"

namespace ccl::inline v1::detail {

/// Finds out why a call does not finish, and fails the communicator in the name of the rank at
/// fault. The executors only report what they see; the work is done on the control thread.
class Diagnosis {
 public:
  /// Shorter waits are not worth a question.
  static constexpr std::chrono::milliseconds stall_threshold = Relatives::stall_threshold;

  Diagnosis(ControlPlane& control, Relatives& relatives, const Log& log,
            std::chrono::milliseconds timeout, bool has_device)
      : control_{control},
        relatives_{relatives},
        log_{log},
        timeout_{timeout},
        journals_{has_device},
        inquiry_{control, relatives, journals_, timeout, [this] { review(); }} {}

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
  void probe(int rank) { inquiry_.ask(rank, {}, std::chrono::seconds{1}); }

  /// The communicator fails within `Dispute::patience`. Any thread.
  [[gnu::cold]] void dispute(Sighting own, int peer, const Signature& other) {
    control_.loop().post([this, own = std::move(own), peer, other] {
      open_dispute(own, peer, {own.activity, other, own.numbered, control_.rank(), true});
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
      std::optional<RankWait>& kept = inquiry_.waits[line];
      const bool moved = std::exchange(report.moved, false);
      if (!report.wait) {
        kept.reset();
        continue;
      }
      if (moved || !kept || report.wait->since > kept->since + stall_threshold)
        progress_[line] = {control_.loop().time_at(report.wait->since), control_.loop().now()};
      kept = relatives_.describe(*report.wait);
      if (report.where.line() != 0)
        kept->in.place = place_of(report.where.file_name(), report.where.line());
    }
    std::vector<RankWait> waits;
    for (const std::optional<RankWait>& wait : inquiry_.waits) {
      if (wait) waits.push_back(*wait);
    }
    relatives_.set_waits(std::move(waits));
  }

  void open_dispute(Sighting own, int peer, const Sighting& other) {
    if (dispute_) return;
    // A message left over from an earlier call shows that the ranks disagreed on that one.
    if (own.numbered && comes_before(other.call.sequence, own.call.sequence)) {
      own = journals_.counterpart(other).value_or(own);
    }
    inquiry_.disputed = own;
    dispute_.emplace(control_.rank(), control_.size(), own, peer, other, control_.loop().now());
  }

  [[gnu::cold]] void review() {
    bool watching = false;
    for (std::size_t line = 0; line < wait_lines && !dispute_ && !control_.health().failed();
         ++line) {
      if (!inquiry_.waits[line]) continue;
      watching = true;
      compare(*inquiry_.waits[line]);
      if (!dispute_) check_doom(*inquiry_.waits[line], progress_[line]);
      if (!dispute_) judge(*inquiry_.waits[line], progress_[line]);
    }
    if (dispute_ && !control_.health().failed()) {
      if (const MaybeError verdict = dispute_->settle(inquiry_, control_)) control_.fail(*verdict);
    }
    // A kernel that a failure ends tells the program nothing.
    if (reviews_ && control_.health().failed() && waits_on_device())
      relatives_.note_failure(*control_.health().recorded());
    if (control_.health().failed() || !(watching || dispute_)) {
      reviews_ = {};
    } else if (!reviews_) {
      reviews_ = control_.loop().every(review_interval, [this] { review(); });
    }
  }

  [[nodiscard]] bool waits_on_device() const {
    return std::any_of(inquiry_.waits.begin(), inquiry_.waits.end(), [](const auto& wait) {
      return wait && wait->in.activity == Activity::device;
    });
  }

  /// Ranks that disagree enough never exchange a message, so they compare their calls here.
  void compare(const RankWait& wait) {
    if (wait.awaited == control_.rank()) return;
    std::vector<Sighting> subjects{wait.in};
    for (const std::optional<RankWait>& other : inquiry_.waits) {
      if (other && &*other != &wait && other->in.numbered) subjects.push_back(other->in);
    }
    const Answer& answer = inquiry_.ask(wait.awaited, subjects, question_interval).answer;
    const Sighting* other = answer.counterpart_of(wait.in);
    if (other != nullptr && !is_same_call(other->call, wait.in.call)) {
      open_dispute(wait.in, wait.awaited, *other);
    }
  }

  /// How long a wait lasts before it is warned of.
  [[nodiscard]] std::chrono::milliseconds quiet() const {
    return timeout_.count() == 0 ? longest_quiet_wait : std::min(longest_quiet_wait, timeout_ / 2);
  }

  [[nodiscard]] Trail follow(const RankWait& wait, Clock::time_point fresh, std::size_t hops,
                             bool is_long) {
    using std::chrono::milliseconds;
    const milliseconds patience = timeout_.count() == 0
                                      ? milliseconds{1000}
                                      : std::clamp(timeout_, milliseconds{300}, milliseconds{1000});
    return {wait, {fresh, patience, hops, is_long}, inquiry_, control_, relatives_};
  }

  /// Ends a wait that the failure of a related communicator has made hopeless.
  void check_doom(const RankWait& wait, Progress& progress) {
    const Clock::time_point now = control_.loop().now();
    if (now < progress.next_doom_check || !relatives_.any_has_failed()) return;
    const Trail trail =
        follow(wait, progress.next_doom_check, early_hops, now >= progress.began + quiet());
    if (trail.end() == Trail::End::unknown) return;
    if (const MaybeError doom = trail.doom()) control_.fail_explained(*doom);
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
    const Trail trail = follow(wait, *progress.search_began, overdue ? SIZE_MAX : early_hops, true);
    if (trail.end() == Trail::End::unknown) return;
    if (!overdue) {
      log_.warn("{}", trail.to_error(quiet()).what());
      progress.warned = true;
      progress.search_began.reset();
    } else if (trail.end() == Trail::End::left || trail.end() == Trail::End::circle ||
               trail.ends_in_joining()) {
      // Better news may be on its way: why the rank has left, that a rank in the circle cannot
      // reach the next, or that the communicator which is being split has failed.
      const Error verdict = trail.to_error(timeout_);
      if (trail.end() == Trail::End::circle) control_.attribution().set_deadlock(verdict);
      control_.suspect(verdict, true);
      trail.tell_other_jobs(inquiry_, verdict);
    } else {
      control_.fail_explained(trail.to_error(timeout_));
    }
  }

  ControlPlane& control_;
  Relatives& relatives_;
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
  Inquiry inquiry_;
  std::array<Progress, wait_lines> progress_{};
  std::optional<Dispute> dispute_;
  Timer reviews_;
};

}  // namespace ccl::inline v1::detail
