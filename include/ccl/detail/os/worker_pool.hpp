#pragma once

#include <sched.h>

#include "../../bytes.hpp"
#include "../util/deadline.hpp"
#include "../util/host_device.hpp"
#include "spinning.hpp"
#include "thread.hpp"

namespace ccl::inline v1::detail {

/// Threads that share long copies and reductions with their caller, since one core cannot fill the
/// memory bus. Each worker is offered a piece, and the caller takes back those that no worker has
/// begun. So it never waits for a worker that is asleep, or whose core is busy.
///
/// Only one thread may use a pool at a time.
class WorkerPool {
 public:
  /// Works on the bytes from the first offset up to the second.
  using Body = Function<void(std::size_t, std::size_t)>;

  /// The pool must not have workers if the program is built for a small system.
#if defined(CCL_NO_ENV)
  static constexpr bool is_available = false;
#else
  static constexpr bool is_available = true;
#endif
  /// A shorter piece takes less time than handing it over.
  static constexpr std::size_t min_piece_bytes = 8 << 10;
  static constexpr int max_threads = 8;

  WorkerPool() = default;
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  ~WorkerPool() {
    if (count_ == 0) return;
    is_stopping_.store(true, std::memory_order_relaxed);
    wake_all();
  }

  /// Starts as many of `workers` threads as the system allows. They run on the CPUs of the affinity
  /// mask `cpus`, or on the caller's if that is empty. Call this at most once.
  [[gnu::cold]] void start(int workers, const Bytes& cpus) {
    workers_ = std::make_unique<Worker[]>(static_cast<std::size_t>(workers));
    for (; count_ < static_cast<std::size_t>(workers); ++count_) {
      Worker& worker = workers_[count_];
      Result<Thread> thread = Thread::start("ccl-worker", [this, &worker, cpus] {
        const auto* const mask = reinterpret_cast<const cpu_set_t*>(cpus.data());
        if (cpus.empty() || ::sched_setaffinity(0, cpus.size(), mask) == 0) serve(worker);
      });
      if (!thread) return;
      worker.thread = std::move(*thread);
    }
  }

  /// The workers are used only between `set_engaged(true)` and `set_engaged(false)`.
  void set_engaged(bool engaged) { is_engaged_ = engaged && count_ != 0; }

  /// Returns whether `run` would use the workers.
  [[nodiscard]] bool splits(std::size_t bytes) const {
    return is_available && is_engaged_ && bytes >= 2 * min_piece_bytes;
  }

  /// Calls `body` for pieces that cover `bytes`, and returns when all are done. Each piece starts
  /// at a multiple of 1 KiB. Call this only if `splits(bytes)`.
  [[gnu::noinline]] void run(std::size_t bytes, const Body& body) {
    const std::size_t piece =
        round_up<std::size_t>(divide_up(bytes, min(count_ + 1, bytes / min_piece_bytes)), 1024);
    const std::span offered{workers_.get(), (bytes - 1) / piece};
    std::size_t begin = 0;
    for (Worker& worker : offered) {
      worker.body = body;
      worker.begin = begin += piece;
      worker.end = min(begin + piece, bytes);
      // Release: pairs with `take_piece`.
      worker.state.store(State::offered, std::memory_order_release);
    }
    // Relaxed: a worker that is missed here is woken by the next call.
    if (has_sleepers_.load(std::memory_order_relaxed)) wake_all();
    body(0, piece);
    for (Worker& worker : offered) take_piece(worker);
    for (Worker& worker : offered) {
      // Acquire: pairs with `take_piece`.
      for (unsigned turn = 0; worker.state.load(std::memory_order_acquire) != State::idle; ++turn)
        turn < spin_turns ? cpu_relax() : void(::sched_yield());
    }
  }

 private:
  enum class State : std::uint32_t { idle, offered, running };

  /// One cache line holds all that a worker reads. CPUs fetch lines in pairs.
  struct alignas(128) Worker {
    std::atomic<State> state{State::idle};
    Body body;
    std::size_t begin = 0;
    std::size_t end = 0;
    Thread thread;
  };

  static constexpr unsigned spin_turns = 256;
  /// A worker stays awake across the waits within a call, and sleeps soon after it.
  static constexpr std::chrono::microseconds idle_time{100};

  /// Runs the worker's piece if nobody else has begun it, and returns whether it did.
  static bool take_piece(Worker& worker) {
    State expected = State::offered;
    // The load spares the other thread's cache line. Acquire: shows the piece and its data.
    if (worker.state.load(std::memory_order_relaxed) != expected ||
        !worker.state.compare_exchange_strong(expected, State::running, std::memory_order_acquire))
      return false;
    worker.body(worker.begin, worker.end);
    // Release: publishes the piece's result.
    worker.state.store(State::idle, std::memory_order_release);
    return true;
  }

  void serve(Worker& worker) {
    while (true) {
      // Acquire: whoever sees the last wake-up also sees that the pool is stopping.
      const std::uint32_t wakeups = wakeups_.load(std::memory_order_acquire);
      if (is_stopping_.load(std::memory_order_relaxed)) return;
      if (await_piece(worker)) continue;
      has_sleepers_.store(true, std::memory_order_relaxed);
      futex(&wakeups_, FUTEX_WAIT_PRIVATE, wakeups);
    }
  }

  /// Runs the next piece, or returns false if none comes in time.
  static bool await_piece(Worker& worker) {
    const Clock::time_point deadline = Clock::now() + idle_time;
    do {
      for (unsigned turn = 0; turn < spin_turns; ++turn) {
        if (take_piece(worker)) return true;
        cpu_relax();
      }
      // The program's own threads come first.
      ::sched_yield();
    } while (Clock::now() < deadline);
    return false;
  }

  void wake_all() {
    has_sleepers_.store(false, std::memory_order_relaxed);
    wakeups_.fetch_add(1, std::memory_order_release);
    futex(&wakeups_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }

  bool is_engaged_ = false;
  std::size_t count_ = 0;
  /// The workers read these, so they have a cache line that the caller seldom writes.
  alignas(128) std::atomic<std::uint32_t> wakeups_{0};
  std::atomic<bool> has_sleepers_{false};
  std::atomic<bool> is_stopping_{false};
  /// This is last, so that the threads are joined first.
  std::unique_ptr<Worker[]> workers_;
};

}  // namespace ccl::inline v1::detail
