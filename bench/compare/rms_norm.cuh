#pragma once

#include <cuda_bf16.h>

#include <cstdint>
#include <span>

#include "../common/device_data.cuh"
#include "device_ccl.hpp"
#include "plan.hpp"

namespace bench {

inline constexpr unsigned norm_vector = 8;

template <class T>
__device__ T block_sum(T value) {
  __shared__ T warps[32];
  const auto warp_sum = [](T own) {
    for (int distance = 16; distance > 0; distance /= 2) own += __shfl_xor_sync(~0U, own, distance);
    return own;
  };
  value = warp_sum(value);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? warps[threadIdx.x % 32] : 0);
}

/// The kernel that servers run after an all-reduce: a block for each row, and 16 bytes for each
/// thread. It reads the sums from `out`.
template <class T>
__global__ void __launch_bounds__(1024) add_rms_norm_kernel(T* out, T* residual, const T* weight) {
  struct alignas(16) Vector {
    __nv_bfloat162 pairs[norm_vector / 2];
  };
  const std::size_t index = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  Vector values = reinterpret_cast<const Vector*>(out)[index];
  const Vector old = reinterpret_cast<const Vector*>(residual)[index];
  const Vector factors = reinterpret_cast<const Vector*>(weight)[threadIdx.x];
  float squares = 0;
  for (unsigned i = 0; i < norm_vector / 2; ++i) {
    values.pairs[i] = __hadd2(values.pairs[i], old.pairs[i]);
    const float2 wide = __bfloat1622float2(values.pairs[i]);
    squares += wide.x * wide.x + wide.y * wide.y;
  }
  reinterpret_cast<Vector*>(residual)[index] = values;
  const float scale = rsqrtf(block_sum(squares) / (blockDim.x * norm_vector) + norm_epsilon);
  for (unsigned i = 0; i < norm_vector / 2; ++i) {
    const float2 wide = __bfloat1622float2(values.pairs[i]);
    const float2 factor = __bfloat1622float2(factors.pairs[i]);
    values.pairs[i] = __floats2bfloat162_rn(wide.x * scale * factor.x, wide.y * scale * factor.y);
  }
  reinterpret_cast<Vector*>(out)[index] = values;
}

/// Replaces each right output by 0, and each other by 1. The residual began as zeros.
template <class T>
__global__ void check_norm_kernel(T* out, const T* residual, const T* weight, unsigned length,
                                  Pattern pattern, int calls) {
  const std::size_t first = std::size_t{blockIdx.x} * length;
  double squares = 0;
  for (unsigned i = threadIdx.x; i < length; i += blockDim.x)
    squares += to_double(residual[first + i]) * to_double(residual[first + i]);
  const double scale = rsqrt(block_sum(squares) / length + norm_epsilon);
  for (unsigned i = threadIdx.x; i < length; i += blockDim.x) {
    const auto sum = static_cast<float>(pattern.reduced(first + i));
    float total = 0;
    for (int call = 0; call < calls; ++call) total = static_cast<float>(T{total + sum});
    const double normed = total * scale * to_double(weight[i]);
    const bool right = to_double(residual[first + i]) == total &&
                       fabs(to_double(out[first + i]) - normed) <= normed * 0x1.01p-8;
    out[first + i] = T{right ? 0.0F : 1.0F};
  }
}

/// The residual and the weight of `+Nnorm`, the kernel that follows NCCL's all-reduce, and the
/// check of both results.
class RmsNorm {
  using T = __nv_bfloat16;

 public:
  RmsNorm(std::size_t capacity, const DeviceData& data, cudaStream_t stream)
      : data_{data}, stream_{stream}, residual_{allocate_on_device<T>(capacity / sizeof(T))} {
    data_.fill(std::span{weight_.get(), max_row_length}, {Pattern{.digits = 8}, 0});
    // Loading it later would wait for another rank's collective.
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, add_rms_norm_kernel<T>), "loading the norm's kernel");
  }

  [[nodiscard]] NormBuffers buffers(unsigned length) const {
    return {residual_.get(), weight_.get(), length};
  }

  void enqueue(RawSpan out, unsigned length) const {
    add_rms_norm_kernel<<<rows(out, length), length / norm_vector, 0, stream_>>>(
        view_as<T>(out).data(), residual_.get(), weight_.get());
    check(cudaGetLastError(), "launching add_rms_norm_kernel");
  }

  void reset(RawSpan out) const {
    check(cudaMemsetAsync(residual_.get(), 0, out.size(), stream_), "cudaMemsetAsync");
    synchronize(stream_);
  }

  /// It overwrites the output.
  [[nodiscard]] std::uint64_t count_wrong(RawSpan out, unsigned length, const Pattern& pattern,
                                          int calls) const {
    check_norm_kernel<<<rows(out, length), data_threads, 0, stream_>>>(
        view_as<T>(out).data(), residual_.get(), weight_.get(), length, pattern, calls);
    check(cudaGetLastError(), "launching check_norm_kernel");
    return data_.count_wrong(view_as<T>(out), IsZero{});
  }

  struct IsZero {
    __device__ static bool accepts(double actual, std::size_t /*index*/) { return actual == 0; }
  };

 private:
  static unsigned rows(RawSpan out, unsigned length) {
    return static_cast<unsigned>(out.size() / sizeof(T) / length);
  }

  const DeviceData& data_;
  cudaStream_t stream_;
  DeviceMemory<T> residual_;
  DeviceMemory<T> weight_ = allocate_on_device<T>(max_row_length);
};

}  // namespace bench
