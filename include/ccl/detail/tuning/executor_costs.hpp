#pragma once

#include "cost_model.hpp"

namespace ccl::inline v1::detail {

/// How well the GPUs of a node reach each other, worst first. With `none`, a ring needs a proxy.
/// With `through_host`, no pair needs one, but a ring has queues in host memory.
enum class PeerAccess { none, through_host, along_rings, all_pairs };

/// `zero_copy` says whether the peers can reach ordinary buffers.
constexpr ExecutorCosts device_costs(const Topology& topology, LinkKinds link_kinds,
                                     QueueSizes queues, PeerAccess access, bool zero_copy) {
  const bool all_mapped = access == PeerAccess::all_pairs && topology.nodes == 1;
  const bool skips_queues = zero_copy && all_mapped;
  const bool proxied = access == PeerAccess::none || topology.nodes > 1;
  const bool on_host = access == PeerAccess::through_host;
  // The topology has no link for ranks on one GPU, or on its MIG instances. They share its PCIe.
  const Bandwidth host_link = topology.local_bandwidth < unlimited_bandwidth
                                  ? unlimited_bandwidth
                                  : 48'000 / static_cast<Bandwidth>(topology.max_local_ranks);
  // A round through host memory takes about 16 µs at least. With longer slices than fill the link
  // meanwhile, its two directions overlap less.
  const std::size_t filling = 16 * min(host_link, topology.local_bandwidth);
  const std::size_t longest =
      on_host && !proxied ? std::bit_ceil(max<std::size_t>(
                                filling / static_cast<std::size_t>(queues.channels), 32 << 10))
                          : ~std::size_t{0};
  const std::uint64_t largest_ll = skips_queues ? 384U << 10 : 1U << 20;
  const bool slow =
      !link_kinds.fast_network && (topology.nodes > 1 || !link_kinds.memory_within_nodes);
  const std::uint64_t network_hop = slow ? 14'000 : 6000;
  const std::uint64_t network_message = slow ? 6000 : 300;
  // Over sockets, the proxy's threads gain from sharing even short calls.
  const std::uint32_t ll_limit = slow ? 8 << 10 : 16 << 10;
  const Bandwidth copying = topology.nodes == 1 ? 5000 : unlimited_bandwidth;
  return {.on_device = true,
          .start = 1700,
          .ll = {.hop = on_host ? 2500U : 1000U,
                 .network_hop = network_hop,
                 .step = 1000,
                 .message = 280,
                 .network_message = network_message,
                 .channel_bandwidth = 7000,
                 .inflation = proxied ? 1U : 2U,
                 .max_bytes = proxied ? ll_limit : (on_host ? 64U << 10 : largest_ll),
                 .channel_bytes = proxied ? 16U << 10 : 2048U,
                 .largest_chunk = queues.slots(queues.ring).ll,
                 .tree_chunk = queues.slots(queues.tree).ll,
                 .direct_chunk = queues.slots(queues.direct).ll,
                 .transfer_chunk = queues.slots(QueueKind::transfer).ll},
          .simple = {.hop = on_host ? 3000U : (skips_queues ? 2000U : 4000U),
                     .network_hop = network_hop + 3000,
                     .step = on_host ? 4000U : (skips_queues ? 1200U : 2000U),
                     .message = 450,
                     .network_message = network_message,
                     .channel_bandwidth = block_bandwidth,
                     .channel_bytes = proxied ? 4 * ll_limit : 8192U,
                     .largest_chunk = min(queues.ring, longest),
                     .tree_chunk = min(queues.tree, longest),
                     .direct_chunk = min(queues.direct, longest),
                     .transfer_chunk = queues.transfer},
          .channels = queues.channels,
          .all_to_all_channels = queues.all_to_all_channels,
          .transfer_channels = queues.transfer_channels,
          .max_direct_ranks = all_mapped ? 64 : (proxied || on_host ? 8 : 0),
          .all_by_network = access == PeerAccess::none,
          .network_bandwidth = slow ? 2500 : copying,
          .network_offloads = link_kinds.fast_network && topology.nodes > 1,
          .zero_copy = skips_queues,
          .has_small_kernels = all_mapped || (on_host && !proxied),
          .host_bandwidth = on_host ? host_link : 0};
}

/// Returns how a transfer through a proxy is sent. Its queues differ from peer to peer.
constexpr Choice choose_proxied_transfer(const TransferQueues& queues, std::uint64_t bytes) {
  if (bytes <= queues.slots.ll && queues.slots.ll != 0)
    return {.ll = true, .channels = 1, .chunk = queues.slots.ll};
  // Each message costs the proxy some time, so one channel takes what it can in a short slice.
  const std::uint64_t wanted = divide_up(bytes, min<std::uint64_t>(queues.slots.simple, 64 << 10));
  const auto channels = min<std::uint64_t>(wanted, static_cast<std::uint64_t>(queues.channels));
  return {.channels = max(static_cast<int>(channels), 1), .chunk = queues.slots.simple};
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
