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
  static constexpr std::size_t min_piece_bytes = 16 << 10;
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
    workers_ = std::vector<Worker>(static_cast<std::size_t>(workers));
    for (; count_ < static_cast<std::size_t>(workers); ++count_) {
      Result<Thread> thread = Thread::start("ccl-worker", [this, index = count_, cpus] {
        const auto* const mask = reinterpret_cast<const cpu_set_t*>(cpus.data());
        if (cpus.empty() || ::sched_setaffinity(0, cpus.size(), mask) == 0) serve(index);
      });
      if (!thread) return;
      workers_[count_].thread = std::move(*thread);
    }
  }

  /// The workers are used only while the pool is engaged. If they sleep, and the work is not known
  /// to be long, they are woken once it has gone on for as long as waking them may take.
  void set_engaged(bool engaged, bool is_long) {
    is_engaged_ = engaged && count_ != 0;
    is_long_ = is_long;
  }

  /// Returns whether `run` may be called.
  [[nodiscard]] bool splits(std::size_t bytes) const {
    return is_available && is_engaged_ && bytes >= 2 * min_piece_bytes;
  }

  /// Calls `body` for pieces that cover `bytes`, and returns when all are done. Each piece starts
  /// at a multiple of 1 KiB.
  [[gnu::noinline]] void run(std::size_t bytes, const Body& body) {
    // Relaxed: a worker that is missed here is woken by the next call.
    if (has_sleepers_.load(std::memory_order_relaxed)) {
      if (!is_long_ && !has_worked_long()) return body(0, bytes);
      wake_all();
    }
    const std::size_t piece =
        round_up<std::size_t>(divide_up(bytes, min(count_ + 1, bytes / min_piece_bytes)), 1024);
    const std::size_t offered = (bytes - 1) / piece;
    const std::uint64_t offer = ++jobs_ * max_threads + offered;
    job_.body = body;
    job_.bytes = bytes;
    job_.piece = piece;
    // Release: pairs with `await_job`.
    job_.offer.store(offer, std::memory_order_release);
    body(0, piece);
    for (std::size_t index = 0; index < offered; ++index) __builtin_prefetch(&workers_[index]);
    for (std::size_t index = 0; index < offered; ++index) take_piece(index, offer);
    for (std::size_t index = 0; index < offered; ++index) {
      // Acquire: pairs with `take_piece`.
      for (unsigned turn = 0;
           workers_[index].state.load(std::memory_order_acquire) != 2 * offer + 1; ++turn)
        turn < spin_turns ? cpu_relax() : void(::sched_yield());
    }
  }

 private:
  /// All that the workers read is in one cache line. CPUs fetch lines in pairs.
  struct alignas(128) Job {
    /// The job's number times `max_threads`, plus how many workers have a piece of it.
    std::atomic<std::uint64_t> offer{0};
    Body body;
    std::size_t bytes = 0;
    std::size_t piece = 0;
  };

  struct alignas(128) Worker {
    /// Twice the offer whose piece was last begun, plus 1 once that is done.
    std::atomic<std::uint64_t> state{0};
    Thread thread;
  };

  static constexpr unsigned spin_turns = 256;
  /// A worker stays awake across the waits within a call, and sleeps soon after it.
  static constexpr std::chrono::microseconds idle_time{100};

  bool has_worked_long() {
    const Clock::time_point now = Clock::now();
    if (now - std::exchange(last_job_, now) > idle_time) working_since_ = now;
    return now - working_since_ >= idle_time;
  }

  /// Runs a worker's piece, unless another thread has begun it. The job stays as it is until then.
  void take_piece(std::size_t index, std::uint64_t offer) {
    std::atomic<std::uint64_t>& state = workers_[index].state;
    // Relaxed: the offer has shown the job and its data.
    std::uint64_t last = state.load(std::memory_order_relaxed);
    if (last >= 2 * offer ||
        !state.compare_exchange_strong(last, 2 * offer, std::memory_order_relaxed))
      return;
    const std::size_t begin = (index + 1) * job_.piece;
    job_.body(begin, min(begin + job_.piece, job_.bytes));
    // Release: publishes the piece's result.
    state.store(2 * offer + 1, std::memory_order_release);
  }

  void serve(std::size_t index) {
    for (std::uint64_t offer = 0;;) {
      // Acquire: whoever sees the last wake-up also sees that the pool is stopping.
      const std::uint32_t wakeups = wakeups_.load(std::memory_order_acquire);
      if (is_stopping_.load(std::memory_order_relaxed)) return;
      if (await_job(offer)) {
        if (index < offer % max_threads) take_piece(index, offer);
      } else {
        has_sleepers_.store(true, std::memory_order_relaxed);
        futex(&wakeups_, FUTEX_WAIT_PRIVATE, wakeups);
      }
    }
  }

  /// Replaces `offer` with a newer one, or returns false if none comes in time.
  bool await_job(std::uint64_t& offer) const {
    const Clock::time_point deadline = Clock::now() + idle_time;
    do {
      for (unsigned turn = 0; turn < spin_turns; ++turn) {
        const std::uint64_t latest = job_.offer.load(std::memory_order_acquire);
        if (std::exchange(offer, latest) != latest) return true;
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
  bool is_long_ = false;
  std::size_t count_ = 0;
  std::uint64_t jobs_ = 0;
  /// These are kept only while the workers sleep.
  Clock::time_point last_job_;
  Clock::time_point working_since_;
  Job job_;
  /// The workers read these, so they have a cache line that the caller seldom writes.
  std::atomic<std::uint32_t> wakeups_{0};
  std::atomic<bool> has_sleepers_{false};
  std::atomic<bool> is_stopping_{false};
  /// This is last, so that the threads are joined first.
  std::vector<Worker> workers_;
};

}  // namespace ccl::inline v1::detail
