#pragma once

#include "sendrecv.hpp"

// Direct algorithms: data goes straight to the rank that needs it, in one hop. Each element is
// reduced once, in rank order. Every pair of ranks needs a link.
//
//     0 --- 1      reduce_scatter, all_to_all:  each rank sends its part p to rank p
//     | \ / |      all_gather:                  each rank sends its own part to all
//     | / \ |      broadcast, scatter:          the root sends to all
//     3 --- 2      reduce, gather:              all send to the root
namespace ccl::inline v1::detail {

struct Direct : AlgorithmDefaults {
  static constexpr const char* name = "direct";
  static constexpr KernelFamily kernel = KernelFamily::direct;
  static constexpr Links links = Links::all_pairs;
  static constexpr bool single_reduction = true;
  static constexpr bool overwrites_sent_input = false;

  static constexpr int ll_small_messages_per_slot(int /*size*/) { return 1; }
  static constexpr Cost cost(const CostInput& in) {
    return {.part = in.part,
            .sent = in.peers * in.part,
            .copied = in.part,
            .steps = 2,
            .messages = in.peers};
  }

 protected:
  CCL_HOST_DEVICE static constexpr Peers others(const Position& me) {
    return Peers::all_but(me.rank, me.size);
  }
  CCL_HOST_DEVICE static constexpr Step reduce_all(const Position& me, int part, Peers to,
                                                   int lag) {
    return {others(me), to, part, /*load=*/true, /*store=*/true, /*finish=*/true, lag};
  }
  CCL_HOST_DEVICE static constexpr Step copy_own_part(const Position& me, Peers to = {}) {
    return {.to = to, .part = me.rank, .load = true, .store = true};
  }
  CCL_HOST_DEVICE static constexpr Step scatter_to(Peers to) {
    return {.to = to, .action = Action::scatter};
  }
  CCL_HOST_DEVICE static constexpr Step gather_from(Peers from, int lag) {
    return {.from = from, .lag = lag, .action = Action::gather};
  }
};

struct DirectReduceScatter : Direct {
  static constexpr Collective collective = Collective::reduce_scatter;
  static constexpr int zero_copy_step = 1;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int /*root*/, int index) {
    return {2, index == 0 ? scatter_to(others(me)) : reduce_all(me, me.rank, {}, 1)};
  }
};

struct DirectAllGather : Direct {
  static constexpr Collective collective = Collective::all_gather;
  static constexpr bool ends_in_all_gather = true;
  static constexpr int zero_copy_step = 0;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int /*root*/, int index) {
    return {2, index == 0 ? copy_own_part(me, others(me)) : gather_from(others(me), 1)};
  }
};

struct DirectAllToAll : Direct {
  static constexpr Collective collective = Collective::all_to_all;
  static constexpr bool overwrites_sent_input = true;
  static constexpr int zero_copy_step = 0;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int /*root*/, int index) {
    if (index == 0) return {3, scatter_to(others(me))};
    return {3, index == 1 ? copy_own_part(me) : gather_from(others(me), 1)};
  }
};

struct DirectBroadcast : Direct {
  static constexpr Collective collective = Collective::broadcast;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int root, int index) {
    const ScheduleEntry at_root{1, {.to = others(me), .load = true, .store = true}};
    const bool is_root = me.rank == root;
    return with_header_check(me, index, is_root ? at_root : receive_from(root), is_root,
                             me.next == root);
  }
  static constexpr Cost cost(const CostInput& in) {
    const std::uint64_t copies = in.shares_payloads ? 1 : in.peers;
    return {.part = in.bytes, .sent = copies * in.bytes, .messages = in.peers};
  }
};

struct DirectReduce : Direct {
  static constexpr Collective collective = Collective::reduce;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int root, int index) {
    const ScheduleEntry at_root{1, reduce_all(me, 0, {}, 0)};
    const bool is_root = me.rank == root;
    return with_header_check(me, index, is_root ? at_root : send_to(root), !is_root,
                             me.next != root);
  }
  static constexpr Cost cost(const CostInput& in) {
    return {.part = in.bytes, .sent = in.peers * in.bytes, .messages = in.peers};
  }
};

struct DirectScatter : Direct {
  static constexpr Collective collective = Collective::scatter;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int root, int index) {
    const ScheduleEntry at_root{2, index == 1 ? scatter_to(others(me)) : copy_own_part(me)};
    const bool is_root = me.rank == root;
    return with_header_check(me, index, is_root ? at_root : receive_from(root, me.rank), is_root,
                             me.next == root);
  }
};

struct DirectGather : Direct {
  static constexpr Collective collective = Collective::gather;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int root, int index) {
    const ScheduleEntry at_root{2, index == 1 ? gather_from(others(me), 0) : copy_own_part(me)};
    const bool is_root = me.rank == root;
    return with_header_check(me, index, is_root ? at_root : send_to(root, me.rank), !is_root,
                             me.next != root);
  }
};

}  // namespace ccl::inline v1::detail
