#pragma once

#include <cstddef>
#include <optional>

#include "cost_model.hpp"
#include "queue_sizes.hpp"

namespace ccl::inline v1::detail {

inline constexpr int most_direct_host_ranks = 16;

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
  const bool has_outboxes = carriers.separate_processes && terrain.size <= most_direct_host_ranks;
  const bool writes_once =
      is_all_in_memory(terrain, carriers) && (terrain.size == 2 || has_outboxes);
  // Fitted to the sizes at which one hop and two were measured to take equally long.
  const std::uint64_t hop = writes_once ? 1000 : 250;
  return {.start = 50,
          .bulk = {.hop = hop,
                   .network_hop = fast ? 2000U : 15'000U,
                   .message = 50,
                   .network_message = fast ? 200U : 5000U,
                   .lane_bandwidth = 8000,
                   .lane_bytes = terrain.nodes == 1 ? 2048U : 32'768U,
                   .largest_chunk = static_cast<std::uint64_t>(chunk.value_or(usual_chunk))},
          .most_direct_ranks = most_direct_host_ranks,
          .all_by_network = !carriers.memory_within_nodes,
          .network_bandwidth = fast ? 8000U : 2500U,
          .network_offloads = fast,
          .shares_payloads = writes_once && terrain.size > 2};
}

/// A rank's links in memory together pass through more than a core's own cache holds. Whoever sets
/// the size of a chunk gets no more than that needs.
inline std::size_t worthwhile_link_bytes(const Terrain& terrain, const Config& config) {
  if (config.host_chunk_size || terrain.size == 1) return 0;
  return (std::size_t{2} << 20) / static_cast<std::size_t>(terrain.size - 1);
}

/// Which GPUs of a node can map each other's memory. The others' data goes through their proxies.
enum class PeerAccess { none, along_rings, all_pairs };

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
                    .step = 1000,
                    .message = 280,
                    .network_message = network_message,
                    .lane_bandwidth = 7000,
                    .inflation = proxied ? 1U : 2U,
                    .most_bytes = proxied ? 16U << 10 : 384U << 10,
                    .lane_bytes = proxied ? 16U << 10 : 2048U,
                    .largest_chunk = queues.eager_payload},
          .bulk = {.hop = 2000,
                   .network_hop = network_hop + 3000,
                   .step = 1200,
                   .message = 450,
                   .network_message = network_message,
                   .lane_bandwidth = 16'000,
                   .lane_bytes = proxied ? 64U << 10 : 8192U,
                   .largest_chunk = queues.bulk_payload},
          .lanes = queues.lanes,
          .dense_lanes = queues.dense_lanes,
          .transfer_lanes = queues.transfer_lanes,
          .sure_transfer_lanes = QueueSizes::sure_transfer_lanes(queues.lanes, terrain.size),
          .most_direct_ranks = all_mapped ? 64 : (proxied ? 8 : 0),
          .all_by_network = access == PeerAccess::none,
          .network_bandwidth = slow ? 2500 : copying,
          .network_offloads = carriers.fast_network && terrain.nodes > 1,
          .zero_copy = zero_copy && all_mapped,
          .has_quick_kernels = all_mapped};
}

/// For processes that take turns on a GPU, where each hop and each round costs a switch of process.
constexpr ExecutorCosts in_turns(ExecutorCosts costs) {
  constexpr std::uint64_t turn = 150'000;
  for (ProtocolCosts* protocol : {&costs.eager, &costs.bulk}) {
    protocol->hop = turn;
    protocol->step = turn / 2;
  }
  costs.prefers_direct = true;
  costs.has_quick_kernels = false;
  return costs;
}

}  // namespace ccl::inline v1::detail
