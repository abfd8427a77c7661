#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "../../../transport_context.hpp"
#include "../../cuda/shareable_memory.hpp"
#include "../descriptor_passing.hpp"

namespace ccl::inline v1::detail {

/// Some ranks' blocks of device memory, mapped on this rank's device.
struct PeerMemory {
  /// Null where there is none.
  std::vector<std::shared_ptr<ShareableMemory>> blocks;
  /// Why some peer's block could not be mapped, or empty.
  std::string obstacle;

  [[nodiscard]] std::byte* of(int rank) const {
    return blocks[static_cast<std::size_t>(rank)]->data();
  }
};

/// Collective, among ranks of one host. Threads share the owner's mapping; processes pass a
/// descriptor.
class PeerMemoryExchange {
 public:
  static Result<PeerMemory> run(TransportContext& context, const CudaDriver& driver, int device,
                                std::size_t bytes, const std::vector<int>& peers) {
    auto own = ShareableMemory::create(driver, device, bytes);
    if (!own) return own.error();
    PeerMemoryExchange exchange{context, driver, device, bytes, *own};
    // All offers go out before any is awaited, so no rank waits for one that waits for it.
    for (const auto phase :
         {&PeerMemoryExchange::request, &PeerMemoryExchange::offer, &PeerMemoryExchange::accept}) {
      for (const int peer : peers) {
        if (MaybeError error = (exchange.*phase)(peer)) return *error;
      }
    }
    return std::move(exchange.memory_);
  }

 private:
  static constexpr std::uint64_t topic = std::uint64_t{1} << 56;

  struct Counter {
    std::mutex mutex;
    std::array<std::shared_ptr<ShareableMemory>, 2> offers;
  };

  struct RootSession {
    std::shared_ptr<Counter> counter;
    Socket socket;
  };

  PeerMemoryExchange(TransportContext& context, const CudaDriver& driver, int device,
                     std::size_t bytes, std::shared_ptr<ShareableMemory> own)
      : context_{context},
        driver_{driver},
        device_{device},
        bytes_{bytes},
        meetings_(static_cast<std::size_t>(context.size())) {
    memory_.blocks.resize(meetings_.size());
    block(context.rank()) = std::move(own);
  }

  MaybeError request(int peer) {
    if (context_.peer(peer).process != context_.self().process) {
      context_.request_socket(peer, SocketKind::local, topic);
      return {};
    }
    auto counter = context_.share<Counter>(peer, topic, [] { return std::make_shared<Counter>(); });
    if (!counter) return counter.error();
    meeting(peer).counter = std::move(*counter);
    return {};
  }

  MaybeError offer(int peer) {
    RootSession& place = meeting(peer);
    if (place.counter) {
      const std::lock_guard lock{place.counter->mutex};
      place.counter->offers[context_.rank() < peer ? 0 : 1] = block(context_.rank());
      context_.wake(peer);
      return {};
    }
    Result<Socket> socket = await_socket(context_, peer, topic);
    if (!socket) return socket.error();
    place.socket = std::move(*socket);
    const Result<Descriptor> file = block(context_.rank())->export_descriptor();
    if (!file) return file.error();
    return hand_over(context_, peer, place.socket, *file);
  }

  MaybeError accept(int peer) {
    return meeting(peer).counter ? accept_from_thread(peer) : accept_from_process(peer);
  }

  MaybeError accept_from_thread(int peer) {
    Counter& counter = *meeting(peer).counter;
    const auto offered = [&] {
      const std::lock_guard lock{counter.mutex};
      block(peer) = counter.offers[context_.rank() < peer ? 1 : 0];
      return block(peer) != nullptr;
    };
    if (MaybeError error = context_.await(peer, offered)) return error;
    if (context_.peer(peer).pci_bus_id == context_.self().pci_bus_id) return {};
    if (const MaybeError error = block(peer)->admit(device_)) note_obstacle(peer, *error);
    return {};
  }

  MaybeError accept_from_process(int peer) {
    const Result<Descriptor> file = take_over(context_, peer, meeting(peer).socket);
    if (!file) return file.error();
    auto imported = ShareableMemory::import(driver_, device_, bytes_, *file);
    if (imported)
      block(peer) = std::move(*imported);
    else
      note_obstacle(peer, imported.error());
    return {};
  }

  void note_obstacle(int peer, const Error& cause) {
    block(peer).reset();
    memory_.obstacle =
        text("there is no peer access from the GPU of rank {} to that of rank {} ({})",
             context_.rank(), peer, cause.what());
  }

  std::shared_ptr<ShareableMemory>& block(int rank) {
    return memory_.blocks[static_cast<std::size_t>(rank)];
  }
  RootSession& meeting(int peer) { return meetings_[static_cast<std::size_t>(peer)]; }

  TransportContext& context_;
  const CudaDriver& driver_;
  int device_;
  std::size_t bytes_;
  std::vector<RootSession> meetings_;
  PeerMemory memory_;
};

}  // namespace ccl::inline v1::detail
