#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <utility>
#include <vector>

#include "../os/thread.hpp"
#include "driver.hpp"

namespace ccl::inline v1::detail {

/// Decides which thread drives a communicator's engine. That is the caller's, except from the first
/// asynchronous call until the engine is idle again, when it is a thread of its own.
class HostExecutor {
 public:
  HostExecutor(Membership& membership, const Routing& routing, LinkKinds link_kinds, bool crowded,
               Network& network)
      : control_{membership.control},
        engine_{membership, routing, link_kinds, network},
        crowded_{crowded} {}
  HostExecutor(const HostExecutor&) = delete;
  HostExecutor& operator=(const HostExecutor&) = delete;
  ~HostExecutor() { stop(); }

  [[nodiscard]] bool crowded() const { return crowded_; }

  /// The caller may use the engine only while this is false. Acquire: pairs with `serve`.
  [[nodiscard]] bool in_background() const { return background_.load(std::memory_order_acquire); }
  [[nodiscard]] HostEngine& engine() { return engine_; }
  [[nodiscard]] const HostEngine& engine() const { return engine_; }

  /// Returns when the job is done.
  void run(HostJob& job) {
    if (in_background()) return run_in_background(job);
    engine_.enqueue(job);
    drive();
  }

  /// Returns when the engine has no work left. Not while it is in the background.
  void drive() {
    HostEngine* const engine = &engine_;
    driver_.drive({&engine, 1}, crowded_, [] {});
  }

  /// Returns at once. The job's latch opens when it is done.
  void submit(HostJob& job) {
    if (!thread_) {
      Result<Thread> thread = Thread::start("ccl-progress", [this] { serve(); });
      if (!thread) {
        job.error = control_.fail(own_failure(control_.rank(), thread.error()));
        return job.finished->open();
      }
      thread_ = std::move(*thread);
    }
    const std::lock_guard lock{mutex_};
    inbox_.push_back(&job);
    // Relaxed: the lock orders the jobs, and only this thread reads `background_` without it.
    has_mail_.store(true, std::memory_order_relaxed);
    if (background_.exchange(true, std::memory_order_relaxed)) {
      control_.doorbell().ring();
    } else {
      woken_.notify_one();
    }
  }

  /// Returns when a receive that was submitted is withdrawn, or has been found to have begun.
  [[gnu::cold]] void withdraw(HostJob& job) {
    Latch answered;
    {
      const std::lock_guard lock{mutex_};
      // Every job is then done.
      if (!background_.load(std::memory_order_relaxed)) return;
      withdrawals_.push_back({&job, &answered});
      has_mail_.store(true, std::memory_order_relaxed);
    }
    control_.doorbell().ring();
    answered.wait();
  }

  /// Fails the communicator if jobs are still pending, and ends the thread.
  void stop() {
    if (!thread_) return;
    {
      const std::lock_guard lock{mutex_};
      stopping_ = true;
      woken_.notify_one();
    }
    control_.doorbell().ring();
    thread_ = {};
  }

 private:
  [[gnu::noinline]] void run_in_background(HostJob& job) {
    Latch finished;
    job.finished = &finished;
    submit(job);
    finished.wait();
    job.finished = nullptr;
  }

  void serve() {
    HostEngine* const engine = &engine_;
    std::unique_lock lock{mutex_};
    while (true) {
      woken_.wait(lock, [this] { return stopping_ || !inbox_.empty(); });
      if (inbox_.empty()) return;
      while (!inbox_.empty() || !withdrawals_.empty()) {
        lock.unlock();
        // The caller is computing, perhaps on this core.
        driver_.drive({&engine, 1}, true, [this] { collect_mail(); });
        lock.lock();
      }
      // Release: hands the engine back to the caller.
      background_.store(false, std::memory_order_release);
    }
  }

  void collect_mail() {
    if (!has_mail_.load(std::memory_order_relaxed) && !stopping_) return;
    const std::lock_guard lock{mutex_};
    has_mail_.store(false, std::memory_order_relaxed);
    for (HostJob* job : inbox_) engine_.enqueue(*job);
    inbox_.clear();
    for (const auto& [job, answered] : withdrawals_) {
      engine_.withdraw(*job);
      answered->open();
    }
    withdrawals_.clear();
    if (stopping_ && engine_.busy()) {
      control_.fail({Errc::aborted,
                     text("rank {} destroyed its communicator in mid-call", control_.rank()),
                     control_.rank()});
    }
  }

  ControlPlane& control_;
  HostEngine engine_;
  Driver driver_{engine_.max_waits()};
  bool crowded_;

  std::mutex mutex_;
  std::condition_variable woken_;
  std::vector<HostJob*> inbox_;
  std::vector<std::pair<HostJob*, Latch*>> withdrawals_;
  std::atomic<bool> has_mail_{false};
  std::atomic<bool> background_{false};
  /// Sequentially consistent: it is read without the lock, and written once.
  std::atomic<bool> stopping_{false};
  Thread thread_;
};

}  // namespace ccl::inline v1::detail
