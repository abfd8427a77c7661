#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "../base/text.hpp"
#include "binary_tree.hpp"
#include "place.hpp"

namespace ccl::inline v1::detail {

/// The routes of a communicator, the same on every rank. A channel is an order of all ranks, which
/// gives one ring and two trees. A call splits its data over lanes that run independently: lane i
/// follows the i-th ring or tree, starting over when there are more lanes than those.
struct Plan {
  std::vector<std::vector<int>> channels;
  /// Where the counts of calls and device messages start. Tests start them just short of wrapping.
  std::uint32_t first_count = 0;

  [[nodiscard]] int rings() const { return static_cast<int>(channels.size()); }
  [[nodiscard]] int trees() const { return 2 * rings(); }

  /// It points into the plan.
  [[nodiscard]] Place place(int rank, int lane) const {
    const std::vector<int>& ring = channels[static_cast<std::size_t>(lane % rings())];
    const std::vector<int>& order = channels[static_cast<std::size_t>(lane / 2 % rings())];
    const int size = static_cast<int>(ring.size());
    const int in_ring = position_in(ring, rank);
    const int in_tree = position_in(order, rank);
    const BinaryTree tree{size, lane % 2 == 1};
    return {.rank = rank,
            .size = size,
            .ring = ring.data(),
            .ring_position = in_ring,
            .previous = rank_at(ring, (in_ring + size - 1) % size),
            .next = rank_at(ring, (in_ring + 1) % size),
            .parent = rank_at(order, tree.parent(in_tree)),
            .first_child = rank_at(order, tree.left_child(in_tree)),
            .second_child = rank_at(order, tree.right_child(in_tree)),
            .depth = tree.depth(in_tree)};
  }

  /// The rings, and the trees as `rank` sees them.
  [[nodiscard]] std::string describe(int rank) const {
    std::string out;
    for (int ring = 0; ring < rings(); ++ring) {
      out += text("ring ", ring, ":");
      for (const int member : channels[static_cast<std::size_t>(ring)]) out += text(" ", member);
      out += "\n";
    }
    const auto name = [](int other) { return other < 0 ? "none" : text(other); };
    for (int tree = 0; tree < trees(); ++tree) {
      const Place own = place(rank, tree);
      out += text("tree ", tree, ": parent ", name(own.parent), ", children ",
                  name(own.first_child), " and ", name(own.second_child), "\n");
    }
    return out;
  }

 private:
  static int position_in(const std::vector<int>& order, int rank) {
    return static_cast<int>(std::find(order.begin(), order.end(), rank) - order.begin());
  }
  static int rank_at(const std::vector<int>& order, int position) {
    return position < 0 ? -1 : order[static_cast<std::size_t>(position)];
  }
};

/// One channel that visits the hosts one by one, so that a ring enters and leaves each once.
/// `host_of` numbers the hosts from 0.
inline Plan plan_by_host(const std::vector<int>& host_of) {
  std::vector<std::vector<int>> members(host_of.size());
  for (std::size_t rank = 0; rank < host_of.size(); ++rank) {
    members[static_cast<std::size_t>(host_of[rank])].push_back(static_cast<int>(rank));
  }
  std::vector<int> order;
  for (const std::vector<int>& ranks : members) {
    for (const int rank : ranks) order.push_back(rank);
  }
  return {{order}};
}

}  // namespace ccl::inline v1::detail
