#pragma once

#include "bruck_all_gather.hpp"

// Bruck's all-gather run backward, which is a reduce-scatter in ceil(log2 n) hops. For each
// distance d = ..., 4, 2, 1, a rank sends the slots from d on to rank + d, and reduces what
// rank - d sends into its first slots. For rank 0 of 6, the contributions in each slot are:
//
//   start                1 1 1 1 1 1
//   d = 4, from rank 2   2 2 1 1 . .
//   d = 2, from rank 4   3 3 . . . .
//   d = 1, from rank 5   6 . . . . .
namespace ccl::inline v1::detail {

struct BruckReduceScatter : BruckAllGather {
  static constexpr Collective collective = Collective::reduce_scatter;

  static constexpr ScheduleEntry at(const Position& me, int /*root*/, int index) {
    if (me.size == 1) return {1, {.load = true, .store = true, .finish = true}};
    const int levels = log2_ceil(me.size);
    const int steps = 4 * levels + 2;
    if (index == 0) return {steps, copy_to_scratch(me.rank, {0, me.size})};
    if (index == steps - 1) return {steps, copy_from_scratch(me.rank, {0, 1})};

    // A step cannot mix unreduced input with partial results, and after the first level only the
    // first `reduced` slots hold results. So a level has two sends and then two receives. The first
    // of each is empty unless the level has to be split.
    const int level = (index - 1) / 4;
    const int distance = 1 << (levels - 1 - level);
    const int reduced = level == 0 ? 0 : (level == 1 ? me.size - 2 * distance : 2 * distance);
    const int split = reduced % distance;
    Slots slots{0, split};
    if (index % 2 == 0) slots = {split, min(distance, me.size - distance) - split};
    if (slots.count == 0) return {steps};

    const bool sends = (index - 1) % 4 < 2;
    if (sends) slots.first += distance;
    return {steps,
            {.from = Peers::of(sends ? -1 : (me.rank + me.size - distance) % me.size),
             .to = Peers::of(sends ? (me.rank + distance) % me.size : -1),
             .part = me.rank,
             .load = true,
             .store = !sends,
             .finish = !sends && distance == 1,
             .slots = slots,
             .partial = slots.first < reduced}};
  }
};

}  // namespace ccl::inline v1::detail
