#pragma once

#include "proxy/proxy.hpp"
#include "resources.hpp"

// The steps of setup that size a rank's arena and fill it with queues.
namespace ccl::inline v1::detail {

/// `channels` must be the same on every rank. `time_sliced` is for processes that take turns.
inline ArenaLayout lay_out_arena(const DeviceStart& start, int channels, bool time_sliced) {
  const Config& config = start.context.config();
  return {start.context.size(),
          QueueSizes::of(start.routing.topology, !is_p2p_off(config), channels,
                         config.device_chunk_size, time_sliced),
          start.routing.plan.rings()};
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

inline bool has_cores_for_two_proxy_threads(const DeviceStart& start) {
  constexpr int wanted = 4;
  const Bytes& own = start.membership.peer_info(start.context.rank()).cpus;
  int spare = 0;
  for (const std::byte mask : own) spare += std::popcount(std::to_integer<unsigned>(mask));
  // The host's name counts, since CCL_HOSTID may make several nodes of one machine.
  for (const PeerInfo& other : start.membership.peer_infos)
    spare -=
        other.peer.host_name == start.context.self().host_name && other.cpus == own ? wanted : 0;
  return spare >= 0;
}

/// Returns the proxy, or null if the rank's GPU reaches all others. The queues need no barrier of
/// their own: no peer launches a kernel before joining has ended.
inline Result<std::unique_ptr<Proxy>> create_queues(const DeviceStart& start,
                                                    const CudaDriver& driver, int device,
                                                    const PeerMap& peers, DeviceResources& own) {
  const Config& config = start.context.config();
  const Plan& plan = start.routing.plan;
  const int rank = start.context.rank();
  // Each ring gets a link for its NIC. If the CPU moves the data, each of two threads gets one.
  const bool offloaded = start.link_kinds.fast_network && plan.nodes() > 1;
  const int link_ids = offloaded ? plan.rings() : 2;
  ProxyLayout proxied{plan, rank, own.layout.sizes(), peers.proxied_peers(), link_ids};
  own.device_comm.has_proxy = !proxied.groups().empty();
  if (own.device_comm.has_proxy) {
    if (MaybeError error = own.proxy.allocate(start, driver, device, peers, proxied)) return *error;
  }
  const auto end = [&](int of) {
    return ArenaLayout::End{own.memory.of(of), of,
                            is_p2p_off(config) ? 0 : index_of(start.routing.local_ranks, of)};
  };
  // A kernel must end eventually, so it takes the default if there is no timeout.
  const auto timeout = timeout_of(config);
  const std::chrono::nanoseconds max_wait = std::min<std::chrono::milliseconds>(
      timeout.count() != 0 ? timeout : default_timeout, std::chrono::years{1});
  const DeviceCommExtras extras{.status_block = &own.status_block(),
                                .timeout_ns = static_cast<std::uint64_t>(max_wait.count())};
  const Bytes image = own.layout.image(own.own(0), rank, plan, extras, [&](int channel, int peer) {
    if (peers.route_to(peer) == PeerRoute::host) return own.host_queues.queue(channel, peer);
    return peers.is_mapped(peer) ? own.layout.queue(end(rank), end(peer), channel, plan)
                                 : proxied.queue(own.proxy.memory, channel, peer, true);
  });
  if (MaybeError error = copy_now(own.own(0), image.data(), image.size())) return *error;
  if (!own.device_comm.has_proxy) return std::unique_ptr<Proxy>{};
  return Proxy::start(start, std::move(proxied), own.proxy.memory,
                      !offloaded && has_cores_for_two_proxy_threads(start) ? 2 : 1);
}

}  // namespace ccl::inline v1::detail
