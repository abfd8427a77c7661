#pragma once

#include <memory>
#include <mutex>
#include <type_traits>
#include <vector>

#include "../os/mapping.hpp"
#include "driver.hpp"

namespace ccl::inline v1::detail {

/// Small objects in host memory that kernels reach at the same address. They are allocated many at
/// a time and never freed: cudaFreeHost waits for every kernel in the process while it keeps other
/// threads from launching theirs, and the kernels may be waiting for just those.
template <class T>
  requires std::is_trivially_destructible_v<T>
class PinnedPool {
  struct Spare {
    T* object;
    unsigned long long allocation;
  };

  struct GiveBack {
    unsigned long long allocation;

    void operator()(T* object) const {
      const std::lock_guard lock{shelf().mutex};
      shelf().spares.push_back({object, allocation});
    }
  };

 public:
  using Loan = std::unique_ptr<T, GiveBack>;

  static Result<Loan> take(const CudaDriver& driver) {
    const std::lock_guard lock{shelf().mutex};
    std::vector<Spare>& spares = shelf().spares;
    // cudaDeviceReset unpins or frees the memory.
    while (!spares.empty() &&
           allocation_of(driver, spares.back().object) != spares.back().allocation) {
      spares.pop_back();
    }
    if (spares.empty()) {
      const Result<void*> pinned = allocate(driver);
      if (!pinned) return pinned.error();
      void* const memory = *pinned;
      const unsigned long long allocation = allocation_of(driver, memory);
      for (std::size_t i = 0; i < batch; ++i)
        spares.push_back({static_cast<T*>(memory) + i, allocation});
    }
    const Spare spare = spares.back();
    spares.pop_back();
    return Loan{new (spare.object) T{}, GiveBack{spare.allocation}};
  }

 private:
  static constexpr std::size_t batch = 256;

  struct Shelf {
    std::mutex mutex;
    std::vector<Spare> spares;
    std::vector<Mapping> pages;
  };

  /// Pages of the library's own stay readable when CUDA shuts down, as it does at exit under a
  /// control thread that still runs. Not every system can register them.
  static Result<void*> allocate(const CudaDriver& driver) {
    constexpr std::size_t bytes = batch * sizeof(T);
    if (Result<Mapping> pages = Mapping::anonymous(bytes)) {
      void* const memory = pages->data();
      void* on_device = nullptr;
      const cudaError_t status =
          cudaHostRegister(memory, bytes, cudaHostRegisterMapped | cudaHostRegisterPortable);
      if (!cuda_failure(status, "")) {
        shelf().pages.push_back(std::move(*pages));
        if (!cuda_failure(cudaHostGetDevicePointer(&on_device, memory, 0), "") &&
            on_device == memory && allocation_of(driver, memory) != 0) {
          return memory;
        }
      }
    }
    void* memory = nullptr;
    const cudaError_t status =
        cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable);
    if (MaybeError error = cuda_failure(status, "allocate pinned memory")) return *error;
    return memory;
  }

  /// Never destroyed, since a communicator may outlive any static.
  static Shelf& shelf() {
    static Shelf& only = *new Shelf;
    return only;
  }

  /// Unique among all allocations that the process ever makes; 0 for none.
  static unsigned long long allocation_of(const CudaDriver& driver, void* memory) {
    CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_BUFFER_ID;
    unsigned long long id = 0;
    void* value = &id;
    driver.pointer_attributes(1, &attribute, &value, reinterpret_cast<CUdeviceptr>(memory));
    return id;
  }
};

}  // namespace ccl::inline v1::detail
