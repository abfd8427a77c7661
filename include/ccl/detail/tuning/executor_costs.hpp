#pragma once

#include "cost_model.hpp"

namespace ccl::inline v1::detail {

inline constexpr int max_direct_host_ranks = 16;

constexpr bool is_all_in_memory(const Topology& topology, LinkKinds link_kinds) {
  return topology.nodes == 1 && link_kinds.memory_within_nodes;
}

/// A link's buffer in memory holds this many chunks.
inline constexpr std::size_t chunks_in_link = 9;

/// Returns the largest chunk at which a rank's links in memory to all peers stay under 8 MiB.
constexpr std::size_t all_pairs_chunk(int size) {
  constexpr std::size_t budget = 7680 << 10;
  constexpr std::size_t slots = 32 << 10;
  const std::size_t each = max(budget / static_cast<std::size_t>(max(size - 1, 1)), slots);
  return std::bit_floor(max<std::size_t>((each - slots) / chunks_in_link, 2048));
}

/// Returns the host executor's costs. In memory, the default chunk is small enough to be still in
/// the cache when the peer reads it.
constexpr ExecutorCosts host_costs(const Topology& topology, LinkKinds link_kinds,
                                   std::optional<int> chunk) {
  const int in_memory = topology.size <= 2 ? 64 << 10 : 32 << 10;
  const int default_chunk = is_all_in_memory(topology, link_kinds) ? in_memory : 256 << 10;
  const bool fast = link_kinds.fast_network;
  const bool has_outboxes = link_kinds.separate_processes && topology.size <= max_direct_host_ranks;
  const bool writes_once =
      is_all_in_memory(topology, link_kinds) && (topology.size == 2 || has_outboxes);
  // These are fitted to the sizes at which one hop and two were measured to take equally long.
  const std::uint64_t hop = writes_once ? 1000 : 250;
  return {.start = 50,
          .simple = {.hop = hop,
                     .network_hop = fast ? 2000U : 15'000U,
                     .message = 50,
                     .network_message = fast ? 200U : 5000U,
                     .channel_bandwidth = 8000,
                     .channel_bytes = topology.nodes == 1 ? 2048U : 32'768U,
                     .largest_chunk = static_cast<std::uint64_t>(chunk.value_or(default_chunk))},
          .max_direct_ranks = max_direct_host_ranks,
          .largest_all_pairs_chunk = is_all_in_memory(topology, link_kinds) && !chunk
                                         ? all_pairs_chunk(topology.size)
                                         : ~std::uint64_t{0},
          .all_by_network = !link_kinds.memory_within_nodes,
          .network_bandwidth = fast ? 8000U : 2500U,
          .network_offloads = fast,
          .shares_payloads = writes_once && topology.size > 2};
}

/// Returns how large a link's buffer in memory should be. Together, a rank's links should exceed a
/// core's own cache, and each should hold the chunks of an all-to-all. Returns 0, for the smallest
/// buffer possible, if the user set the chunk size.
inline std::size_t preferred_link_bytes(const Topology& topology, const Config& config) {
  if (config.host_chunk_size || topology.size == 1) return 0;
  return max((std::size_t{2} << 20) / static_cast<std::size_t>(topology.size - 1),
             chunks_in_link * min<std::size_t>(all_pairs_chunk(topology.size), 64 << 10));
}

/// Which GPUs of a node can map each other's memory. The others' data goes through their proxies.
enum class PeerAccess { none, along_rings, all_pairs };

constexpr ExecutorCosts device_costs(const Topology& topology, LinkKinds link_kinds,
                                     QueueSizes queues, PeerAccess access, bool zero_copy) {
  const bool all_mapped = access == PeerAccess::all_pairs && topology.nodes == 1;
  const bool proxied = access == PeerAccess::none || topology.nodes > 1;
  const bool slow =
      !link_kinds.fast_network && (topology.nodes > 1 || !link_kinds.memory_within_nodes);
  const std::uint64_t network_hop = slow ? 14'000 : 6000;
  const std::uint64_t network_message = slow ? 6000 : 300;
  const Bandwidth copying = topology.nodes == 1 ? 5000 : unlimited_bandwidth;
  return {.on_device = true,
          .start = 1700,
          .ll = {.hop = 1000,
                 .network_hop = network_hop,
                 .step = 1000,
                 .message = 280,
                 .network_message = network_message,
                 .channel_bandwidth = 7000,
                 .inflation = proxied ? 1U : 2U,
                 .max_bytes = proxied ? 16U << 10 : 384U << 10,
                 .channel_bytes = proxied ? 16U << 10 : 2048U,
                 .largest_chunk = queues.ll_payload},
          .simple = {.hop = 2000,
                     .network_hop = network_hop + 3000,
                     .step = 1200,
                     .message = 450,
                     .network_message = network_message,
                     .channel_bandwidth = block_bandwidth,
                     .channel_bytes = proxied ? 64U << 10 : 8192U,
                     .largest_chunk = queues.simple_payload},
          .channels = queues.channels,
          .all_to_all_channels = queues.all_to_all_channels,
          .transfer_channels = queues.transfer_channels,
          .max_direct_ranks = all_mapped ? 64 : (proxied ? 8 : 0),
          .all_by_network = access == PeerAccess::none,
          .network_bandwidth = slow ? 2500 : copying,
          .network_offloads = link_kinds.fast_network && topology.nodes > 1,
          .zero_copy = zero_copy && all_mapped,
          .has_small_kernels = all_mapped};
}

/// Adjusts the costs for processes that share a GPU, where each hop and round is a context switch.
constexpr ExecutorCosts time_sliced(ExecutorCosts costs) {
  constexpr std::uint64_t turn = 150'000;
  for (ProtocolCosts* protocol : {&costs.ll, &costs.simple}) {
    protocol->hop = turn;
    protocol->step = turn / 2;
  }
  costs.prefers_direct = true;
  costs.has_small_kernels = false;
  return costs;
}

}  // namespace ccl::inline v1::detail
