#pragma once

#include <memory>
#include <string>
#include <utility>

#include "../cuda/pinned.hpp"
#include "../os/thread.hpp"
#include "arena.hpp"
#include "kernel_registry.hpp"
#include "stream_order.hpp"

namespace ccl::inline v1::detail {

/// All that a rank's kernels point to, besides the user's buffers.
struct DeviceResources {
  CudaDriver driver;
  int device;
  ArenaLayout layout;
  PeerMemory memory;
  PinnedPool<Bulletin>::Loan bulletin;
  Station station;

  [[nodiscard]] std::byte* own(std::size_t offset) const {
    return memory.of(station.rank) + offset;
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

 private:
  struct Estate {
    std::shared_ptr<DeviceResources> resources;

    /// CUDA forbids calls to itself from the thread on which it drops a graph's objects.
    ~Estate() {
      if (!resources) return;
      auto thread = Thread::start(
          "ccl-release", [last = std::move(resources)] { (void)cudaSetDevice(last->device); });
      if (thread) thread->detach();
    }
  };
  using Share = std::shared_ptr<Estate>;

  Share estate_ = std::make_shared<Estate>();
  unsigned long long last_capture_ = 0;
};

}  // namespace ccl::inline v1::detail
