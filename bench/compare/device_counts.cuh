#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "../common/cuda_handles.cuh"
#include "nccl.hpp"

namespace bench {

/// The counts of an all_to_all_v, which start on the device as a router's do.
class DeviceCounts {
 public:
  explicit DeviceCounts(int ranks) : ranks_{static_cast<std::size_t>(ranks)} {
    void* pinned = nullptr;
    check(cudaMallocHost(&pinned, bytes()), "cudaMallocHost");
    on_host_.reset(static_cast<std::size_t*>(pinned));
  }

  [[nodiscard]] std::span<std::size_t> sent() const { return {on_device_.get(), ranks_}; }
  [[nodiscard]] std::span<std::size_t> received() const {
    return {on_device_.get() + ranks_, ranks_};
  }

  void set(const std::vector<std::size_t>& counts, cudaStream_t stream) const {
    check(cudaMemcpyAsync(sent().data(), counts.data(), sent().size_bytes(), cudaMemcpyDefault,
                          stream),
          "cudaMemcpyAsync");
    synchronize(stream);
  }

  /// NCCL needs the counts on the host. So the ranks exchange them, wait for them, and then send.
  void exchange_by_nccl(const Nccl& nccl, const Nccl::Handle& comm, Call call,
                        cudaStream_t stream) const {
    nccl.enqueue(comm,
                 {Kind::all_to_all,
                  std::as_writable_bytes(sent()),
                  std::as_writable_bytes(received()),
                  {},
                  call.place},
                 false, stream);
    check(cudaMemcpyAsync(on_host_.get(), on_device_.get(), bytes(), cudaMemcpyDefault, stream),
          "cudaMemcpyAsync");
    synchronize(stream);
    call.counts = {on_host_.get(), 2 * ranks_};
    nccl.enqueue(comm, call, false, stream);
  }

 private:
  [[nodiscard]] std::size_t bytes() const { return 2 * ranks_ * sizeof(std::size_t); }

  std::size_t ranks_;
  DeviceMemory<std::size_t> on_device_ = allocate_on_device<std::size_t>(2 * ranks_);
  Owned<std::size_t*, cudaFreeHost> on_host_;
};

}  // namespace bench
