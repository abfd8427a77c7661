#pragma once

#include <climits>
#include <string>

#include "../../bytes.hpp"
#include "../util/function.hpp"
#include "../util/lists.hpp"

namespace ccl::inline v1::detail {

/// Returns the ranks 1, 2, 4, ... places ahead of `rank`, or behind it if `direction` is -1.
[[gnu::cold]] inline std::vector<int> ranks_ahead(int rank, int size, int direction = 1) {
  std::vector<int> ranks;
  for (int distance = 1; distance < size; distance *= 2) {
    ranks.push_back((rank + size + direction * distance) % size);
  }
  return ranks;
}

/// Returns the ranks ahead and behind, to which the control plane connects `rank`. That makes
/// O(log N) connections a rank, and the others stay connected when a rank is lost.
[[gnu::cold]] inline std::vector<int> neighbours(int rank, int size) {
  std::vector<int> ranks = ranks_ahead(rank, size);
  for (const int behind : ranks_ahead(rank, size, -1)) {
    if (index_of(ranks, behind) < 0) ranks.push_back(behind);
  }
  return ranks;
}

/// Up to this many ranks, the bootstrap's root or a shrink's leader sends each rank the whole
/// table, which is faster.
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

/// The control plane's connections to other processes. Only the control thread uses it. It is an
/// interface so that programs whose ranks are all threads contain no socket code.
class ControlChannel {
 public:
  ControlChannel() = default;
  ControlChannel(const ControlChannel&) = delete;
  ControlChannel& operator=(const ControlChannel&) = delete;
  virtual ~ControlChannel() = default;

  /// A message to a rank ahead arrives unless the communicator fails. Any other may be lost.
  virtual void send(int peer, const Bytes& message) noexcept = 0;

  /// Returns whether a lasting connection to the peer is open.
  [[nodiscard]] virtual bool is_connected(int peer) const noexcept = 0;

  /// Returns whether such a connection would serve the communicator's splits too.
  [[nodiscard]] virtual bool is_shared(int peer) const noexcept = 0;

  /// Sends to every neighbour, including those that connect later.
  virtual void broadcast(const Bytes& message) noexcept = 0;

  /// Returns the peer's network addresses as text, or nothing if no network lies between.
  [[nodiscard]] virtual std::string addresses_of(int peer) const noexcept = 0;

  /// Records that the peer has left in order, so the end of its connections is no failure.
  virtual void expect_close(int peer) noexcept = 0;

  /// Sends `last_message` to every neighbour. Returns true if it will arrive without this object.
  /// Otherwise it calls `done` once that is so.
  virtual bool close(const Bytes& last_message, Function<void()> done) noexcept = 0;
};

}  // namespace ccl::inline v1::detail
