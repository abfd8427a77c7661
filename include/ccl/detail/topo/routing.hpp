#pragma once

#include "../algorithms/plan.hpp"
#include "ring_search.hpp"

namespace ccl::inline v1::detail {

/// Serializes a list that may be longer than an Archive allows, as a host may have many NICs.
template <class T>
void serialize_long_list(Archive& archive, std::vector<T>& list) {
  std::size_t size = list.size();
  archive(size);
  if (archive.is_reading()) list = std::vector<T>(size);
  for (T& entry : list) archive(entry);
}

/// A GPU or a NUMA node on which at least one rank runs.
struct Site {
  std::string label{};
  std::vector<Path> hops{};  ///< The path to each site, and then to each port.
  /// The ports with the best path. The first is the one that the fewest other sites prefer.
  std::vector<int> nearest{};

  void serialize(Archive& archive) {
    archive(label, nearest);
    serialize_long_list(archive, hops);
  }
};

/// One node's part of a plan. The node's first rank computes it and sends it to all other ranks.
struct NodeRoutes {
  std::vector<int> site_of{};  ///< The site of each local rank.
  std::vector<Site> sites{};
  std::vector<std::string> ports{};
  RingSet rings{};
  /// The bandwidth that the rings would have if they closed within the node.
  Bandwidth local_bandwidth = unlimited_bandwidth;
  /// The bandwidth at which a rank can send while all send to all.
  Bandwidth direct_bandwidth = unlimited_bandwidth;
  /// True if all pairs of sites are joined in the same way: by NVLink, one PCIe switch or memory.
  bool all_direct = true;
  bool on_gpus = false;
  std::vector<std::string> warnings{};

  [[nodiscard]] const Path& to_port(int site, int port) const {
    return item(item(sites, site).hops, count_of(sites) + port);
  }

  void serialize(Archive& archive) {
    archive(site_of, sites, rings.rings, rings.bandwidth, local_bandwidth, direct_bandwidth,
            all_direct, on_gpus);
    serialize_long_list(archive, ports);
    serialize_long_list(archive, warnings);
  }
};

inline Bytes encode_routes(const NodeRoutes& routes) { return pack(routes); }

/// The bytes are not validated, so they must come from a rank of this job.
[[gnu::cold]] inline NodeRoutes decode_routes(ByteView bytes) {
  NodeRoutes routes;
  Decoder in{bytes};
  unpack(in, routes);
  return routes;
}

/// The summary of a plan that the cost model uses. It is the same on every rank.
struct Topology {
  int size = 1;
  int nodes = 1;
  int max_local_ranks = 1;  ///< The number of ranks of the largest node.
  int rings = 1;
  int local_depth = 0;     ///< The greatest depth of a tree within a node.
  int network_depth = 0;   ///< The greatest depth of a tree between nodes.
  bool all_direct = true;  ///< True if every pair of ranks in a node has a direct link.
  /// These are totals over all rings, with and without the network.
  Bandwidth ring_bandwidth = unlimited_bandwidth;
  Bandwidth local_bandwidth = unlimited_bandwidth;
  Bandwidth direct_bandwidth = unlimited_bandwidth;
};

/// A plan, together with the routes of this rank's own node.
struct Routing {
  Plan plan;
  Topology topology;
  NodeRoutes own_node;
  std::vector<int> local_ranks;  ///< The ranks of this node, in order.

  [[nodiscard]] int site_of(int rank) const {
    return item(own_node.site_of, index_of(local_ranks, rank));
  }

  /// Returns the NICs over which a rank of this node spreads its host traffic.
  [[nodiscard, gnu::cold]] std::vector<std::string> nearest_nics(int rank) const {
    std::vector<std::string> names;
    for (const int port : item(own_node.sites, site_of(rank)).nearest)
      names.push_back(item(own_node.ports, port));
    return names;
  }

  /// Returns the port by which a rank of this node sends or receives on a ring, or -1.
  [[nodiscard, gnu::cold]] int port_of(int rank, int ring_index, bool sends) const {
    const NodeRing& ring = item(own_node.rings.rings, ring_index % count_of(own_node.rings.rings));
    const int site = site_of(rank);
    const bool is_last = site == ring.sites.back() && (site != ring.sites.front() || sends);
    if (ring.entry >= 0 && (is_last || site == ring.sites.front()))
      return is_last ? ring.exit : ring.entry;
    const std::vector<int>& nearest = item(own_node.sites, site).nearest;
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
    router.summarize();
    // `members` lists the ranks node after node.
    std::vector<int> next = plan.node_starts;
    std::vector<int> members(plan.node_of.size());
    for (int other = 0; other < count_of(members); ++other)
      item(members, item(next, item(plan.node_of, other))++) = other;
    plan.orders.resize(static_cast<std::size_t>(routing.topology.rings));
    for (int ring_index = 0; ring_index < plan.rings(); ++ring_index)
      router.build_ring(ring_index, members);
    const int own = item(plan.node_of, rank);
    routing.own_node = *item(nodes, own);
    routing.local_ranks.assign(members.begin() + item(plan.node_starts, own),
                               members.begin() + item(plan.node_starts, own + 1));
    return std::move(routing);
  }

 private:
  /// Without GPUs there are up to this many rings, each rotated so that other ranks use the
  /// network.
  static constexpr int max_host_rings = 4;

  explicit ClusterRouter(const std::vector<const NodeRoutes*>& nodes) : nodes_{nodes} {}

  void summarize() {
    Plan& plan = routing_.plan;
    Topology& topology = routing_.topology;
    topology = {.size = count_of(plan.node_of), .nodes = count_of(nodes_)};
    bool on_gpus = false;
    plan.node_starts.push_back(0);
    for (const NodeRoutes* node : nodes_) {
      plan.node_starts.push_back(plan.node_starts.back() + count_of(node->site_of));
      topology.max_local_ranks = max(topology.max_local_ranks, count_of(node->site_of));
      topology.all_direct = topology.all_direct && node->all_direct;
      topology.local_bandwidth = min(topology.local_bandwidth, node->local_bandwidth);
      topology.direct_bandwidth = min(topology.direct_bandwidth, node->direct_bandwidth);
      on_gpus = on_gpus || (node->on_gpus && count_of(node->sites) > 1);
      for (const NodeRing& ring : node->rings.rings) {
        plan.alternates = plan.alternates || ring.entry != ring.exit;
      }
    }
    plan.chains = !topology.all_direct;
    topology.local_depth =
        plan.chains ? topology.max_local_ranks - 1 : BinaryTree::height(topology.max_local_ranks);
    topology.network_depth = BinaryTree::height(topology.nodes);
    choose_ring_count();
    if (topology.nodes > 1 && !on_gpus && topology.rings == 1) {
      topology.rings = min(topology.max_local_ranks, max_host_rings);
      rotates_ = true;
    }
  }

  /// Picks the count with the most bandwidth. A node with fewer rings uses some of them twice, and
  /// the slowest node limits all others.
  void choose_ring_count() {
    Topology& topology = routing_.topology;
    int fewest = RingSearch::max_rings;
    for (const NodeRoutes* node : nodes_) fewest = min(fewest, count_of(node->rings.rings));
    topology.ring_bandwidth = 0;
    for (int count = fewest; count <= RingSearch::max_rings; ++count) {
      Bandwidth total = unlimited_bandwidth;
      for (const NodeRoutes* node : nodes_) {
        const auto used = static_cast<Bandwidth>(count);
        total = min(total, node->rings.bandwidth * used / round_up(used, node->rings.rings.size()));
      }
      if (total <= topology.ring_bandwidth) continue;
      topology.ring_bandwidth = total;
      topology.rings = count;
    }
  }

  void build_ring(int ring_index, const std::vector<int>& members) {
    Plan& plan = routing_.plan;
    std::vector<int>& order = item(plan.orders, ring_index);
    order.resize(members.size());
    for (int index = 0; index < count_of(nodes_); ++index) {
      const NodeRoutes& node = *item(nodes_, index);
      const int start = item(plan.node_starts, index);
      const int ranks = count_of(node.site_of);
      int next = rotates_ ? ranks - ring_index * ranks / plan.rings() : 0;
      for (const int site : item(node.rings.rings, ring_index % count_of(node.rings.rings)).sites) {
        for (int local = 0; local < ranks; ++local) {
          if (item(node.site_of, local) != site) continue;
          const int position = next++ % ranks;
          item(order, start + (plan.runs_backward(index) ? ranks - 1 - position : position)) =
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
