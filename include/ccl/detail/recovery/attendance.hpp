#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <vector>

#include "../control/control_plane.hpp"
#include "note.hpp"

namespace ccl::inline v1::detail {

/// Which ranks are still worth waiting for in a recovery.
class Attendance {
 public:
  /// How long the leader is given to deal with one message from every rank. All paces and limits
  /// grow by it, so that a large job does not bury its leader and then give it up.
  static std::chrono::milliseconds crowd_time(int size) {
    return std::chrono::milliseconds{5} * size;
  }

  Attendance(ControlPlane& control, std::chrono::milliseconds timeout)
      : control_{control}, ranks_(static_cast<std::size_t>(control.size())) {
    using std::chrono::milliseconds;
    constexpr milliseconds longest_silence{5000};
    silence_limit_ = timeout.count() == 0
                         ? longest_silence
                         : std::clamp(timeout, milliseconds{1000}, longest_silence);
    silence_limit_ += 10 * crowd_time(control.size());
    for (Record& record : ranks_) record.deadline = deadline_after(timeout);
    // It has been waited for already.
    const MaybeError failure = control.health().failure();
    const int late =
        failure && failure->code() == Errc::timeout ? failure->culprit().value_or(-1) : -1;
    if (late >= 0 && late < control.size())
      record_of(late).deadline = Clock::now() + silence_limit_;
  }

  void exclude(int rank) { record_of(rank).excluded = true; }
  [[nodiscard]] bool is_excluded(int rank) const {
    return ranks_[static_cast<std::size_t>(rank)].excluded;
  }

  void hear(int rank, NoteKind kind) {
    Record& record = record_of(rank);
    record.silent_since.reset();
    record.present = record.present || (kind != NoteKind::absent && kind != NoteKind::resigned);
    record.resigned = record.resigned || kind == NoteKind::resigned;
  }

  /// Knocks if it is time to.
  [[gnu::cold]] bool expects(int rank) {
    if (rank == control_.rank()) return true;
    Record& record = record_of(rank);
    const Clock::time_point now = Clock::now();
    if (control_.is_gone(rank) || record.resigned || record.excluded) return false;
    if (record.silent_since && now - *record.silent_since > silence_limit_) return false;
    // Even a rank that is overdue is asked once: it may be present, or gone.
    const bool has_answered = record.knocked && !record.silent_since;
    if (has_answered && !record.present && now > record.deadline) return false;
    if (!record.knocked || now - *record.knocked >= knock_interval_) {
      record.knocked = now;
      if (!record.silent_since) record.silent_since = now;
      control_.write(rank, Desk::recovery, Note{}.encode());
    }
    return true;
  }

  [[nodiscard]] bool is_slow(int rank) {
    const Record& record = record_of(rank);
    return record.silent_since && Clock::now() - *record.silent_since > knock_interval_;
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

  Record& record_of(int rank) { return ranks_[static_cast<std::size_t>(rank)]; }

  ControlPlane& control_;
  std::chrono::milliseconds knock_interval_ =
      std::chrono::milliseconds{200} + crowd_time(control_.size());
  std::chrono::milliseconds silence_limit_{};
  std::vector<Record> ranks_;
};

}  // namespace ccl::inline v1::detail
