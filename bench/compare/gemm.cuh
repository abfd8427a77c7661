#pragma once

#include <cuda_bf16.h>

#include <memory>
#include <span>
#include <string>

#include "../common/device_data.cuh"
#include "loaded_library.hpp"

namespace bench {

/// A product of two large bfloat16 matrices by cuBLAS, on a stream of its own. It stands for the
/// computation that a training step overlaps with its collectives.
class Gemm {
 public:
  Gemm() {
    // Zeros would draw less power, and so run faster than real data.
    DeviceData{stream_.get()}.fill(std::span{matrices_.get(), 2 * elements},
                                   {Pattern{.digits = 8}, 0});
    void* handle = nullptr;
    invoke(create_, &handle);
    handle_ = {handle, destroy_.function};
    invoke(set_stream_, handle, stream_.get());
    multiply();
    synchronize(stream_.get());
  }

  /// Calls `enqueue`, and runs a product beside what it put on `stream`. Later work on `stream`
  /// waits for both.
  template <class Enqueue>
  void beside(cudaStream_t stream, const Enqueue& enqueue) const {
    order(stream, stream_.get());
    enqueue();
    multiply();
    order(stream_.get(), stream);
  }

 private:
  static constexpr int side = 8192;
  static constexpr std::size_t elements = std::size_t{side} * side;

  void order(cudaStream_t first, cudaStream_t second) const {
    check(cudaEventRecord(event_.get(), first), "cudaEventRecord");
    check(cudaStreamWaitEvent(second, event_.get()), "cudaStreamWaitEvent");
  }

  void multiply() const {
    constexpr int transposed = 1;
    constexpr int compute_in_float = 68;
    constexpr int default_algorithm = -1;
    const float one = 1;
    const float zero = 0;
    __nv_bfloat16* a = matrices_.get();
    invoke(gemm_, handle_.get(), transposed, 0, side, side, side, &one, a, CUDA_R_16BF, side,
           a + elements, CUDA_R_16BF, side, &zero, a + 2 * elements, CUDA_R_16BF, side,
           compute_in_float, default_algorithm);
  }

  template <class Signature, class... Values>
  static void invoke(const LoadedLibrary::Entry<Signature>& entry, const Values&... values) {
    if (const int status = entry(values...); status != 0)
      throw std::runtime_error{std::string{entry.name} + ": status " + std::to_string(status)};
  }

  LoadedLibrary library_{"cuBLAS", "libcublas.so." + std::to_string(CUDART_VERSION / 1000)};
  LoadedLibrary::Entry<int(void**)> create_{library_, "cublasCreate_v2"};
  LoadedLibrary::Entry<int(void*)> destroy_{library_, "cublasDestroy_v2"};
  LoadedLibrary::Entry<int(void*, cudaStream_t)> set_stream_{library_, "cublasSetStream_v2"};
  LoadedLibrary::Entry<int(void*, int, int, int, int, int, const void*, const void*, cudaDataType,
                           int, const void*, cudaDataType, int, const void*, void*, cudaDataType,
                           int, int, int)>
      gemm_{library_, "cublasGemmEx"};
  Stream stream_ = make_stream();
  Event event_ = make_event();
  /// The two factors, and then the product.
  DeviceMemory<__nv_bfloat16> matrices_ = allocate_on_device<__nv_bfloat16>(3 * elements);
  std::shared_ptr<void> handle_;
};

}  // namespace bench
