#pragma once

#include <cstdint>
#include <span>

#include "cuda_handles.cuh"
#include "pattern.hpp"

namespace bench {

inline constexpr unsigned data_blocks = 256;
inline constexpr unsigned data_threads = 256;

template <class T>
__global__ void fill_kernel(T* elements, std::size_t count, Pattern::Input input) {
  for (std::size_t i = blockIdx.x * data_threads + threadIdx.x; i < count;
       i += data_blocks * data_threads) {
    elements[i] = input.at<T>(i);
  }
}

template <class T, class Expected>
__global__ void count_wrong_kernel(const T* elements, std::size_t count, Expected expected,
                                   unsigned long long* total) {
  unsigned long long wrong = 0;
  for (std::size_t i = blockIdx.x * data_threads + threadIdx.x; i < count;
       i += data_blocks * data_threads) {
    if (!expected.accepts(to_double(elements[i]), i)) ++wrong;
  }
  if (wrong > 0) atomicAdd(total, wrong);
}

/// Writes and checks a pattern in device memory. Each member returns with the stream idle. A
/// kernel's first launch loads it, which waits for the whole GPU, so put host barriers between
/// these calls and any rank's collectives.
class DeviceData {
 public:
  explicit DeviceData(cudaStream_t stream) : stream_{stream} {}

  template <class T>
  void fill(std::span<T> elements, const Pattern::Input& input) const {
    fill_kernel<<<data_blocks, data_threads, 0, stream_>>>(elements.data(), elements.size(), input);
    check(cudaGetLastError(), "launching fill_kernel");
    synchronize(stream_);
  }

  void poison(std::span<std::byte> bytes) const {
    check(cudaMemsetAsync(bytes.data(), poison_byte, bytes.size(), stream_), "cudaMemsetAsync");
    synchronize(stream_);
  }

  template <class T, class Expected>
  [[nodiscard]] std::uint64_t count_wrong(std::span<T> elements, const Expected& expected) const {
    unsigned long long wrong = 0;
    check(cudaMemsetAsync(total_.get(), 0, sizeof wrong, stream_), "cudaMemsetAsync");
    count_wrong_kernel<T, Expected><<<data_blocks, data_threads, 0, stream_>>>(
        elements.data(), elements.size(), expected, total_.get());
    check(cudaGetLastError(), "launching count_wrong_kernel");
    check(cudaMemcpyAsync(&wrong, total_.get(), sizeof wrong, cudaMemcpyDeviceToHost, stream_),
          "cudaMemcpyAsync");
    synchronize(stream_);
    return wrong;
  }

 private:
  cudaStream_t stream_;
  DeviceMemory<unsigned long long> total_ = allocate_on_device<unsigned long long>(1);
};

}  // namespace bench
