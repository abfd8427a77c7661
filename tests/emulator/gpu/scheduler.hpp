#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "random.hpp"

namespace ccl::emulator {

using Clock = std::chrono::steady_clock;

/// Something to which the scheduler gives turns: a kernel's grid, one of its blocks, or a copy.
class Task {
 public:
  enum class State {
    runnable,
    /// It only has stores left to publish. Such a task is often starved, so that they come late.
    draining,
    waiting,
    done,
  };

  explicit Task(Random seed) : random{seed} {}
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  virtual State take_turn() = 0;

  /// Of a waiting task: returns true if what it waits for may have happened.
  virtual bool wake() { return true; }

  /// Lets a waiting task notice that real time passes. Returns true if it needs a turn for that.
  virtual bool tick() { return false; }

  /// Says where the task waits, for the report of a hang.
  virtual std::string describe() { return {}; }

  /// Each task has its own, so its choices do not depend on the timing of the host's threads.
  Random random;
};

/// Makes the task for a piece of work in a stream or a graph, given a seed and its GPU.
using TaskFactory = std::function<std::unique_ptr<Task>(Random, int)>;

/// Work that has been submitted. Its task starts when its dependencies are done.
struct Operation {
  int device;
  Random random;
  /// Empty if the operation only joins others.
  TaskFactory make_task;
  /// Released when it is done.
  std::shared_ptr<void> resources;

  // The scheduler's mutex guards these.
  bool done = false;
  int unmet_dependencies = 0;
  std::vector<std::shared_ptr<Operation>> dependents{};
  std::condition_variable finished{};
};

using OperationPtr = std::shared_ptr<Operation>;

/// Runs the work of all GPUs on one thread of its own. Tasks take turns in the order of a virtual
/// time, in which each draws its next delay: mostly a short one, and sometimes one that starves it.
class Scheduler {
 public:
  /// It is never destroyed, since kernels may still run when the process exits.
  static Scheduler& get();

  // For the host's threads. A null operation counts as done.
  void submit(const OperationPtr& operation, std::span<const OperationPtr> dependencies);
  bool is_done(const OperationPtr& operation);
  void wait(const OperationPtr& operation);
  void wait_for_device(int device);

  // For tasks.
  void spawn(std::unique_ptr<Task> task);
  /// Says that the GPUs do more than poll, and so do not hang.
  void note_progress() { has_progressed_ = true; }

 private:
  struct Entry {
    std::unique_ptr<Task> task;
    /// The operation that ends with the task, if any.
    OperationPtr operation;
  };

  Scheduler();
  [[noreturn]] void run();
  void run_next_turn();
  void schedule(Entry entry, std::uint64_t starve_one_in);
  void wake_tasks();
  [[nodiscard]] bool only_starved_tasks_are_runnable() const;
  void idle();
  void nap();
  void check_for_hang();
  void finish(const OperationPtr& operation);

  std::mutex mutex_;
  std::condition_variable has_ready_;
  std::vector<OperationPtr> ready_;
  std::set<OperationPtr> unfinished_;

  // Only the scheduler's thread uses these.
  std::multimap<std::uint64_t, Entry> runnable_;
  std::deque<Entry> waiting_;
  std::uint64_t now_ = 0;
  std::size_t turns_since_wake_ = 0;
  int overdue_turns_ = 0;
  bool has_progressed_ = false;
  Clock::time_point last_check_;
  Clock::duration stalled_for_{};
  Clock::duration next_tick_{};
};

}  // namespace ccl::emulator
