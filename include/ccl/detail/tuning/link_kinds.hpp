#pragma once

namespace ccl::inline v1::detail {

/// How the ranks are joined. It must be the same on every rank.
struct LinkKinds {
  /// The links between the ranks of each node are in memory.
  bool memory_within_nodes = true;
  /// Every link that is not in memory is RDMA, or a plugin's.
  bool fast_network = false;
  /// No two ranks share a process.
  bool separate_processes = false;
};

}  // namespace ccl::inline v1::detail
