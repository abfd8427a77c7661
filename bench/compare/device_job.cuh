#pragma once

#include <algorithm>
#include <ccl/cuda.cuh>
#include <cstdlib>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "../common/cuda_handles.cuh"
#include "../common/thread_barrier.hpp"
#include "nccl.hpp"
#include "rounds.hpp"

namespace bench {

using DeviceCommunicator = ccl::Communicator<ccl::CudaStack>;

/// What the ranks' threads share. Rank r has GPU r modulo their number.
class DeviceCall {
 public:
  explicit DeviceCall(const DeviceOptions& chosen) : options{chosen} {
    // The blocks of all ranks on a GPU must be resident at once.
    const int max_on_a_gpu = ranks_on_gpu_of(0);
    // When data goes through host memory, each library does best with its own default.
    const bool by_proxy = options.nodes > 1 || std::getenv("NCCL_P2P_DISABLE") != nullptr;
    if (!max_ctas_ && max_on_a_gpu > 1 && !by_proxy) max_ctas_ = std::min(32, 128 / max_on_a_gpu);
    if (max_on_a_gpu > 1) print_fact("shared_gpu", "yes");
    if (max_ctas_)
      print_fact("blocks_" + std::to_string(options.ranks), std::to_string(*max_ctas_));
    if (options.plan.has("nccl") || options.plan.has("windows")) load_nccl(max_on_a_gpu > 1);
  }

  [[nodiscard]] int gpu_of(int rank) const { return rank % gpus_; }

  [[nodiscard]] int ranks_on_gpu_of(int rank) const {
    return (options.ranks - gpu_of(rank) + gpus_ - 1) / gpus_;
  }

  [[nodiscard]] ccl::Config config_of(int rank, std::optional<ccl::Algorithm> algorithm) const {
    ccl::Config config{.max_ctas = max_ctas_, .algo = algorithm};
    if (options.nodes > 1) config.hostid = host_name(node_of(rank));
    return config;
  }

  [[nodiscard]] const Nccl& nccl_of(int rank) const {
    return nccl_.at(static_cast<std::size_t>(node_of(rank)));
  }

  /// Every rank calls these two.
  void barrier() { barrier_.arrive_and_wait(); }

  double largest(int rank, double own) {
    figures_[static_cast<std::size_t>(rank)] = own;
    barrier();
    const double slowest = std::ranges::max(figures_);
    barrier();
    return slowest;
  }

  const DeviceOptions& options;
  Watchdog watchdog{options.plan.timeout};
  /// Rank 0 writes these before a barrier.
  ccl::UniqueId ccl_id;
  Nccl::Id nccl_id{};
  /// The first is for ccl's own choice, and the rest are for the forced algorithms.
  std::vector<std::vector<ccl::InProcessBootstrap>> bootstraps;

 private:
  static std::string host_name(int node) { return "node" + std::to_string(node); }

  [[nodiscard]] int node_of(int rank) const { return rank * options.nodes / options.ranks; }

  /// A variable that the user has set stays as it is.
  void load_nccl(bool shared_gpu) {
    const bool windows = options.plan.has("windows");
    ::setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    ::setenv("NCCL_IB_DISABLE", "1", 0);
    ::setenv("NCCL_RAS_ENABLE", "0", 0);
    if (shared_gpu) {
      ::setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
      ::setenv("NCCL_NVLS_ENABLE", "0", 0);
    }
    if (max_ctas_) {
      // The kernels for windows are faster where they may choose fewer blocks.
      if (!windows) ::setenv("NCCL_MIN_CTAS", std::to_string(*max_ctas_).c_str(), 0);
      ::setenv("NCCL_MAX_CTAS", std::to_string(*max_ctas_).c_str(), 0);
    }
    for (int node = 0; node < options.nodes; ++node) {
      nccl_.push_back(options.nodes == 1 ? Nccl{options.nccl_path}
                                         : Nccl::as_host(options.nccl_path, host_name(node)));
    }
    print_fact(windows ? "windows" : "nccl", nccl_.front().version());
  }

  int gpus_ = start_cuda();
  std::optional<int> max_ctas_ = options.max_ctas;
  ThreadBarrier barrier_{options.ranks};
  std::vector<double> figures_ = std::vector<double>(static_cast<std::size_t>(options.ranks));
  /// Each node has its own copy of NCCL.
  std::deque<Nccl> nccl_;
};

}  // namespace bench
