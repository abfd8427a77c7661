#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace ccl::inline v1::detail {

/// Says which of a thread's connections each pass polls. After an all-to-all there is one to every
/// rank, and polling them all would slow down the few that a ring uses. So among many connections,
/// the quiet ones take turns.
class PollSchedule {
 public:
  /// Every connection is polled at least once in this many passes.
  static constexpr std::size_t max_period = 16;

  /// `poll(index)` and this function return whether anything moved.
  template <class Poll>
  bool pass(std::size_t connections, bool polls_all, const Poll& poll) {
    moved_in_.resize(connections, busy_passes_);
    const std::size_t period =
        polls_all ? 1 : std::clamp<std::size_t>(connections / 16, 1, max_period);
    bool moved = false;
    for (std::size_t index = 0, turn = ++passes_ % period; index < connections; ++index) {
      const bool has_turn = index == turn;
      if (has_turn) turn += period;
      if ((!has_turn && busy_passes_ - moved_in_[index] > quiet_after) || !poll(index)) continue;
      moved_in_[index] = busy_passes_;
      moved = true;
    }
    busy_passes_ += moved ? 1 : 0;
    return moved;
  }

 private:
  static constexpr std::uint64_t quiet_after = 256;

  std::size_t passes_ = 0;
  /// Counts the passes in which something moved.
  std::uint64_t busy_passes_ = 0;
  std::vector<std::uint64_t> moved_in_;
};

}  // namespace ccl::inline v1::detail
