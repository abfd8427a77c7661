#pragma once

#include "../../bytes.hpp"
#include "../util/lists.hpp"
#include "../util/strings.hpp"
#include "../util/text.hpp"

// This folder turns the hardware into rings and trees, as NCCL's graph search does. Each node's
// first rank describes its host in NCCL's XML format (topology_file.hpp, detection.hpp) and builds
// a graph from that (machine_builder.hpp). It finds the paths between its GPUs and NICs (paths.hpp)
// and searches for rings (ring_search.hpp). The ranks exchange these results, and each of them
// joins them into the same plan (routing.hpp).

namespace ccl::inline v1::detail {

/// A bandwidth in MB/s, one way. Plans use only integers, so that all ranks and compilers agree.
using Bandwidth = std::uint64_t;

/// The bandwidth within one device, or of a link with no known limit.
inline constexpr Bandwidth unlimited_bandwidth = 5'000'000;
/// A port that reports no speed is assumed to have 10 Gb/s.
inline constexpr Bandwidth assumed_port_bandwidth = 1250;

/// Formats a bandwidth as in "20.6 GB/s".
[[gnu::cold]] inline std::string bandwidth_text(Bandwidth bandwidth) {
  if (bandwidth < 1000) return text("{} MB/s", bandwidth);
  const Bandwidth tenths = (bandwidth + 50) / 100;
  return text("{} GB/s", static_cast<double>(tenths) / 10);
}

/// Parses `domain:bus:device.function` into a number that sorts as the addresses do. It accepts any
/// letter case and any number of leading zeros, since sysfs, CUDA and NVML differ in those.
[[gnu::cold]] inline std::optional<std::uint64_t> parse_bus_id(std::string_view id) noexcept {
  std::uint64_t number = 0;
  std::int64_t max_field = 0xffffffff;
  for (const char separator : {':', ':', '.', '\0'}) {
    const auto field = parse_digits(separator == '\0' ? id : take_until(id, separator), 16);
    if (!field || *field > max_field) return {};
    number = number << 8 | static_cast<std::uint64_t>(*field);
    max_field = 0xff;
  }
  return number;
}

/// Spells a bus ID as sysfs does. Any other text is returned unchanged.
[[gnu::cold]] inline std::string canonical_bus_id(std::string_view id) {
  const std::optional<std::uint64_t> number = parse_bus_id(id);
  if (!number) return std::string{id};
  return text("{:04x}:{:02x}:{:02x}.{:x}", *number >> 24, *number >> 16 & 0xff, *number >> 8 & 0xff,
              *number & 0xff);
}

enum class DeviceKind : std::uint8_t { cpu, pci_switch, gpu, nic, port, nvswitch };
enum class TopoLinkKind : std::uint8_t { pci, nvlink, chip_to_chip, between_cpus, port };

/// The PCIe link from a device to its parent. A field is 0 if it is unknown.
struct PciLink {
  int rate = 0;  ///< The rate in tenths of GT/s.
  int width = 0;
  int full_width = 0;  ///< The most lanes that the device supports.

  /// Returns the usable bandwidth, which is three quarters of the raw rate.
  [[nodiscard]] Bandwidth bandwidth() const {
    const int tenths = rate == 0 ? 80 : rate;
    const int at_x16 = tenths < 80 ? tenths * 120 : tenths * 150;
    return static_cast<Bandwidth>(at_x16) * static_cast<Bandwidth>(width == 0 ? 16 : width) / 16;
  }
};

/// A vertex of the machine's graph.
struct Device {
  DeviceKind kind = DeviceKind::cpu;
  /// The NUMA node's number, the bus ID or the port's name. It is empty for a virtual NIC.
  std::string name{};
  int parent = -1;
  std::string model{};  ///< The model of a GPU or the vendor of a CPU, if it is known.
  PciLink link{};
  int sm = 0;           ///< The compute capability, as in 90, or 0 if unknown.
  Bandwidth speed = 0;  ///< The speed of a port, or of a CPU's link to the other CPUs.
  bool rdma = false;
  bool assumed = false;       ///< True if only its PCI position is known.
  Bytes cpus{};               ///< The CPU mask of a NUMA node.
  std::vector<int> links{};   ///< The links that start here.
  std::vector<int> no_p2p{};  ///< The GPUs to which this one has no peer access.
};

/// One direction of a link between two devices. Link `i ^ 1` is the opposite direction of link `i`.
struct TopoLink {
  int from;
  int to;
  TopoLinkKind kind;
  Bandwidth bandwidth;
};

/// The graph of one host's CPUs, PCIe switches, GPUs and NICs.
struct Machine {
  std::vector<Device> devices;
  std::vector<TopoLink> links;
  std::vector<int> gpus;  ///< It is sorted by bus ID.
  std::vector<int> cpus;
  std::vector<int> ports;
  std::vector<std::string> warnings;  ///< The warnings about the description.

  [[nodiscard]] const Device& operator[](int device) const { return item(devices, device); }

  /// Returns the total bandwidth of a device's links of one kind.
  [[nodiscard]] Bandwidth bandwidth_of(const Device& device, TopoLinkKind kind) const {
    Bandwidth total = 0;
    for (const int link : device.links)
      total += item(links, link).kind == kind ? item(links, link).bandwidth : 0;
    return total;
  }

  /// Returns -1 if there is no such device.
  [[nodiscard]] int find(DeviceKind kind, std::string_view name) const {
    for (int device = 0; device < count_of(devices); ++device) {
      if ((*this)[device].kind == kind && (*this)[device].name == name) return device;
    }
    return -1;
  }

  /// Returns -1 if there is no such link.
  [[nodiscard]] int link_between(int from, int to, TopoLinkKind kind) const {
    for (const int link : (*this)[from].links) {
      if (item(links, link).to == to && item(links, link).kind == kind) return link;
    }
    return -1;
  }

  [[nodiscard]] int cpu_of(int device) const {
    while ((*this)[device].parent >= 0) device = (*this)[device].parent;
    return device;
  }

  /// Names a device as in "GPU 0000:06:00.0".
  [[nodiscard, gnu::cold]] std::string label(int device) const {
    constexpr const char* kinds[] = {"NUMA node ", "PCIe switch ", "GPU ",
                                     "NIC ",       "NIC ",         "NVSwitch"};
    return text("{}{}", kinds[static_cast<int>((*this)[device].kind)], (*this)[device].name);
  }
};

}  // namespace ccl::inline v1::detail
