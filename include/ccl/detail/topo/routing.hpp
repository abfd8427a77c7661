#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "../schedule/plan.hpp"
#include "node_routes.hpp"

namespace ccl::inline v1::detail {

/// What the cost model knows of a plan. It is the same on every rank.
struct Terrain {
  int size = 1;
  int nodes = 1;
  /// The ranks of the largest node.
  int widest = 1;
  int rings = 1;
  /// The most levels of a tree within a node, and between nodes.
  int local_depth = 0;
  int network_depth = 0;
  /// Every pair of ranks of a node has a direct link.
  bool all_direct = true;
  /// Of all rings together, the network included.
  Bandwidth ring_bandwidth = unlimited_bandwidth;
  /// Of the rings within a node.
  Bandwidth local_bandwidth = unlimited_bandwidth;
  Bandwidth direct_bandwidth = unlimited_bandwidth;
};

/// A plan, and what one rank knows of the reasons for it.
struct Routing {
  Plan plan;
  Terrain terrain;
  NodeRoutes own_node;
  /// The ranks of this rank's node, in their order.
  std::vector<int> neighbours;

  [[nodiscard]] int seat_of(int rank) const {
    return item(own_node.seat_of, index_of(neighbours, rank));
  }

  /// What a rank of this node spreads its host traffic over.
  [[nodiscard, gnu::cold]] std::vector<std::string> nearest_nics(int rank) const {
    std::vector<std::string> names;
    for (const int port : item(own_node.seats, seat_of(rank)).nearest)
      names.push_back(item(own_node.ports, port));
    return names;
  }

  /// The port by which a rank of this node sends or receives on a channel, or -1.
  [[nodiscard, gnu::cold]] int port_of(int rank, int channel, bool sends) const {
    const NodeRing& ring = item(own_node.rings.rings, channel % count_of(own_node.rings.rings));
    const int seat = seat_of(rank);
    const bool is_last = seat == ring.seats.back() && (seat != ring.seats.front() || sends);
    if (ring.entry >= 0 && (is_last || seat == ring.seats.front()))
      return is_last ? ring.exit : ring.entry;
    const std::vector<int>& nearest = item(own_node.seats, seat).nearest;
    return nearest.empty() ? -1 : nearest.front();
  }
};

/// Joins the routes of all nodes into one plan.
class ClusterRouter {
 public:
  /// `node_of` numbers the nodes from 0, and `nodes` has the routes of each.
  [[gnu::cold]] static Routing run(std::vector<int> node_of,
                                   const std::vector<const NodeRoutes*>& nodes, int rank) {
    ClusterRouter router{nodes};
    Routing& routing = router.routing_;
    Plan& plan = routing.plan;
    plan.node_of = std::move(node_of);
    router.survey();
    const std::vector<int> members = router.ranks_by_node();
    plan.channels.resize(static_cast<std::size_t>(routing.terrain.rings));
    for (int channel = 0; channel < plan.rings(); ++channel) router.lay_ring(channel, members);
    const int own = item(plan.node_of, rank);
    routing.own_node = *item(nodes, own);
    routing.neighbours.assign(members.begin() + item(plan.node_starts, own),
                              members.begin() + item(plan.node_starts, own + 1));
    return std::move(routing);
  }

 private:
  /// Without GPUs, the ranks that cross to other nodes take turns over this many rings.
  static constexpr int most_host_rings = 4;

  explicit ClusterRouter(const std::vector<const NodeRoutes*>& nodes) : nodes_{nodes} {}

  void survey() {
    Plan& plan = routing_.plan;
    Terrain& terrain = routing_.terrain;
    terrain = {.size = count_of(plan.node_of), .nodes = count_of(nodes_)};
    bool on_gpus = false;
    plan.node_starts.push_back(0);
    for (const NodeRoutes* node : nodes_) {
      plan.node_starts.push_back(plan.node_starts.back() + count_of(node->seat_of));
      terrain.widest = larger(terrain.widest, count_of(node->seat_of));
      terrain.all_direct = terrain.all_direct && node->all_direct;
      terrain.local_bandwidth = smaller(terrain.local_bandwidth, node->local_bandwidth);
      terrain.direct_bandwidth = smaller(terrain.direct_bandwidth, node->direct_bandwidth);
      on_gpus = on_gpus || (node->on_gpus && count_of(node->seats) > 1);
      for (const NodeRing& ring : node->rings.rings) {
        plan.alternates = plan.alternates || ring.entry != ring.exit;
      }
    }
    plan.chains = !terrain.all_direct;
    terrain.local_depth = plan.chains ? terrain.widest - 1 : BinaryTree::height(terrain.widest);
    terrain.network_depth = BinaryTree::height(terrain.nodes);
    choose_ring_count();
    if (terrain.nodes > 1 && !on_gpus && terrain.rings == 1) {
      terrain.rings = smaller(terrain.widest, most_host_rings);
      rotates_ = true;
    }
  }

  /// A node with fewer rings uses some of them twice. The slowest node sets the pace.
  void choose_ring_count() {
    Terrain& terrain = routing_.terrain;
    int least = RingSearch::most_rings;
    for (const NodeRoutes* node : nodes_) least = smaller(least, count_of(node->rings.rings));
    terrain.ring_bandwidth = 0;
    for (int count = least; count <= RingSearch::most_rings; ++count) {
      Bandwidth total = unlimited_bandwidth;
      for (const NodeRoutes* node : nodes_) {
        const auto used = static_cast<Bandwidth>(count);
        total =
            smaller(total, node->rings.bandwidth * used / round_up(used, node->rings.rings.size()));
      }
      if (total <= terrain.ring_bandwidth) continue;
      terrain.ring_bandwidth = total;
      terrain.rings = count;
    }
  }

  [[nodiscard]] std::vector<int> ranks_by_node() const {
    const Plan& plan = routing_.plan;
    std::vector<int> next = plan.node_starts;
    std::vector<int> members(plan.node_of.size());
    for (int rank = 0; rank < count_of(members); ++rank) {
      item(members, item(next, item(plan.node_of, rank))++) = rank;
    }
    return members;
  }

  void lay_ring(int channel, const std::vector<int>& members) {
    Plan& plan = routing_.plan;
    std::vector<int>& order = item(plan.channels, channel);
    order.resize(members.size());
    for (int index = 0; index < count_of(nodes_); ++index) {
      const NodeRoutes& node = *item(nodes_, index);
      const int start = item(plan.node_starts, index);
      const int ranks = count_of(node.seat_of);
      int turn = rotates_ ? ranks - channel * ranks / plan.rings() : 0;
      for (const int seat : item(node.rings.rings, channel % count_of(node.rings.rings)).seats) {
        for (int local = 0; local < ranks; ++local) {
          if (item(node.seat_of, local) != seat) continue;
          const int place = turn++ % ranks;
          item(order, start + (plan.runs_backward(index) ? ranks - 1 - place : place)) =
              item(members, start + local);
        }
      }
    }
  }

  const std::vector<const NodeRoutes*>& nodes_;
  Routing routing_;
  bool rotates_ = false;
};

}  // namespace ccl::inline v1::detail
