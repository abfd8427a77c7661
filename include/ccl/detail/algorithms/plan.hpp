#pragma once

#include <vector>

#include "../util/lists.hpp"
#include "binary_tree.hpp"
#include "position.hpp"

namespace ccl::inline v1::detail {

/// The rings and trees of a communicator, which are the same on every rank. An order lists all
/// ranks node by node, and gives one ring and two trees. Channel i of a call follows the i-th ring
/// or tree, starting over when there are more channels than those.
///
/// A tree has two levels: each node's ranks are below one of them, its head, and the heads
/// form a binary tree.
struct Plan {
  std::vector<std::vector<int>> orders;
  /// Where the counts of calls and device messages start. Tests start them just short of wrapping.
  std::uint32_t first_count = 0;
  /// Each rank's node, and where each node starts in a channel, with the end. Both may be empty for
  /// one node.
  std::vector<int> node_of{};
  std::vector<int> node_starts{};
  /// Within a node, trees are chains along the ring, since other pairs have worse links.
  bool chains = false;
  /// Rings pass through every other node backward, and so leave one node and enter the next by
  /// NICs of the same number, which clusters put on one switch.
  bool alternates = false;

  [[nodiscard]] int size() const { return count_of(orders.front()); }
  [[nodiscard]] int rings() const { return count_of(orders); }
  [[nodiscard]] int trees() const { return 2 * rings(); }
  [[nodiscard]] int nodes() const { return node_of.empty() ? 1 : count_of(node_starts) - 1; }
  [[nodiscard]] int node_of_rank(int rank) const {
    return node_of.empty() ? 0 : item(node_of, rank);
  }
  [[nodiscard]] bool runs_backward(int node) const { return alternates && node % 2 == 1; }

  /// The result points into the plan.
  [[nodiscard, gnu::cold]] Position position(int rank, int channel) const {
    const std::vector<int>& ring = item(orders, channel % rings());
    const bool second = channel / rings() % 2 == 1;
    Position me = in_tree(rank, ring, second);
    me.ring = ring.data();
    me.previous = item(ring, (me.ring_position + size() - 1) % size());
    me.next = item(ring, (me.ring_position + 1) % size());
    me.next_is_leaf = in_tree(me.next, ring, second).children.count() == 0;
    return me;
  }

 private:
  /// One node's ranks, numbered in the order of a tree.
  struct Members {
    const int* ranks;
    int count;
    bool backward;

    [[nodiscard]] int operator[](int index) const {
      return index < 0 || index >= count ? -1 : ranks[backward ? count - 1 - index : index];
    }
  };

  /// The second tree has its heads at the other end, where the ring leaves the node.
  [[nodiscard]] Members members(int node, const std::vector<int>& ring, bool second) const {
    if (node < 0) return {nullptr, 0, false};
    if (nodes() == 1) return {ring.data(), size(), second && chains};
    const int start = item(node_starts, node);
    return {ring.data() + start, item(node_starts, node + 1) - start,
            second != runs_backward(node)};
  }

  [[nodiscard]] Position in_tree(int rank, const std::vector<int>& ring, bool second) const {
    const int node = node_of_rank(rank);
    const Members own = members(node, ring, second);
    int offset = 0;
    while (own.ranks[offset] != rank) ++offset;
    const int index = own.backward ? own.count - 1 - offset : offset;
    const BinaryTree within{own.count, second && nodes() == 1};
    const BinaryTree between{nodes(), second};
    const auto head = [&](int of) { return members(of, ring, second)[chains ? 0 : within.top()]; };

    Position me{.rank = rank,
                .size = size(),
                .ring_position = static_cast<int>(own.ranks - ring.data()) + offset,
                .parent = own[chains ? index - 1 : within.parent(index)],
                .depth = between.depth(node) + (chains ? index : within.depth(index)),
                .top = head(between.top())};
    if (me.parent < 0) {
      me.parent = head(between.parent(node));
      me.children.add(head(between.left_child(node)));
      me.children.add(head(between.right_child(node)));
    }
    me.children.add(chains ? -1 : own[within.left_child(index)]);
    me.children.add(own[chains ? index + 1 : within.right_child(index)]);
    return me;
  }
};

}  // namespace ccl::inline v1::detail
