#pragma once

#include <list>
#include <mutex>

#include "../os/mapping.hpp"
#include "driver.hpp"

namespace ccl::inline v1::detail {

/// Frees memory of the runtime API. That waits for all kernels of the GPU, and meanwhile blocks the
/// launches of other threads, which those kernels may be waiting for. So memory is only listed when
/// its owner ends, and freed at a moment when none of ccl's kernels runs in this process.
class DeferredFree {
 public:
  using Free = cudaError_t (*)(void*);

  /// Returns the owner of `memory`. If it is part of `pages`, they are unmapped afterwards.
  static std::shared_ptr<void> own(const CudaDriver& driver, int device, void* memory, Free free,
                                   Mapping pages = {}) {
    auto entry = std::make_shared<List>();
    entry->push_back({device, memory, driver.buffer_id_of(memory), free, std::move(pages)});
    return {memory, [entry](void* /*memory*/) {
              const std::lock_guard lock{state().mutex};
              state().pending.splice(state().pending.end(), *entry);
            }};
  }

  static bool is_pending() {
    const std::lock_guard lock{state().mutex};
    return !state().pending.empty();
  }

  static void free_all(const CudaDriver& driver) {
    List taken;
    {
      const std::lock_guard lock{state().mutex};
      taken.swap(state().pending);
    }
    for (const Entry& entry : taken) {
      const DeviceScope scope{entry.device};
      // After cudaDeviceReset, the address may belong to another allocation.
      if (driver.buffer_id_of(entry.memory) == entry.buffer_id)
        (void)cuda_failure(entry.free(entry.memory), "");
    }
  }

 private:
  struct Entry {
    int device;
    void* memory;
    unsigned long long buffer_id;
    Free free;
    Mapping pages;
  };
  using List = std::list<Entry>;

  struct State {
    std::mutex mutex;
    List pending;
  };

  /// The state is never destroyed, since a communicator may outlive any static.
  static State& state() {
    static State& instance = *new State;
    return instance;
  }
};

}  // namespace ccl::inline v1::detail
