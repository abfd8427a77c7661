#pragma once

#include "../control/control_channel.hpp"
#include "../os/archive.hpp"

// Bruck's all-gather of an entry from each rank, without its I/O. In the round with distance d, a
// rank sends the rank d places ahead its own entry and those of the ranks just behind it. Each rank
// thus gets every entry once, in log N messages.

namespace ccl::inline v1::detail {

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
