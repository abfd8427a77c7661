#pragma once

#include "../tuning/executor_costs.hpp"

namespace ccl::inline v1::detail {

/// Says which ranks' GPUs can write each other's memory. It is the same on every rank.
class PeerMap {
 public:
  PeerMap() = default;

  /// `masks` has a word for each rank, with a bit set for each rank that it can reach.
  explicit PeerMap(std::vector<std::uint64_t> masks) : masks_{std::move(masks)} {}

  [[nodiscard]] bool are_mapped(int one, int other) const {
    return (item(masks_, one) >> other & item(masks_, other) >> one & 1) != 0;
  }

  [[nodiscard]] bool all_mapped() const {
    for (int rank = 0; rank < count_of(masks_); ++rank) {
      if (!unmapped_peers(rank).empty()) return false;
    }
    return true;
  }

  [[nodiscard]] std::vector<int> unmapped_peers(int rank) const {
    std::vector<int> peers;
    for (int peer = 0; peer < count_of(masks_); ++peer) {
      if (!are_mapped(rank, peer)) peers.push_back(peer);
    }
    return peers;
  }

  /// Returns how far peer access goes within the nodes.
  [[nodiscard]] PeerAccess access(const Plan& plan) const {
    const auto lacks = [&](int one, int other) {
      return (plan.nodes() == 1 || item(plan.node_of, one) == item(plan.node_of, other)) &&
             !are_mapped(one, other);
    };
    for (const std::vector<int>& ring : plan.orders) {
      for (int index = 0; index < plan.size(); ++index) {
        const bool wraps = index + 1 == plan.size();
        if ((!wraps || plan.nodes() == 1) &&
            lacks(item(ring, index), item(ring, wraps ? 0 : index + 1)))
          return PeerAccess::none;
      }
    }
    for (int pair = 0; pair < plan.size() * plan.size(); ++pair) {
      if (lacks(pair / plan.size(), pair % plan.size())) return PeerAccess::along_rings;
    }
    return PeerAccess::all_pairs;
  }

 private:
  std::vector<std::uint64_t> masks_;
};

}  // namespace ccl::inline v1::detail
