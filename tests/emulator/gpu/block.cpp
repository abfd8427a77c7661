#include "block.hpp"

#include <algorithm>
#include <boost/stacktrace.hpp>
#include <cstring>
#include <filesystem>
#include <utility>

namespace ccl::emulator {

Coordinates coordinates;
__thread bool in_kernel = false;
std::uintptr_t private_memory_begin = 0;

namespace {

Block* current_block = nullptr;

constexpr std::uint64_t preempt_one_in = 32;

/// Kernels look at the clock and at the host's stop flag only once in some thousands of polls.
constexpr std::size_t polls_in_a_tick = 4500;

/// Lists the frames of the kernel's own source, innermost first.
std::string format_frames(const boost::stacktrace::stacktrace& trace) {
  std::string lines;
  for (const boost::stacktrace::frame& frame : trace) {
    const std::filesystem::path file = frame.source_file();
    if (file.extension() != ".cuh" && file.extension() != ".cu") continue;
    lines += fmt::format("    at {}:{}\n", file.filename().string(), frame.source_line());
  }
  return lines;
}

Cell cell_at(const void* address, std::size_t bytes) {
  const Cell cell{reinterpret_cast<std::uintptr_t>(address), bytes};
  if (cell.address % bytes != 0) current_block->fail_here("an atomic access is misaligned");
  return cell;
}

}  // namespace

Block::Block(const Launch& launch, int device, unsigned index, Random seed,
             std::function<void()> on_exit)
    : Task{seed},
      launch_{launch},
      device_{device},
      index_{index},
      on_exit_{std::move(on_exit)},
      stores_{seed.fork(0)},
      slow_warp_{seed.fork(1).below(32)},
      arguments_{reinterpret_cast<void**>(allocate(launch.arguments.size() * sizeof(void*)))},
      threads_(launch.threads),
      live_threads_{launch.threads} {
  void** next = arguments_;
  for (const std::vector<std::byte>& argument : launch.arguments)
    *next++ = std::memcpy(allocate(argument.size()), argument.data(), argument.size());
  for (Thread& thread : threads_) {
    thread.index = static_cast<unsigned>(runnable_.size());
    runnable_.push_back(&thread);
  }
}

Task::State Block::take_turn() {
  current_block = this;
  coordinates = {{}, {index_, 0, 0}, launch_.threads, launch_.blocks};
  stores_.begin_turn();
  wake();
  if (runnable_.empty() || random.one_in(4)) stores_.publish_random_half();
  const bool starves = !random.one_in(4);
  std::vector<Thread*> starved;
  for (auto left = std::uint64_t{4} << random.below(10); left > 0 && !runnable_.empty(); --left) {
    std::swap(runnable_[random.below(runnable_.size())], runnable_.back());
    Thread& thread = *runnable_.back();
    runnable_.pop_back();
    if (starves && thread.index / 32 == slow_warp_) {
      starved.push_back(&thread);
    } else {
      resume(thread);
    }
  }
  runnable_.insert(runnable_.end(), starved.begin(), starved.end());
  stores_.end_turn();
  if (!runnable_.empty()) return State::runnable;
  if (!stores_.empty()) return State::draining;
  if (live_threads_ != 0) return State::waiting;
  on_exit_();
  return State::done;
}

void Block::resume(Thread& thread) {
  if (!thread.fiber) {
    thread.fiber = {std::allocator_arg, PrivateMemory::StackAllocator{},
                    [this](boost::context::fiber&& scheduler) {
                      scheduler_ = std::move(scheduler);
                      launch_.call(launch_.kernel, arguments_);
                      end_wait();
                      --live_threads_;
                      Scheduler::get().note_progress();
                      return std::move(scheduler_);
                    }};
  }
  running_ = &thread;
  coordinates.thread.x = thread.index;
  in_kernel = true;
  thread.fiber = std::move(thread.fiber).resume();
  in_kernel = false;
  stale_.restore();
  // As on a GPU, the block's barrier does not wait for threads that have ended.
  if (live_threads_ != 0 && barriers_[0].arrivals.size() == live_threads_) release(barriers_[0]);
}

template <class List>
void Block::suspend_in(List& list) {
  list.push_back(running_);
  suspend();
}

void Block::suspend() {
  scheduler_ = std::move(scheduler_).resume();
  while (inspect_) {
    inspect_();
    scheduler_ = std::move(scheduler_).resume();
  }
}

void Block::maybe_preempt() {
  stale_.restore();
  if (running_->free_loads == 0 && random.one_in(preempt_one_in)) suspend_in(runnable_);
}

bool Block::wake() {
  std::erase_if(polling_, [this](Thread* thread) {
    if (!thread->spin.has_memory_changed()) return false;
    runnable_.push_back(thread);
    return true;
  });
  return !runnable_.empty();
}

/// A sleep ends only when nothing else can run, since a GPU does very much in a microsecond.
bool Block::tick() {
  std::erase_if(sleeping_, [this](Thread* thread) {
    if (Clock::now() < thread->sleeps_until) return false;
    runnable_.push_back(thread);
    return true;
  });
  if (!polling_.empty()) {
    let_poll(*polling_.front());
    polling_.pop_front();
  }
  return !runnable_.empty();
}

void Block::let_poll(Thread& thread) {
  thread.free_loads = polls_in_a_tick * thread.spin.cycle().size();
  runnable_.push_back(&thread);
}

void Block::note_load(Cell cell, std::uint64_t value) {
  Thread& thread = *running_;
  if (thread.free_loads > 0) {
    --thread.free_loads;
  } else if (thread.spin.note_load({cell, value})) {
    suspend_in(polling_);
    thread.spin.reset();
  }
}

/// If a tick has made one thread give up its wait, the others are about to do the same.
void Block::end_wait() {
  running_->spin.reset();
  if (std::exchange(running_->free_loads, 0) == 0) return;
  for (Thread* thread : std::exchange(polling_, {})) let_poll(*thread);
}

std::uint64_t Block::atomic_load(Cell cell, Order order) {
  check_access(cell.address, cell.bytes, false);
  maybe_preempt();
  stores_.publish_overlapping(cell);
  const std::uint64_t value = cell.read();
  if (order == Order::acquire) stale_.acquire();
  note_load(cell, value);
  return value;
}

void Block::atomic_store(Cell cell, std::uint64_t value) {
  check_access(cell.address, cell.bytes, true);
  maybe_preempt();
  running_->spin.reset();
  stores_.store_relaxed(cell, value, origin());
}

std::uint64_t Block::atomic_update(Cell cell, const Update& update) {
  check_access(cell.address, cell.bytes, true);
  maybe_preempt();
  stores_.publish_overlapping(cell);
  std::uint64_t old = cell.read();
  while (!cell.compare_exchange(old, update(old))) old = cell.read();
  note_load(cell, old);
  return old;
}

void Block::before_load(const void* address, std::size_t bytes) {
  check_access(reinterpret_cast<std::uintptr_t>(address), bytes, false);
  for_each_cell(address, bytes, [this](Cell cell) {
    stores_.before_plain_load(cell);
    stale_.before_plain_load(cell);
  });
}

void Block::before_store(void* address, std::size_t bytes) {
  check_access(reinterpret_cast<std::uintptr_t>(address), bytes, true);
  running_->spin.note_store(address);
  for_each_cell(address, bytes, [this](Cell cell) {
    stores_.publish_overlapping(cell);
    stale_.before_plain_store(cell);
    stores_.before_plain_store(cell, origin());
  });
}

void Block::fence() {
  maybe_preempt();
  stores_.fence([this](StoreBuffer::Origin origin) {
    return origin.thread == running_->index || origin.barriers < threads_[origin.thread].completed;
  });
  stale_.acquire();
}

bool Block::barrier(bool vote) {
  arrive(barriers_[0], true, vote);
  suspend();
  return barriers_[0].last_vote;
}

bool Block::named_barrier(unsigned id, unsigned threads, bool waits, bool vote) {
  Barrier& barrier = barriers_.at(id);
  arrive(barrier, waits, vote);
  if (barrier.arrivals.size() == threads) release(barrier);
  waits ? suspend() : maybe_preempt();
  return barrier.last_vote;
}

void Block::arrive(Barrier& barrier, bool waits, bool vote) {
  end_wait();
  barrier.arrivals.push_back({running_, ++running_->arrivals, waits});
  barrier.vote = barrier.vote || vote;
}

void Block::release(Barrier& barrier) {
  for (const auto [thread, number, waits] : barrier.arrivals) {
    thread->completed = std::max(thread->completed, number);
    if (waits) runnable_.push_back(thread);
  }
  barrier.arrivals.clear();
  barrier.last_vote = std::exchange(barrier.vote, false);
  Scheduler::get().note_progress();
}

void Block::store_shared(std::uint32_t* address, std::uint32_t value) {
  maybe_preempt();
  *address = value;
  std::vector<Thread*>& waiting = awaiting_shared_[address];
  runnable_.insert(runnable_.end(), waiting.begin(), waiting.end());
  waiting.clear();
}

std::uint32_t Block::wait_for_change(const std::uint32_t* address, std::uint32_t old) {
  while (*address == old) suspend_in(awaiting_shared_[address]);
  return *address;
}

void Block::sleep(Clock::duration length) {
  running_->spin.reset();
  running_->sleeps_until = Clock::now() + length;
  suspend_in(sleeping_);
}

void* Block::shared_memory(const void* key, std::size_t bytes) {
  const auto known = std::ranges::find(variables_, key, &Variable::key);
  if (known != variables_.end()) return known->storage;
  // Shared memory starts with whatever an earlier block has left.
  std::byte* const storage = allocate(bytes);
  std::memset(storage, static_cast<int>(random.below(256)), bytes);
  variables_.push_back({key, storage});
  return storage;
}

std::byte* Block::allocate(std::size_t bytes) {
  std::byte* const storage = memory_.get() + memory_used_;
  memory_used_ += (bytes + 63) / 64 * 64;
  if (memory_used_ > PrivateMemory::slot_bytes) fail("a block has too much shared memory");
  return storage;
}

void Block::check_access(std::uintptr_t address, std::size_t bytes, bool writes) {
  for (const Allocation& allocation : accessible_) {
    if (allocation.contains(address, bytes)) return;
  }
  if (bytes == 0) return;
  AddressSpace& space = AddressSpace::get();
  const auto found = space.find(reinterpret_cast<const void*>(address));
  const bool is_within = found && found->contains(address, bytes);
  if (is_within && space.is_accessible(*found, device_)) return accessible_.push_back(*found);
  fail_here(fmt::format("a {} of {} bytes at {:#x} is {}", writes ? "store" : "load", bytes,
                        address,
                        is_within ? "in memory that this GPU has no access to"
                                  : "outside of device memory and pinned memory"));
}

void Block::fail_here(const std::string& what) const {
  in_kernel = false;
  fail(fmt::format("GPU {}, launch {}, block {}, thread {}: {}\n{}", device_, launch_.number,
                   index_, running_->index, what, format_frames({})));
}

std::string Block::backtrace_of(Thread& thread) {
  boost::stacktrace::stacktrace trace{0, 0};
  inspect_ = [&] { trace = {}; };
  thread.fiber = std::move(thread.fiber).resume();
  inspect_ = nullptr;
  return format_frames(trace);
}

std::string Block::describe() {
  const std::string text = fmt::format(
      "GPU {}, launch {}, block {} of {}: {} threads poll, {} run, {} sleep, {} wait for others\n",
      device_, launch_.number, index_, launch_.blocks, polling_.size(), runnable_.size(),
      sleeping_.size(), live_threads_ - polling_.size() - runnable_.size() - sleeping_.size());
  if (polling_.empty()) {
    const std::vector<Thread*>& others = runnable_.empty() ? sleeping_ : runnable_;
    return others.empty() || !others.front()->fiber ? text : text + backtrace_of(*others.front());
  }
  Thread& thread = **std::ranges::min_element(polling_);
  const SpinDetector::Load load = thread.spin.cycle().front();
  const auto memory = AddressSpace::get().find(reinterpret_cast<const void*>(load.cell.address));
  return text +
         fmt::format("  thread {} reads {:#x} from {:#x} in {} memory\n", thread.index, load.value,
                     load.cell.address,
                     memory->kind == Allocation::Kind::pinned ? "host" : "device") +
         backtrace_of(thread);
}

std::uint64_t atomic_load(const void* address, std::size_t bytes, Order order) {
  return current_block->atomic_load(cell_at(address, bytes), order);
}

void atomic_store(void* address, std::size_t bytes, std::uint64_t value) {
  current_block->atomic_store(cell_at(address, bytes), value);
}

std::uint64_t atomic_update(void* address, std::size_t bytes, const Update& update) {
  return current_block->atomic_update(cell_at(address, bytes), update);
}

void before_load(const void* address, std::size_t bytes) {
  current_block->before_load(address, bytes);
}

void before_store(void* address, std::size_t bytes) { current_block->before_store(address, bytes); }
void fence() { current_block->fence(); }
bool barrier(bool vote) { return current_block->barrier(vote); }

bool named_barrier(unsigned id, unsigned threads, bool waits, bool vote) {
  return current_block->named_barrier(id, threads, waits, vote);
}

void store_shared(std::uint32_t* address, std::uint32_t value) {
  current_block->store_shared(address, value);
}

std::uint32_t wait_for_change(const std::uint32_t* address, std::uint32_t old) {
  return current_block->wait_for_change(address, old);
}

void sleep(std::uint64_t nanoseconds) {
  current_block->sleep(std::chrono::nanoseconds{nanoseconds});
}

std::uint64_t nanoseconds() {
  return static_cast<std::uint64_t>(
      std::chrono::nanoseconds{Clock::now().time_since_epoch()}.count());
}

void* shared_memory(const void* key, std::size_t bytes) {
  return current_block->shared_memory(key, bytes);
}

void fail_in_kernel(const char* what) { current_block->fail_here(what); }

}  // namespace ccl::emulator
