#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace ccl::inline v1 {

using GpuUuid = std::array<std::uint8_t, 16>;

/// What every rank knows of every other.
struct Peer {
  std::string host_name;
  int pid = 0;
  /// This is equal for ranks that count as one host. `CCL_HOSTID` overrides it.
  std::uint64_t host = 0;
  /// This is equal for ranks that share an address space.
  std::uint64_t process = 0;
  /// This is equal for ranks that can use unix sockets: those of one host, network namespace and
  /// user.
  std::uint64_t network = 0;
  /// The PCI address of the rank's GPU, or empty if it has none.
  std::string pci_bus_id;
  /// This is equal for ranks that share a GPU or a MIG instance. It is zero for a rank without one.
  GpuUuid gpu_uuid{};
};

}  // namespace ccl::inline v1
