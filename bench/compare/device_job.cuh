#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "../common/cuda_handles.cuh"
#include "../common/thread_barrier.hpp"
#include "device_ccl.hpp"
#include "nccl.hpp"
#include "rounds.hpp"

namespace bench {

/// What all ranks share. It lies in memory that forked processes share too.
struct SharedState {
  explicit SharedState(int ranks) : barrier{ranks} {}

  ThreadBarrier barrier;
  std::array<double, DeviceOptions::max_ranks> figures{};
  /// Rank 0 writes these before a barrier.
  ccl::UniqueId ccl_id;
  Nccl::Id nccl_id{};
};

/// What the ranks of one process share. Rank r has GPU r modulo their number.
class DeviceJob {
 public:
  /// The process holds `only_rank`, or else every rank.
  DeviceJob(const DeviceOptions& chosen, SharedState& shared, std::optional<int> only_rank)
      : options{chosen}, shared_{shared} {
    const int max_on_a_gpu = ranks_on_gpu_of(0);
    // When data goes through host memory, each library does best with its own default.
    const bool by_host = options.nodes > 1 || std::getenv("NCCL_P2P_DISABLE") != nullptr;
    // The blocks of all ranks on a GPU must be resident at once.
    if (!max_ctas_ && max_on_a_gpu > 1 && !by_host) max_ctas_ = std::min(32, 128 / max_on_a_gpu);
    if (max_on_a_gpu > 1) print_fact("shared_gpu", "yes");
    if (max_on_a_gpu > 1 && only_rank) require_mps();
    if (max_ctas_)
      print_fact("blocks_" + std::to_string(options.ranks), std::to_string(*max_ctas_));
    if (!nccl_name().empty()) load_nccl(max_on_a_gpu > 1, only_rank);
  }

  [[nodiscard]] int gpu_of(int rank) const { return rank % gpus_; }

  [[nodiscard]] int ranks_on_gpu_of(int rank) const {
    return (options.ranks - gpu_of(rank) + gpus_ - 1) / gpus_;
  }

  [[nodiscard]] const Nccl& nccl_of(int rank) const { return nccl_.at(node_of(rank)); }

  /// Returns the name under which NCCL takes part, which is empty if it does not.
  [[nodiscard]] std::string_view nccl_name() const {
    for (const std::string_view name : {"windows", "pinned", "nccl"}) {
      if (options.plan.has(name)) return name;
    }
    return {};
  }

  // Every rank calls each of the remaining functions.

  /// Without `ctas`, processes keep ccl's default, which also fits their blocks on the GPU.
  std::unique_ptr<DeviceCcl> join_ccl(Position place, std::optional<int> ctas = {},
                                      std::optional<ccl::Algorithm> algorithm = {}) {
    if (!ctas) ctas = options.processes ? options.max_ctas : max_ctas_;
    ccl::Config config{.max_ctas = ctas, .algo = algorithm};
    if (options.nodes > 1) config.hostid = host_name(node_of(place.rank));
    if (place.rank == 0) shared_.ccl_id = ccl::UniqueId::generate();
    barrier();
    std::unique_ptr<DeviceCcl> comm = join_on_device(shared_.ccl_id, place, config);
    barrier();
    return comm;
  }

  Nccl::Handle join_nccl(Position place, std::optional<int> ctas = {}) {
    if (options.plan.has("pinned")) ctas = 1;
    const int most = ctas.value_or(max_ctas_.value_or(Nccl::unset));
    // The kernels for windows are faster where they may choose fewer blocks.
    const int least = options.plan.has("windows") ? Nccl::unset : most;
    const Nccl& nccl = nccl_of(place.rank);
    if (place.rank == 0) shared_.nccl_id = nccl.make_id();
    barrier();
    Nccl::Handle comm = nccl.join(shared_.nccl_id, place.rank, place.ranks, least, most);
    barrier();
    return comm;
  }

  void barrier() { shared_.barrier.arrive_and_wait(); }

  double largest(int rank, double own) {
    shared_.figures.at(static_cast<std::size_t>(rank)) = own;
    barrier();
    const double slowest =
        std::ranges::max(std::span{shared_.figures}.first(static_cast<std::size_t>(options.ranks)));
    barrier();
    return slowest;
  }

  const DeviceOptions& options;
  Watchdog watchdog{options.plan.timeout};

 private:
  static std::string host_name(int node) { return "node" + std::to_string(node); }

  [[nodiscard]] int node_of(int rank) const { return rank * options.nodes / options.ranks; }

  /// Without MPS the GPU runs one process at a time, and ccl has other kernels for that.
  static void require_mps() {
    int enabled = 0;
    check(cudaDeviceGetAttribute(&enabled, cudaDevAttrMpsEnabled, 0), "cudaDeviceGetAttribute");
    if (enabled == 0) throw std::runtime_error{"processes that share a GPU need MPS"};
  }

  /// A variable that the user has set stays as it is.
  void load_nccl(bool shared_gpu, std::optional<int> only_rank) {
    ::setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    ::setenv("NCCL_IB_DISABLE", "1", 0);
    ::setenv("NCCL_RAS_ENABLE", "0", 0);
    if (shared_gpu) {
      ::setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
      ::setenv("NCCL_NVLS_ENABLE", "0", 0);
    }
    if (only_rank || options.nodes == 1) {
      const int node = node_of(only_rank.value_or(0));
      if (options.nodes > 1) ::setenv("NCCL_HOSTID", host_name(node).c_str(), 1);
      nccl_.emplace(node, options.nccl_path);
    } else {
      for (int node = 0; node < options.nodes; ++node)
        nccl_.emplace(node, Nccl::as_host(options.nccl_path, host_name(node)));
    }
    print_fact(nccl_name(), nccl_.begin()->second.version());
  }

  SharedState& shared_;
  int gpus_ = start_cuda();
  std::optional<int> max_ctas_ = options.max_ctas;
  /// Each node has its own copy of NCCL.
  std::map<int, Nccl> nccl_;
};

}  // namespace bench
