#pragma once

#include <algorithm>

#include "../tuning/executor_costs.hpp"

namespace ccl::inline v1::detail {

/// Where the queues between two ranks lie.
enum class PeerRoute : std::uint8_t {
  /// Each GPU writes into the other's memory.
  device,
  /// Both GPUs map one piece of pinned host memory.
  host,
  /// Each rank has its own, and their proxies forward the messages.
  proxy,
};

/// Says how one rank's GPU reaches each other rank. The two ranks of a pair have the same answer.
struct PeerMap {
  int rank = 0;
  int size = 1;
  /// The other ranks with these two routes, in ascending order. All are on the rank's node.
  std::vector<int> by_device{};
  std::vector<int> by_host{};

  [[nodiscard]] PeerRoute route_to(int peer) const {
    if (peer == rank || std::ranges::binary_search(by_device, peer)) return PeerRoute::device;
    return std::ranges::binary_search(by_host, peer) ? PeerRoute::host : PeerRoute::proxy;
  }

  [[nodiscard]] bool is_mapped(int peer) const { return route_to(peer) == PeerRoute::device; }

  [[nodiscard]] std::vector<int> proxied_peers() const {
    std::vector<int> peers;
    for (int peer = 0; peer < size; ++peer) {
      if (route_to(peer) == PeerRoute::proxy) peers.push_back(peer);
    }
    return peers;
  }

  /// Returns a bit for each kind of `PeerAccess` that this rank's routes allow. `common_access`
  /// takes the bitwise AND of all ranks' results.
  [[nodiscard, gnu::cold]] std::uint64_t allowed_access(const Plan& plan,
                                                        const std::vector<int>& local_ranks) const {
    std::uint64_t allowed = (bit(PeerAccess::all_pairs) << 1) - 1;
    for (const int peer : local_ranks) {
      if (!is_mapped(peer)) allowed &= ~bit(PeerAccess::all_pairs);
      if (route_to(peer) == PeerRoute::proxy) allowed &= ~bit(PeerAccess::through_host);
    }
    for (const std::vector<int>& ring : plan.orders) {
      const int next = item(ring, (index_of(ring, rank) + 1) % size);
      if (!is_mapped(next) && index_of(local_ranks, next) >= 0)
        allowed &= ~bit(PeerAccess::along_rings);
    }
    return allowed;
  }

  static PeerAccess common_access(std::uint64_t allowed) {
    return static_cast<PeerAccess>(std::bit_width(allowed % (bit(PeerAccess::all_pairs) << 1)) - 1);
  }

 private:
  static constexpr std::uint64_t bit(PeerAccess access) {
    return std::uint64_t{1} << static_cast<int>(access);
  }
};

}  // namespace ccl::inline v1::detail
