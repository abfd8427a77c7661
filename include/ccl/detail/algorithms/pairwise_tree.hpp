#pragma once

#include "algorithm.hpp"

// Reductions in the pairwise order, with at most four links for each rank. Rank s makes the fold
// whose two sides meet between the ranks s - 1 and s, so every step has two operands and any kernel
// can run it. Results return down the same tree.
//
//            4              Ranks of a node that are numbered together fold among themselves first.
//        2       6          An odd rank folds its own input. An even one sends it to the next rank.
//      1   3   5   7
//     0 1 2 3 4 5 6 7       the inputs
namespace ccl::inline v1::detail {

/// A rank's place in that tree. Rank 0 makes no fold, and hangs below rank 1.
struct PairwiseNode {
  int rank;
  int parent = -1;
  int depth = 0;
  /// Its fold covers the inputs from `first` to before `end`.
  int first = 0;
  int end = 0;

  CCL_HOST_DEVICE_LARGE static PairwiseNode of(int rank, int size) {
    PairwiseNode node{.rank = rank, .end = size};
    for (int at = split(0, size); at != rank && at >= 0; at = split(node.first, node.end)) {
      node.parent = at;
      ++node.depth;
      node.first = rank < at ? node.first : at;
      node.end = rank < at ? at : node.end;
    }
    return node;
  }

  /// Returns the rank that folds a range of inputs, or -1 if there is only one.
  CCL_HOST_DEVICE static int split(int first, int end) {
    return end - first < 2 ? -1 : first + (1 << (levels(end - first) - 1));
  }

  /// Returns how many folds the first of so many inputs passes through.
  CCL_HOST_DEVICE static int levels(int inputs) {
#if defined(__CUDA_ARCH__)
    return 32 - __clz(inputs - 1);
#else
    return inputs == 1 ? 0 : 32 - __builtin_clz(static_cast<unsigned>(inputs - 1));
#endif
  }

  [[nodiscard]] CCL_HOST_DEVICE int left() const { return rank == 1 ? 0 : split(first, rank); }
  [[nodiscard]] CCL_HOST_DEVICE int right() const { return split(rank, end); }

  /// Returns whether a result for `target` passes through this rank.
  [[nodiscard]] CCL_HOST_DEVICE bool leads_to(int target) const {
    return target < end && (target > first || first == 0);
  }
};

template <Collective Kind>
struct PairwiseTree : AlgorithmDefaults {
  static constexpr const char* name = "tree";
  static constexpr const char* variant = " (pairwise)";
  static constexpr Collective collective = Kind;
  static constexpr KernelFamily kernel = KernelFamily::generic;
  static constexpr bool is_pairwise = true;
  static constexpr bool overwrites_sent_input = false;

  CCL_HOST_DEVICE static ScheduleEntry at(const Position& me, int root, int index) {
    const PairwiseNode node = PairwiseNode::of(me.rank, me.size);
    if constexpr (Kind == Collective::all_reduce) {
      return {phases, step(node, index, -1)};
    } else if constexpr (Kind == Collective::reduce) {
      return with_header_check(me, index, {phases, step(node, index - 1, root)},
                               me.rank == 0 && root != 0, me.next == 0 && root != 0);
    } else {
      // The parts follow each other through the tree, as rounds do in the other calls.
      const int part = index / phases - lag(node, index % phases);
      Step next = step(node, index % phases, part);
      next.part = part;
      next.lag = 0;
      return {phases * (me.size + lag(node, down)), part >= 0 && part < me.size ? next : Step{}};
    }
  }

  static Cost cost(const CostInput& in) {
    const std::uint64_t parts = Kind == Collective::reduce_scatter ? in.size : 1;
    const auto levels = [](std::uint64_t inputs) {
      return static_cast<std::uint64_t>(PairwiseNode::levels(static_cast<int>(inputs)));
    };
    return {.part = parts == 1 ? in.bytes : in.part,
            .sent = min<std::uint64_t>(in.peers, Kind == Collective::all_reduce ? 4 : 2) * in.bytes,
            .copied = in.bytes,
            .hops = 2 * levels(in.size),
            .network_hops = 2 * levels(in.nodes),
            .steps = phases * parts,
            .messages = 4 * parts,
            .pipelined = true};
  }

 private:
  enum Phase { input, fold, down, phases };

  /// Every message is received one pass after it is sent. A link may carry both inputs and results,
  /// and its ends thus take them in the same order.
  CCL_HOST_DEVICE static int lag(const PairwiseNode& node, int phase) {
    if (phase == input) return 0;
    return PairwiseNode::levels(2 * (node.end - node.rank) - 1) +
           (phase == fold ? 0 : 2 * node.depth);
  }

  /// The result goes to `target`, or to all if that is negative.
  CCL_HOST_DEVICE_LARGE static Step step(const PairwiseNode& node, int phase, int target) {
    const int rank = node.rank;
    const int left = node.left();
    const int right = node.right();
    const bool is_top = node.parent < 0;
    const bool for_all = Kind == Collective::all_reduce;
    Step step{.lag = lag(node, phase)};
    if (phase == input) {
      step.load = (rank == 0 && !is_top) || right >= 0;
      step.to = Peers::of(step.load ? rank + 1 : -1);
      return step;
    }
    if (phase == fold) {
      if (rank == 0 && !is_top) return step;
      step.from = Peers::of(left >= 0 ? left : rank - 1, right);
      step.to = Peers::of(node.parent);
      step.load = right < 0;
      step.finish = is_top;
      if (!is_top) return step;
    } else if (is_top || !(for_all || node.leads_to(target))) {
      return step;
    } else {
      step.from = Peers::of(node.parent);
    }
    step.to =
        Peers::of(for_all || target < rank ? left : -1, for_all || target > rank ? right : -1);
    step.store = for_all || target == rank;
    return step;
  }
};

}  // namespace ccl::inline v1::detail
