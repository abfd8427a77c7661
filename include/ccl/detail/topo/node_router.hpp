#pragma once

#include <utility>
#include <vector>

#include "node_routes.hpp"
#include "slow_links.hpp"

namespace ccl::inline v1::detail {

/// Works out the routes of one node.
class NodeRouter {
 public:
  /// `places` has a GPU for each rank, or a NUMA node for each. `ports` are those that may be used.
  /// A node that is `alone` uses none.
  [[gnu::cold]] static NodeRoutes run(const Machine& machine, const std::vector<int>& places,
                                      const std::vector<int>& ports, bool alone) {
    NodeRoutes routes{.on_gpus = machine[places.front()].kind == DeviceKind::gpu};
    std::vector<int> sites;
    for (const int device : routes.on_gpus ? machine.gpus : machine.cpus) {
      if (index_of(places, device) >= 0) sites.push_back(device);
    }
    for (const int place : places) routes.site_of.push_back(index_of(sites, place));
    const std::vector<int> used = alone ? std::vector<int>{} : ports;
    for (const int port : used) routes.ports.push_back(machine[port].name);
    const PathTable paths{machine, sites, used};
    for (const int site : sites) routes.sites.push_back({machine.label(site)});
    NodeRouter router{machine, paths, routes};
    router.note_paths();
    if (routes.on_gpus) {
      routes.rings = RingSearch::run(machine, paths);
      routes.local_bandwidth = used.empty()
                                   ? routes.rings.bandwidth
                                   : RingSearch::run(machine, {machine, sites, {}}).bandwidth;
      router.rate_direct_exchange();
    } else {
      router.order_numa_nodes(used);
    }
    if (!alone && used.empty()) {
      routes.rings.bandwidth = min(routes.rings.bandwidth, assumed_port_bandwidth);
    }
    routes.warnings = SlowLinks::find(machine, paths, sites, used);
    return routes;
  }

 private:
  NodeRouter(const Machine& machine, const PathTable& paths, NodeRoutes& routes)
      : machine_{machine}, paths_{paths}, routes_{routes} {}

  void note_paths() {
    const int sites = paths_.sites();
    std::vector<int> takers(routes_.ports.size());
    for (int from = 0; from < sites; ++from) {
      Site& site = item(routes_.sites, from);
      for (int to = 0; to < sites + paths_.ports(); ++to) {
        site.hops.push_back({paths_(from, to).type, paths_(from, to).bandwidth});
      }
      for (int port = 0; port < paths_.ports(); ++port) {
        const auto beats = [&](int one, int other) {
          return is_better(routes_.to_port(from, one), routes_.to_port(from, other));
        };
        if (!site.nearest.empty() && beats(site.nearest.front(), port)) continue;
        if (!site.nearest.empty() && beats(port, site.nearest.front())) site.nearest.clear();
        const bool is_freer =
            !site.nearest.empty() && item(takers, port) < item(takers, site.nearest.front());
        site.nearest.insert(is_freer ? site.nearest.begin() : site.nearest.end(), port);
      }
      if (!site.nearest.empty()) ++item(takers, site.nearest.front());
    }
  }

  /// The nearer, unless the other is over twice as fast.
  static bool is_better(const Hop& one, const Hop& other) {
    if (one.type == other.type) return one.bandwidth > other.bandwidth;
    return one.type < other.type ? 2 * one.bandwidth >= other.bandwidth
                                 : one.bandwidth > 2 * other.bandwidth;
  }

  void rate_direct_exchange() {
    const int sites = paths_.sites();
    std::vector<Bandwidth> load(machine_.wires.size());
    for (int pair = 0; pair < sites * sites; ++pair) {
      const Path& path = paths_(pair / sites, pair % sites);
      // Where only some pairs have NVLink, the others' PCIe would hold everyone up.
      routes_.all_direct = routes_.all_direct && path.type <= PathType::pix &&
                           (path.wires.empty() || path.type == paths_(0, 1).type);
      for (const int wire : path.wires) {
        const Bandwidth share =
            item(machine_.wires, wire).bandwidth * static_cast<Bandwidth>(sites - 1);
        routes_.direct_bandwidth = min(routes_.direct_bandwidth, share / ++item(load, wire));
      }
    }
    routes_.direct_bandwidth = max<Bandwidth>(routes_.direct_bandwidth, 1);
  }

  /// Memory has no links to book: one ring that enters each NUMA node once is as good as any.
  void order_numa_nodes(const std::vector<int>& ports) {
    NodeRing ring;
    for (int site = 0; site < paths_.sites(); ++site) ring.sites.push_back(site);
    Bandwidth total = 0;
    for (const int port : ports) total += machine_[port].speed;
    routes_.rings = {{ring}, ports.empty() ? unlimited_bandwidth : min(total, unlimited_bandwidth)};
  }

  const Machine& machine_;
  const PathTable& paths_;
  NodeRoutes& routes_;
};

}  // namespace ccl::inline v1::detail
