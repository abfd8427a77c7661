#include "scheduler.hpp"

#include <pthread.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "settings.hpp"

namespace ccl::emulator {
namespace {

using namespace std::chrono_literals;

// In virtual time.
constexpr std::uint64_t max_usual_delay = 8;
constexpr std::uint64_t min_starving_delay = 64;

// One in so many of these is starved.
constexpr std::uint64_t starved_operations = 4;
constexpr std::uint64_t starved_turns = 16;
constexpr std::uint64_t starved_drains = 3;

constexpr auto nap_length = 30us;
constexpr auto first_tick = 5ms;
constexpr Clock::duration max_tick_period = 50ms;
constexpr auto max_counted_gap = 5ms;
constexpr int max_overdue_turns = 500;

}  // namespace

Scheduler& Scheduler::get() {
  static Scheduler& only = *new Scheduler;
  return only;
}

Scheduler::Scheduler() {
  std::thread thread{[this] { run(); }};
  ::pthread_setname_np(thread.native_handle(), "emulator");
  thread.detach();
}

void Scheduler::submit(const OperationPtr& operation, std::span<const OperationPtr> dependencies) {
  const std::lock_guard lock{mutex_};
  unfinished_.insert(operation);
  for (const OperationPtr& dependency : dependencies) {
    if (!dependency || dependency->done) continue;
    dependency->dependents.push_back(operation);
    ++operation->unmet_dependencies;
  }
  if (operation->unmet_dependencies != 0) return;
  if (!operation->make_task) return finish(operation);
  ready_.push_back(operation);
  has_ready_.notify_one();
}

bool Scheduler::is_done(const OperationPtr& operation) {
  const std::lock_guard lock{mutex_};
  return !operation || operation->done;
}

void Scheduler::wait(const OperationPtr& operation) {
  std::unique_lock lock{mutex_};
  if (operation) operation->finished.wait(lock, [&] { return operation->done; });
}

void Scheduler::wait_for_device(int device) {
  std::unique_lock lock{mutex_};
  for (const OperationPtr& operation : std::vector(unfinished_.begin(), unfinished_.end())) {
    if (operation->device == device)
      operation->finished.wait(lock, [&] { return operation->done; });
  }
}

/// The caller holds the mutex.
void Scheduler::finish(const OperationPtr& operation) {
  for (std::vector<OperationPtr> finishing{operation}; !finishing.empty();) {
    const OperationPtr next = std::move(finishing.back());
    finishing.pop_back();
    next->done = true;
    next->resources.reset();
    next->finished.notify_all();
    unfinished_.erase(next);
    for (const OperationPtr& dependent : std::exchange(next->dependents, {})) {
      if (--dependent->unmet_dependencies == 0)
        (dependent->make_task ? ready_ : finishing).push_back(dependent);
    }
  }
}

void Scheduler::spawn(std::unique_ptr<Task> task) {
  schedule({std::move(task), nullptr}, starved_turns);
}

void Scheduler::schedule(Entry entry, std::uint64_t starve_one_in) {
  Random& random = entry.task->random;
  const std::uint64_t delay = random.one_in(starve_one_in) ? min_starving_delay << random.below(8)
                                                           : random.below(max_usual_delay);
  runnable_.emplace(now_ + delay, std::move(entry));
}

void Scheduler::run() {
  while (true) {
    // Looking at the waiting tasks takes about as long as giving each a turn, so it is done only
    // that often, or when it matters. This keeps the cost of a turn constant with many ranks.
    if (turns_since_wake_ >= waiting_.size() || runnable_.empty() ||
        only_starved_tasks_are_runnable())
      wake_tasks();
    // The proxy and the host's threads can overtake a starved task only if real time passes.
    if (only_starved_tasks_are_runnable() && runnable_.begin()->second.task->random.one_in(4)) {
      nap();
      wake_tasks();
    }
    runnable_.empty() ? idle() : run_next_turn();
    check_for_hang();
  }
}

bool Scheduler::only_starved_tasks_are_runnable() const {
  return !runnable_.empty() && runnable_.begin()->first > now_ + max_usual_delay;
}

void Scheduler::run_next_turn() {
  auto node = runnable_.extract(runnable_.begin());
  now_ = node.key();
  ++turns_since_wake_;
  Entry& entry = node.mapped();
  switch (entry.task->take_turn()) {
    case Task::State::runnable:
      return schedule(std::move(entry), starved_turns);
    case Task::State::draining:
      return schedule(std::move(entry), starved_drains);
    case Task::State::waiting:
      return waiting_.push_back(std::move(entry));
    case Task::State::done:
      note_progress();
      if (entry.operation) {
        const std::lock_guard lock{mutex_};
        finish(entry.operation);
      }
  }
}

void Scheduler::wake_tasks() {
  turns_since_wake_ = 0;
  std::unique_lock lock{mutex_};
  const std::vector<OperationPtr> ready = std::exchange(ready_, {});
  lock.unlock();
  for (const OperationPtr& operation : ready) {
    const TaskFactory make_task = std::exchange(operation->make_task, {});
    schedule({make_task(operation->random, operation->device), operation}, starved_operations);
  }
  for (Entry& entry : waiting_) {
    if (entry.task->wake()) schedule(std::move(entry), starved_turns);
  }
  std::erase_if(waiting_, [](const Entry& entry) { return !entry.task; });
}

void Scheduler::idle() {
  if (waiting_.empty()) {
    std::unique_lock lock{mutex_};
    return has_ready_.wait(lock, [this] { return !ready_.empty(); });
  }
  nap();
  if (stalled_for_ < next_tick_) return;

  // Ticks are costly, so they become rarer while the stall lasts. A task goes to the back of the
  // list after its tick, and so each has its turn.
  const Clock::duration spacing = max_tick_period / static_cast<int>(waiting_.size());
  next_tick_ = stalled_for_ + std::min(stalled_for_ / 8, spacing);
  const auto ticked = std::ranges::find_if(waiting_, [](Entry& each) { return each.task->tick(); });
  if (ticked == waiting_.end()) return;
  runnable_.emplace(now_, std::move(*ticked));
  waiting_.erase(ticked);
}

void Scheduler::nap() {
  std::unique_lock lock{mutex_};
  has_ready_.wait_for(lock, nap_length, [this] { return !ready_.empty(); });
}

void Scheduler::check_for_hang() {
  // A long gap means that the machine is overloaded or the process was stopped. That is no hang.
  const Clock::time_point previous = std::exchange(last_check_, Clock::now());
  stalled_for_ += std::min<Clock::duration>(last_check_ - previous, max_counted_gap);
  if (std::exchange(has_progressed_, false)) {
    stalled_for_ = {};
    next_tick_ = first_tick;
    overdue_turns_ = 0;
  }
  if (stalled_for_ <= std::chrono::milliseconds{Settings::get().hang_ms}) return;
  // Only a suspended thread can tell which word it polls, so one that a tick has woken gets time.
  if (!runnable_.empty() && ++overdue_turns_ < max_overdue_turns) return;

  std::set<std::string> waits;
  for (Entry& entry : waiting_) waits.insert(entry.task->describe());
  for (auto& [time, entry] : runnable_) waits.insert(entry.task->describe());
  std::string report = fmt::format("the GPUs have hung for {} ms\n", Settings::get().hang_ms);
  for (const std::string& wait : waits) report += wait;
  fail(report);
}

}  // namespace ccl::emulator
