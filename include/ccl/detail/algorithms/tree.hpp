#pragma once

#include "algorithm.hpp"

// Tree algorithms. Channels alternate between the two trees of binary_tree.hpp, and slices are
// pipelined: each moves one level in a round.
//
//        top          all_reduce:  reduce on the way up, and broadcast on the way down
//       /   \         reduce:      up, and then from the top to the root
//      o     o        broadcast:   from the root to the top, and then down
//     / \   / \       A "root" here is the call's root, and the "top" is the tree's.
//    o   o o   o
namespace ccl::inline v1::detail {

struct Tree : AlgorithmDefaults {
  static constexpr const char* name = "tree";
  static constexpr KernelFamily kernel = KernelFamily::generic;
  static constexpr Links links = Links::trees;
  static constexpr bool overwrites_sent_input = false;

  /// The cost of one way through the tree, and of the hop between its top and the root.
  static constexpr Cost cost(const CostInput& in) {
    return {.part = in.bytes,
            .sent = 2 * in.bytes,
            .copied = in.bytes,
            .hops = in.local_depth + in.network_depth + 1,
            .network_hops = in.network_depth + 1,
            .steps = 2,
            .messages = 3,
            .pipelined = true};
  }
};

struct TreeAllReduce : Tree {
  static constexpr Collective collective = Collective::all_reduce;
  static constexpr bool neighbours_only = true;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int /*root*/, int index) {
    const Peers& children = me.children;
    const Peers parent = Peers::of(me.parent);
    if (me.parent < 0)
      return {1, {.from = children, .to = children, .load = true, .store = true, .finish = true}};
    if (index == 0) return {2, {.from = children, .to = parent, .load = true}};
    return {2, {.from = parent, .to = children, .store = true, .lag = 2 * me.depth}};
  }
  static constexpr Cost cost(const CostInput& in) {
    const std::uint64_t sent = min<std::uint64_t>(in.peers, 2) * in.bytes;
    return {.part = in.bytes,
            .sent = sent,
            .copied = in.bytes / 2,
            .hops = 2 * (in.local_depth + in.network_depth),
            .network_hops = 2 * in.network_depth,
            .steps = 2,
            .messages = 3,
            // Neither of two nodes is an inner one, so data crosses the network once each way.
            .link_bytes = in.nodes == 2 ? in.bytes : sent,
            .pipelined = true};
  }
};

struct TreeBroadcast : Tree {
  static constexpr Collective collective = Collective::broadcast;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int root, int index) {
    const bool is_top = me.parent < 0;
    const bool starts = is_top && me.rank == root;
    ScheduleEntry inner{1,
                        {.from = Peers::of(starts ? -1 : (is_top ? root : me.parent)),
                         .to = me.children,
                         .load = starts,
                         .store = true}};
    if (me.rank == root && !is_top) {
      inner.steps = 2;
      inner.step.lag = me.depth + 1;
      if (index == 1) inner.step = {.to = Peers::of(me.top), .load = true};
    }
    return with_header_check(me, index, inner, starts, me.next == root && root == me.top);
  }
};

struct TreeReduce : Tree {
  static constexpr Collective collective = Collective::reduce;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int root, int index) {
    const bool is_top = me.parent < 0;
    const bool is_root = me.rank == root;
    ScheduleEntry inner{1,
                        {.from = me.children,
                         .to = Peers::of(is_top ? (is_root ? -1 : root) : me.parent),
                         .load = true,
                         .store = is_top && is_root,
                         .finish = is_top}};
    if (is_root && !is_top) {
      inner.steps = 2;
      if (index > 1) inner.step = {.from = Peers::of(me.top), .store = true, .lag = me.depth + 1};
    }
    return with_header_check(me, index, inner, me.children.count() == 0 && !is_root,
                             me.next_is_leaf && me.next != root);
  }
};

}  // namespace ccl::inline v1::detail
