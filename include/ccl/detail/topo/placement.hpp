#pragma once

#include <bit>

#include "../util/host_device.hpp"
#include "machine.hpp"

namespace ccl::inline v1::detail {

/// Where a rank runs.
struct RankLocation {
  std::string bus_id;  ///< It is empty if the rank has no GPU.
  ByteView cpus;
};

/// Returns the NUMA node that has the most CPUs of an affinity mask.
[[gnu::cold]] inline int nearest_cpu(const Machine& machine, ByteView cpus) {
  int best = machine.cpus.front();
  int max_shared = 0;
  for (const int node : machine.cpus) {
    const Bytes& own = machine[node].cpus;
    int shared = 0;
    for (std::size_t i = 0; i < cpus.size() && i < own.size(); ++i) {
      shared += std::popcount(std::to_integer<unsigned>(cpus[i] & own[i]));
    }
    if (shared > max_shared) best = node;
    max_shared = max(max_shared, shared);
  }
  return best;
}

/// If a file fully describes enough GPUs, but not those of the ranks, it is of another machine. The
/// ranks then take the place of its GPUs, so that any machine's plan can be tried anywhere. Returns
/// the bus IDs of those GPUs, or nothing for a file of this machine.
[[gnu::cold]] inline std::vector<std::string> substitute_gpus(
    const Machine& file, const std::vector<RankLocation>& ranks) {
  bool all_found = true;
  for (const RankLocation& rank : ranks)
    all_found = all_found && file.find(DeviceKind::gpu, rank.bus_id) >= 0;
  std::vector<std::string> described;
  for (const int gpu : file.gpus) {
    if (!file[gpu].assumed && described.size() < ranks.size()) described.push_back(file[gpu].name);
  }
  if (all_found || described.size() < ranks.size()) described.clear();
  return described;
}

[[gnu::cold]] inline std::vector<int> ports_named(const Machine& machine,
                                                  const std::vector<std::string>& names) {
  std::vector<int> ports;
  for (const int port : machine.ports) {
    if (index_of(names, machine[port].name) >= 0) ports.push_back(port);
  }
  return ports;
}

}  // namespace ccl::inline v1::detail
