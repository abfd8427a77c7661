#pragma once

#include <bit>
#include <string>
#include <vector>

#include "../../bytes.hpp"
#include "machine.hpp"

namespace ccl::inline v1::detail {

/// What is known of where a rank runs.
struct RankLocation {
  /// Its GPU's, or empty.
  std::string bus_id;
  ByteView cpus;
};

/// The NUMA node that has most of those CPUs.
[[gnu::cold]] inline int nearest_cpu(const Machine& machine, ByteView cpus) {
  int best = machine.cpus.front();
  int most = 0;
  for (const int node : machine.cpus) {
    const Bytes& own = machine[node].cpus;
    int shared = 0;
    for (std::size_t i = 0; i < cpus.size() && i < own.size(); ++i) {
      shared += std::popcount(std::to_integer<unsigned>(cpus[i] & own[i]));
    }
    if (shared > most) best = node;
    most = shared > most ? shared : most;
  }
  return best;
}

/// A file that describes enough GPUs in full, and not those of the ranks, is of another machine.
/// The ranks then stand in for its GPUs, so that any machine's plan can be tried anywhere. Returns
/// their bus IDs, or nothing.
[[gnu::cold]] inline std::vector<std::string> stand_ins(const Machine& file,
                                                        const std::vector<RankLocation>& ranks) {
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

/// The ports with those names.
[[gnu::cold]] inline std::vector<int> ports_named(const Machine& machine,
                                                  const std::vector<std::string>& names) {
  std::vector<int> ports;
  for (const int port : machine.ports) {
    if (index_of(names, machine[port].name) >= 0) ports.push_back(port);
  }
  return ports;
}

}  // namespace ccl::inline v1::detail
