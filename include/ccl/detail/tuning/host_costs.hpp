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

/// The CPUs of the ranks of a job on one host. This must be the same on every rank.
struct HostCpus {
  /// The fewest that any rank has to itself.
  int own = 1;
  /// Whether there are as many as ranks.
  bool suffice = true;
};

/// Returns the host executor's costs. In memory, the default chunk is small enough to be still in
/// the cache when the peer reads it. Each of a rank's threads takes a piece of it.
constexpr ExecutorCosts host_costs(const Topology& topology, LinkKinds link_kinds,
                                   std::optional<int> chunk, HostCpus cpus = {}) {
  const int size = topology.size;
  const int for_one_thread = size <= 2 ? 64 << 10 : 32 << 10;
  // The bounds keep a rank's links, with their swap buffers, under 8 MiB.
  const int most_pieces = size <= 3 ? 8 : (size <= 6 ? 4 : (size <= 11 ? 2 : 1));
  const int in_memory = max(for_one_thread, min(cpus.own, most_pieces) * (32 << 10));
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
          .shares_payloads = writes_once && topology.size > 2,
          // Ranks that take turns on a CPU need a switch for each hop.
          .doubling_hop = writes_once && size > 2 && cpus.suffice ? 150U : 0U,
          // The swap buffers of all links should stay in the core's own cache.
          .short_all_pairs_chunk =
              is_all_in_memory(topology, link_kinds) && size >= 8 && cpus.own <= 1 && !chunk
                  ? 16U << 10
                  : 0U};
}

/// Returns how large a link's buffer in memory should be. Together, a rank's links should exceed a
/// core's own cache, and each should hold the chunks of an all-to-all. Returns 0, for the smallest
/// buffer possible, if the user set the chunk size.
inline std::size_t preferred_link_bytes(const Topology& topology, const Config& config) {
  if (config.host_chunk_size || topology.size == 1) return 0;
  return max((std::size_t{2} << 20) / static_cast<std::size_t>(topology.size - 1),
             chunks_in_link * min<std::size_t>(all_pairs_chunk(topology.size), 64 << 10));
}

/// Returns how many swap buffers each end of a link for direct algorithms starts with. That is the
/// most messages by which a two-shot all-reduce is ahead of its receives, apart from the outbox.
inline std::size_t swap_buffers_in_link(const Topology& topology, const Config& config) {
  if (config.host_chunk_size || topology.size > max_direct_host_ranks) return 0;
  return topology.size == 2 ? 4 : 2;
}

}  // namespace ccl::inline v1::detail
