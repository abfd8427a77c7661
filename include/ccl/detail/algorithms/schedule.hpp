#pragma once

#include <cstdint>

#include "../../config.hpp"
#include "direct.hpp"
#include "ring.hpp"
#include "tree.hpp"

namespace ccl::inline v1::detail {

enum class Pattern : std::uint8_t {
  one_shot_all_reduce,
  two_shot_all_reduce,
  direct_reduce,
  direct_broadcast,
  two_shot_broadcast,
  direct_all_gather,
  direct_reduce_scatter,
  direct_all_to_all,
  direct_gather,
  direct_scatter,
  send,
  receive,
  ring_all_reduce,
  ring_reduce,
  ring_broadcast,
  ring_all_gather,
  ring_reduce_scatter,
  tree_all_reduce,
  tree_reduce,
  tree_broadcast,
};

CCL_HOST_DEVICE constexpr bool is_transfer(Pattern pattern) {
  return pattern == Pattern::send || pattern == Pattern::receive;
}

constexpr Algorithm algorithm_of(Pattern pattern) {
  if (pattern < Pattern::ring_all_reduce) return Algorithm::direct;
  return pattern < Pattern::tree_all_reduce ? Algorithm::ring : Algorithm::tree;
}

/// Whether it cuts one buffer into a part for each rank, which goes to that rank and then to all.
constexpr bool is_two_shot(Pattern pattern) {
  return pattern == Pattern::two_shot_all_reduce || pattern == Pattern::two_shot_broadcast;
}

constexpr const char* algorithm_name(Pattern pattern) {
  if (pattern == Pattern::one_shot_all_reduce) return "direct (one-shot)";
  if (is_two_shot(pattern)) return "direct (two-shot)";
  if (algorithm_of(pattern) == Algorithm::direct) return "direct";
  return algorithm_of(pattern) == Algorithm::ring ? "ring" : "tree";
}

struct Schedule {
  Pattern pattern = Pattern::one_shot_all_reduce;
  /// Or the peer of a transfer.
  int root = -1;

  [[nodiscard]] CCL_HOST_DEVICE_LARGE constexpr Program at(const Position& place, int index) const {
    switch (pattern) {
      case Pattern::one_shot_all_reduce:
        return one_shot_all_reduce(place, index);
      case Pattern::two_shot_all_reduce:
        return two_shot_all_reduce(place, index);
      case Pattern::direct_reduce:
        return direct_reduce(place, root, index);
      case Pattern::direct_broadcast:
        return direct_broadcast(place, root, index);
      case Pattern::two_shot_broadcast:
        return two_shot_broadcast(place, root, index);
      case Pattern::direct_all_gather:
        return direct_all_gather(place, index);
      case Pattern::direct_reduce_scatter:
        return direct_reduce_scatter(place, index);
      case Pattern::direct_all_to_all:
        return direct_all_to_all(place, index);
      case Pattern::direct_gather:
        return direct_gather(place, root, index);
      case Pattern::direct_scatter:
        return direct_scatter(place, root, index);
      case Pattern::send:
        return send_to(root);
      case Pattern::receive:
        return receive_from(root);
      case Pattern::ring_all_reduce:
        return ring_all_reduce(place, index);
      case Pattern::ring_reduce:
        return ring_reduce(place, root, index);
      case Pattern::ring_broadcast:
        return ring_broadcast(place, root, index);
      case Pattern::ring_all_gather:
        return ring_all_gather(place, index);
      case Pattern::ring_reduce_scatter:
        return ring_reduce_scatter(place, index);
      case Pattern::tree_all_reduce:
        return tree_all_reduce(place, index);
      case Pattern::tree_reduce:
        return tree_reduce(place, root, index);
      case Pattern::tree_broadcast:
        break;
    }
    return tree_broadcast(place, root, index);
  }
};

/// Whether all data passes through one step. Ranks that can address each other's buffers need run
/// only that one.
constexpr bool has_sole_step(Pattern pattern) {
  return is_two_shot(pattern) || pattern == Pattern::direct_reduce_scatter ||
         pattern == Pattern::direct_all_gather || pattern == Pattern::direct_all_to_all;
}

CCL_HOST_DEVICE constexpr Step sole_step(Schedule schedule, const Position& place) {
  if (schedule.pattern == Pattern::direct_all_to_all) return scatter_to(others(place));
  if (schedule.pattern == Pattern::direct_all_gather) return copy_own_part(place, others(place));
  if (schedule.pattern == Pattern::two_shot_broadcast)
    return two_shot_broadcast(place, schedule.root, 1).step;
  return reduce_everyone(place, place.rank,
                         schedule.pattern == Pattern::two_shot_all_reduce ? others(place) : Peers{},
                         1);
}

/// The most ranks, and the most bytes of a part that a channel can have, in a kernel that gives
/// each word a thread.
inline constexpr int max_quick_ranks = 8;
inline constexpr std::uint64_t max_quick_slice = 8192;

/// The largest slice with which one round of the pattern can run in such a kernel, or 0.
constexpr std::uint64_t quick_slice_limit(Pattern pattern, int size, std::uint64_t slot_bytes) {
  if (size > max_quick_ranks) return 0;
  if (pattern == Pattern::ring_all_reduce && size > 1)
    return min(slot_bytes / static_cast<std::uint64_t>(size - 1) / 512 * 512, max_quick_slice);
  const bool has_quick_form = algorithm_of(pattern) == Algorithm::direct && !is_transfer(pattern) &&
                              pattern != Pattern::two_shot_broadcast;
  return has_quick_form ? min(slot_bytes, max_quick_slice) : 0;
}

/// How many passes a direct schedule takes, if no step may wait for one of the same pass.
constexpr std::int64_t separate_passes(Pattern pattern, std::int64_t rounds) {
  return rounds + (is_two_shot(pattern) ? 2 : 1);
}

inline constexpr int all_passes = -1;

/// Walks one rank's steps for all rounds, in the order in which they must run. The host executor,
/// the kernels and the tests' checker all follow it.
class Cursor {
 public:
  /// `only_pass` picks one of the `separate_passes`.
  CCL_HOST_DEVICE constexpr Cursor(Schedule schedule, const Position& place, std::int64_t rounds,
                                   int only_pass = all_passes)
      : schedule_{schedule}, place_{&place}, rounds_{rounds}, only_pass_{only_pass} {}

  /// Moves to the first step, or the next. Returns false when there is none.
  CCL_HOST_DEVICE_LARGE constexpr bool advance() {
    do {
      if (++index_ == current_.steps) {
        // With one round there is nothing to overlap, and the steps simply run in order.
        if (rounds_ == 1 || only_pass_ != all_passes || ++pass_ == rounds_ + current_.step.lag)
          return false;
        index_ = 0;
      }
      current_ = schedule_.at(*place_, index_);
    } while (!is_due());
    return true;
  }

  [[nodiscard]] CCL_HOST_DEVICE constexpr const Step& step() const { return current_.step; }

  [[nodiscard]] CCL_HOST_DEVICE constexpr std::int64_t round() const {
    if (only_pass_ != all_passes) return only_pass_ - step().patient_lag();
    return rounds_ == 1 ? 0 : pass_ - step().lag;
  }

 private:
  [[nodiscard]] CCL_HOST_DEVICE constexpr bool is_due() const {
    if (step().from.count() == 0 && step().to.count() == 0 && !step().store) return false;
    return step().greeting ? round() == 0 : round() >= 0 && round() < rounds_;
  }

  Schedule schedule_;
  const Position* place_;
  std::int64_t rounds_;
  int only_pass_;
  std::int64_t pass_ = 0;
  int index_ = -1;
  Program current_{1};
};

}  // namespace ccl::inline v1::detail
