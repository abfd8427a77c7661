#pragma once

#include "../../transport/cuda_p2p.hpp"
#include "queue_setup.hpp"

namespace ccl::inline v1::detail {

/// What setup has found out about the ranks' GPUs, and what it has made.
struct DeviceConnectivity {
  CudaDriver driver;
  int device = 0;
  /// It is null if there are too many ranks.
  std::shared_ptr<DeviceResources> resources{};
  PeerMap peers{};
  /// It is null if this rank's GPU reaches all others.
  std::unique_ptr<Proxy> proxy{};
  /// One stream for a group's collectives, and one for its transfers. They are made in advance,
  /// since making a stream can wait for a running kernel, which may be waiting for the call that
  /// needs it.
  std::array<OwnedStream, 2> side_streams{};
  bool one_process = true;
  bool one_gpu = true;
  bool shares_gpu = false;
  bool all_mapped = false;
  /// Every rank's kernels can use any address that another got from cudaMalloc.
  bool shared_addresses = false;
};

/// Sizes the arenas, maps them on the GPUs that can reach them, tests the mappings, and starts a
/// proxy for the other peers. It is collective.
class DeviceSetup {
 public:
  static Result<DeviceConnectivity> run(const DeviceStart& start) {
    const RelaxedCapture relaxed;
    int device = 0;
    cudaError_t status = cudaGetDevice(&device);
    if (status == cudaSuccess) status = cudaSetDevice(device);
    if (MaybeError error = cuda_failure(status, "start CUDA")) return *error;
    const Result<CudaDriver> driver = CudaDriver::load();
    if (!driver) return driver.error();
    GraphKeepAlive::free_released();
    DeviceSetup setup{start, {*driver, device}};
    if (start.context.size() > max_device_ranks) return std::move(setup.fabric_);
    setup.classify_peers();
    for (const auto stage :
         {&DeviceSetup::agree_on_turns, &DeviceSetup::map_arenas, &DeviceSetup::test_mappings,
          &DeviceSetup::create_queues, &DeviceSetup::open_process_barrier}) {
      if (MaybeError error = (setup.*stage)()) return *error;
    }
    return std::move(setup.fabric_);
  }

 private:
  /// These flags count only if all ranks set them.
  static constexpr std::uint64_t has_kernels = 1;
  static constexpr std::uint64_t has_peer_access = 2;

  DeviceSetup(const DeviceStart& start, DeviceConnectivity fabric)
      : start_{start},
        context_{start.context},
        agreement_{start.membership.agreement},
        fabric_{std::move(fabric)} {}

  /// Returns true for the same machine even if CCL_HOSTID says that the hosts differ.
  [[nodiscard]] bool is_on_this_machine(const Peer& other) const {
    return other.host_name == context_.self().host_name;
  }

  /// The peer must be on this node.
  [[nodiscard]] bool is_within_p2p_level(int peer) const {
    return start_.routing.path_between(context_.rank(), peer) <=
           context_.config().p2p_level.value_or(PathType::sys);
  }

  void classify_peers() {
    for (int peer = 0; peer < context_.size(); ++peer) {
      if (peer == context_.rank()) continue;
      const Peer& other = context_.peer(peer);
      if (device_obstacle(context_, peer).empty() && is_within_p2p_level(peer))
        candidates_.push_back(peer);
      fabric_.one_process = fabric_.one_process && other.process == context_.self().process;
      if (is_on_this_machine(other) && other.pci_bus_id == context_.self().pci_bus_id)
        ++ranks_on_gpu_;
    }
    fabric_.one_gpu = ranks_on_gpu_ == context_.size();
    fabric_.shares_gpu = ranks_on_gpu_ > 1;
    // A split or a shrink sees only some of the job's ranks, and the others may use the other GPUs.
    const bool is_whole_job = start_.membership.control.attribution().name() == Origin::first_name;
    if (fabric_.shares_gpu && is_whole_job) warn_of_idle_gpu();
  }

  void warn_of_idle_gpu() const {
    const Membership& membership = start_.membership;
    int devices = 0;
    if (!membership.log.enabled(LogLevel::warn) || cudaGetDeviceCount(&devices) != cudaSuccess)
      return;
    for (int device = 0; device < devices; ++device) {
      const Result<std::string> bus_id = bus_id_of(device);
      const auto uses_it = [&](const PeerInfo& peer_info) {
        return is_on_this_machine(peer_info.peer) && peer_info.peer.pci_bus_id == *bus_id;
      };
      if (!bus_id ||
          std::any_of(membership.peer_infos.begin(), membership.peer_infos.end(), uses_it))
        continue;
      return membership.log.warn_once(
          text("ranks share device {} while none uses device {}; call "
               "cudaSetDevice(ccl::local_rank()) before making the communicator",
               fabric_.device, device));
    }
  }

  [[nodiscard]] bool may_map() const { return !is_p2p_off(context_.config()); }

  MaybeError map_arenas() {
    if (MaybeError error = load_registered_kernels()) return error;
    for (OwnedStream& stream : fabric_.side_streams) {
      Result<OwnedStream> made = create_stream();
      if (!made) return made.error();
      stream = std::move(*made);
    }
    const Result<int> channels = agree_on_channels();
    if (!channels) return channels.error();
    const ArenaLayout layout = lay_out_arena(start_, *channels, wants_turns_);
    auto memory = PeerMemoryExchange::run(context_, fabric_.driver, fabric_.device, layout.bytes,
                                          candidates_);
    if (!memory) return memory.error();
    auto resources = create_resources(start_, fabric_.driver, layout, std::move(*memory));
    if (!resources) return resources.error();
    fabric_.resources = std::move(*resources);
    return {};
  }

  /// All blocks of all ranks on a GPU must fit on it at once, and a block fills a multiprocessor.
  Result<int> agree_on_channels() {
    int processors = 0;
    const cudaError_t status =
        cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, fabric_.device);
    if (MaybeError error = cuda_failure(status, "query the GPU")) return *error;
    const int limit = QueueSizes::max_channels(start_.routing.topology, start_.link_kinds,
                                               may_map(), context_.config().max_ctas);
    const int channels = std::clamp(processors / ranks_on_gpu_, 1, limit);
    const Result<std::uint64_t> common = agreement_.agree((std::uint64_t{1} << channels) - 1);
    if (!common) return common.error();
    return std::popcount(*common);
  }

  /// A mapping can succeed and stores through it still be lost, as behind some IOMMUs.
  MaybeError test_mappings() {
    DeviceResources& own = *fabric_.resources;
    std::uint64_t reached = 0;
    for (int peer = 0; peer < context_.size(); ++peer)
      reached |= std::uint64_t{item(own.memory.blocks, peer) != nullptr} << peer;
    const Result<std::uint64_t> all =
        exchange_reachability(reached, (KernelRegistry::upload != nullptr ? has_kernels : 0) |
                                           (enable_peer_access() ? has_peer_access : 0));
    if (!all) return all.error();
    if ((*all & has_kernels) != 0) {
      if (MaybeError error = write_probes()) return error;
      if (const auto written = agreement_.agree(0); !written) return written.error();
      std::vector<Extent> probes(static_cast<std::size_t>(context_.size()));
      if (MaybeError error =
              copy_now(probes.data(), own.own(own.layout.probes), probes.size() * sizeof(Extent)))
        return error;
      for (const int peer : candidates_) {
        if (!fabric_.peers.are_mapped(context_.rank(), peer) || item(probes, peer).offset != 0)
          continue;
        reached &= ~(std::uint64_t{1} << peer);
        own.memory.map_failure =
            text("stores from the GPU of rank {} do not arrive at rank {}", peer, context_.rank());
      }
      if (const auto shared = exchange_reachability(reached, 0); !shared) return shared.error();
    }
    fabric_.all_mapped = fabric_.peers.all_mapped();
    fabric_.shared_addresses = fabric_.all_mapped && (*all & has_peer_access) != 0;
    if (!own.memory.map_failure.empty()) {
      start_.membership.log.warn_once(
          text("data between some GPUs of this host passes through host memory, since {}",
               own.memory.map_failure));
    }
    return {};
  }

  /// Exchanges the masks of reachable peers. Returns the flags that every rank has set.
  Result<std::uint64_t> exchange_reachability(std::uint64_t reached, std::uint64_t flags) {
    Agreement::PerRankBytes payloads(static_cast<std::size_t>(context_.size()));
    item(payloads, context_.rank()) = Encoder{}.value(reached).take();
    Result<std::uint64_t> all = agreement_.agree(flags, &payloads);
    std::vector<std::uint64_t> masks;
    for (const Bytes& payload : payloads) masks.push_back(Decoder{payload}.value<std::uint64_t>());
    fabric_.peers = PeerMap{std::move(masks)};
    return all;
  }

  [[nodiscard]] MaybeError write_probes() const {
    const DeviceResources& own = *fabric_.resources;
    const Extent probe{1, 0};
    const std::size_t offset =
        own.layout.probes + static_cast<std::size_t>(context_.rank()) * sizeof probe;
    return run_now("write to the peers' GPUs", [&](Stream stream) {
      MaybeError error;
      for (const int peer : candidates_) {
        if (!error && fabric_.peers.are_mapped(context_.rank(), peer))
          error = upload_parts(own.memory.of(peer) + offset, {&probe, 1}, stream);
      }
      return error;
    });
  }

  [[nodiscard]] bool enable_peer_access() const {
    if (!fabric_.one_process || !context_.config().zero_copy.value_or(true) ||
        count_of(candidates_) + 1 < context_.size())
      return false;
    for (const int peer : candidates_) {
      const std::string& bus_id = context_.peer(peer).pci_bus_id;
      if (bus_id == context_.self().pci_bus_id) continue;
      int device = 0;
      cudaError_t status = cudaDeviceGetByPCIBusId(&device, bus_id.c_str());
      if (status == cudaSuccess) status = cudaDeviceEnablePeerAccess(device, 0);
      if (cuda_failure(status, "") && status != cudaErrorPeerAccessAlreadyEnabled) return false;
    }
    return true;
  }

  MaybeError create_queues() {
    auto proxy = detail::create_queues(start_, fabric_.driver, fabric_.device, fabric_.peers,
                                       *fabric_.resources);
    if (!proxy) return proxy.error();
    fabric_.proxy = std::move(*proxy);
    return {};
  }

  [[nodiscard]] bool has_one_rank_in_each_process() const {
    for (int rank = 0; rank < context_.size(); ++rank) {
      for (int other = 0; other < rank; ++other) {
        if (context_.peer(rank).process == context_.peer(other).process) return false;
      }
    }
    return true;
  }

  MaybeError agree_on_turns() {
    if (fabric_.one_process || !has_one_rank_in_each_process()) return {};
    const bool usable = fabric_.one_gpu && count_of(candidates_) + 1 == context_.size() &&
                        context_.config().take_turns.value_or(true) &&
                        ProcessBarrier::is_supported(fabric_.driver, fabric_.device);
    const Result<std::uint64_t> usable_on_all = agreement_.agree(usable ? 1 : 0);
    if (!usable_on_all) return usable_on_all.error();
    wants_turns_ = *usable_on_all != 0;
    return {};
  }

  /// A failure here is only a warning, since calls work without the barrier, though more slowly.
  MaybeError open_process_barrier() {
    if (!wants_turns_ || !fabric_.all_mapped) return {};
    const Result<Descriptor> slots = ProcessBarrier::share_slots(context_);
    if (!slots) return slots.error();
    DeviceResources& own = *fabric_.resources;
    const Result<ProcessBarrier> opened =
        ProcessBarrier::open(*slots, own.device_comm, own.memory.of(0) + own.layout.counter);
    if (!opened) {
      start_.membership.log.warn_once(
          text("processes that share the GPU will wait out each other's time slices, since they {}",
               opened.error().what()));
    }
    const Result<std::uint64_t> open_on_all = agreement_.agree(opened ? 1 : 0);
    if (!open_on_all) return open_on_all.error();
    if (*open_on_all != 0) own.process_barrier = *opened;
    return {};
  }

  const DeviceStart& start_;
  TransportContext& context_;
  Agreement& agreement_;
  DeviceConnectivity fabric_;
  /// The peers whose memory may turn out to be mappable.
  std::vector<int> candidates_;
  int ranks_on_gpu_ = 1;
  bool wants_turns_ = false;
};

}  // namespace ccl::inline v1::detail
