#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <string>
#include <vector>

#include "../../transport/cuda_p2p.hpp"
#include "resources.hpp"

namespace ccl::inline v1::detail {

/// What the ranks found out about their GPUs. It is the same on all, but for the wording.
struct DeviceFabric {
  CudaDriver driver;
  int device = 0;
  /// Null if the GPUs are not all joined, and `obstacle` then says why.
  std::shared_ptr<DeviceResources> resources{};
  std::string obstacle{};
  bool one_process = true;
  bool one_gpu = true;
  /// Every rank's kernels can use any address that another got from cudaMalloc.
  bool shared_addresses = false;
};

/// Collective: sizes the arenas, maps them on every GPU and tests the mappings.
class DeviceSetup {
 public:
  static Result<DeviceFabric> run(Membership& membership, TransportContext& context,
                                  const Plan& plan) {
    const RelaxedCapture relaxed;
    int device = 0;
    cudaError_t status = cudaGetDevice(&device);
    if (status == cudaSuccess) status = cudaSetDevice(device);
    if (MaybeError error = cuda_failure(status, "start CUDA")) return *error;
    const Result<CudaDriver> driver = CudaDriver::load();
    if (!driver) return driver.error();
    GraphHold::free_unclaimed();

    DeviceSetup setup{membership, context, {*driver, device}};
    setup.survey();
    if (setup.fabric_.obstacle.empty()) {
      if (MaybeError error = setup.connect(plan)) return *error;
    }
    if (!setup.fabric_.obstacle.empty()) setup.fabric_.resources.reset();
    return std::move(setup.fabric_);
  }

 private:
  DeviceSetup(Membership& membership, TransportContext& context, DeviceFabric fabric)
      : membership_{membership}, context_{context}, fabric_{std::move(fabric)} {}

  void survey() {
    for (int peer = 0; peer < context_.size(); ++peer) {
      if (peer == context_.rank()) continue;
      const Peer& other = context_.peer(peer);
      const std::string obstacle = CudaP2p::device_obstacle(context_, peer);
      if (!obstacle.empty()) fabric_.obstacle = text("rank ", peer, " is out of reach: ", obstacle);
      fabric_.one_process = fabric_.one_process && other.process == context_.self().process;
      if (other.pci_bus_id == context_.self().pci_bus_id) ++ranks_on_gpu_;
    }
    fabric_.one_gpu = ranks_on_gpu_ == context_.size();
    if (ranks_on_gpu_ > 1) warn_of_idle_gpu();
    if (context_.size() > most_device_ranks) {
      fabric_.obstacle = text("it joins at most ", most_device_ranks, " ranks");
    }
  }

  void warn_of_idle_gpu() const {
    int devices = 0;
    if (!membership_.log.enabled(LogLevel::warn) || cudaGetDeviceCount(&devices) != cudaSuccess)
      return;
    for (int device = 0; device < devices; ++device) {
      std::array<char, 32> bus_id{};
      if (cuda_failure(cudaDeviceGetPCIBusId(bus_id.data(), 32, device), "")) continue;
      const auto uses_it = [&](const Card& card) {
        return card.peer.host == context_.self().host && card.peer.pci_bus_id == bus_id.data();
      };
      if (std::any_of(membership_.cards.begin(), membership_.cards.end(), uses_it)) continue;
      return membership_.log.warn_once(
          text("ranks share device ", fabric_.device, " while none uses device ", device,
               "; call cudaSetDevice(ccl::local_rank()) before making the communicator"));
    }
  }

  MaybeError connect(const Plan& plan) {
    if (MaybeError error = KernelRegistry::load_all()) return error;
    const Result<int> lanes = agree_on_lanes();
    if (!lanes) return lanes.error();
    const ArenaLayout layout{context_.size(), *lanes, plan.rings()};
    auto memory = PeerMemoryExchange::run(context_, fabric_.driver, fabric_.device, layout.bytes);
    if (!memory) return memory.error();
    auto bulletin = PinnedPool<Bulletin>::take(fabric_.driver);
    if (!bulletin) return bulletin.error();
    fabric_.obstacle = memory->obstacle;
    const Station station = layout.station(memory->of(context_.rank()), context_.rank());
    fabric_.resources = std::make_shared<DeviceResources>(DeviceResources{
        fabric_.driver, fabric_.device, layout, std::move(*memory), std::move(*bulletin), station});

    if (fabric_.obstacle.empty()) {
      if (MaybeError error = initialise(plan)) return error;
    }
    if (MaybeError error = agree_on_reach("some GPUs have no peer access to each other"))
      return error;
    return fabric_.obstacle.empty() ? self_test() : std::nullopt;
  }

  /// All blocks of all ranks on a GPU must fit on it at once, and a block fills a multiprocessor.
  Result<int> agree_on_lanes() {
    int processors = 0;
    const cudaError_t status =
        cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, fabric_.device);
    if (MaybeError error = cuda_failure(status, "query the GPU")) return *error;
    const int lanes =
        std::clamp(std::min(context_.config().max_ctas.value_or(QueueSizes::usual_lanes),
                            processors / ranks_on_gpu_),
                   1, QueueSizes::most_lanes(context_.size()));
    const Result<std::uint64_t> least = agree((std::uint64_t{1} << lanes) - 1);
    if (!least) return least.error();
    return std::popcount(*least);
  }

  MaybeError initialise(const Plan& plan) const {
    const DeviceResources& own = *fabric_.resources;
    const Bytes image = own.layout.image(own.memory, context_.rank(), plan, {own.bulletin.get()});
    const Result<OwnedStream> stream = create_stream();
    if (!stream) return stream.error();
    cudaError_t status = cudaMemsetAsync(own.own(0), 0, own.layout.bulk_slots, stream->get());
    if (status == cudaSuccess) {
      status = cudaMemcpyAsync(own.own(0), image.data(), image.size(), cudaMemcpyHostToDevice,
                               stream->get());
    }
    if (status == cudaSuccess) status = cudaStreamSynchronize(stream->get());
    return cuda_failure(status, "initialise device memory");
  }

  /// A mapping can succeed and stores through it still be lost, as behind some IOMMUs.
  MaybeError self_test() {
    const DeviceResources& own = *fabric_.resources;
    const Result<std::uint64_t> able = agree(KernelRegistry::upload != nullptr ? 1 : 0);
    if (!able) return able.error();
    if (*able == 0) return {};
    if (MaybeError error = write_probes()) return error;
    if (const Result<std::uint64_t> written = agree(0); !written) return written.error();

    std::vector<Extent> probes(static_cast<std::size_t>(context_.size()));
    const std::size_t bytes = probes.size() * sizeof(Extent);
    if (MaybeError error = copy_now(probes.data(), own.own(own.layout.probes), bytes)) return error;
    for (std::size_t peer = 0; peer < probes.size(); ++peer) {
      if (probes[peer].offset == peer + 1) continue;
      fabric_.obstacle =
          text("stores from the GPU of rank ", peer, " do not arrive at rank ", context_.rank());
    }
    return agree_on_reach("stores between some GPUs do not arrive");
  }

  [[nodiscard]] MaybeError write_probes() const {
    const DeviceResources& own = *fabric_.resources;
    const Result<OwnedStream> stream = create_stream();
    if (!stream) return stream.error();
    const auto rank = static_cast<std::size_t>(context_.rank());
    const Extent probe{rank + 1, 0};
    for (int peer = 0; peer < context_.size(); ++peer) {
      std::byte* const target = own.memory.of(peer) + own.layout.probes + rank * sizeof probe;
      if (MaybeError error =
              upload_parts(KernelRegistry::upload, target, {&probe, 1}, stream->get())) {
        return error;
      }
    }
    return cuda_failure(cudaStreamSynchronize(stream->get()), "write to the peers' GPUs");
  }

  MaybeError agree_on_reach(const char* obstacle_elsewhere) {
    constexpr std::uint64_t reached = 1;
    constexpr std::uint64_t addressable = 2;
    const bool fine = fabric_.obstacle.empty();
    const Result<std::uint64_t> all =
        agree((fine ? reached : 0) | (fine && enable_peer_access() ? addressable : 0));
    if (!all) return all.error();
    if (fine && (*all & reached) == 0) fabric_.obstacle = obstacle_elsewhere;
    fabric_.shared_addresses = (*all & addressable) != 0;
    return {};
  }

  [[nodiscard]] bool enable_peer_access() const {
    if (!fabric_.one_process || !context_.config().zero_copy.value_or(true)) return false;
    for (int peer = 0; peer < context_.size(); ++peer) {
      const std::string& bus_id = context_.peer(peer).pci_bus_id;
      if (bus_id == context_.self().pci_bus_id) continue;
      int device = 0;
      cudaError_t status = cudaDeviceGetByPCIBusId(&device, bus_id.c_str());
      if (status == cudaSuccess) status = cudaDeviceEnablePeerAccess(device, 0);
      if (cuda_failure(status, "") && status != cudaErrorPeerAccessAlreadyEnabled) return false;
    }
    return true;
  }

  Result<std::uint64_t> agree(std::uint64_t flags) { return membership_.agreement.agree(flags); }

  Membership& membership_;
  TransportContext& context_;
  DeviceFabric fabric_;
  int ranks_on_gpu_ = 1;
};

}  // namespace ccl::inline v1::detail
