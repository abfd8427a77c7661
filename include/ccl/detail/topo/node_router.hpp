#pragma once

#include "routing.hpp"
#include "twin_ports.hpp"

namespace ccl::inline v1::detail {

/// Finds the links of the given sites and ports that are slower than they should be, and returns a
/// warning for each.
class SlowLinks {
 public:
  [[gnu::cold]] static std::vector<std::string> find(const Machine& machine, const PathTable& paths,
                                                     const std::vector<int>& sites,
                                                     const std::vector<int>& ports) {
    SlowLinks finder{machine};
    for (const int site : sites) finder.check_path_to_cpu(site);
    for (const int port : ports) finder.check_path_to_cpu(port);
    finder.check_gpus(sites);
    finder.check_distance_to_ports(paths, sites);
    return std::move(finder.warnings_);
  }

 private:
  explicit SlowLinks(const Machine& machine) : machine_{machine}, warnings_{machine.warnings} {}

  void check_path_to_cpu(int endpoint) {
    if (machine_[endpoint].assumed) {
      warn(
          machine_[endpoint].kind == DeviceKind::gpu
              ? "only the place of some GPUs is known, so any NVLinks of theirs are not planned "
                "with"
              : "only the place of some NICs is known, so they are taken to fill their PCIe links");
    }
    Bandwidth below = 0;
    for (int index = endpoint; machine_[index].parent >= 0; index = machine_[index].parent) {
      const Device& device = machine_[index];
      if (device.kind == DeviceKind::port) below = device.speed;
      if (device.kind == DeviceKind::port || device.name.empty()) continue;
      check_link(index, below);
      below = device.link.rate == 0 ? 0 : device.link.bandwidth();
    }
  }

  /// `below` is the bandwidth that the device below this link could use.
  void check_link(int index, Bandwidth below) {
    const Device& device = machine_[index];
    const PciLink& link = device.link;
    const int full_width =
        link.full_width == 0 && device.kind == DeviceKind::gpu ? 16 : link.full_width;
    const std::string speed = bandwidth_text(link.bandwidth());
    if (link.width != 0 && link.width < full_width) {
      warn(text("the PCIe link of {} is narrowed to x{} of x{} ({})", machine_.label(index),
                link.width, full_width, speed));
    } else if (link.rate != 0 && link.bandwidth() <= below * 3 / 4) {
      warn(text("the PCIe link of {} carries {}, but what is behind it could use {}",
                machine_.label(index), speed, bandwidth_text(below)));
    }
  }

  void check_gpus(const std::vector<int>& sites) {
    Bandwidth best = 0;
    for (const int site : sites)
      best = max(best, machine_.bandwidth_of(machine_[site], TopoLinkKind::nvlink));
    for (const int site : sites) {
      if (const Bandwidth own = machine_.bandwidth_of(machine_[site], TopoLinkKind::nvlink);
          own < best) {
        warn(text("{} has {} of NVLink, where another has {}", machine_.label(site),
                  bandwidth_text(own), bandwidth_text(best)));
      }
      for (const int other : machine_[site].no_p2p) {
        if (index_of(sites, other) < 0) continue;
        warn(
            "some GPUs have no peer access to each other, so data between them passes through host "
            "memory");
      }
    }
  }

  void check_distance_to_ports(const PathTable& paths, const std::vector<int>& sites) {
    std::string far;
    for (int site = 0; site < paths.sites() && paths.ports() > 0; ++site) {
      PathType best = PathType::sys;
      for (int port = 0; port < paths.ports(); ++port) {
        best = min(best, paths(site, paths.sites() + port).type);
      }
      if (best == PathType::sys) append_listed(far, machine_.label(item(sites, site)));
    }
    if (!far.empty()) warn(text("every NIC is across sockets (NUMA nodes) from {}", far));
  }

  void warn(std::string_view warning) {
    if (index_of(warnings_, warning) < 0) warnings_.push_back(std::string{warning});
  }

  const Machine& machine_;
  std::vector<std::string> warnings_;
};

/// What the settings allow a node's routes to do.
struct RouteOptions {
  /// Both ends of every link between nodes use NICs of one rail.
  bool keeps_rails = true;
  /// A ring may leave a node by another NIC than it entered by.
  bool rings_cross = true;
  bool pxn = true;
  std::optional<PathType> p2p_level{};

  /// A ring that crosses rails runs backward through every other node. It then keeps to one rail
  /// between any two, but only if their number is even.
  static RouteOptions of(const Config& config, int nodes) {
    const int cross_nic = config.cross_nic.value_or(2);
    return {cross_nic != 1, cross_nic == 1 || (cross_nic == 2 && nodes % 2 == 0),
            !is_p2p_off(config) && gdr_level_of(config) >= PathType::pix,
            is_p2p_off(config) ? PathType::loc : config.p2p_level};
  }
};

/// Computes one node's paths, rings and warnings.
class NodeRouter {
 public:
  /// `devices` has the GPU of each local rank, or else the NUMA node of each. `nic_ports` lists the
  /// ports that may be used, unless the job has only a `single_node`.
  [[gnu::cold]] static NodeRoutes run(const Machine& machine, const std::vector<int>& devices,
                                      const std::vector<int>& nic_ports, bool single_node,
                                      RouteOptions options = {}) {
    NodeRoutes routes{.on_gpus = machine[devices.front()].kind == DeviceKind::gpu,
                      .keeps_rails = options.keeps_rails};
    std::vector<int> sites;
    for (const int device : routes.on_gpus ? machine.gpus : machine.cpus) {
      if (index_of(devices, device) >= 0) sites.push_back(device);
    }
    for (const int device : devices) routes.site_of.push_back(index_of(sites, device));
    const std::vector<int> none;
    const std::vector<int>& ports = single_node ? none : nic_ports;
    for (const int port : ports) routes.ports.push_back(machine[port].name);
    const PathType p2p_level = options.p2p_level.value_or(default_p2p_level(machine, sites));
    const PathTable paths{machine, sites, ports, options.pxn, p2p_level};
    add_sites(routes, machine, paths, sites);
    RingSet& rings = routes.rings;
    if (routes.on_gpus) {
      rings = RingSearch::run(machine, paths, options.rings_cross);
      spread_over_twins(rings.rings, machine, ports);
      routes.local_bandwidth =
          ports.empty()
              ? rings.bandwidth
              : RingSearch::run(machine, {machine, sites, none, false, p2p_level}).bandwidth;
      rate_direct_exchange(routes, machine, paths);
    } else {
      // Host memory has no links to share out, so one ring through the NUMA nodes is enough.
      rings.rings.emplace_back();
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
      for (int to = 0; to < paths.sites() + paths.ports(); ++to)
        site.hops.push_back(paths(from, to));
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
  static bool is_better(const Path& a, const Path& b) {
    if (a.type == b.type) return a.bandwidth > b.bandwidth;
    return a.type < b.type ? 2 * a.bandwidth >= b.bandwidth : a.bandwidth > 2 * b.bandwidth;
  }

  /// Computes how well the GPUs can all send to each other at once.
  static void rate_direct_exchange(NodeRoutes& routes, const Machine& machine,
                                   const PathTable& paths) {
    const int sites = paths.sites();
    std::vector<int> load(machine.links.size());
    for (int pair = 0; pair < sites * sites; ++pair) {
      const Path& path = paths(pair / sites, pair % sites);
      // If only some pairs have NVLink, the pairs on PCIe would slow all ranks down.
      routes.all_direct = routes.all_direct && path.type <= PathType::pix &&
                          (path.links.empty() || path.type == paths(0, 1).type);
      for (const int link : path.links) {
        const Bandwidth share = item(machine.links, link).bandwidth *
                                static_cast<Bandwidth>(sites - 1) /
                                static_cast<Bandwidth>(++item(load, link));
        routes.direct_bandwidth = max<Bandwidth>(min(routes.direct_bandwidth, share), 1);
      }
    }
  }
};

}  // namespace ccl::inline v1::detail
