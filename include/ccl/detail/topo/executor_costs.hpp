#pragma once

#include <bit>
#include <cstddef>

#include "cost_model.hpp"

namespace ccl::inline v1::detail {

/// How the ranks are joined. It must be the same on every rank.
struct Carriers {
  /// The links between the ranks of each node are in memory.
  bool memory_within_nodes = true;
  /// Every link that is not in memory is RDMA, or a plugin's.
  bool fast_network = false;
};

/// A slice in memory is small enough to be still in the cache when it is read.
constexpr std::size_t host_slice(const Terrain& terrain, Carriers carriers) {
  return terrain.nodes == 1 && carriers.memory_within_nodes ? 32 << 10 : 256 << 10;
}

constexpr ExecutorCosts host_costs(const Terrain& terrain, Carriers carriers) {
  const bool fast = carriers.fast_network;
  return {.start = 50,
          .bulk = {.hop = 250,
                   .network_hop = fast ? 2000U : 15'000U,
                   .message = 50,
                   .network_message = fast ? 200U : 5000U,
                   .lane_bandwidth = 8000,
                   .lane_bytes = terrain.nodes == 1 ? 2048U : 32'768U,
                   .largest_chunk = host_slice(terrain, carriers)},
          .most_direct_ranks = 16,
          .all_by_network = !carriers.memory_within_nodes,
          .network_bandwidth = fast ? 8000U : 2500U};
}

/// The queues between the ranks' kernels.
struct QueueSizes {
  int lanes;
  int transfer_lanes;
  std::size_t eager_payload;
  std::size_t bulk_payload;

  static constexpr int usual_lanes = 32;

  /// The most lanes that leave slots of a useful size.
  static constexpr int most_lanes(int size) {
    return smaller(63, larger(512 / larger(size - 1, 1), 1));
  }

  /// However many queues there are, their slots fit a fixed budget.
  static constexpr QueueSizes of(int size, int lanes) {
    constexpr std::size_t budget = 32 << 20;
    const int transfer_lanes = smaller(larger(lanes / (2 * size), 1), 8);
    const auto slots =
        static_cast<std::size_t>(((lanes + transfer_lanes) * size - lanes) * schedule_window);
    const std::size_t bulk = smaller<std::size_t>(std::bit_floor(budget / slots), 128 << 10);
    return {lanes, transfer_lanes, smaller<std::size_t>(bulk / 4, 16 << 10), bulk};
  }
};

/// `mapped` says that the GPUs of each node can map each other's memory.
constexpr ExecutorCosts device_costs(const Terrain& terrain, Carriers carriers, QueueSizes queues,
                                     bool mapped, bool zero_copy) {
  const bool all_mapped = mapped && terrain.nodes == 1;
  const bool slow = !carriers.fast_network && (terrain.nodes > 1 || !carriers.memory_within_nodes);
  const std::uint64_t network_hop = slow ? 20'000 : 6000;
  const std::uint64_t network_message = slow ? 4000 : 300;
  return {.start = 1700,
          .eager = {.hop = 1000,
                    .network_hop = network_hop,
                    .network_message = network_message,
                    .lane_bandwidth = 7000,
                    .inflation = all_mapped ? 2U : 1U,
                    .most_bytes = all_mapped ? 384U << 10 : 32U << 10,
                    .lane_bytes = all_mapped ? 2048U : 32U << 10,
                    .largest_chunk = queues.eager_payload},
          .bulk = {.hop = 1200,
                   .network_hop = network_hop + 3000,
                   .step = 700,
                   .network_message = network_message,
                   .lane_bandwidth = 16'000,
                   .lane_bytes = all_mapped ? 8192U : 64U << 10,
                   .largest_chunk = queues.bulk_payload},
          .lanes = queues.lanes,
          .transfer_lanes = queues.transfer_lanes,
          .most_direct_ranks = all_mapped ? 64 : 8,
          .all_by_network = !mapped,
          .network_bandwidth = slow ? 2500 : unlimited_bandwidth,
          .zero_copy = zero_copy && all_mapped};
}

}  // namespace ccl::inline v1::detail
