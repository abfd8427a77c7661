#pragma once

#include "../../transport/cuda_p2p.hpp"
#include "peer_map.hpp"
#include "resources.hpp"

namespace ccl::inline v1::detail {

/// Finds the route to each rank of this node: peer access where the topology allows it and a test
/// succeeds, else a shared buffer in host memory, else the proxy. Each pair settles that between
/// its two ranks, so the work does not grow with the number of nodes. Every step is collective.
class PeerConnector {
 public:
  PeerConnector(const DeviceStart& start, const CudaDriver& driver, int device, PeerMap& peers)
      : start_{start}, context_{start.context}, driver_{driver}, device_{device}, peers_{peers} {
    peers_ = {context_.rank(), context_.size()};
    for (const int peer : start.routing.local_ranks) {
      if (peer == context_.rank() || context_.peer(peer).network != context_.self().network)
        continue;
      neighbours_.push_back(peer);
      if (may_have_peer_access(peer)) peers_.by_device.push_back(peer);
    }
  }

  /// Allocates this rank's arena, and maps those of the peers.
  [[gnu::cold]] Result<PeerMemory> map_arenas(std::size_t bytes) {
    const ShareableMemory::Made own = ShareableMemory::create(driver_, device_, bytes);
    if (!own) return own.error();
    Result<PeerExchange> exchange = PeerExchange::open(context_, neighbours_);
    if (!exchange) return exchange.error();
    exchange_ = std::move(*exchange);
    PeerMemory memory;
    memory.blocks.resize(static_cast<std::size_t>(context_.size()));
    item(memory.blocks, context_.rank()) = *own;
    for (const int peer : peers_.by_device) {
      if (MaybeError error = offer_memory(*exchange_, peer, *own)) return *error;
    }
    for (const int peer : peers_.by_device) {
      Result<PeerMessage> offer = exchange_->receive(peer);
      if (!offer) return offer.error();
      const ShareableMemory::Made mapped = map_offer(std::move(*offer), driver_, device_, bytes);
      if (mapped) {
        item(memory.blocks, peer) = *mapped;
      } else {
        failure_ = text("there is no peer access from the GPU of rank {} to that of rank {} ({})",
                        context_.rank(), peer, mapped.error().what());
      }
    }
    return memory;
  }

  /// Completes the routes. The rank's own arena must have been cleared.
  [[gnu::cold]] MaybeError connect(DeviceResources& own) {
    const auto is_mapped = [&](int peer) { return item(own.memory.blocks, peer) != nullptr; };
    if (MaybeError error = exchange_->keep_mutual(peers_.by_device, is_mapped)) return error;
    if (MaybeError error = test_mappings(own)) return error;
    for (const int peer : neighbours_) {
      if (peers_.is_mapped(peer)) continue;
      item(own.memory.blocks, peer).reset();
      // A stack without shared memory for host buffers has none for device buffers either.
      if (start_.network.reach(peer).in_memory) peers_.by_host.push_back(peer);
    }
    if (MaybeError error = own.host_queues.connect(
            *exchange_, driver_, device_, own.layout.sizes(), start_.routing.plan, context_.rank(),
            peers_.by_host, !context_.config().shm_disable.value_or(false)))
      return error;
    exchange_.reset();
    warn("host memory", failure_);
    warn("the CPU", own.host_queues.failure);
    return {};
  }

 private:
  [[nodiscard]] bool may_have_peer_access(int peer) const {
    const Peer& other = context_.peer(peer);
    const bool is_other_mig_instance = other.pci_bus_id == context_.self().pci_bus_id &&
                                       other.gpu_uuid != context_.self().gpu_uuid;
    return device_obstacle(context_, peer).empty() && !is_other_mig_instance &&
           !start_.routing.path_between(context_.rank(), peer).staged &&
           !start_.routing.path_between(peer, context_.rank()).staged;
  }

  /// A mapping can succeed and stores through it still be lost, as behind some IOMMUs. So each rank
  /// has a kernel write into its peers' arenas, unless the program has no kernels.
  MaybeError test_mappings(const DeviceResources& own) {
    const std::vector<int>& local_ranks = start_.routing.local_ranks;
    std::vector<int> tested;
    for (const int peer : peers_.by_device) {
      if (!exchange_->is_thread(peer) || item(own.memory.blocks, peer)->device() != device_)
        tested.push_back(peer);
    }
    if (tested.empty()) return {};
    const bool writes = KernelRegistry::upload != nullptr;
    if (MaybeError error = writes ? write_probes(own, tested) : MaybeError{}) return error;
    for (const int peer : tested) {
      if (MaybeError error = exchange_->send(peer, {writes ? 1U : 0U})) return error;
    }
    std::vector<int> written;
    for (const int peer : tested) {
      const Result<PeerMessage> message = exchange_->receive(peer);
      if (!message) return message.error();
      if (message->code != 0) written.push_back(peer);
    }
    std::vector<Extent> probes(local_ranks.size());
    if (MaybeError error =
            copy_now(probes.data(), own.own(own.layout.probes), probes.size() * sizeof(Extent)))
      return error;
    std::vector<int> passed = tested;
    const MaybeError error = exchange_->keep_mutual(passed, [&](int peer) {
      if (index_of(written, peer) < 0 || item(probes, index_of(local_ranks, peer)).offset != 0)
        return true;
      failure_ =
          text("stores from the GPU of rank {} do not arrive at rank {}", peer, context_.rank());
      return false;
    });
    for (const int peer : tested) {
      if (index_of(passed, peer) < 0) std::erase(peers_.by_device, peer);
    }
    return error;
  }

  [[nodiscard]] MaybeError write_probes(const DeviceResources& own,
                                        const std::vector<int>& peers) const {
    const Extent probe{1, 0};
    const int index = index_of(start_.routing.local_ranks, context_.rank());
    const std::size_t offset = own.layout.probes + static_cast<std::size_t>(index) * sizeof probe;
    return run_now("write to the peers' GPUs", [&](Stream stream) {
      MaybeError error;
      for (const int peer : peers) {
        if (!error) error = upload_parts(own.memory.of(peer) + offset, {&probe, 1}, stream);
      }
      return error;
    });
  }

  void warn(const char* through, const std::string& reason) const {
    if (reason.empty()) return;
    start_.membership.log.warn_once(
        text("data between some GPUs of this host passes through {}, since {}", through, reason));
  }

  const DeviceStart& start_;
  TransportContext& context_;
  const CudaDriver& driver_;
  int device_;
  PeerMap& peers_;
  /// The other ranks of this node to which memory can be passed.
  std::vector<int> neighbours_;
  std::optional<PeerExchange> exchange_;
  /// Why some peer has no peer access after all, or empty.
  std::string failure_;
};

}  // namespace ccl::inline v1::detail
