#pragma once

#include "scratch.hpp"

// Bruck's all-gather, in ceil(log2 n) hops for any rank count. A rank's scratch holds the parts in
// the order rank, rank + 1, and so on. For each distance d = 1, 2, 4, ..., it sends what it has to
// rank - d, and appends what rank + d sends. For rank 0 of 6:
//
//   start                0 . . . . .
//   d = 1, from rank 1   0 1 . . . .
//   d = 2, from rank 2   0 1 2 3 . .
//   d = 4, from rank 4   0 1 2 3 4 5     (only the parts that are still missing)
namespace ccl::inline v1::detail {

struct BruckAllGather : ScratchAlgorithm {
  static constexpr const char* name = "bruck";
  static constexpr Collective collective = Collective::all_gather;

  static constexpr ScheduleEntry at(const Position& me, int /*root*/, int index) {
    const int steps = 2 * log2_ceil(me.size) + 2;
    if (index == 0) return {steps, copy_to_scratch(me.rank, {0, 1})};
    if (index == steps - 1) return {steps, copy_from_scratch(me.rank, {0, me.size})};
    const int distance = 1 << (index - 1) / 2;
    const int count = min(distance, me.size - distance);
    const Peers to = Peers::of((me.rank + me.size - distance) % me.size);
    const Peers from = Peers::of((me.rank + distance) % me.size);
    if (index % 2 == 1)
      return {steps, {.to = to, .part = me.rank, .load = true, .slots = {0, count}}};
    return {steps, {.from = from, .part = me.rank, .store = true, .slots = {distance, count}}};
  }
  static constexpr Cost cost(const CostInput& in) {
    const auto hops = static_cast<std::uint64_t>(log2_ceil(static_cast<int>(in.size)));
    return scratch_cost(in, hops, in.peers * in.part);
  }
};

}  // namespace ccl::inline v1::detail
