#pragma once

#include <array>
#include <boost/context/fiber.hpp>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "../emulator.hpp"
#include "address_space.hpp"
#include "private_memory.hpp"
#include "scheduler.hpp"
#include "spin_detector.hpp"
#include "stale_reads.hpp"
#include "store_buffer.hpp"

namespace ccl::emulator {

/// What was passed to cudaLaunchKernel.
struct Launch {
  const void* kernel;
  decltype(KernelSignature::call) call;
  unsigned blocks;
  unsigned threads;
  std::vector<std::vector<std::byte>> arguments;
  /// Counts the launches of the process, so that a report can tell them apart.
  std::uint64_t number;
};

/// A block of threads, each of which is a fibre. They run in random order, and each runs until it
/// waits or is preempted at an atomic access.
class Block final : public Task {
 public:
  Block(const Launch& launch, int device, unsigned index, Random seed,
        std::function<void()> on_exit);

  State take_turn() override;
  bool wake() override;
  bool tick() override;
  std::string describe() override;

  // For the running thread; see emulator.hpp.
  std::uint64_t atomic_load(Cell cell, Order order);
  void atomic_store(Cell cell, std::uint64_t value);
  std::uint64_t atomic_update(Cell cell, const Update& update);
  void before_load(const void* address, std::size_t bytes);
  void before_store(void* address, std::size_t bytes);
  void fence();
  bool barrier(bool vote);
  bool named_barrier(unsigned id, unsigned threads, bool waits, bool vote);
  void store_shared(std::uint32_t* address, std::uint32_t value);
  std::uint32_t wait_for_change(const std::uint32_t* address, std::uint32_t old);
  void sleep(Clock::duration length);
  void* shared_memory(const void* key, std::size_t bytes);
  [[noreturn]] void fail_here(const std::string& what) const;

 private:
  struct Thread {
    unsigned index = 0;
    boost::context::fiber fiber;
    SpinDetector spin;
    /// How many loads it may still make before it is suspended for polling.
    std::size_t free_loads = 0;
    Clock::time_point sleeps_until;
    /// How many barriers it has arrived at, and how many there were up to the last that is full.
    unsigned arrivals = 0;
    unsigned completed = 0;
  };

  struct Barrier {
    struct Arrival {
      Thread* thread;
      unsigned number;
      bool waits;
    };
    std::vector<Arrival> arrivals;
    bool vote = false;
    bool last_vote = false;
  };

  struct Variable {
    const void* key;
    std::byte* storage;
  };

  void resume(Thread& thread);
  void suspend();
  template <class List>
  void suspend_in(List& list);
  void maybe_preempt();
  void note_load(Cell cell, std::uint64_t value);
  void end_wait();
  void arrive(Barrier& barrier, bool waits, bool vote);
  void release(Barrier& barrier);
  void let_poll(Thread& thread);
  void check_access(std::uintptr_t address, std::size_t bytes, bool writes);
  std::byte* allocate(std::size_t bytes);
  [[nodiscard]] StoreBuffer::Origin origin() const { return {running_->index, running_->arrivals}; }
  std::string backtrace_of(Thread& thread);

  const Launch& launch_;
  int device_;
  unsigned index_;
  std::function<void()> on_exit_;
  StoreBuffer stores_;
  /// If the block has this warp, it runs in only some of the turns.
  std::uint64_t slow_warp_;
  StaleReads stale_;
  /// The allocations that the block has been found to have access to.
  std::vector<Allocation> accessible_;

  /// Holds the kernel's arguments and the shared variables.
  PrivateMemory::Slot memory_{PrivateMemory::take(), &PrivateMemory::give_back};
  std::size_t memory_used_ = 0;
  void** arguments_;
  std::vector<Variable> variables_;

  /// A thread that has not ended is running, waits at a barrier, or is in one of these lists.
  std::vector<Thread> threads_;
  std::size_t live_threads_;
  Thread* running_ = nullptr;
  std::vector<Thread*> runnable_;
  std::map<const std::uint32_t*, std::vector<Thread*>> awaiting_shared_;
  std::deque<Thread*> polling_;
  std::vector<Thread*> sleeping_;
  /// Where the running thread returns to.
  boost::context::fiber scheduler_;

  /// The first is the whole block's.
  std::array<Barrier, first_warp_barrier + 32> barriers_;
  /// If it is set, a resumed thread only calls it.
  std::function<void()> inspect_;
};

}  // namespace ccl::emulator
