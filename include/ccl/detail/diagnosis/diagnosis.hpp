#pragma once

#include <algorithm>
#include <array>
#include <chrono>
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
  static constexpr std::chrono::milliseconds stall_threshold{100};

  Diagnosis(ControlPlane& control, const std::vector<Card>& cards, const Log& log,
            std::chrono::milliseconds timeout, bool has_device)
      : control_{control},
        cards_{cards},
        log_{log},
        timeout_{timeout},
        journals_{has_device},
        inquiry_{control, journals_, timeout, [this] { review(); }} {}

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

  struct Progress {
    bool warned = false;
    bool overdue = false;
    std::optional<Clock::time_point> search_began;
  };

  static constexpr std::chrono::milliseconds review_interval{50};
  static constexpr std::chrono::milliseconds question_interval{250};
  static constexpr std::chrono::milliseconds longest_quiet_wait{30'000};

  [[gnu::cold]] void read_reports() {
    const std::lock_guard lock{reports_mutex_};
    for (std::size_t line = 0; line < wait_lines; ++line) {
      Report& report = reports_[line];
      if (!std::exchange(report.unread, false)) continue;
      std::optional<Wait>& kept = inquiry_.waits[line];
      if (std::exchange(report.moved, false) || !kept ||
          report.wait->since > kept->since + stall_threshold)
        progress_[line] = {};
      kept = std::move(report.wait);
      if (kept && report.where.line() != 0)
        kept->in.place = place_of(report.where.file_name(), report.where.line());
    }
  }

  void open_dispute(Sighting own, int peer, const Sighting& other) {
    if (dispute_) return;
    // A message left over from an earlier call shows that the ranks disagreed on that one.
    if (own.numbered && comes_before(other.call.sequence, own.call.sequence)) {
      own = journals_.counterpart(other).value_or(own);
    }
    inquiry_.disputed = own;
    dispute_.emplace(control_.rank(), control_.size(), own, peer, other);
  }

  [[gnu::cold]] void review() {
    bool watching = false;
    for (std::size_t line = 0; line < wait_lines && !dispute_ && !control_.health().failed();
         ++line) {
      if (!inquiry_.waits[line]) continue;
      watching = true;
      compare(*inquiry_.waits[line]);
      if (!dispute_) judge(*inquiry_.waits[line], progress_[line]);
    }
    if (dispute_ && !control_.health().failed()) {
      if (const MaybeError verdict = dispute_->settle(inquiry_, control_)) control_.fail(*verdict);
    }
    if (control_.health().failed() || !(watching || dispute_)) {
      reviews_ = {};
    } else if (!reviews_) {
      reviews_ = control_.loop().every(review_interval, [this] { review(); });
    }
  }

  /// Ranks that disagree enough never exchange a message, so they compare their calls here.
  void compare(const Wait& wait) {
    if (wait.awaited == control_.rank()) return;
    std::vector<Sighting> subjects{wait.in};
    for (const std::optional<Wait>& other : inquiry_.waits) {
      if (other && &*other != &wait && other->in.numbered) subjects.push_back(other->in);
    }
    const Answer& answer = inquiry_.ask(wait.awaited, subjects, question_interval).answer;
    const Sighting* other = answer.counterpart_of(wait.in);
    if (other != nullptr && !is_same_call(other->call, wait.in.call)) {
      open_dispute(wait.in, wait.awaited, *other);
    }
  }

  void judge(const Wait& wait, Progress& progress) {
    using std::chrono::milliseconds;
    const Clock::time_point now = Clock::now();
    const Clock::time_point lasted_until = std::min(now, wait.confirmed);
    const bool overdue = lasted_until >= deadline_after(timeout_, wait.since);
    const milliseconds quiet =
        timeout_.count() == 0 ? longest_quiet_wait : std::min(longest_quiet_wait, timeout_ / 2);
    if (!overdue &&
        (progress.warned || lasted_until < wait.since + quiet || !log_.enabled(LogLevel::warn)))
      return;
    if (std::exchange(progress.overdue, overdue) != overdue || !progress.search_began)
      progress.search_began = now;

    // Every waiting rank warns, so those far from the culprit do not go all the way.
    constexpr std::size_t warning_hops = 16;
    const Trail::Limits limits{*progress.search_began,
                               timeout_.count() == 0
                                   ? milliseconds{1000}
                                   : std::clamp(timeout_, milliseconds{300}, milliseconds{1000}),
                               overdue ? cards_.size() * wait_lines : warning_hops};
    const Trail trail{wait, limits, inquiry_, control_, cards_};
    if (!trail.has_ended()) return;
    if (overdue && control_.is_gone(trail.culprit())) {
      // It may have left because of a failure, news of which is on its way.
      control_.suspect({Errc::peer_lost, trail.to_string(timeout_), trail.culprit()});
    } else if (overdue && trail.is_circle()) {
      // A rank in it may know better: that it cannot reach the next.
      control_.suspect({Errc::timeout, trail.to_string(timeout_), trail.culprit()});
    } else if (overdue) {
      control_.fail({Errc::timeout, trail.to_string(timeout_), trail.culprit()});
    } else {
      log_.warn("{}", trail.to_string(quiet));
      progress = {.warned = true, .search_began = {}};
    }
  }

  ControlPlane& control_;
  const std::vector<Card>& cards_;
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
