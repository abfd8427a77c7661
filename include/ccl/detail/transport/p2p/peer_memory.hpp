#pragma once

#include "../../cuda/shareable_memory.hpp"
#include "peer_exchange.hpp"

namespace ccl::inline v1::detail {

/// The ranks' blocks of device memory, as mapped on this rank's device.
struct PeerMemory {
  /// Indexed by rank. A block that is not mapped here is null.
  std::vector<std::shared_ptr<ShareableMemory>> blocks;

  [[nodiscard]] std::byte* of(int rank) const { return item(blocks, rank)->data(); }
};

/// Offers memory to a peer, or tells it that there is none if `memory` is null or cannot be
/// exported. A thread shares the owner's mapping, and a process gets a handle.
[[gnu::cold]] inline MaybeError offer_memory(const PeerExchange& exchange, int peer,
                                             const std::shared_ptr<ShareableMemory>& memory) {
  if (!memory || exchange.is_thread(peer)) return exchange.send(peer, {.object = memory});
  Result<ShareableMemory::Handle> handle = memory->export_handle();
  if (!handle) return exchange.send(peer, {});
  return exchange.send(
      peer, {static_cast<std::uint32_t>(handle->kind),
             std::bit_cast<decltype(PeerMessage::handle)>(handle->ipc), std::move(handle->file)});
}

/// Maps what a peer has offered on `device`, which must be current.
[[gnu::cold]] inline ShareableMemory::Made map_offer(PeerMessage offer, const CudaDriver& driver,
                                                     int device, std::size_t bytes) {
  if (auto memory = std::static_pointer_cast<ShareableMemory>(offer.object)) {
    if (MaybeError error = memory->grant_access(device)) return *error;
    return memory;
  }
  return ShareableMemory::import(
      driver, device, bytes,
      {static_cast<ShareableMemory::Kind>(offer.code),
       std::bit_cast<cudaIpcMemHandle_t>(offer.handle), std::move(offer.file)});
}

}  // namespace ccl::inline v1::detail
