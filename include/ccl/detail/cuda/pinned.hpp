#pragma once

#include <cstring>
#include <memory>
#include <mutex>
#include <type_traits>
#include <vector>

#include "../os/mapping.hpp"
#include "../util/host_device.hpp"
#include "driver.hpp"

namespace ccl::inline v1::detail {

/// Host memory that kernels reach at the same address. It is kept for the next taker and never
/// freed: cudaFreeHost waits for every kernel in the process while it keeps other threads from
/// launching theirs, and the kernels may be waiting for just those.
class PinnedPool {
  struct Spare {
    std::byte* memory;
    std::size_t bytes;
    unsigned long long allocation;
  };

  struct GiveBack {
    Spare spare;
    void operator()(std::byte* /*memory*/) const {
      const std::lock_guard lock{shelf().mutex};
      shelf().spares.push_back(spare);
    }
  };

 public:
  using Loan = std::unique_ptr<std::byte, GiveBack>;

  /// Zeroed.
  static Result<Loan> take(const CudaDriver& driver, std::size_t wanted) {
    const std::size_t bytes = round_up(wanted, wanted < min_allocation ? 256 : min_allocation);
    const Result<Spare> spare = find_or_allocate(driver, bytes);
    if (!spare) return spare.error();
    std::memset(spare->memory, 0, bytes);
    return Loan{spare->memory, GiveBack{*spare}};
  }

  /// Pins pages that other processes share, for as long as this one lives.
  static Result<std::byte*> adopt(Mapping pages, std::size_t bytes) {
    const cudaError_t status =
        cudaHostRegister(pages.data(), bytes, cudaHostRegisterMapped | cudaHostRegisterPortable);
    if (MaybeError error = cuda_failure(status, "pin shared memory")) return *error;
    const std::lock_guard lock{shelf().mutex};
    return shelf().pages.emplace_back(std::move(pages)).data();
  }

 private:
  static constexpr std::size_t min_allocation = 64 << 10;

  static Result<Spare> find_or_allocate(const CudaDriver& driver, std::size_t bytes) {
    const std::lock_guard lock{shelf().mutex};
    std::vector<Spare>& spares = shelf().spares;
    for (std::size_t index = spares.size(); index-- > 0;) {
      const Spare spare = spares[index];
      if (spare.bytes < bytes || spare.bytes > 2 * bytes) continue;
      spares.erase(spares.begin() + static_cast<std::ptrdiff_t>(index));
      // cudaDeviceReset unpins or frees the memory.
      if (allocation_of(driver, spare.memory) == spare.allocation) return spare;
    }
    const std::size_t whole = max(bytes, min_allocation);
    const Result<void*> pinned = allocate(driver, whole);
    if (!pinned) return pinned.error();
    const Spare first{static_cast<std::byte*>(*pinned), bytes, allocation_of(driver, *pinned)};
    for (std::size_t end = 2 * bytes; end <= whole; end += bytes)
      spares.push_back({first.memory + end - bytes, bytes, first.allocation});
    return first;
  }

  struct Shelf {
    std::mutex mutex;
    std::vector<Spare> spares;
    std::vector<Mapping> pages;
  };

  /// Pages of the library's own stay readable when CUDA shuts down, as it does at exit under a
  /// control thread that still runs. Not every system can register them.
  static Result<void*> allocate(const CudaDriver& driver, std::size_t bytes) {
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
