#pragma once

#include "direct.hpp"

// Two-shot algorithms: the buffer is cut into a part for each rank. Part p goes to rank p, which
// reduces it and sends the result to all. That is two hops and the least traffic.
//
//   rank 0: a0 a1  --scatter-->  a0+b0  --gather-->  a0+b0 a1+b1
//   rank 1: b0 b1                a1+b1               a0+b0 a1+b1
namespace ccl::inline v1::detail {

struct TwoShot : Direct {
  static constexpr const char* variant = " (two-shot)";
  static constexpr int zero_copy_step = 1;
  static constexpr int hops = 2;
  static constexpr bool ends_in_all_gather = true;

  static constexpr int parts(int size) { return size; }
  static constexpr Cost cost(const CostInput& in) {
    return {.part = in.part,
            .sent = 2 * in.peers * in.part,
            .copied = in.part,
            .hops = 2,
            .steps = 3,
            .messages = 2 * in.peers};
  }
};

struct TwoShotAllReduce : TwoShot {
  static constexpr Collective collective = Collective::all_reduce;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int /*root*/, int index) {
    if (index == 0) return {3, scatter_to(others(me))};
    if (index == 1) return {3, reduce_all(me, me.rank, others(me), 1)};
    return {3, gather_from(others(me), 2)};
  }
};

/// Only the root scatters, and all ranks share the copying.
struct TwoShotBroadcast : TwoShot {
  static constexpr Collective collective = Collective::broadcast;

  static constexpr int ll_small_messages_per_slot(int /*size*/) { return 0; }
  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int root, int index) {
    const bool is_root = me.rank == root;
    if (index == 0) return {3, scatter_to(is_root ? others(me) : Peers{})};
    if (index == 2) return {3, gather_from(others(me), 2)};
    const Peers from = Peers::of(is_root ? -1 : root);
    return {3,
            {.from = from,
             .to = others(me),
             .part = me.rank,
             .load = is_root,
             .store = true,
             .lag = 1}};
  }
  static constexpr Cost cost(const CostInput& in) {
    Cost cost = TwoShot::cost(in);
    // It sends twice as much, which pays only where kernels write into each other's memory.
    cost.usable = in.has_small_kernels;
    return cost;
  }
};

}  // namespace ccl::inline v1::detail
