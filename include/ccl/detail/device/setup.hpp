#pragma once

#include "peer_connector.hpp"
#include "queue_setup.hpp"

namespace ccl::inline v1::detail {

/// What setup has found out about the ranks' GPUs, and what it has made.
struct DeviceConnectivity {
  CudaDriver driver;
  int device = 0;
  std::shared_ptr<DeviceResources> resources{};
  PeerMap peers{};
  /// It is null if this rank's GPU reaches all others.
  std::unique_ptr<ProxiedQueues> proxy{};
  /// One stream for a group's collectives, and one for its transfers. They are made in advance,
  /// since making a stream can wait for a running kernel, which may be waiting for the call that
  /// needs it.
  std::array<OwnedStream, 2> side_streams{};
  /// It is the same on every rank.
  PeerAccess access = PeerAccess::none;
  /// The multiprocessors of the GPU, divided by the ranks that share it.
  int processors = 1;
  bool one_process = true;
  bool one_gpu = true;
  bool shares_gpu = false;
  /// The process has more ranks on the GPU than it can have hardware queues.
  bool shares_hardware_queues = false;
  bool all_mapped = false;
  /// Every rank's kernels can use any address that another got from cudaMalloc.
  bool shared_addresses = false;
};

/// Sizes the arenas, connects the GPUs of each node, and starts a proxy for the other peers. It is
/// collective.
class DeviceSetup {
 public:
  static Result<DeviceConnectivity> run(const DeviceStart& start) {
    const RelaxedCapture relaxed;
    int device = 0;
    cudaError_t status = cudaGetDevice(&device);
    if (status == cudaSuccess) status = cudaSetDevice(device);
    if (MaybeError error = cuda_failure(status, "start CUDA")) return *error;
    Result<CudaDriver> driver = CudaDriver::load();
    if (!driver) return driver.error();
    driver->may_use_virtual_memory = start.context.config().cumem_enable.value_or(true);
    free_unused_memory(*driver);
    DeviceSetup setup{start, {*driver, device}};
    setup.classify_peers();
    for (const auto stage :
         {&DeviceSetup::agree_on_turns, &DeviceSetup::map_arenas, &DeviceSetup::connect_peers,
          &DeviceSetup::create_queues, &DeviceSetup::open_process_barrier}) {
      if (MaybeError error = (setup.*stage)()) return *error;
    }
    return std::move(setup.fabric_);
  }

 private:
  /// No GPU runs more, however small they are.
  static constexpr int max_concurrent_kernels = 128;
  static constexpr int max_hardware_queues = 32;

  DeviceSetup(const DeviceStart& start, DeviceConnectivity fabric)
      : start_{start},
        context_{start.context},
        agreement_{start.membership.agreement},
        fabric_{std::move(fabric)},
        connector_{start, fabric_.driver, fabric_.device, fabric_.peers} {}

  void classify_peers() {
    for (int peer = 0; peer < context_.size(); ++peer) {
      if (peer == context_.rank()) continue;
      const Peer& other = context_.peer(peer);
      fabric_.one_process = fabric_.one_process && other.process == context_.self().process;
      if (other.gpu_uuid != context_.self().gpu_uuid) continue;
      ++ranks_on_gpu_;
      if (other.process == context_.self().process) ++threads_on_gpu_;
    }
    fabric_.one_gpu = ranks_on_gpu_ == context_.size();
    fabric_.shares_gpu = ranks_on_gpu_ > 1;
    fabric_.shares_hardware_queues = threads_on_gpu_ > max_hardware_queues;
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
      const Result<GpuUuid> uuid = fabric_.driver.uuid_of(device);
      const auto uses_it = [&](const PeerInfo& peer_info) {
        return peer_info.peer.gpu_uuid == *uuid;
      };
      if (!uuid || std::any_of(membership.peer_infos.begin(), membership.peer_infos.end(), uses_it))
        continue;
      return membership.log.warn_once(
          text("ranks share device {} while none uses device {}; call "
               "cudaSetDevice(ccl::local_rank()) before making the communicator",
               fabric_.device, device));
    }
  }

  /// Returns false if this rank's node has other ranks, and it has peer access to none of them.
  [[nodiscard]] bool may_map() const {
    return !is_p2p_off(context_.config()) &&
           (start_.routing.local_ranks.size() == 1 || !fabric_.peers.by_device.empty());
  }

  [[nodiscard]] bool maps_all_ranks() const {
    return count_of(fabric_.peers.by_device) + 1 == context_.size();
  }

  MaybeError map_arenas() {
    if (MaybeError error = load_registered_kernels()) return error;
    for (OwnedStream& stream : fabric_.side_streams) {
      Result<OwnedStream> made = create_stream();
      if (!made) return made.error();
      stream = std::move(*made);
    }
    const Result<int> channels = agree_on_channels();
    if (!channels) return channels.error();
    const ArenaLayout layout = lay_out_arena(start_, *channels, wants_turns_, norm_blocks_);
    auto memory = connector_.map_arenas(layout.bytes);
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
    // Without MPS, other processes have the whole GPU in their turn.
    const bool has_mps = fabric_.driver.supports(fabric_.device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED);
    const int at_once = has_mps ? ranks_on_gpu_ : threads_on_gpu_;
    if (const int most = std::min(processors, max_concurrent_kernels); at_once > most) {
      return invalid_argument(
          "{} ranks share device {}, but it can run the kernels of only {} at once", at_once,
          fabric_.device, most);
    }
    const int limit = QueueSizes::max_channels(start_.routing.topology, start_.link_kinds,
                                               may_map(), context_.config().max_ctas);
    fabric_.processors = std::max(processors / ranks_on_gpu_, 1);
    const int channels = std::min(fabric_.processors, limit);
    constexpr std::uint64_t fuses = std::uint64_t{1} << 63;
    const Result<std::uint64_t> common =
        agreement_.agree(((std::uint64_t{1} << channels) - 1) | (may_fuse_norm() ? fuses : 0));
    if (!common) return common.error();
    if (MaybeError error = (*common & fuses) != 0 ? agree_on_norm_blocks() : MaybeError{})
      return *error;
    return std::popcount(*common & ~fuses);
  }

  /// Only a program that calls all_reduce_rms_norm pays for its inboxes. They are made now, so that
  /// the first call neither allocates nor waits for the other ranks' hosts.
  [[nodiscard]] bool may_fuse_norm() const {
    return KernelRegistry::has_norm() && context_.size() > 1 && context_.size() <= max_norm_ranks &&
           maps_all_ranks() && may_map() && !wants_turns_;
  }

  /// The norm's own work on the rows wants more blocks than the links do.
  MaybeError agree_on_norm_blocks() {
    const int most =
        std::min(context_.config().max_ctas.value_or(max_norm_blocks), max_norm_blocks);
    const Result<std::uint64_t> common =
        agreement_.agree(~std::uint64_t{0} >> (64 - std::min(fabric_.processors, most)));
    if (!common) return common.error();
    norm_blocks_ = std::popcount(*common);
    return {};
  }

  MaybeError connect_peers() {
    if (MaybeError error = connector_.connect(*fabric_.resources)) return error;
    constexpr std::uint64_t shares_addresses = std::uint64_t{1} << 63;
    const Routing& routing = start_.routing;
    const Result<std::uint64_t> all =
        agreement_.agree(fabric_.peers.allowed_access(routing.plan, routing.local_ranks) |
                         (enable_peer_access() ? shares_addresses : 0));
    if (!all) return all.error();
    fabric_.access = PeerMap::common_access(*all);
    fabric_.all_mapped = fabric_.access == PeerAccess::all_pairs && routing.topology.nodes == 1;
    fabric_.shared_addresses = (*all & shares_addresses) != 0;
    return {};
  }

  /// Returns whether this rank's kernels can use all other ranks' memory from cudaMalloc.
  [[nodiscard]] bool enable_peer_access() const {
    if (!fabric_.one_process || !context_.config().zero_copy.value_or(true) || !maps_all_ranks())
      return false;
    for (const int peer : fabric_.peers.by_device) {
      const int device = item(fabric_.resources->memory.blocks, peer)->device();
      if (device != fabric_.device && enable_peer_access_to(device)) return false;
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
    if (fabric_.one_process || !fabric_.one_gpu || !has_one_rank_in_each_process()) return {};
    const bool usable = maps_all_ranks() && context_.config().take_turns.value_or(true) &&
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
        ProcessBarrier::open(fabric_.driver, fabric_.device, *slots, own.device_comm,
                             own.memory.of(0) + own.layout.counter);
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
  PeerConnector connector_;
  int ranks_on_gpu_ = 1;
  /// Those of them that are in this process.
  int threads_on_gpu_ = 1;
  bool wants_turns_ = false;
  int norm_blocks_ = 0;
};

}  // namespace ccl::inline v1::detail
