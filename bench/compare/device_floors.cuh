#pragma once

#include <cstddef>

#include "../common/cuda_handles.cuh"
#include "../perf/calls.hpp"

// The two lower bounds on the time of a collective: a kernel that does nothing, and one that only
// copies.
namespace bench {

inline constexpr unsigned copy_threads = 256;

template <class = void>
__global__ void empty_kernel() {}

template <class T>
__global__ void copy_kernel(const T* in, T* out, std::size_t count) {
  const std::size_t i = std::size_t{blockIdx.x} * copy_threads + threadIdx.x;
  if (i < count) out[i] = in[i];
}

inline void enqueue_nothing(cudaStream_t stream) {
  empty_kernel<><<<1, 32, 0, stream>>>();
  check(cudaGetLastError(), "launching empty_kernel");
}

/// Both buffers are whole, aligned pieces of 16 bytes. It is a kernel, since a copy node would
/// bring other hardware queues into the graphs.
inline void enqueue_copy(RawSpan in, RawSpan out, cudaStream_t stream) {
  const std::size_t count = in.size() / sizeof(uint4);
  const auto blocks = static_cast<unsigned>(count / copy_threads + 1);
  copy_kernel<uint4><<<blocks, copy_threads, 0, stream>>>(view_as<uint4>(in).data(),
                                                          view_as<uint4>(out).data(), count);
  check(cudaGetLastError(), "launching copy_kernel");
}

}  // namespace bench
