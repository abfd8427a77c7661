#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "../../bytes.hpp"
#include "../util/codec.hpp"
#include "../util/function.hpp"

namespace ccl::inline v1::detail {

/// The control plane joins each rank to those 1, 2, 4, ... places ahead of it and behind it. That
/// is O(log N) edges a rank, and the rest stay joined when a rank is lost.
inline std::vector<int> ranks_ahead(int rank, int size) {
  std::vector<int> ranks;
  for (int distance = 1; distance < size; distance *= 2) ranks.push_back((rank + distance) % size);
  return ranks;
}

inline std::vector<int> ranks_behind(int rank, int size) {
  std::vector<int> ranks;
  for (int distance = 1; distance < size; distance *= 2) {
    ranks.push_back((rank + size - distance) % size);
  }
  return ranks;
}

inline bool has_rank(const std::vector<int>& ranks, int rank) {
  return std::find(ranks.begin(), ranks.end(), rank) != ranks.end();
}

inline std::vector<int> neighbours(int rank, int size) {
  std::vector<int> ranks = ranks_ahead(rank, size);
  for (const int behind : ranks_behind(rank, size)) {
    if (!has_rank(ranks, behind)) ranks.push_back(behind);
  }
  return ranks;
}

[[gnu::cold]] inline Encoder& encode_ranks(Encoder& out, const std::vector<int>& ranks) {
  out.value(static_cast<std::uint32_t>(ranks.size()));
  for (const int rank : ranks) out.value(rank);
  return out;
}

[[gnu::cold]] inline std::vector<int> decode_ranks(Decoder& in) {
  std::vector<int> ranks;
  for (auto left = in.value<std::uint32_t>(); left > 0 && in.ok(); --left)
    ranks.push_back(in.value<int>());
  return ranks;
}

/// The edges that leave this process. It is used on the control thread only. Being an interface, it
/// keeps socket code out of programs whose ranks are all threads.
class ControlChannel {
 public:
  ControlChannel() = default;
  ControlChannel(const ControlChannel&) = delete;
  ControlChannel& operator=(const ControlChannel&) = delete;
  virtual ~ControlChannel() = default;

  /// A message to a rank ahead arrives unless the communicator fails. Any other may be lost.
  virtual void send(int peer, ByteView message) = 0;
  virtual void send_to_all(ByteView message) = 0;

  /// Empty if no network lies between.
  [[nodiscard]] virtual std::string addresses_of(int peer) const = 0;

  /// The peer has said goodbye, so the end of its edges is no loss.
  virtual void dismiss(int peer) = 0;

  /// Ends every edge with `farewell`, and calls `done` once the peers have read it.
  virtual void close(ByteView farewell, Function<void()> done) = 0;
};

}  // namespace ccl::inline v1::detail
