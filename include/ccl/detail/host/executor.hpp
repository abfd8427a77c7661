#pragma once

#include "driver.hpp"

namespace ccl::inline v1::detail {

/// Decides which thread drives a communicator's engine. That is normally the caller's thread. From
/// an asynchronous call until the engine is idle again, it is the progress thread.
class HostExecutor {
 public:
  HostExecutor(Membership& membership, const Routing& routing, LinkKinds link_kinds,
               bool oversubscribed, Network& network)
      : control_{membership.control},
        engine_{membership, routing, link_kinds, network},
        oversubscribed_{oversubscribed} {}
  HostExecutor(const HostExecutor&) = delete;
  HostExecutor& operator=(const HostExecutor&) = delete;
  ~HostExecutor() { stop(); }

  [[nodiscard]] bool oversubscribed() const { return oversubscribed_; }

  /// The caller may use the engine only while this is false. It pairs with the release in
  /// `progress_loop`.
  [[nodiscard]] bool in_background() const { return background_.load(std::memory_order_acquire); }
  [[nodiscard]] HostEngine& engine() { return engine_; }

  /// Returns when the job is done.
  void run(HostCall& job) {
    if (in_background()) return run_in_background(job);
    engine_.enqueue(job);
    drive();
  }

  /// Returns when the engine has no work left. The engine must not be in the background.
  void drive() {
    HostEngine* const engine = &engine_;
    driver_.drive({&engine, 1}, oversubscribed_, [] {});
  }

  /// Returns at once. The job's latch opens when it is done.
  void submit(HostCall& job) {
    if (!thread_) {
      Result<Thread> thread = Thread::start("ccl-progress", [this] { progress_loop(); });
      if (!thread) {
        job.error = control_.fail(own_failure(control_.rank(), thread.error()));
        return job.finished->open();
      }
      thread_ = std::move(*thread);
    }
    const std::lock_guard lock{mutex_};
    submitted_.push_back(&job);
    // Relaxed: the lock orders the jobs, and only this thread reads `background_` without it.
    has_requests_.store(true, std::memory_order_relaxed);
    if (background_.exchange(true, std::memory_order_relaxed)) {
      control_.doorbell().ring();
    } else {
      wakeup_.notify_one();
    }
  }

  /// Returns when a receive that was submitted is withdrawn, or has been found to have begun.
  [[gnu::cold]] void withdraw(HostCall& job) {
    Latch handled;
    {
      const std::lock_guard lock{mutex_};
      // If the progress thread is idle, every job is done.
      if (!background_.load(std::memory_order_relaxed)) return;
      withdrawals_.push_back({&job, &handled});
      has_requests_.store(true, std::memory_order_relaxed);
    }
    control_.doorbell().ring();
    handled.wait();
  }

  /// Fails the communicator if jobs are still pending, and ends the thread.
  void stop() {
    if (!thread_) return;
    {
      const std::lock_guard lock{mutex_};
      stopping_ = true;
      wakeup_.notify_one();
    }
    control_.doorbell().ring();
    thread_ = {};
  }

 private:
  [[gnu::noinline]] void run_in_background(HostCall& job) {
    Latch finished;
    job.finished = &finished;
    submit(job);
    finished.wait();
    job.finished = nullptr;
  }

  void progress_loop() {
    HostEngine* const engine = &engine_;
    std::unique_lock lock{mutex_};
    while (true) {
      wakeup_.wait(lock, [this] { return stopping_ || !submitted_.empty(); });
      if (submitted_.empty()) return;
      while (!submitted_.empty() || !withdrawals_.empty()) {
        lock.unlock();
        // The progress thread never spins, since the caller may be computing on this core.
        driver_.drive({&engine, 1}, true, [this] { take_requests(); });
        lock.lock();
      }
      // Release: hands the engine back to the caller.
      background_.store(false, std::memory_order_release);
    }
  }

  void take_requests() {
    if (!has_requests_.load(std::memory_order_relaxed) && !stopping_) return;
    const std::lock_guard lock{mutex_};
    has_requests_.store(false, std::memory_order_relaxed);
    for (HostCall* job : submitted_) engine_.enqueue(*job);
    submitted_.clear();
    for (const auto& [job, handled] : withdrawals_) {
      engine_.withdraw(*job);
      handled->open();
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
  bool oversubscribed_;

  std::mutex mutex_;
  std::condition_variable wakeup_;
  std::vector<HostCall*> submitted_;
  std::vector<std::pair<HostCall*, Latch*>> withdrawals_;
  std::atomic<bool> has_requests_{false};
  std::atomic<bool> background_{false};
  /// Sequentially consistent: it is read without the lock, and written once.
  std::atomic<bool> stopping_{false};
  Thread thread_;
};

}  // namespace ccl::inline v1::detail
