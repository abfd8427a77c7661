#pragma once

#include "arena.hpp"
#include "host_queues.hpp"
#include "process_barrier.hpp"
#include "proxy_resources.hpp"
#include "stream_order.hpp"

namespace ccl::inline v1::detail {

/// Owns everything that a rank's kernels point to, besides the user's buffers.
struct DeviceResources {
  ArenaLayout layout;
  PeerMemory memory;
  PinnedPool::Buffer status_block_memory;
  DeviceComm device_comm;
  /// It is kept here because graphs refer to its events.
  std::shared_ptr<StreamOrder> order;
  ProxyResources proxy{};
  HostQueues host_queues{};
  /// It exists only if the ranks are processes that take turns on one GPU.
  std::optional<ProcessBarrier> process_barrier{};

  [[nodiscard]] StatusBlock& status_block() const {
    return *reinterpret_cast<StatusBlock*>(status_block_memory.get());
  }

  [[nodiscard]] std::byte* own(std::size_t offset) const {
    return memory.of(device_comm.rank) + offset;
  }
};

/// Keeps a communicator's resources alive for the graphs that outlive it and can still be replayed.
class GraphKeepAlive {
 public:
  MaybeError attach(const Capture& capture) {
    if (capture.id == 0 || std::exchange(last_capture_, capture.id) == capture.id) return {};
    auto reference = std::make_unique<Reference>(owner_);
    cudaUserObject_t object = nullptr;
    const auto drop = [](void* held) { delete static_cast<Reference*>(held); };
    cudaError_t status =
        cudaUserObjectCreate(&object, reference.get(), +drop, 1, cudaUserObjectNoDestructorSync);
    if (status == cudaSuccess) {
      [[maybe_unused]] const Reference* const owned_by_object = reference.release();
      status = cudaGraphRetainUserObject(capture.graph, object, 1, cudaGraphUserObjectMove);
      if (status != cudaSuccess) (void)cudaUserObjectRelease(object, 1);
    }
    return cuda_failure(status, "tie a communicator's memory to a graph");
  }

  [[nodiscard]] bool was_captured() const { return last_capture_ != 0; }

  /// Passes the resources to the remaining graphs when the communicator is destroyed.
  void hand_to_graphs(std::shared_ptr<DeviceResources> resources) {
    if (owner_.use_count() > 1) owner_->resources = std::move(resources);
  }

  /// Frees the resources whose last graph has been destroyed. CUDA reports that at any moment, on a
  /// thread that must not call CUDA. So they are freed when a communicator is next made or
  /// destroyed.
  static void free_released() {
    std::vector<std::shared_ptr<DeviceResources>> taken;
    const std::lock_guard lock{released().mutex};
    taken.swap(released().resources);
  }

 private:
  struct ReleasedList {
    std::mutex mutex;
    std::vector<std::shared_ptr<DeviceResources>> resources;
  };

  /// The list is never destroyed, since CUDA may drop a graph while the process exits.
  static ReleasedList& released() {
    static ReleasedList& instance = *new ReleasedList;
    return instance;
  }

  struct Owner {
    std::shared_ptr<DeviceResources> resources;

    ~Owner() {
      if (!resources) return;
      const std::lock_guard lock{released().mutex};
      released().resources.push_back(std::move(resources));
    }
  };
  using Reference = std::shared_ptr<Owner>;

  Reference owner_ = std::make_shared<Owner>();
  unsigned long long last_capture_ = 0;
};

/// Frees what earlier communicators could not free when they ended.
inline void free_unused_memory(const CudaDriver& driver) {
  GraphKeepAlive::free_released();
  if (DeferredFree::is_pending()) StreamOrder::if_all_idle([&] { DeferredFree::free_all(driver); });
}

}  // namespace ccl::inline v1::detail
