#pragma once

#include "setup.hpp"

namespace ccl::inline v1::detail {

/// Returns a handle whose counters lie at `offset` in every rank's arena, and that has no buffers.
inline WindowHandle handle_with_counters(const DeviceResources& resources, std::size_t offset) {
  const DeviceComm& comm = resources.device_comm;
  WindowHandle handle{.rank = comm.rank, .size = comm.size, .extras = comm.extras};
  for (int peer = 0; peer < comm.size; ++peer)
    handle.counters[peer] = reinterpret_cast<SignalCounters*>(resources.memory.of(peer) + offset);
  return handle;
}

/// Maps a buffer of every rank for the user's own kernels. A registration may silently do nothing,
/// but this either works on all ranks or tells all of them why not.
class PeerWindow {
 public:
  /// It is collective. If it succeeds it sets `handle`, which is valid while the result lives.
  [[gnu::cold]] static Result<std::shared_ptr<void>> open(const DeviceConnectivity& fabric,
                                                          Membership& membership,
                                                          const WindowRequest& request,
                                                          const AllGather& all_gather,
                                                          WindowHandle& handle) {
    PeerWindow window{fabric, membership};
    const Result<Bytes> gathered = gather(all_gather, window.offer(request));
    if (!gathered) return gathered.error();
    std::vector<Offer> offers(gathered->size() / sizeof(Offer));
    std::memcpy(offers.data(), gathered->data(), gathered->size());
    if (MaybeError error = window.check(offers, request.where)) return *error;

    const auto kept = std::make_shared<Kept>(fabric.device, fabric.resources);
    WindowHandle made =
        handle_with_counters(*fabric.resources, fabric.resources->layout.window_counters);
    made.bytes = request.buffer.size();
    const Result<Bytes> unmapped = gather(all_gather, window.map(offers, *kept, made));
    if (!unmapped) return unmapped.error();
    for (int rank = 0; rank < count_of(offers); ++rank) {
      if (const auto peer = std::to_integer<int>(item(*unmapped, rank)); peer < count_of(offers)) {
        return invalid_argument("register_window: rank {} cannot map the buffer of rank {}{}", rank,
                                peer, window.failure_);
      }
    }
    handle = made;
    return std::shared_ptr<void>{kept};
  }

 private:
  enum class Obstacle : std::uint32_t { none, no_peer_access, not_on_device, not_shareable };

  struct Offer {
    cudaIpcMemHandle_t handle;
    std::uintptr_t allocation;
    std::uintptr_t address;
    std::uint64_t count;
    std::uint32_t element_size;
    std::uint32_t element;
    Obstacle obstacle;
    /// The rank to which there is no peer access.
    int peer;

    [[nodiscard]] bool is_like(const Offer& other) const {
      return count == other.count && element_size == other.element_size && element == other.element;
    }
    [[nodiscard]] std::string to_string() const {
      return text("{} x {}", count,
                  element_name({.element_size = element_size,
                                .element = static_cast<ElementKind>(element)}));
    }
  };

  /// A view that outlives its communicator still finds its counters and the status block.
  struct Kept {
    Kept(int own_device, std::shared_ptr<DeviceResources> own)
        : device{own_device}, resources{std::move(own)} {}
    Kept(const Kept&) = delete;
    Kept& operator=(const Kept&) = delete;
    ~Kept() {
      const DeviceScope scope{device};
      const RelaxedCapture relaxed;
      mappings.clear();
      resources.reset();
    }

    int device;
    std::shared_ptr<DeviceResources> resources;
    std::vector<IpcMapping> mappings;
  };

  PeerWindow(const DeviceConnectivity& fabric, Membership& membership)
      : fabric_{fabric}, membership_{membership} {}

  static Result<Bytes> gather(const AllGather& all_gather, const auto& own) {
    return all_gather(std::as_bytes(std::span{&own, 1}));
  }

  [[nodiscard]] Offer offer(const WindowRequest& request) const {
    const PointerAttributes pointer = PointerAttributes::of(fabric_.driver, request.buffer.data());
    Offer own{};
    own.allocation = pointer.allocation;
    own.address = reinterpret_cast<std::uintptr_t>(request.buffer.data());
    own.count = request.buffer.size() / request.element_size;
    own.element_size = request.element_size;
    own.element = static_cast<std::uint32_t>(request.element);
    while (own.peer < fabric_.peers.size && fabric_.peers.is_mapped(own.peer)) ++own.peer;
    const auto is_shareable = [&] {
      if (fabric_.one_process) return fabric_.one_gpu || pointer.is_legacy_allocation != 0;
      void* const allocation = reinterpret_cast<void*>(pointer.allocation);
      return !cuda_failure(cudaIpcGetMemHandle(&own.handle, allocation), "");
    };
    if (own.peer < fabric_.peers.size) {
      own.obstacle = Obstacle::no_peer_access;
    } else if (own.count != 0 && (!pointer.on_device() || pointer.device != fabric_.device)) {
      own.obstacle = Obstacle::not_on_device;
    } else if (own.count != 0 && !is_shareable()) {
      own.obstacle = Obstacle::not_shareable;
    }
    return own;
  }

  /// All ranks come to the same verdict.
  [[nodiscard]] MaybeError check(const std::vector<Offer>& offers,
                                 const std::source_location& where) const {
    if (count_of(offers) > max_window_ranks) {
      return invalid_argument("register_window: there are {} ranks, but a window has at most {}",
                              offers.size(), max_window_ranks);
    }
    const int usual = offers.size() > 2 && offers[1].is_like(offers[2]) ? 1 : 0;
    for (int rank = 0; rank < count_of(offers); ++rank) {
      const Offer& theirs = item(offers, rank);
      if (theirs.obstacle != Obstacle::none) return explain(rank, theirs);
      if (theirs.is_like(item(offers, usual))) continue;
      return membership_.control.fail(rank_error(
          Errc::mismatch, rank,
          "ranks disagree in register_window at {}: rank {} passes {}, but rank {} passes {}",
          call_site_text(where.file_name(), where.line()), rank, theirs.to_string(), usual,
          item(offers, usual).to_string()));
    }
    return {};
  }

  [[nodiscard]] Error explain(int rank, const Offer& theirs) const {
    if (theirs.obstacle == Obstacle::no_peer_access) {
      const bool apart =
          membership_.peer_info(rank).peer.host != membership_.peer_info(theirs.peer).peer.host;
      return invalid_argument(
          "register_window: every pair of GPUs needs peer access, but ranks {} and {} {}", rank,
          theirs.peer, apart ? "are on different hosts" : "have none (describe() says why)");
    }
    return invalid_argument("register_window: the buffer of rank {} is not {}", rank,
                            theirs.obstacle == Obstacle::not_on_device
                                ? "in the device memory of its GPU"
                                : "from cudaMalloc, or the driver cannot share it");
  }

  /// Returns the first rank whose buffer cannot be mapped, or the number of ranks.
  std::uint8_t map(const std::vector<Offer>& offers, Kept& kept, WindowHandle& handle) {
    for (int peer = 0; peer < count_of(offers) && handle.bytes != 0; ++peer) {
      const Offer& theirs = item(offers, peer);
      std::uintptr_t address = theirs.address;
      MaybeError error;
      if (membership_.peer_info(peer).peer.process != membership_.self.process) {
        void* mapped = nullptr;
        error = cuda_failure(
            cudaIpcOpenMemHandle(&mapped, theirs.handle, cudaIpcMemLazyEnablePeerAccess),
            "open its IPC handle");
        if (!error) kept.mappings.emplace_back(mapped);
        address += reinterpret_cast<std::uintptr_t>(mapped) - theirs.allocation;
      } else if (const int device = item(kept.resources->memory.blocks, peer)->device();
                 device != fabric_.device) {
        error = enable_peer_access_to(device);
      }
      if (error) {
        failure_ = text(" (rank {}: {})", handle.rank, error->what());
        return static_cast<std::uint8_t>(peer);
      }
      handle.buffers[peer] = reinterpret_cast<std::byte*>(address);
    }
    return static_cast<std::uint8_t>(offers.size());
  }

  const DeviceConnectivity& fabric_;
  Membership& membership_;
  /// Why this rank could not map a buffer, or empty.
  std::string failure_;
};

}  // namespace ccl::inline v1::detail
