#pragma once

#include "ring_search.hpp"

namespace ccl::inline v1::detail {

/// Returns whether two ports are equally fast and in the same place.
inline bool are_twins(const Machine& machine, const Device& one, const Device& other) {
  const Device& nic = machine[one.parent];
  const Device& other_nic = machine[other.parent];
  const bool are_virtual = nic.name.empty() && other_nic.name.empty();
  return one.speed == other.speed && one.rdma == other.rdma &&
         (are_virtual ? nic.parent == other_nic.parent : one.parent == other.parent);
}

/// The search takes no more ports than it needs to fill the PCIe links, which a virtual machine
/// reports wrongly. So the rings are repeated, and dealt to the twins of their ports.
[[gnu::cold]] inline void spread_over_twins(std::vector<NodeRing>& rings, const Machine& machine,
                                            const std::vector<int>& ports) {
  const auto next_twin = [&](int port) {
    int next = (port + 1) % count_of(ports);
    while (!are_twins(machine, machine[item(ports, port)], machine[item(ports, next)]))
      next = (next + 1) % count_of(ports);
    return next;
  };
  const int count = count_of(rings);
  std::vector<int> entries(ports.size());
  for (int index = 0; index < count && !ports.empty(); ++index)
    ++item(entries, item(rings, index).entry);
  int copies = 0;
  for (int port = 0; port < count_of(ports); ++port) {
    if (item(entries, port) > 0) continue;
    int twins = 1;
    int uses = 0;
    for (int twin = next_twin(port); twin != port; twin = next_twin(twin), ++twins)
      uses += item(entries, twin);
    if (uses > 0) copies = max(copies, min(divide_up(twins, uses), RingSearch::max_rings / count));
  }
  if (copies == 0) return;
  for (int index = count; index < copies * count; ++index)
    rings.push_back(NodeRing{item(rings, index - count)});
  const auto least_used = [&](int port, const std::vector<int>& uses) {
    int best = port;
    for (int twin = next_twin(port); twin != port; twin = next_twin(twin))
      best = item(uses, twin) < item(uses, best) ? twin : best;
    return best;
  };
  entries.assign(ports.size(), 0);
  std::vector<int> exits(ports.size());
  for (NodeRing& ring : rings) {
    const bool crosses = ring.exit != ring.entry;
    ring.entry = least_used(ring.entry, entries);
    ring.exit = crosses ? least_used(ring.exit, exits) : ring.entry;
    ++item(entries, ring.entry);
    ++item(exits, ring.exit);
  }
}

}  // namespace ccl::inline v1::detail
