#pragma once

#include "../../cuda/shareable_memory.hpp"
#include "../descriptor_passing.hpp"

namespace ccl::inline v1::detail {

/// The ranks' blocks of device memory, as mapped on this rank's device.
struct PeerMemory {
  /// Indexed by rank. A block that is not mapped here is null.
  std::vector<std::shared_ptr<ShareableMemory>> blocks;
  /// Says why some peer's block could not be mapped, or is empty.
  std::string map_failure;

  [[nodiscard]] std::byte* of(int rank) const { return item(blocks, rank)->data(); }
};

/// Allocates a block on each rank of a host and maps it on the others. It is collective. Threads
/// share the owner's mapping, and processes pass a file descriptor.
class PeerMemoryExchange {
 public:
  static Result<PeerMemory> run(TransportContext& context, const CudaDriver& driver, int device,
                                std::size_t bytes, const std::vector<int>& peers) {
    auto own = ShareableMemory::create(driver, device, bytes);
    if (!own) return own.error();
    PeerMemoryExchange exchange{context, driver, device, bytes, *own};
    // All blocks are sent before any is awaited, so no two ranks wait for each other.
    for (const auto phase :
         {&PeerMemoryExchange::request, &PeerMemoryExchange::send, &PeerMemoryExchange::receive}) {
      for (const int peer : peers) {
        if (MaybeError error = (exchange.*phase)(peer)) return *error;
      }
    }
    return std::move(exchange.memory_);
  }

 private:
  static constexpr std::uint64_t topic = std::uint64_t{1} << 56;

  /// Where two threads of one process leave their blocks for each other.
  struct SharedSlots {
    std::mutex mutex;
    std::array<std::shared_ptr<ShareableMemory>, 2> blocks;
  };

  struct PeerState {
    std::shared_ptr<SharedSlots> slots;
    Socket socket;
  };

  PeerMemoryExchange(TransportContext& context, const CudaDriver& driver, int device,
                     std::size_t bytes, std::shared_ptr<ShareableMemory> own)
      : context_{context},
        driver_{driver},
        device_{device},
        bytes_{bytes},
        peers_(static_cast<std::size_t>(context.size())) {
    memory_.blocks.resize(peers_.size());
    block(context.rank()) = std::move(own);
  }

  MaybeError request(int peer) {
    if (context_.peer(peer).process != context_.self().process) {
      context_.request_socket(peer, SocketKind::local, topic);
      return {};
    }
    auto slots =
        context_.share<SharedSlots>(peer, topic, [] { return std::make_shared<SharedSlots>(); });
    if (!slots) return slots.error();
    state_of(peer).slots = std::move(*slots);
    return {};
  }

  MaybeError send(int peer) {
    PeerState& state = state_of(peer);
    if (state.slots) {
      const std::lock_guard lock{state.slots->mutex};
      state.slots->blocks[context_.rank() < peer ? 0 : 1] = block(context_.rank());
      context_.wake(peer);
      return {};
    }
    Result<Socket> socket = await_socket(context_, peer, topic);
    if (!socket) return socket.error();
    state.socket = std::move(*socket);
    const Result<Descriptor> file = block(context_.rank())->export_descriptor();
    if (!file) return file.error();
    return pass_descriptor(context_, peer, state.socket, *file);
  }

  MaybeError receive(int peer) {
    return state_of(peer).slots ? receive_from_thread(peer) : receive_from_process(peer);
  }

  MaybeError receive_from_thread(int peer) {
    SharedSlots& slots = *state_of(peer).slots;
    const auto has_arrived = [&] {
      const std::lock_guard lock{slots.mutex};
      block(peer) = slots.blocks[context_.rank() < peer ? 1 : 0];
      return block(peer) != nullptr;
    };
    if (MaybeError error = context_.await(peer, has_arrived)) return error;
    if (context_.peer(peer).pci_bus_id == context_.self().pci_bus_id) return {};
    if (const MaybeError error = block(peer)->grant_access(device_)) record_failure(peer, *error);
    return {};
  }

  MaybeError receive_from_process(int peer) {
    const Result<Descriptor> file = await_descriptor(context_, peer, state_of(peer).socket);
    if (!file) return file.error();
    auto imported = ShareableMemory::import(driver_, device_, bytes_, *file);
    if (imported)
      block(peer) = std::move(*imported);
    else
      record_failure(peer, imported.error());
    return {};
  }

  void record_failure(int peer, const Error& cause) {
    block(peer).reset();
    memory_.map_failure =
        text("there is no peer access from the GPU of rank {} to that of rank {} ({})",
             context_.rank(), peer, cause.what());
  }

  std::shared_ptr<ShareableMemory>& block(int rank) { return item(memory_.blocks, rank); }
  PeerState& state_of(int peer) { return item(peers_, peer); }

  TransportContext& context_;
  const CudaDriver& driver_;
  int device_;
  std::size_t bytes_;
  std::vector<PeerState> peers_;
  PeerMemory memory_;
};

}  // namespace ccl::inline v1::detail
