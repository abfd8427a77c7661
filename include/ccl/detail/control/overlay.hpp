#pragma once

#include <string>
#include <vector>

#include "../../bytes.hpp"
#include "../base/function.hpp"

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

/// The edges that leave this process. It is used on the control thread only. Being an interface, it
/// keeps socket code out of programs whose ranks are all threads.
class Courier {
 public:
  Courier() = default;
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;
  virtual ~Courier() = default;

  /// A message to a rank ahead arrives unless the communicator fails. Any other may be lost.
  virtual void send(int peer, ByteView message) = 0;
  virtual void send_to_all(ByteView message) = 0;

  [[nodiscard]] virtual std::string addresses_of(int peer) const = 0;

  /// The peer has said goodbye, so the end of its edges is no loss.
  virtual void dismiss(int peer) = 0;

  /// Ends every edge with `farewell`, and calls `done` once the peers have read it.
  virtual void close(ByteView farewell, Function<void()> done) = 0;
};

}  // namespace ccl::inline v1::detail
