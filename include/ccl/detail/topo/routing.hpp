#pragma once

#include <climits>

#include "../algorithms/plan.hpp"
#include "rails.hpp"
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
  /// True unless CCL_CROSS_NIC lets each end of a link take its own nearest NIC.
  bool keeps_rails = true;
  std::vector<std::string> warnings{};

  [[nodiscard]] const Path& to_port(int site, int port) const {
    return item(item(sites, site).hops, count_of(sites) + port);
  }

  /// Returns whether a ring goes from one GPU to another without NVLink.
  [[nodiscard, gnu::cold]] bool leaves_nvlink(const NodeRing& ring) const {
    const int count = on_gpus ? count_of(ring.sites) : 0;
    // With a NIC, the ring does not return to its first site.
    for (int index = ring.entry >= 0 ? 1 : 0; index < count; ++index) {
      const Site& from = item(sites, item(ring.sites, (index + count - 1) % count));
      if (item(from.hops, item(ring.sites, index)).type > PathType::nvb) return true;
    }
    return false;
  }

  /// Returns the port that a site prefers for a ring, or -1 if there is none.
  [[nodiscard, gnu::cold]] int ring_port(int site, int ring_index) const {
    const NodeRing& ring = item(rings.rings, ring_index % count_of(rings.rings));
    if (ring.entry >= 0 && site == ring.sites.back()) return ring.exit;
    if (ring.entry >= 0 && site == ring.sites.front()) return ring.entry;
    const std::vector<int>& nearest = item(sites, site).nearest;
    return nearest.empty() ? -1 : nearest.front();
  }

  void serialize(Archive& archive) {
    archive(site_of, sites, rings.rings, rings.bandwidth, local_bandwidth, direct_bandwidth,
            all_direct, on_gpus, keeps_rails);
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
  bool over_pcie = false;  ///< True if a ring goes from one GPU to another without NVLink.
};

/// A plan, together with the routes of the nodes.
struct Routing {
  Plan plan;
  Topology topology;
  /// Neighbouring nodes with the same routes share an entry, and `kind_of` has that of each node.
  std::vector<NodeRoutes> kinds;
  std::vector<int> kind_of;
  std::vector<int> sites;        ///< The site of each rank, in its own node.
  std::vector<int> local_ranks;  ///< The ranks of this node, in order.
  int own_rank = 0;

  [[nodiscard]] const NodeRoutes& node_of(int rank) const {
    return item(kinds, item(kind_of, plan.node_of_rank(rank)));
  }
  [[nodiscard]] const NodeRoutes& own_node() const { return node_of(local_ranks.front()); }
  [[nodiscard]] int site_of(int rank) const { return item(sites, rank); }

  /// Both ranks must be on one node.
  [[nodiscard]] const Path& path_between(int rank, int peer) const {
    return item(item(node_of(rank).sites, site_of(rank)).hops, site_of(peer));
  }

  /// Returns the port by which `rank` talks to `peer` on a ring's channels, or -1 if any will do.
  [[nodiscard, gnu::cold]] int port_to(int rank, int peer, int ring) const {
    const auto preferred = [&](int of) {
      const int port = node_of(of).ring_port(site_of(of), ring);
      return std::vector<int>(port < 0 ? 0 : 1, port);
    };
    const std::vector<int> ports = agree_on_ports(rank, peer, preferred(rank), preferred(peer));
    return ports.empty() ? -1 : ports.front();
  }

  /// Returns the NICs over which this rank spreads its host traffic to a peer. A link may take only
  /// the first few, so each pair starts with another.
  [[nodiscard, gnu::cold]] std::vector<std::string> nics_to(int peer) const {
    const auto nearest = [&](int of) { return item(node_of(of).sites, site_of(of)).nearest; };
    const std::vector<int> ports = agree_on_ports(own_rank, peer, nearest(own_rank), nearest(peer));
    std::vector<std::string> names;
    names.reserve(ports.size());
    for (int index = 0; index < count_of(ports); ++index)
      names.push_back(
          item(own_node().ports, item(ports, (own_rank + peer + index) % count_of(ports))));
    return names;
  }

 private:
  /// Takes the ports that each rank prefers, and returns those that `rank` uses. The peer gets the
  /// same rails in the same order. The preference that suits both ranks better wins. If that is
  /// even, the pairs of a rank take turns, which loads all rails equally.
  [[nodiscard]] std::vector<int> agree_on_ports(int rank, int peer, std::vector<int> own,
                                                const std::vector<int>& other) const {
    const NodeRoutes& here = node_of(rank);
    const NodeRoutes& there = node_of(peer);
    if (!here.keeps_rails || own.empty() || other.empty()) return own;
    const std::vector<RailPorts> rails = common_rails(here.ports, there.ports);
    const bool own_is_first = (rank < peer) == ((rank + peer) % 2 == 0);
    std::vector<int> best(1, rails.front().own);
    int least_distance = INT_MAX;
    for (const bool is_own : {own_is_first, !own_is_first}) {
      std::vector<int> ports;
      int distance = 0;
      for (const int port : is_own ? own : other) {
        for (const RailPorts& rail : rails) {
          if ((is_own ? rail.own : rail.other) != port) continue;
          ports.push_back(rail.own);
          distance =
              max(distance, static_cast<int>(here.to_port(site_of(rank), rail.own).type) +
                                static_cast<int>(there.to_port(site_of(peer), rail.other).type));
        }
      }
      if (ports.empty() || distance >= least_distance) continue;
      best = ports;
      least_distance = distance;
    }
    return best;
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
    for (int other = 0; other < count_of(members); ++other) {
      const int node = item(plan.node_of, other);
      const int position = item(next, node)++;
      item(members, position) = other;
      routing.sites.push_back(
          item(item(nodes, node)->site_of, position - item(plan.node_starts, node)));
    }
    for (int node = 0; node < count_of(nodes); ++node) {
      if (node == 0 || item(nodes, node) != item(nodes, node - 1))
        routing.kinds.push_back(*item(nodes, node));
      routing.kind_of.push_back(count_of(routing.kinds) - 1);
    }
    plan.orders.resize(static_cast<std::size_t>(routing.topology.rings));
    for (int ring_index = 0; ring_index < plan.rings(); ++ring_index)
      router.build_ring(ring_index, members);
    const int own = item(plan.node_of, rank);
    routing.own_rank = rank;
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
        topology.over_pcie = topology.over_pcie || node->leaves_nvlink(ring);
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
