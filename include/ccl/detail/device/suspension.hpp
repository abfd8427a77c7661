#pragma once

#include "setup.hpp"

namespace ccl::inline v1::detail {

/// Gives a rank's arena back to the GPU, and takes it again. Its contents wait in host memory and
/// its addresses stay reserved, so graphs and messages that have not been received remain valid.
/// Memory from cudaMalloc cannot be given back in that way, and stays.
class Suspension {
 public:
  /// Any thread may call it. Relaxed: no other data depends on it.
  [[nodiscard]] bool is_active() const { return is_active_.load(std::memory_order_relaxed); }

  /// No kernel of any rank may be running or queued.
  [[gnu::cold]] MaybeError suspend(const DeviceConnectivity& fabric,
                                   const TransportContext& context) {
    const DeviceResources& own = *fabric.resources;
    if (VirtualMemory* const arena = memory_of(fabric, context.rank())) {
      Bytes contents(own.layout.bytes);
      if (MaybeError error = copy_now(contents.data(), own.own(0), contents.size())) return error;
      saved_.swap(contents);
      arena->release();
    }
    // The driver frees an arena when its last process has let go. Threads share its owner's
    // mapping.
    for (const int peer : fabric.peers.by_device) {
      VirtualMemory* const arena = memory_of(fabric, peer);
      if (arena != nullptr && context.peer(peer).process != context.self().process)
        arena->release();
    }
    is_active_.store(true, std::memory_order_relaxed);
    return {};
  }

  /// It is collective. A rank offers its arena only once that is whole, so no barrier has to
  /// follow.
  [[gnu::cold]] MaybeError resume(const DeviceConnectivity& fabric, TransportContext& context) {
    const DeviceResources& own = *fabric.resources;
    const CUmemLocation device = VirtualMemory::on_device(fabric.device);
    if (VirtualMemory* const arena = memory_of(fabric, context.rank())) {
      if (MaybeError error = arena->allocate(device)) return error;
      if (MaybeError error = arena->grant_access(device)) return error;
      if (MaybeError error = copy_now(own.own(0), saved_.data(), saved_.size())) return error;
      saved_ = Bytes{};
    }
    const Result<PeerExchange> exchange = PeerExchange::open(context, fabric.peers.by_device);
    if (!exchange) return exchange.error();
    for (const int peer : fabric.peers.by_device) {
      if (MaybeError error = offer_memory(*exchange, peer, item(own.memory.blocks, context.rank())))
        return error;
    }
    for (const int peer : fabric.peers.by_device) {
      const Result<PeerMessage> offer = exchange->receive(peer);
      if (!offer) return offer.error();
      VirtualMemory* const arena = memory_of(fabric, peer);
      if (arena == nullptr) continue;
      if (MaybeError error = exchange->is_thread(peer) ? MaybeError{} : arena->import(offer->file))
        return error;
      if (MaybeError error = arena->grant_access(device)) return error;
    }
    is_active_.store(false, std::memory_order_relaxed);
    return {};
  }

  /// Returns where something in the rank's own arena can be read now.
  [[nodiscard]] const void* locate(const DeviceResources& own, const void* address) const {
    if (saved_.empty()) return address;
    return saved_.data() + (static_cast<const std::byte*>(address) - own.own(0));
  }

 private:
  /// Returns null if the rank's arena cannot be given back.
  static VirtualMemory* memory_of(const DeviceConnectivity& fabric, int rank) {
    return item(fabric.resources->memory.blocks, rank)->virtual_memory();
  }

  Bytes saved_;
  std::atomic<bool> is_active_{false};
};

}  // namespace ccl::inline v1::detail
