#pragma once

#include "kernel_launch.hpp"
#include "proxy/proxy.hpp"
#include "resources.hpp"

namespace ccl::inline v1::detail {

/// Makes a rank's proxied queues, and owns their proxy. Those to the neighbours in the rings and
/// trees are made with the communicator, and all others when a call first needs them.
///
/// A later queue reaches the device through a kernel before the call's own, on the call's stream.
/// So the host never waits for the GPU, and a graph that has the first call also has that kernel.
class ProxiedQueues {
 public:
  ProxiedQueues(const DeviceStart& start, const CudaDriver& driver, int device, PeerMap peers,
                DeviceResources& resources)
      : start_{start},
        driver_{driver},
        device_{device},
        peers_{std::move(peers)},
        resources_{resources},
        layout_{start.routing, peers_.rank, resources.layout.sizes(), is_offloaded()},
        by_peer_(static_cast<std::size_t>(peers_.size)),
        prepared_(static_cast<std::size_t>(algorithm_count * (peers_.size + 1))),
        ordered_(static_cast<std::size_t>(count_queue_sets(peers_.size))),
        proxy_{start} {}

  /// Starts the proxy, and returns the neighbours' queues.
  [[gnu::cold]] Result<std::vector<QueuePatch>> start() {
    if (MaybeError error = proxy_.start(!is_offloaded() && has_spare_cores() ? 2 : 1))
      return *error;
    for (int channel = 0; channel < layout_.sizes().channels; ++channel) {
      for (int slot = 0; slot < max_neighbours; ++slot)
        find_or_add(channel, neighbour_in(layout_.position(channel), slot));
    }
    return make_groups(true);
  }

  [[nodiscard]] bool serves(int peer) const { return peers_.route_to(peer) == PeerRoute::proxy; }
  [[nodiscard]] TransferQueues transfers_to(int peer) const { return layout_.transfers_to(peer); }

  /// Notes the queues that a schedule uses on its first `channels`, requests their links, and wakes
  /// the proxy. `install` must follow before the launch.
  void prepare(Schedule schedule, int channels) {
    const int first = is_transfer(schedule.algorithm) ? layout_.sizes().channels : 0;
    int& prepared = item(prepared_, max(schedule.root + 1, 0) * algorithm_count +
                                        static_cast<int>(schedule.algorithm));
    for (; prepared < channels; ++prepared) request_links(schedule, first + prepared);
    proxy_.wake(channels);
  }

  /// Makes the queues that `prepare` has missed, and has them in place for the stream's next
  /// kernel. That kernel follows all earlier ones of its queue `sets`, within the `capture` if that
  /// is not 0.
  MaybeError install(std::span<const int> sets, Stream stream, unsigned long long capture) {
    if (made_ == groups_.size() && installed_ == batches_.size()) return {};
    return install_batches(sets, stream, capture);
  }

  void stop() { proxy_.stop(); }

 private:
  struct Group {
    ProxyGroup queues;
    /// A call has used it. The proxy serves it from then on, once it has its memory.
    bool is_used = false;
  };

  /// Says how many batches are in place for the next kernel of a queue set, in one capture or none.
  struct Ordered {
    std::size_t batches = 0;
    unsigned long long capture = 0;
  };

  [[nodiscard]] bool is_offloaded() const {
    return start_.link_kinds.fast_network && start_.routing.plan.nodes() > 1;
  }

  [[nodiscard, gnu::cold]] bool has_spare_cores() const {
    constexpr int wanted = 4;
    const Bytes& own = start_.membership.peer_info(peers_.rank).cpus;
    int spare = 0;
    for (const std::byte mask : own) spare += std::popcount(std::to_integer<unsigned>(mask));
    // The host's name counts, since CCL_HOSTID may make several nodes of one machine.
    for (const PeerInfo& other : start_.membership.peer_infos) {
      if (other.peer.host_name == start_.context.self().host_name && other.cpus == own)
        spare -= wanted;
    }
    return spare >= 0;
  }

  /// Returns the group of a queue, or null if no proxy serves it.
  [[gnu::cold]] Group* find_or_add(int channel, int peer) {
    if (peer < 0 || !serves(peer)) return nullptr;
    const int link_id = layout_.link_of(channel, peer);
    for (Group* const group : item(by_peer_, peer)) {
      if (group->queues.link_id == link_id) return group;
    }
    return item(by_peer_, peer)
        .emplace_back(&groups_.emplace_back(Group{layout_.group(peer, link_id)}));
  }

  [[gnu::cold]] void request_links(Schedule schedule, int channel) {
    for (Cursor cursor{schedule, layout_.position(channel), 1}; cursor.advance();) {
      for (const Peers& peers : {cursor.step().from, cursor.step().to}) {
        for (int index = 0; index < peers.count(); ++index) {
          Group* const group = find_or_add(channel, peers[index]);
          if (group == nullptr || std::exchange(group->is_used, true)) continue;
          if (group->queues.outgoing != nullptr) proxy_.add(group->queues);
        }
      }
    }
  }

  /// Gives the new groups their memory, and returns their queues.
  [[gnu::cold]] Result<std::vector<QueuePatch>> make_groups(bool at_setup) {
    std::vector<ProxyGroup> groups;
    for (std::size_t index = made_; index < groups_.size(); ++index)
      groups.push_back(groups_[index].queues);
    if (MaybeError error =
            resources_.proxy.allocate({start_, driver_, device_, peers_, at_setup}, groups))
      return *error;
    const ArenaLayout::End own{resources_.own(0), peers_.rank};
    std::vector<QueuePatch> patches;
    for (const ProxyGroup& group : groups) {
      Group& made = groups_[made_++];
      made.queues = group;
      if (made.is_used) proxy_.add(group);
      for (std::size_t index = 0; index < group.channels.size(); ++index) {
        patches.push_back({group.queue(index, true),
                           resources_.layout.stored_queue(own, group.channels[index], group.peer)});
      }
    }
    return patches;
  }

  [[gnu::cold]] MaybeError add_batch() {
    const RelaxedCapture relaxed;
    const Result<std::vector<QueuePatch>> patches = make_groups(false);
    if (!patches) return patches.error();
    const Result<std::byte*> memory =
        resources_.proxy.pin(driver_, sizeof(QueueBatch) + patches->size() * sizeof(QueuePatch));
    if (!memory) return memory.error();
    auto* const list = reinterpret_cast<QueuePatch*>(*memory + sizeof(QueueBatch));
    std::uninitialized_copy(patches->begin(), patches->end(), list);
    batches_.push_back(new (*memory) QueueBatch{list, count_of(*patches)});
    return {};
  }

  /// Acquire: the kernel wrote the queues, and then a fence, before this.
  static bool is_installed(QueueBatch& batch) {
    return std::atomic_ref{batch.installed}.load(std::memory_order_acquire) != 0;
  }

  [[gnu::cold]] MaybeError install_batches(std::span<const int> sets, Stream stream,
                                           unsigned long long capture) {
    if (MaybeError error = made_ == groups_.size() ? MaybeError{} : add_batch()) return error;
    while (installed_ < batches_.size() && is_installed(*batches_[installed_])) ++installed_;
    const Ordered before = item(ordered_, sets.front());
    for (std::size_t index = max(installed_, before.capture == capture ? before.batches : 0);
         index < batches_.size(); ++index) {
      if (is_installed(*batches_[index])) continue;
      if (MaybeError error = launch_kernel(
              {KernelRegistry::install, 1, QueueBatch::threads, stream}, &batches_[index]))
        return error;
    }
    for (const int set : sets) item(ordered_, set) = {batches_.size(), capture};
    return {};
  }

  DeviceStart start_;
  CudaDriver driver_;
  int device_;
  PeerMap peers_;
  DeviceResources& resources_;
  ProxyLayout layout_;
  /// The first `made_` have their memory.
  std::deque<Group> groups_;
  std::size_t made_ = 0;
  std::vector<std::vector<Group*>> by_peer_;
  /// For each root and algorithm, the number of channels whose links have been requested.
  std::vector<int> prepared_;
  /// The queues that calls have made, in pinned memory. The first `installed_` are in place for
  /// good.
  std::vector<QueueBatch*> batches_;
  std::size_t installed_ = 0;
  /// By queue set.
  std::vector<Ordered> ordered_;
  Proxy proxy_;
};

}  // namespace ccl::inline v1::detail
