#pragma once

#include "proxied_queues.hpp"

// The steps of setup that size a rank's arena and fill it with queues.
namespace ccl::inline v1::detail {

/// Both counts must be the same on every rank. `time_sliced` is for processes that take turns.
inline ArenaLayout lay_out_arena(const DeviceStart& start, int channels, bool time_sliced,
                                 int norm_blocks) {
  const Config& config = start.context.config();
  const bool may_map = !is_p2p_off(config);
  return {start.routing.plan,
          QueueSizes::of(start.routing.topology, may_join_node(config), channels,
                         config.device_chunk_size, time_sliced),
          may_map ? start.routing.local_ranks : std::vector{start.context.rank()}, norm_blocks};
}

/// Takes the arenas, clears the rank's own, and adds the status block.
inline Result<std::shared_ptr<DeviceResources>> create_resources(const DeviceStart& start,
                                                                 const CudaDriver& driver,
                                                                 const ArenaLayout& layout,
                                                                 PeerMemory memory) {
  const Config& config = start.context.config();
  const int rank = start.context.rank();
  const int sets = count_queue_sets(start.context.size());
  auto status_block = PinnedPool::acquire(
      driver, sizeof(StatusBlock) + static_cast<std::size_t>(sets) * sizeof(std::uint32_t));
  if (!status_block) return status_block.error();
  new (status_block->get()) StatusBlock{
      .hold = config.hold_on_failure.value_or(false) ? 1U : 0U,
      .replayed = reinterpret_cast<std::uint32_t*>(status_block->get() + sizeof(StatusBlock))};
  if (MaybeError error = zero_now(memory.of(rank), layout.simple_slots)) return *error;
  const DeviceComm device_comm = layout.device_comm(memory.of(rank), rank);
  return std::make_shared<DeviceResources>(DeviceResources{
      layout, std::move(memory), std::move(*status_block), device_comm,
      std::make_shared<StreamOrder>(sets, config.graph_mixing_support.value_or(true))});
}

/// Fills the arena's tables. Returns the proxied queues, or null if the rank needs no proxy. The
/// queues need no barrier of their own: no peer launches a kernel before joining has ended.
inline Result<std::unique_ptr<ProxiedQueues>> create_queues(const DeviceStart& start,
                                                            const CudaDriver& driver, int device,
                                                            const PeerMap& peers,
                                                            DeviceResources& own) {
  const auto end = [&](int of) { return ArenaLayout::End{own.memory.of(of), of}; };
  const auto queue_to = [&](int channel, int peer) {
    if (peers.route_to(peer) == PeerRoute::host) return own.host_queues.queue(channel, peer);
    return peers.is_mapped(peer) ? own.layout.queue(end(peers.rank), end(peer), channel) : Queue{};
  };
  // A kernel must end eventually, so it takes the default if there is no timeout.
  const auto timeout = timeout_of(start.context.config());
  const std::chrono::nanoseconds max_wait = std::min<std::chrono::milliseconds>(
      timeout.count() != 0 ? timeout : default_timeout, std::chrono::years{1});
  const DeviceCommExtras extras{.status_block = &own.status_block(),
                                .timeout_ns = static_cast<std::uint64_t>(max_wait.count())};
  // A peer may still be reading when this rank has left.
  const bool readable = count_of(peers.by_device) + 1 == peers.size &&
                        item(own.memory.blocks, peers.rank)->outlives_owner();
  Bytes image = own.layout.image(end(peers.rank), start.routing.plan, extras, queue_to, readable);

  std::unique_ptr<ProxiedQueues> proxied;
  own.device_comm.has_proxy = !peers.proxied_peers().empty();
  if (own.device_comm.has_proxy) {
    proxied = std::make_unique<ProxiedQueues>(start, driver, device, peers, own);
    const Result<std::vector<QueuePatch>> patches = proxied->start();
    if (!patches) return patches.error();
    for (const QueuePatch& patch : *patches) {
      std::memcpy(image.data() + (reinterpret_cast<std::byte*>(patch.target) - own.own(0)),
                  &patch.queue, sizeof(Queue));
    }
  }
  if (MaybeError error = copy_now(own.own(0), image.data(), image.size())) return *error;
  return proxied;
}

}  // namespace ccl::inline v1::detail
