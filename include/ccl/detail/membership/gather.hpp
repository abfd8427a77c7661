#pragma once

#include <climits>

#include "../control/control_channel.hpp"
#include "../os/archive.hpp"

// Bruck's all-gather of an entry from each rank, without its I/O. In the round with distance d, a
// rank sends the rank d places ahead its own entry and those of the ranks just behind it. Each rank
// thus gets every entry once, in log N messages.

namespace ccl::inline v1::detail {

/// Up to this many ranks, the bootstrap's root sends each rank the whole table, which is faster.
inline constexpr int max_ranks_for_whole_table = 32;

/// Returns the ranks whose PeerInfo a rank needs in order to start its control plane and all-gather
/// the rest. The list is empty in a small job.
[[gnu::cold]] inline std::vector<int> first_peers(int rank, int size) {
  if (size <= max_ranks_for_whole_table || rank < 0 || rank >= size || size > INT_MAX / 4)
    return {};
  std::vector<int> ranks = neighbours(rank, size);
  ranks.push_back(rank);
  if (index_of(ranks, 0) < 0) ranks.push_back(0);
  return ranks;
}

/// Writes the entries that `rank` passes on in this round. Empty ones are left out.
[[gnu::cold]] inline void write_gathered(Encoder& out, const std::vector<Bytes>& entries, int rank,
                                         int distance) {
  const int size = count_of(entries);
  for (int back = 0; back < distance && back < size - distance; ++back) {
    const int owner = (rank + size - back) % size;
    if (!item(entries, owner).empty()) out.value(owner).bytes(item(entries, owner));
  }
}

}  // namespace ccl::inline v1::detail
