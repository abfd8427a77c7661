#pragma once

#include <sys/mman.h>

#include <boost/context/stack_context.hpp>
#include <cstddef>
#include <memory>
#include <vector>

#include "../emulator.hpp"
#include "settings.hpp"

namespace ccl::emulator {

/// Hands out slots for a thread's stack or a block's shared memory. They all come from one mapping,
/// since Linux allows too few mappings for one each. Only the pages that are touched cost memory.
class PrivateMemory {
 public:
  /// The odd size spreads the tops of the stacks over the sets of the CPU's caches.
  static constexpr std::size_t slot_bytes = (128 << 10) + 1088;

  static std::byte* take() {
    PrivateMemory& pool = get();
    if (pool.free_.empty()) {
      if (++pool.slots_ * slot_bytes > private_memory_bytes) fail("there are too many threads");
      return pool.begin_ + (pool.slots_ - 1) * slot_bytes;
    }
    std::byte* const slot = pool.free_.back();
    pool.free_.pop_back();
    return slot;
  }

  static void give_back(std::byte* slot) { get().free_.push_back(slot); }

  using Slot = std::unique_ptr<std::byte, decltype(&give_back)>;

  /// For Boost.Context. There is no guard page, so a marker at the far end detects an overflow.
  struct StackAllocator {
    static constexpr std::uint64_t marker = 0x57ac57ac57ac57ac;

    static boost::context::stack_context allocate() {
      std::byte* const slot = take();
      *reinterpret_cast<std::uint64_t*>(slot) = marker;
      boost::context::stack_context stack;
      stack.size = slot_bytes;
      stack.sp = slot + slot_bytes;
      return stack;
    }

    static void deallocate(boost::context::stack_context& stack) {
      std::byte* const slot = static_cast<std::byte*>(stack.sp) - slot_bytes;
      if (*reinterpret_cast<std::uint64_t*>(slot) != marker) fail("a thread's stack overflowed");
      give_back(slot);
    }
  };

 private:
  PrivateMemory() {
    void* const pages = ::mmap(nullptr, private_memory_bytes, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) fail("cannot reserve addresses for the threads' stacks");
    // Huge pages would back the unused parts of the stacks, and a fork would copy the page tables.
    ::madvise(pages, private_memory_bytes, MADV_NOHUGEPAGE);
    ::madvise(pages, private_memory_bytes, MADV_DONTFORK);
    begin_ = static_cast<std::byte*>(pages);
    private_memory_begin = reinterpret_cast<std::uintptr_t>(pages);
  }

  /// It is never destroyed, since kernels may still run when the process exits.
  static PrivateMemory& get() {
    static PrivateMemory& only = *new PrivateMemory;
    return only;
  }

  std::byte* begin_;
  std::size_t slots_ = 0;
  std::vector<std::byte*> free_;
};

}  // namespace ccl::emulator
