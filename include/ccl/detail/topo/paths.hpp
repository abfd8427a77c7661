#pragma once

#include "../os/archive.hpp"
#include "../util/host_device.hpp"
#include "../util/p2p_setting.hpp"
#include "machine.hpp"

namespace ccl::inline v1::detail {

/// The kinds of path, best first. No path is NVB, since no GPU relays data between two others.
using PathType = PathLevel;

constexpr const char* name_of(PathType type) {
  constexpr const char* names[] = {"LOC", "NVL", "NVB", "C2C", "PIX",
                                   "PXB", "P2C", "PXN", "PHB", "SYS"};
  return names[static_cast<int>(type)];
}

constexpr const char* meaning_of(PathType type) {
  constexpr const char* meanings[] = {"within one device",
                                      "NVLink",
                                      "NVLink through another GPU",
                                      "the link between a GPU and its CPU",
                                      "PCIe through at most one switch",
                                      "PCIe through several switches",
                                      "to the CPU, and on by its PCIe",
                                      "NVLink to a GPU that is near the NIC",
                                      "PCIe through a CPU",
                                      "across NUMA nodes"};
  return meanings[static_cast<int>(type)];
}

/// Returns the farthest path over which a NIC may access a GPU's memory. A path through a CPU is
/// slower than staging, if it works at all.
inline PathType gdr_level_of(const Config& config) {
  return config.net_gdr_level.value_or(PathType::p2c);
}

/// Returns the farthest path over which the GPUs of a job use peer access, unless CCL_P2P_LEVEL is
/// set. As in NCCL, it passes no CPU, where it is slow or unreliable. The exception is a pair of
/// GPUs on an AMD host.
[[gnu::cold]] inline PathType default_p2p_level(const Machine& machine,
                                                const std::vector<int>& gpus) {
  // Without NVML, a path that seems to pass a CPU may be NVLink.
  for (const int gpu : gpus) {
    if (machine[gpu].sm == 0) return PathType::sys;
  }
  const bool is_amd = machine[machine.cpus.front()].model == "AuthenticAMD";
  return is_amd && gpus.size() <= 2 ? PathType::sys : PathType::pxb;
}

struct Path {
  PathType type = PathType::loc;
  Bandwidth bandwidth = unlimited_bandwidth;  ///< The bandwidth of its slowest link.
  std::vector<int> links{};  ///< Other ranks do not need these, so they are not sent.
  int via = -1;              ///< The site that a PXN path leads through.
  bool staged = false;       ///< True if two GPUs exchange data in host memory.

  void serialize(Archive& archive) { archive(type, bandwidth, via, staged); }
};

/// Finds the path of data between two devices. That is NVLink if it joins them, and otherwise the
/// path with the fewest hops.
class PathFinder {
 public:
  explicit PathFinder(const Machine& machine, PathType p2p_level = PathType::sys)
      : machine_{machine}, p2p_level_{p2p_level}, searches_(machine.devices.size()) {}

  [[gnu::cold]] Path between(int from, int to) {
    Path path;
    if (from == to) return path;
    if (!follow_nvlink(path, from, to)) append(path, from, to);
    classify(path, from, to);
    if (machine_[from].kind != DeviceKind::gpu || machine_[to].kind != DeviceKind::gpu ||
        (path.type <= p2p_level_ && index_of(machine_[from].no_p2p, to) < 0))
      return path;
    path = {.staged = true};
    append(path, from, machine_.cpu_of(to));
    append(path, machine_.cpu_of(to), to);
    classify(path, from, to);
    return path;
  }

 private:
  bool follow_nvlink(Path& path, int from, int to) const {
    for (const int first : machine_[from].links) {
      const TopoLink& link = item(machine_.links, first);
      if (link.kind != TopoLinkKind::nvlink) continue;
      const bool switched = machine_[link.to].kind == DeviceKind::nvswitch;
      const int second = switched ? machine_.link_between(link.to, to, TopoLinkKind::nvlink) : -1;
      if (link.to != to && second < 0) continue;
      path.links.push_back(first);
      if (second >= 0) path.links.push_back(second);
      return true;
    }
    return false;
  }

  /// The search starts at the destination, so that the links come out in the order of travel.
  void append(Path& path, int from, int to) {
    std::vector<int>& via = item(searches_, to);
    if (via.empty()) via = search_from(to);
    while (from != to) {
      const int link = item(via, from) ^ 1;
      path.links.push_back(link);
      from = item(machine_.links, link).to;
    }
  }

  /// Searches breadth first, and returns the link by which each device is first reached. Of two
  /// parallel links it takes the one added later, such as a GPU's C2C link, which is the faster.
  [[nodiscard]] std::vector<int> search_from(int start) const {
    std::vector<int> via(machine_.devices.size(), -1);
    std::vector<int> queue{start};
    for (std::size_t next = 0; next < queue.size(); ++next) {
      const Device& device = machine_[queue[next]];
      if (next > 0 && device.kind == DeviceKind::gpu) continue;
      for (std::size_t i = device.links.size(); i-- > 0;) {
        const TopoLink& link = item(machine_.links, device.links[i]);
        if (link.kind == TopoLinkKind::nvlink || link.to == start || item(via, link.to) >= 0)
          continue;
        item(via, link.to) = device.links[i];
        queue.push_back(link.to);
      }
    }
    return via;
  }

  void classify(Path& path, int from, int to) const {
    int switches = 0;
    bool through_cpu = machine_[from].kind == DeviceKind::cpu;
    unsigned kinds = 0;
    for (const int index : path.links) {
      const TopoLink& link = item(machine_.links, index);
      path.bandwidth = min(path.bandwidth, link.bandwidth);
      kinds |= 1U << static_cast<int>(link.kind);
      switches += machine_[link.to].kind == DeviceKind::pci_switch ? 1 : 0;
      through_cpu = through_cpu || machine_[link.to].kind == DeviceKind::cpu;
    }
    const auto crosses = [kinds](TopoLinkKind kind) {
      return (kinds >> static_cast<int>(kind) & 1) != 0;
    };
    const bool between_gpus = machine_[from].kind == machine_[to].kind;
    if (crosses(TopoLinkKind::nvlink)) {
      path.type = PathType::nvl;
    } else if (crosses(TopoLinkKind::between_cpus)) {
      path.type = PathType::sys;
    } else if (crosses(TopoLinkKind::chip_to_chip) && !between_gpus) {
      path.type = path.links.size() == 1 ? PathType::c2c : PathType::p2c;
    } else if (through_cpu) {
      path.type = PathType::phb;
    } else {
      path.type = switches > 1 ? PathType::pxb : PathType::pix;
    }
  }

  const Machine& machine_;
  PathType p2p_level_;
  std::vector<std::vector<int>> searches_;
};

/// The paths between all pairs of endpoints, except between two ports. The endpoints are numbered
/// with the sites (GPUs or NUMA nodes) first, and then the ports.
class PathTable {
 public:
  /// With `pxn`, a GPU reaches a distant RDMA port through another GPU where it can.
  [[gnu::cold]] PathTable(const Machine& machine, const std::vector<int>& sites,
                          const std::vector<int>& ports, bool pxn = true,
                          PathType p2p_level = PathType::sys)
      : sites_{count_of(sites)},
        endpoints_{sites_ + count_of(ports)},
        paths_(sites.size() * (sites.size() + 2 * ports.size())) {
    PathFinder finder{machine, p2p_level};
    const auto device = [&](int endpoint) {
      return endpoint < sites_ ? item(sites, endpoint) : item(ports, endpoint - sites_);
    };
    auto path = paths_.begin();
    for (int from = 0; from < endpoints_; ++from) {
      for (int to = 0; to < (from < sites_ ? endpoints_ : sites_); ++to)
        *path++ = finder.between(device(from), device(to));
    }
    for (int port = sites_; pxn && port < endpoints_; ++port) {
      for (int site = 0; machine[device(port)].rdma && site < sites_; ++site) try_pxn(site, port);
    }
  }

  [[nodiscard]] int sites() const { return sites_; }
  [[nodiscard]] int ports() const { return endpoints_ - sites_; }

  [[nodiscard]] const Path& operator()(int from, int to) const {
    return item(paths_,
                to + (from < sites_ ? from * endpoints_ : sites_ * (endpoints_ + from - sites_)));
  }

 private:
  /// Only the path to the port changes. A ring is to enter a node at a GPU that is near the NIC,
  /// since stores over NVLink are faster than loads.
  void try_pxn(int site, int port) {
    Path& path = item(paths_, site * endpoints_ + port);
    if (path.type < PathType::pxn) return;
    std::vector<int> near;
    for (int other = 0; other < sites_; ++other) {
      if ((*this)(site, other).type == PathType::nvl && (*this)(other, port).type <= PathType::pxb)
        near.push_back(other);
    }
    if (near.empty()) return;
    // GPUs that share several NICs take one each.
    const int via = item(near, port % count_of(near));
    const Path& last = (*this)(via, port);
    path = (*this)(site, via);
    path.type = PathType::pxn;
    path.via = via;
    path.bandwidth = min(path.bandwidth, last.bandwidth);
    for (const int link : last.links) path.links.push_back(link);
  }

  int sites_;
  int endpoints_;
  std::vector<Path> paths_;
};

}  // namespace ccl::inline v1::detail
