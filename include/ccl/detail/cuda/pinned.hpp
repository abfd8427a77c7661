#pragma once

#include <memory>
#include <mutex>
#include <type_traits>
#include <vector>

#include "driver.hpp"

namespace ccl::inline v1::detail {

/// Small objects in host memory that kernels reach at the same address. They are reused and never
/// freed: cudaFreeHost waits for every kernel in the process while it keeps other threads from
/// launching theirs, and the kernels may be waiting for just those.
template <class T>
  requires std::is_trivially_destructible_v<T>
class PinnedPool {
  struct GiveBack {
    void operator()(T* object) const {
      const std::lock_guard lock{shelf().mutex};
      shelf().spare.push_back(object);
    }
  };

 public:
  using Loan = std::unique_ptr<T, GiveBack>;

  static Result<Loan> take(const CudaDriver& driver) {
    void* memory = take_spare(driver);
    if (memory == nullptr) {
      const cudaError_t status =
          cudaHostAlloc(&memory, sizeof(T), cudaHostAllocMapped | cudaHostAllocPortable);
      if (MaybeError error = cuda_failure(status, "allocate pinned memory")) return *error;
      const std::lock_guard lock{shelf().mutex};
      shelf().identities.emplace_back(memory, identity(driver, memory));
    }
    return Loan{new (memory) T{}};
  }

 private:
  struct Shelf {
    std::mutex mutex;
    std::vector<void*> spare;
    std::vector<std::pair<void*, unsigned long long>> identities;
  };

  /// Never destroyed, since a communicator may outlive any static.
  static Shelf& shelf() {
    static Shelf& only = *new Shelf;
    return only;
  }

  /// Unique among all allocations of the process; 0 for none.
  static unsigned long long identity(const CudaDriver& driver, void* memory) {
    CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_BUFFER_ID;
    unsigned long long id = 0;
    void* value = &id;
    driver.pointer_attributes(1, &attribute, &value, reinterpret_cast<CUdeviceptr>(memory));
    return id;
  }

  /// cudaDeviceReset frees the memory, and its address may since have been given to the user.
  static void* take_spare(const CudaDriver& driver) {
    const std::lock_guard lock{shelf().mutex};
    while (!shelf().spare.empty()) {
      void* const memory = shelf().spare.back();
      shelf().spare.pop_back();
      const std::pair now{memory, identity(driver, memory)};
      for (const auto& known : shelf().identities) {
        if (known == now && now.second != 0) return memory;
      }
    }
    return nullptr;
  }
};

}  // namespace ccl::inline v1::detail
