#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "../cuda/pinned.hpp"
#include "../transport/p2p/peer_memory.hpp"
#include "arena.hpp"
#include "kernel_launch.hpp"
#include "process_barrier.hpp"
#include "proxy_resources.hpp"
#include "stream_order.hpp"

namespace ccl::inline v1::detail {

/// All that a rank's kernels point to, besides the user's buffers.
struct DeviceResources {
  CudaDriver driver;
  int device;
  ArenaLayout layout;
  PeerMemory memory;
  PinnedPool::Loan status_block_memory;
  DeviceComm device_comm;
  /// Graphs refer to its events.
  std::shared_ptr<StreamOrder> order;
  ProxyResources proxy{};
  /// Only where the ranks are processes that take turns on one GPU.
  std::optional<ProcessBarrier> process_barrier{};

  [[nodiscard]] StatusBlock& status_block() const {
    return *reinterpret_cast<StatusBlock*>(status_block_memory.get());
  }

  [[nodiscard]] std::byte* own(std::size_t offset) const {
    return memory.of(device_comm.rank) + offset;
  }
};

/// Keeps the resources for graphs that outlive their communicator, which can still be replayed.
class GraphHold {
 public:
  MaybeError attach(const Capture& capture) {
    if (capture.id == 0 || std::exchange(last_capture_, capture.id) == capture.id) return {};
    auto share = std::make_unique<Share>(estate_);
    cudaUserObject_t object = nullptr;
    const auto drop = [](void* held) { delete static_cast<Share*>(held); };
    cudaError_t status =
        cudaUserObjectCreate(&object, share.get(), +drop, 1, cudaUserObjectNoDestructorSync);
    if (status == cudaSuccess) {
      [[maybe_unused]] const Share* const owned_by_object = share.release();
      status = cudaGraphRetainUserObject(capture.graph, object, 1, cudaGraphUserObjectMove);
      if (status != cudaSuccess) (void)cudaUserObjectRelease(object, 1);
    }
    return cuda_failure(status, "tie a communicator's memory to a graph");
  }

  [[nodiscard]] bool was_captured() const { return last_capture_ != 0; }

  /// When the communicator goes.
  void bequeath(std::shared_ptr<DeviceResources> resources) {
    if (estate_.use_count() > 1) estate_->resources = std::move(resources);
  }

  /// Frees what the last graph has let go of. That happens at any moment, on a thread that must not
  /// call CUDA, so it waits until a communicator is made or destroyed.
  static void free_unclaimed() {
    std::vector<std::shared_ptr<DeviceResources>> taken;
    const std::lock_guard lock{unclaimed().mutex};
    taken.swap(unclaimed().resources);
  }

 private:
  struct Unclaimed {
    std::mutex mutex;
    std::vector<std::shared_ptr<DeviceResources>> resources;
  };

  /// Never destroyed, since CUDA may drop a graph while the process exits.
  static Unclaimed& unclaimed() {
    static Unclaimed& only = *new Unclaimed;
    return only;
  }

  struct Estate {
    std::shared_ptr<DeviceResources> resources;

    ~Estate() {
      if (!resources) return;
      const std::lock_guard lock{unclaimed().mutex};
      unclaimed().resources.push_back(std::move(resources));
    }
  };
  using Share = std::shared_ptr<Estate>;

  Share estate_ = std::make_shared<Estate>();
  unsigned long long last_capture_ = 0;
};

}  // namespace ccl::inline v1::detail
