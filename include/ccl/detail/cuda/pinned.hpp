#pragma once

#include <cstring>
#include <mutex>
#include <vector>

#include "../os/mapping.hpp"
#include "../util/host_device.hpp"
#include "driver.hpp"

namespace ccl::inline v1::detail {

/// Allocates host memory that kernels reach at the same address. The memory is reused and never
/// freed: cudaFreeHost waits for every kernel in the process and meanwhile blocks other threads'
/// launches, which those kernels may be waiting for.
class PinnedPool {
  struct Block {
    std::byte* memory;
    std::size_t bytes;
    unsigned long long buffer_id;
  };

  struct ReturnToPool {
    Block block;
    void operator()(std::byte* /*memory*/) const {
      const std::lock_guard lock{state().mutex};
      state().free_blocks.push_back(block);
    }
  };

 public:
  using Buffer = std::unique_ptr<std::byte, ReturnToPool>;

  /// Returns zeroed memory.
  static Result<Buffer> acquire(const CudaDriver& driver, std::size_t wanted) {
    const std::size_t bytes = round_up(wanted, wanted < min_allocation ? 256 : min_allocation);
    const Result<Block> block = find_or_allocate(driver, bytes);
    if (!block) return block.error();
    std::memset(block->memory, 0, bytes);
    return Buffer{block->memory, ReturnToPool{*block}};
  }

 private:
  static constexpr std::size_t min_allocation = 64 << 10;

  static Result<Block> find_or_allocate(const CudaDriver& driver, std::size_t bytes) {
    const std::lock_guard lock{state().mutex};
    std::vector<Block>& free_blocks = state().free_blocks;
    for (std::size_t index = free_blocks.size(); index-- > 0;) {
      const Block block = free_blocks[index];
      if (block.bytes < bytes || block.bytes > 2 * bytes) continue;
      free_blocks.erase(free_blocks.begin() + static_cast<std::ptrdiff_t>(index));
      // cudaDeviceReset unpins or frees the memory.
      if (driver.buffer_id_of(block.memory) == block.buffer_id) return block;
    }
    const std::size_t whole = max(bytes, min_allocation);
    const Result<void*> pinned = allocate(driver, whole);
    if (!pinned) return pinned.error();
    const Block first{static_cast<std::byte*>(*pinned), bytes, driver.buffer_id_of(*pinned)};
    for (std::size_t end = 2 * bytes; end <= whole; end += bytes)
      free_blocks.push_back({first.memory + end - bytes, bytes, first.buffer_id});
    return first;
  }

  struct State {
    std::mutex mutex;
    std::vector<Block> free_blocks;
    std::vector<Mapping> pages;
  };

  /// Prefers pages that the library maps itself. They stay readable when CUDA shuts down at exit,
  /// while a control thread may still run. Not every system can register them.
  static Result<void*> allocate(const CudaDriver& driver, std::size_t bytes) {
    if (Result<Mapping> pages = Mapping::anonymous(bytes)) {
      void* const memory = pages->data();
      void* on_device = nullptr;
      if (!pin_pages(memory, bytes)) {
        state().pages.push_back(std::move(*pages));
        if (!cuda_failure(cudaHostGetDevicePointer(&on_device, memory, 0), "") &&
            on_device == memory && driver.buffer_id_of(memory) != 0) {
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

  /// The state is never destroyed, since a communicator may outlive any static.
  static State& state() {
    static State& instance = *new State;
    return instance;
  }
};

}  // namespace ccl::inline v1::detail
