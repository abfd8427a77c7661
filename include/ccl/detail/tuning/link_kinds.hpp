#pragma once

namespace ccl::inline v1::detail {

/// Says what kinds of link join the ranks. This must be the same on every rank.
struct LinkKinds {
  /// The links between the ranks of each node are in memory.
  bool memory_within_nodes = true;
  /// Every link that is not in memory is RDMA, or belongs to a network plugin.
  bool fast_network = false;
  /// No two ranks share a process.
  bool separate_processes = false;
};

}  // namespace ccl::inline v1::detail
