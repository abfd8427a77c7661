#pragma once

#include "table.hpp"

namespace ccl::inline v1::detail {

/// The schedule of a row that is chosen at run time.
struct Schedule {
  AlgorithmId algorithm{};
  /// In a transfer, this is the peer.
  int root = -1;

  [[nodiscard]] constexpr ScheduleEntry at(const Position& me, int index) const {
    return info_of(algorithm).at(me, root, index);
  }
};

constexpr bool has_zero_copy_step(AlgorithmId id) { return info_of(id).zero_copy_step >= 0; }

/// The small-message kernels give each word a thread. These are their limits: the most ranks, the
/// most steps of a direct schedule, and the most bytes of a part in one channel.
inline constexpr int max_small_ranks = 8;
inline constexpr int max_small_direct_steps = 4;
inline constexpr std::uint64_t max_small_slice = 8192;

/// Returns the largest slice that an algorithm's small-message kernel takes, or 0 if it has none.
constexpr std::uint64_t small_slice_limit(AlgorithmId id, int size, std::uint64_t slot_bytes) {
  const auto messages = static_cast<std::uint64_t>(info_of(id).ll_small_messages_per_slot(size));
  if (size > max_small_ranks || messages == 0) return 0;
  return min(slot_bytes / messages / 512 * 512, max_small_slice);
}

/// Returns how many passes a direct schedule takes if no step may wait for one of the same pass.
constexpr std::int64_t separate_passes(AlgorithmId id, std::int64_t rounds) {
  return rounds + info_of(id).hops;
}

inline constexpr int all_passes = -1;

/// Counts the passes over a schedule's steps. A round is one slice of each part on each channel. In
/// pass p, a step works on round p - lag. If a pass has k rounds, it works on the k rounds from
/// p k - lag on.
class Passes {
 public:
  /// `only_pass` picks one of the `separate_passes`.
  CCL_HOST_DEVICE constexpr explicit Passes(std::int64_t rounds, int only_pass = all_passes,
                                            int rounds_per_pass = 1)
      : rounds_{rounds},
        only_pass_{only_pass},
        width_{rounds > 1 && only_pass == all_passes ? rounds_per_pass : 1} {}

  [[nodiscard]] CCL_HOST_DEVICE constexpr std::int64_t round(const Step& step) const {
    if (only_pass_ != all_passes) return only_pass_ - step.separate_lag();
    return rounds_ == 1 ? 0 : first_ + repeat_ - step.lag;
  }

  /// Returns whether the step has anything to do in this pass.
  [[nodiscard]] CCL_HOST_DEVICE constexpr bool is_due(const Step& step) const {
    if (step.from.count() == 0 && step.to.count() == 0 && !step.store) return false;
    return step.header_only ? round(step) == 0 : round(step) >= 0 && round(step) < rounds_;
  }

  /// Moves the current step to its next round in this pass. Returns false if there is none, and
  /// the next step begins.
  CCL_HOST_DEVICE constexpr bool next_round() {
    if (++repeat_ == width_) repeat_ = 0;
    return repeat_ != 0;
  }

  /// Moves to the next pass, given the last step's lag. Returns false if there is none.
  CCL_HOST_DEVICE constexpr bool next(int last_lag) {
    // With one round there is nothing to overlap, and the steps simply run in order.
    return rounds_ != 1 && only_pass_ == all_passes && (first_ += width_) < rounds_ + last_lag;
  }

 private:
  std::int64_t rounds_;
  int only_pass_;
  int width_;
  /// The first round of this pass, and how many the current step has run since.
  std::int64_t first_ = 0;
  int repeat_ = 0;
};

/// Walks one rank's steps for all rounds, in the order in which they must run.
class Cursor {
 public:
  constexpr Cursor(Schedule schedule, const Position& position, std::int64_t rounds,
                   int only_pass = all_passes, int rounds_per_pass = 1)
      : schedule_{schedule}, position_{&position}, passes_{rounds, only_pass, rounds_per_pass} {}

  /// Moves to the first step, or to the next. Returns false if there is none.
  constexpr bool advance() {
    do {
      if (index_ >= 0 && passes_.next_round()) continue;
      if (++index_ == current_.steps) {
        if (!passes_.next(step().lag)) return false;
        index_ = 0;
      }
      current_ = schedule_.at(*position_, index_);
    } while (!passes_.is_due(step()));
    return true;
  }

  [[nodiscard]] constexpr const Step& step() const { return current_.step; }
  [[nodiscard]] constexpr std::int64_t round() const { return passes_.round(step()); }

 private:
  Schedule schedule_;
  const Position* position_;
  Passes passes_;
  int index_ = -1;
  ScheduleEntry current_{1};
};

}  // namespace ccl::inline v1::detail
