#pragma once

#include <vector>

#include "node_routes.hpp"
#include "slow_links.hpp"

namespace ccl::inline v1::detail {

/// Computes one node's paths, rings and warnings.
class NodeRouter {
 public:
  /// `devices` has the GPU of each local rank, or else the NUMA node of each. `nic_ports` lists the
  /// ports that may be used, unless the job has only a `single_node`.
  [[gnu::cold]] static NodeRoutes run(const Machine& machine, const std::vector<int>& devices,
                                      const std::vector<int>& nic_ports, bool single_node) {
    NodeRoutes routes{.on_gpus = machine[devices.front()].kind == DeviceKind::gpu};
    std::vector<int> sites;
    for (const int device : routes.on_gpus ? machine.gpus : machine.cpus) {
      if (index_of(devices, device) >= 0) sites.push_back(device);
    }
    for (const int device : devices) routes.site_of.push_back(index_of(sites, device));
    const std::vector<int> none;
    const std::vector<int>& ports = single_node ? none : nic_ports;
    for (const int port : ports) routes.ports.push_back(machine[port].name);
    const PathTable paths{machine, sites, ports};
    add_sites(routes, machine, paths, sites);
    RingSet& rings = routes.rings;
    if (routes.on_gpus) {
      rings = RingSearch::run(machine, paths);
      routes.local_bandwidth = ports.empty()
                                   ? rings.bandwidth
                                   : RingSearch::run(machine, {machine, sites, none}).bandwidth;
      rate_direct_exchange(routes, machine, paths);
    } else {
      // Host memory has no links to share out, so one ring through the NUMA nodes is enough.
      rings.rings = std::vector<NodeRing>(1);
      for (int site = 0; site < paths.sites(); ++site) rings.rings[0].sites.push_back(site);
      for (const int port : ports) rings.bandwidth += machine[port].speed;
      if (ports.empty() || rings.bandwidth > unlimited_bandwidth)
        rings.bandwidth = unlimited_bandwidth;
    }
    if (!single_node && ports.empty())
      rings.bandwidth = min(rings.bandwidth, assumed_port_bandwidth);
    routes.warnings = SlowLinks::find(machine, paths, sites, ports);
    return routes;
  }

 private:
  /// Records each site's paths, and picks its nearest ports.
  static void add_sites(NodeRoutes& routes, const Machine& machine, const PathTable& paths,
                        const std::vector<int>& sites) {
    routes.sites = std::vector<Site>(sites.size());
    std::vector<int> users(routes.ports.size());
    for (int from = 0; from < paths.sites(); ++from) {
      Site& site = item(routes.sites, from);
      site.label = machine.label(item(sites, from));
      site.hops = std::vector<Hop>(sites.size() + users.size());
      for (int to = 0; to < count_of(site.hops); ++to)
        item(site.hops, to) = {paths(from, to).type, paths(from, to).bandwidth};
      std::vector<int>& nearest = site.nearest;
      for (int port = 0; port < paths.ports(); ++port) {
        const int best = nearest.empty() ? port : nearest.front();
        if (is_better(routes.to_port(from, best), routes.to_port(from, port))) continue;
        if (is_better(routes.to_port(from, port), routes.to_port(from, best))) nearest.clear();
        nearest.insert(item(users, port) < item(users, best) ? nearest.begin() : nearest.end(),
                       port);
      }
      if (!nearest.empty()) ++item(users, nearest.front());
    }
  }

  /// The nearer path is better, unless the other is over twice as fast.
  static bool is_better(const Hop& a, const Hop& b) {
    if (a.type == b.type) return a.bandwidth > b.bandwidth;
    return a.type < b.type ? 2 * a.bandwidth >= b.bandwidth : a.bandwidth > 2 * b.bandwidth;
  }

  /// Computes how well the GPUs can all send to each other at once.
  static void rate_direct_exchange(NodeRoutes& routes, const Machine& machine,
                                   const PathTable& paths) {
    const int sites = paths.sites();
    std::vector<int> load(machine.wires.size());
    for (int pair = 0; pair < sites * sites; ++pair) {
      const Path& path = paths(pair / sites, pair % sites);
      // If only some pairs have NVLink, the pairs on PCIe would slow all ranks down.
      routes.all_direct = routes.all_direct && path.type <= PathType::pix &&
                          (path.wires.empty() || path.type == paths(0, 1).type);
      for (const int link : path.wires) {
        const Bandwidth share = item(machine.wires, link).bandwidth *
                                static_cast<Bandwidth>(sites - 1) /
                                static_cast<Bandwidth>(++item(load, link));
        routes.direct_bandwidth = max<Bandwidth>(min(routes.direct_bandwidth, share), 1);
      }
    }
  }
};

}  // namespace ccl::inline v1::detail
