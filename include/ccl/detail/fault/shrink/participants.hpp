#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>
#include <vector>

#include "../../control/control_plane.hpp"
#include "messages.hpp"

namespace ccl::inline v1::detail {

/// Which ranks are still worth waiting for in a recovery. It is used on the control thread,
/// and goes by its clock, so a pause of this rank counts against no other.
class Participants {
 public:
  /// How long the leader is given to deal with one message from every rank. All paces and limits
  /// grow by it, so that a large job does not bury its leader and then give it up.
  static std::chrono::milliseconds crowd_time(int size) {
    return std::chrono::milliseconds{5} * size;
  }

  Participants(ControlPlane& control, std::chrono::milliseconds timeout,
               const std::vector<int>& excluded, Function<void(int)> knock)
      : control_{control},
        knock_{std::move(knock)},
        ranks_(static_cast<std::size_t>(control.size())) {
    using std::chrono::milliseconds;
    constexpr milliseconds longest_silence{5000};
    silence_limit_ = timeout.count() == 0
                         ? longest_silence
                         : std::clamp(timeout, milliseconds{1000}, longest_silence);
    silence_limit_ += 10 * crowd_time(control.size());
    for (Record& record : ranks_) record.deadline = deadline_after(timeout, now());
    for (const int rank : excluded) record_of(rank).excluded = true;
    last_extension_ = deadline_after(timeout, deadline_after(timeout, now()));
    // It has been waited for already.
    const MaybeError failure = control.health().recorded();
    const int late =
        failure && failure->code() == Errc::timeout ? failure->culprit().value_or(-1) : -1;
    if (late >= 0 && late < control.size()) record_of(late).deadline = now() + silence_limit_;
  }

  [[nodiscard]] bool is_excluded(int rank) const {
    return ranks_[static_cast<std::size_t>(rank)].excluded;
  }

  void hear(int rank, const ShrinkMessage& note) {
    const ShrinkMessageKind kind = note.kind;
    Record& record = record_of(rank);
    // It cannot come until that wait has ended, which takes a timeout of its own.
    if (note.is_waiting && now() < last_extension_)
      record.deadline = std::max(record.deadline, now() + silence_limit_);
    record.silent_since.reset();
    record.present = record.present ||
                     (kind != ShrinkMessageKind::absent && kind != ShrinkMessageKind::resigned);
    record.resigned = record.resigned || kind == ShrinkMessageKind::resigned;
  }

  /// Knocks if it is time to.
  [[gnu::cold]] bool expects(int rank) {
    if (rank == control_.rank()) return true;
    Record& record = record_of(rank);
    if (control_.is_gone(rank) || record.resigned || record.excluded) return false;
    if (record.silent_since && now() - *record.silent_since > silence_limit_) return false;
    // A rank that is overdue is asked once more: it may be present by now, or gone.
    const bool has_answered = record.knocked && !record.silent_since;
    if (has_answered && !record.present && *record.knocked > record.deadline) return false;
    if (!record.knocked || now() - *record.knocked >= knock_interval_) knock(rank);
    return true;
  }

  /// An excluded rank is asked once, and given a moment to say that it excludes this one in turn.
  [[gnu::cold]] bool may_object(int rank) {
    if (control_.is_gone(rank)) return false;
    if (!record_of(rank).knocked) knock(rank);
    return record_of(rank).silent_since && !is_slow(rank);
  }

  [[nodiscard]] bool is_slow(int rank) {
    const Record& record = record_of(rank);
    return record.silent_since && now() - *record.silent_since > knock_interval_;
  }

 private:
  struct Record {
    bool present = false;
    bool resigned = false;
    bool excluded = false;
    std::optional<Clock::time_point> knocked;
    std::optional<Clock::time_point> silent_since;
    /// For calling `shrink`.
    Clock::time_point deadline;
  };

  [[nodiscard]] Clock::time_point now() const { return control_.loop().now(); }

  void knock(int rank) {
    Record& record = record_of(rank);
    record.knocked = now();
    if (!record.silent_since) record.silent_since = record.knocked;
    knock_(rank);
  }

  Record& record_of(int rank) { return ranks_[static_cast<std::size_t>(rank)]; }

  ControlPlane& control_;
  Function<void(int)> knock_;
  std::chrono::milliseconds knock_interval_ =
      std::chrono::milliseconds{200} + crowd_time(control_.size());
  std::chrono::milliseconds silence_limit_{};
  Clock::time_point last_extension_;
  std::vector<Record> ranks_;
};

}  // namespace ccl::inline v1::detail
