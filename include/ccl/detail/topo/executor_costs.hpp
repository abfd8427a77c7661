#pragma once

#include <bit>
#include <cstddef>
#include <optional>

#include "cost_model.hpp"

namespace ccl::inline v1::detail {

/// How the ranks are joined. It must be the same on every rank.
struct Carriers {
  /// The links between the ranks of each node are in memory.
  bool memory_within_nodes = true;
  /// Every link that is not in memory is RDMA, or a plugin's.
  bool fast_network = false;
};

constexpr bool is_all_in_memory(const Terrain& terrain, Carriers carriers) {
  return terrain.nodes == 1 && carriers.memory_within_nodes;
}

/// Unless `chunk` says otherwise, the slices of a round in memory are small enough to be still in
/// the cache when they are read.
constexpr ExecutorCosts host_costs(const Terrain& terrain, Carriers carriers,
                                   std::optional<int> chunk) {
  const int in_memory = terrain.size <= 2 ? 64 << 10 : 32 << 10;
  const int usual_chunk = is_all_in_memory(terrain, carriers) ? in_memory : 256 << 10;
  const bool fast = carriers.fast_network;
  return {.start = 50,
          .bulk = {.hop = 250,
                   .network_hop = fast ? 2000U : 15'000U,
                   .message = 50,
                   .network_message = fast ? 200U : 5000U,
                   .lane_bandwidth = 8000,
                   .lane_bytes = terrain.nodes == 1 ? 2048U : 32'768U,
                   .largest_chunk = static_cast<std::uint64_t>(chunk.value_or(usual_chunk))},
          .most_direct_ranks = 16,
          .all_by_network = !carriers.memory_within_nodes,
          .network_bandwidth = fast ? 8000U : 2500U,
          .network_offloads = fast};
}

/// Which GPUs of a node can map each other's memory. The others' data goes through their proxies.
enum class PeerAccess { none, along_rings, all_pairs };

/// The queues between the ranks' kernels.
struct QueueSizes {
  int lanes;
  /// The first lanes, which have a queue to every peer. To a peer that is reached by proxy, the
  /// others have one only if it is a neighbour in their ring or tree.
  int dense_lanes;
  int transfer_lanes;
  /// How many ranks may write into one rank's device memory, itself included.
  int mapped_ranks;
  std::size_t eager_payload;
  std::size_t bulk_payload;

  /// `may_map` is false if peer access is turned off.
  static constexpr int most_lanes(const Terrain& terrain, Carriers carriers, bool may_map,
                                  std::optional<int> asked) {
    // A few blocks fill a socket, or a proxy that copies.
    const bool is_fast = may_map && (terrain.nodes == 1 || carriers.fast_network);
    // More would leave slots too small to be of use.
    const int fitting = smaller(63, 512 / larger(terrain.widest - 1, 1));
    return larger(smaller(asked.value_or(is_fast ? 32 : 8), fitting), 1);
  }

  /// However many queues there are, their slots fit a fixed budget, unless `chunk` sets their size.
  static constexpr QueueSizes of(const Terrain& terrain, bool may_map, int lanes,
                                 std::optional<int> chunk = {}) {
    constexpr std::size_t device_budget = 32 << 20;
    constexpr std::size_t proxy_budget = 64 << 20;
    constexpr std::size_t largest_proxied = 256 << 10;
    const int size = smaller(terrain.size, 64);
    const int mapped = may_map ? terrain.widest : 1;
    const bool has_proxy = mapped < terrain.size;
    const int dense = has_proxy ? smaller(larger(32 / size, 1), lanes) : lanes;
    const int transfers = smaller(larger(lanes / (2 * size), 1), 8);
    const auto fitting = [](std::size_t budget, int queues) {
      return std::bit_floor(budget / static_cast<std::size_t>(larger(queues, 1) * schedule_window));
    };
    const int proxied = has_proxy ? (size - 1) * (dense + transfers) + 3 * (lanes - dense) : 0;
    const std::size_t usual =
        smaller(smaller(fitting(device_budget, (lanes + transfers) * mapped - lanes),
                        fitting(proxy_budget, 2 * proxied)),
                has_proxy ? largest_proxied : std::size_t{128} << 10);
    const std::size_t asked = chunk ? static_cast<std::size_t>(*chunk) : usual;
    const std::size_t bulk = has_proxy ? smaller(asked, largest_proxied) : asked;
    return {lanes, dense, transfers, mapped, smaller<std::size_t>(bulk / 4, 16 << 10), bulk};
  }
};

constexpr ExecutorCosts device_costs(const Terrain& terrain, Carriers carriers, QueueSizes queues,
                                     PeerAccess access, bool zero_copy) {
  const bool all_mapped = access == PeerAccess::all_pairs && terrain.nodes == 1;
  const bool proxied = access == PeerAccess::none || terrain.nodes > 1;
  const bool slow = !carriers.fast_network && (terrain.nodes > 1 || !carriers.memory_within_nodes);
  const std::uint64_t network_hop = slow ? 14'000 : 6000;
  const std::uint64_t network_message = slow ? 6000 : 300;
  const Bandwidth copying = terrain.nodes == 1 ? 5000 : unlimited_bandwidth;
  return {.start = 1700,
          .eager = {.hop = 1000,
                    .network_hop = network_hop,
                    .message = 280,
                    .network_message = network_message,
                    .lane_bandwidth = 7000,
                    .inflation = proxied ? 1U : 2U,
                    .most_bytes = proxied ? 16U << 10 : 384U << 10,
                    .lane_bytes = proxied ? 16U << 10 : 2048U,
                    .largest_chunk = queues.eager_payload},
          .bulk = {.hop = 1200,
                   .network_hop = network_hop + 3000,
                   .step = 1000,
                   .message = 450,
                   .network_message = network_message,
                   .lane_bandwidth = 16'000,
                   .lane_bytes = proxied ? 64U << 10 : 8192U,
                   .largest_chunk = queues.bulk_payload},
          .lanes = queues.lanes,
          .dense_lanes = queues.dense_lanes,
          .transfer_lanes = queues.transfer_lanes,
          .most_direct_ranks = all_mapped ? 64 : (proxied ? 8 : 0),
          .all_by_network = access == PeerAccess::none,
          .network_bandwidth = slow ? 2500 : copying,
          .network_offloads = carriers.fast_network && terrain.nodes > 1,
          .zero_copy = zero_copy && all_mapped};
}

/// For processes that take turns on a GPU, where each hop and each round costs a switch of process.
constexpr ExecutorCosts in_turns(ExecutorCosts costs) {
  constexpr std::uint64_t turn = 150'000;
  for (ProtocolCosts* protocol : {&costs.eager, &costs.bulk}) {
    protocol->hop = turn;
    protocol->step = turn / 2;
  }
  costs.prefers_direct = true;
  return costs;
}

}  // namespace ccl::inline v1::detail
