#pragma once

#include "../topo/routing.hpp"
#include "link_kinds.hpp"

namespace ccl::inline v1::detail {

/// How fast one block of a kernel moves data with the Simple protocol.
inline constexpr Bandwidth block_bandwidth = 16'000;

/// The number and the sizes of the queues between the ranks' kernels.
struct QueueSizes {
  int channels;
  /// The first channels have a queue to every peer. The others have one to a peer that is reached
  /// by proxy only if that peer is their neighbour in the ring or tree.
  int all_to_all_channels;
  int transfer_channels;
  /// How many ranks may write into one rank's device memory, itself included.
  int mapped_ranks;
  std::size_t ll_payload;
  std::size_t simple_payload;

  /// `may_map` is false if peer access is turned off.
  static constexpr int max_channels(const Topology& topology, LinkKinds link_kinds, bool may_map,
                                    std::optional<int> asked) {
    // A few blocks fill a socket, or a proxy that copies.
    const bool is_fast = may_map && (topology.nodes == 1 || link_kinds.fast_network);
    // More channels would leave slots too small to be of use.
    const int fitting = min(63, 512 / max(topology.max_local_ranks - 1, 1));
    // As in NCCL, PCIe gets two blocks for each that could fill it at full speed.
    const auto filling = static_cast<int>(2 * divide_up(topology.ring_bandwidth, block_bandwidth));
    const int on_pcie = min(round_up(max(filling, 4), topology.rings), 32);
    return max(min(asked.value_or(topology.over_pcie ? on_pcie : (is_fast ? 32 : 8)), fitting), 1);
  }

  /// Returns how many channels each transfer can have if all transfers run at once, a block each.
  static constexpr int guaranteed_transfer_channels(int channels, int size) {
    return min(max(channels / (2 * size), 1), 8);
  }

  /// Returns the slot size with which rings between nodes fill their links. A channel has one slot
  /// under way at a time, and is idle while its header travels.
  static constexpr std::size_t filling_slot(const Topology& topology, int channels) {
    const auto nodes = static_cast<Bandwidth>(topology.nodes);
    const Bandwidth share = topology.ring_bandwidth / static_cast<Bandwidth>(channels);
    const std::uint64_t idle_ns = 4000 + 10'000 * nodes / static_cast<Bandwidth>(topology.size);
    const Bandwidth spare = block_bandwidth - min(share, block_bandwidth - 1);
    return std::bit_ceil(share * idle_ns / 1000 * block_bandwidth / spare);
  }

  /// The slots of all queues fit a fixed budget, unless `chunk` sets their size or the network
  /// needs larger ones. The budget is larger for processes that share one GPU, where a round can
  /// cost each of them a time slice.
  static constexpr QueueSizes of(const Topology& topology, bool may_map, int channels,
                                 std::optional<int> chunk = {}, bool time_sliced = false) {
    const std::size_t device_budget = time_sliced ? 256 << 20 : 32 << 20;
    const std::size_t largest_mapped = time_sliced ? 1 << 20 : 128 << 10;
    constexpr std::size_t proxy_budget = 64 << 20;
    constexpr std::size_t largest_proxied = 256 << 10;
    const int size = min(topology.size, 64);
    const int mapped = may_map ? topology.max_local_ranks : 1;
    const bool has_proxy = mapped < topology.size;
    const int dense = has_proxy ? min(max(32 / size, 1), channels) : channels;
    const int transfers = guaranteed_transfer_channels(channels, size);
    const auto fitting = [](std::size_t budget, int queues) {
      return std::bit_floor(budget / static_cast<std::size_t>(max(queues, 1) * schedule_window));
    };
    const int proxied = has_proxy ? (size - 1) * (dense + transfers) + 3 * (channels - dense) : 0;
    const std::size_t default_size =
        min(min(fitting(device_budget, (channels + transfers) * mapped - channels),
                fitting(proxy_budget, 2 * proxied)),
            has_proxy ? largest_proxied : largest_mapped);
    const bool has_known_nics = topology.nodes > 1 && topology.ring_bandwidth < unlimited_bandwidth;
    const std::size_t needed = has_known_nics ? filling_slot(topology, channels) : 0;
    const std::size_t asked = chunk ? static_cast<std::size_t>(*chunk) : max(default_size, needed);
    const std::size_t simple = has_proxy ? min(asked, largest_proxied) : asked;
    // Transfers get what is left over, and an eighth more.
    const auto queues =
        static_cast<int>((device_budget + device_budget / 8) / (simple * schedule_window));
    const int affordable = has_proxy ? 0 : (queues + channels) / mapped - channels;
    return {channels,
            dense,
            max(min(affordable, channels / 2), transfers),
            mapped,
            min<std::size_t>(simple / 4, 16 << 10),
            simple};
  }
};

}  // namespace ccl::inline v1::detail
