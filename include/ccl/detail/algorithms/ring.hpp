#pragma once

#include "algorithm.hpp"

// Ring algorithms: each rank receives from the previous rank and sends to the next.
//
//   0 --> 1 --> 2 --> 3      reduce_scatter:     each part goes round once and ends at its owner
//   ^                 |      all_gather:         each part starts at its owner and goes round once
//   +-----------------+      all_reduce:         the one and then the other, 2 (n - 1) hops
//                            broadcast, reduce:  a chain that starts or ends at the root
namespace ccl::inline v1::detail {

struct Ring : AlgorithmDefaults {
  static constexpr const char* name = "ring";
  static constexpr KernelFamily kernel = KernelFamily::generic;
  static constexpr Links links = Links::rings;
  static constexpr bool neighbours_only = true;
  static constexpr bool overwrites_sent_input = false;
  static constexpr int rounds_per_pass = schedule_window / 2;

 protected:
  /// Step `index` of two laps, of which the steps `first` to `last` run. The first lap reduces.
  CCL_HOST_DEVICE static constexpr Step lap_step(const Position& me, int index, int first,
                                                 int last) {
    const int at_owner = me.size - 1;
    int position = me.ring_position - 1 - index;
    // A loop would be compiled into a division, which a kernel would feel in every step.
    position += position >= 0 ? 0 : (position >= -me.size ? me.size : 2 * me.size);
    return {.from = Peers::of(index > first ? me.previous : -1),
            .to = Peers::of(index < last ? me.next : -1),
            .part = me.ring[position],
            .load = index <= at_owner,
            .store = index >= at_owner,
            .finish = index == at_owner};
  }

  static constexpr Cost cost_of_laps(const CostInput& in, std::uint64_t laps) {
    return {.part = in.part,
            .sent = laps * in.peers * in.part,
            .copied = in.part,
            .hops = laps * in.peers,
            .network_hops = laps * min(in.nodes, in.peers),
            .steps = laps * in.peers + 1,
            .messages = laps * in.peers,
            .lockstep = true};
  }

  static constexpr Cost cost_of_chain(const CostInput& in) {
    return {.part = in.bytes,
            .sent = in.bytes,
            .copied = in.bytes,
            .hops = in.peers,
            .network_hops = min(in.nodes, in.peers),
            .pipelined = true};
  }
};

struct RingAllReduce : Ring {
  static constexpr Collective collective = Collective::all_reduce;

  static constexpr int parts(int size) { return size; }
  static constexpr int ll_small_messages_per_slot(int size) { return size - 1; }
  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int /*root*/, int index) {
    return {2 * me.size - 1, lap_step(me, index, 0, 2 * me.size - 2)};
  }
  static constexpr Cost cost(const CostInput& in) { return cost_of_laps(in, 2); }
};

struct RingReduceScatter : Ring {
  static constexpr Collective collective = Collective::reduce_scatter;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int /*root*/, int index) {
    return {me.size, lap_step(me, index, 0, me.size - 1)};
  }
  static constexpr Cost cost(const CostInput& in) { return cost_of_laps(in, 1); }
};

struct RingAllGather : Ring {
  static constexpr Collective collective = Collective::all_gather;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int /*root*/, int index) {
    const int first = me.size - 1;
    Step step = lap_step(me, first + index, first, 2 * first);
    step.finish = false;
    return {me.size, step};
  }
  static constexpr Cost cost(const CostInput& in) { return cost_of_laps(in, 1); }
};

struct RingBroadcast : Ring {
  static constexpr Collective collective = Collective::broadcast;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int root, int index) {
    const bool is_root = me.rank == root;
    const Step step{.from = Peers::of(is_root ? -1 : me.previous),
                    .to = Peers::of(me.next == root ? -1 : me.next),
                    .load = is_root,
                    .store = true};
    return with_header_check(me, index, {1, step}, is_root, me.next == root);
  }
  static constexpr Cost cost(const CostInput& in) { return cost_of_chain(in); }
};

struct RingReduce : Ring {
  static constexpr Collective collective = Collective::reduce;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int root, int index) {
    const bool is_root = me.rank == root;
    const Step step{.from = Peers::of(me.previous == root ? -1 : me.previous),
                    .to = Peers::of(is_root ? -1 : me.next),
                    .load = true,
                    .store = is_root,
                    .finish = is_root};
    return with_header_check(me, index, {1, step}, me.previous == root, is_root);
  }
  static constexpr Cost cost(const CostInput& in) { return cost_of_chain(in); }
};

}  // namespace ccl::inline v1::detail
