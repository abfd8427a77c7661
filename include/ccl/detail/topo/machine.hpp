#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "../../bytes.hpp"
#include "../util/lists.hpp"
#include "../util/text.hpp"

namespace ccl::inline v1::detail {

/// In MB/s, one way. Plans use whole numbers only, so that every rank and compiler agrees on them.
using Bandwidth = std::uint64_t;

/// What stays inside a device, or has no known limit.
inline constexpr Bandwidth unlimited_bandwidth = 5'000'000;
/// 10 Gb/s, for a port that does not say.
inline constexpr Bandwidth assumed_port_bandwidth = 1250;

/// "20.6 GB/s"
[[gnu::cold]] inline std::string bandwidth_text(Bandwidth bandwidth) {
  if (bandwidth < 1000) return text("{} MB/s", bandwidth);
  const Bandwidth tenths = (bandwidth + 50) / 100;
  return text("{}{} GB/s", tenths / 10, tenths % 10 == 0 ? "" : text(".{}", tenths % 10));
}

enum class DeviceKind : std::uint8_t { cpu, pci_switch, gpu, nic, port, nvswitch };
enum class WireKind : std::uint8_t { pci, nvlink, chip_to_chip, between_cpus, port };

/// A device's link to its parent. 0 is unknown.
struct PciLink {
  /// In tenths of GT/s.
  int rate = 0;
  int width = 0;
  /// What the device could use.
  int full_width = 0;

  /// What transfers reach, which is three quarters of the raw rate.
  [[nodiscard]] Bandwidth bandwidth() const {
    const int tenths = rate == 0 ? 80 : rate;
    const int at_x16 = tenths < 80 ? tenths * 120 : tenths * 150;
    return static_cast<Bandwidth>(at_x16) * static_cast<Bandwidth>(width == 0 ? 16 : width) / 16;
  }
};

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  /// A NUMA node's number, a bus ID, or a port's name. Empty for a NIC that is not on PCI.
  std::string name{};
  int parent = -1;
  /// Of a GPU or a CPU, where it is known.
  std::string model{};
  PciLink link{};
  /// Of a GPU: 90 is compute capability 9.0. 0 is unknown.
  int sm = 0;
  /// Of a port, or of a CPU's link to the others.
  Bandwidth speed = 0;
  bool rdma = false;
  /// A GPU or a port of which only the place is known.
  bool assumed = false;
  /// Of a NUMA node, one bit for each.
  Bytes cpus{};
  /// Those that leave it.
  std::vector<int> wires{};
  /// The GPUs whose memory it cannot map.
  std::vector<int> barred{};
};

/// One direction of a link. Wire `i ^ 1` is the other.
struct Wire {
  int from;
  int to;
  WireKind kind;
  Bandwidth bandwidth;
};

/// How one host's GPUs, CPUs and NICs are wired.
struct Machine {
  std::vector<Device> devices;
  std::vector<Wire> wires;
  /// By bus ID.
  std::vector<int> gpus;
  std::vector<int> cpus;
  std::vector<int> ports;
  /// What was odd about its description.
  std::vector<std::string> remarks;

  [[nodiscard]] const Device& operator[](int device) const { return item(devices, device); }

  /// -1 if there is none.
  /// Of all its wires of one kind together.
  [[nodiscard]] Bandwidth bandwidth_of(const Device& device, WireKind kind) const {
    Bandwidth total = 0;
    for (const int wire : device.wires)
      total += item(wires, wire).kind == kind ? item(wires, wire).bandwidth : 0;
    return total;
  }

  [[nodiscard]] int find(DeviceKind kind, std::string_view name) const {
    for (int device = 0; device < count_of(devices); ++device) {
      if ((*this)[device].kind == kind && (*this)[device].name == name) return device;
    }
    return -1;
  }

  /// -1 if there is none.
  [[nodiscard]] int wire_between(int from, int to, WireKind kind) const {
    for (const int wire : (*this)[from].wires) {
      if (item(wires, wire).to == to && item(wires, wire).kind == kind) return wire;
    }
    return -1;
  }

  [[nodiscard]] int cpu_of(int device) const {
    while ((*this)[device].parent >= 0) device = (*this)[device].parent;
    return device;
  }

  /// "GPU 0000:06:00.0"
  [[nodiscard, gnu::cold]] std::string label(int device) const {
    constexpr const char* kinds[] = {"NUMA node ", "PCIe switch ", "GPU ",
                                     "NIC ",       "NIC ",         "NVSwitch"};
    return text("{}{}", kinds[static_cast<int>((*this)[device].kind)], (*this)[device].name);
  }
};

}  // namespace ccl::inline v1::detail
