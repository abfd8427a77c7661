#pragma once

#include <cstdint>
#include <vector>

#include "../util/host_device.hpp"
#include "machine.hpp"

namespace ccl::inline v1::detail {

/// Best first, and named as in NCCL. No data is passed on by a third GPU, so there is no NVB or
/// PXN.
enum class PathType : std::uint8_t { loc, nvl, c2c, pix, pxb, p2c, phb, sys, net };

constexpr const char* name_of(PathType type) {
  constexpr const char* names[] = {"LOC", "NVL", "C2C", "PIX", "PXB", "P2C", "PHB", "SYS", "NET"};
  return names[static_cast<int>(type)];
}

constexpr const char* meaning_of(PathType type) {
  constexpr const char* meanings[] = {"within one device",
                                      "NVLink",
                                      "the link between a GPU and its CPU",
                                      "PCIe through at most one switch",
                                      "PCIe through several switches",
                                      "to the CPU, and on by its PCIe",
                                      "PCIe through a CPU",
                                      "across NUMA nodes",
                                      "the network"};
  return meanings[static_cast<int>(type)];
}

struct Path {
  PathType type = PathType::loc;
  /// Of its narrowest wire.
  Bandwidth bandwidth = unlimited_bandwidth;
  std::vector<int> wires{};
};

/// Finds the way that data takes between two devices: NVLink if it joins them, else the fewest
/// hops.
class PathFinder {
 public:
  explicit PathFinder(const Machine& machine)
      : machine_{machine}, arrivals_(machine.devices.size()) {}

  [[gnu::cold]] Path between(int from, int to) {
    Path path;
    if (from == to) return path;
    if (index_of(machine_[from].barred, to) >= 0) {
      // Without peer access, data rests in host memory on the way.
      append(path, from, machine_.cpu_of(from));
      append(path, machine_.cpu_of(from), to);
    } else if (!follow_nvlink(path, from, to)) {
      append(path, from, to);
    }
    classify(path, from, to);
    return path;
  }

 private:
  bool follow_nvlink(Path& path, int from, int to) const {
    for (const int first : machine_[from].wires) {
      const Wire& wire = item(machine_.wires, first);
      if (wire.kind != WireKind::nvlink) continue;
      const bool switched = machine_[wire.to].kind == DeviceKind::nvswitch;
      const int second = switched ? machine_.wire_between(wire.to, to, WireKind::nvlink) : -1;
      if (wire.to != to && second < 0) continue;
      path.wires.push_back(first);
      if (second >= 0) path.wires.push_back(second);
      return true;
    }
    return false;
  }

  /// The search starts at the goal, so that the wires come out in the order of travel.
  void append(Path& path, int from, int to) {
    std::vector<int>& arrival = item(arrivals_, to);
    if (arrival.empty()) arrival = spread_from(to);
    while (from != to) {
      const int wire = item(arrival, from) ^ 1;
      path.wires.push_back(wire);
      from = item(machine_.wires, wire).to;
    }
  }

  /// The wire by which each device is first reached. Wires that were added later, such as a GPU's
  /// link to its CPU, are the faster where there are two.
  [[nodiscard]] std::vector<int> spread_from(int start) const {
    std::vector<int> arrival(machine_.devices.size(), -1);
    std::vector<int> reached{start};
    for (std::size_t next = 0; next < reached.size(); ++next) {
      const Device& device = machine_[reached[next]];
      if (next > 0 && device.kind == DeviceKind::gpu) continue;
      for (std::size_t i = device.wires.size(); i-- > 0;) {
        const Wire& wire = item(machine_.wires, device.wires[i]);
        if (wire.kind == WireKind::nvlink || wire.to == start || item(arrival, wire.to) >= 0)
          continue;
        item(arrival, wire.to) = device.wires[i];
        reached.push_back(wire.to);
      }
    }
    return arrival;
  }

  void classify(Path& path, int from, int to) const {
    int switches = 0;
    bool meets_cpu = machine_[from].kind == DeviceKind::cpu;
    const auto crosses = [&](WireKind kind) {
      for (const int wire : path.wires) {
        if (item(machine_.wires, wire).kind == kind) return true;
      }
      return false;
    };
    for (const int index : path.wires) {
      const Wire& wire = item(machine_.wires, index);
      path.bandwidth = min(path.bandwidth, wire.bandwidth);
      switches += machine_[wire.to].kind == DeviceKind::pci_switch ? 1 : 0;
      meets_cpu = meets_cpu || machine_[wire.to].kind == DeviceKind::cpu;
    }
    const bool between_gpus = machine_[from].kind == machine_[to].kind;
    if (crosses(WireKind::nvlink)) {
      path.type = PathType::nvl;
    } else if (crosses(WireKind::between_cpus)) {
      path.type = PathType::sys;
    } else if (crosses(WireKind::chip_to_chip) && !between_gpus) {
      path.type = path.wires.size() == 1 ? PathType::c2c : PathType::p2c;
    } else if (meets_cpu) {
      path.type = PathType::phb;
    } else {
      path.type = switches > 1 ? PathType::pxb : PathType::pix;
    }
  }

  const Machine& machine_;
  std::vector<std::vector<int>> arrivals_;
};

/// The paths among some GPUs and then some ports, which it numbers in that order. There are none
/// between two ports.
class PathTable {
 public:
  [[gnu::cold]] PathTable(const Machine& machine, const std::vector<int>& sites,
                          const std::vector<int>& ports)
      : sites_{count_of(sites)}, ends_{sites_ + count_of(ports)} {
    PathFinder finder{machine};
    const auto device = [&](int end) {
      return end < sites_ ? item(sites, end) : item(ports, end - sites_);
    };
    for (int from = 0; from < ends_; ++from) {
      for (int to = 0; to < (from < sites_ ? ends_ : sites_); ++to) {
        paths_.push_back(finder.between(device(from), device(to)));
      }
    }
  }

  [[nodiscard]] int sites() const { return sites_; }
  [[nodiscard]] int ports() const { return ends_ - sites_; }

  [[nodiscard]] const Path& operator()(int from, int to) const {
    return item(paths_, to + (from < sites_ ? from * ends_ : sites_ * (ends_ + from - sites_)));
  }

 private:
  int sites_;
  int ends_;
  std::vector<Path> paths_;
};

}  // namespace ccl::inline v1::detail
