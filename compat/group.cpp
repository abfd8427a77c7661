#include "group.hpp"

#include <algorithm>
#include <future>
#include <map>
#include <thread>
#include <utility>
#include <vector>

namespace compat {
namespace {

struct Group {
  int depth = 0;
  std::vector<Operation> operations;
  std::vector<Task> tasks;
  std::exception_ptr failure;
};

thread_local Group current_group;

void issue(const Operation& operation, FollowUps& later) {
  if (operation.launched != nullptr) {
    const OnDevice on_device{operation.device};
    check_cuda(cudaEventRecord(operation.launched, operation.stream), "record the launch's event");
  }
  if (!operation.reduces()) return issue_move(operation);
  reductions_by_type[operation.type].issue(operation, later);
}

void launch(const std::vector<Operation>& operations) {
  FollowUps later;
  const auto issue_all = [&] {
    for (const Operation& operation : operations) issue(operation, later);
  };
  ccl::group(issue_all);
  for (const auto& step : later) step();
}

void run_task(const Task& task) {
  select_device(task.comm->device);
  task.run();
  if (task.pending) task.pending->keep();
}

void run_unattended(const Task& task) {
  guarded("making a communicator", [&] {
    try {
      run_task(task);
    } catch (...) {
      if (task.pending) task.pending->comm->finish_join(std::current_exception());
      throw;
    }
  });
}

/// Nothing can wait for the thread: ncclCommAbort must return while a rank is still missing.
void run_in_background(std::vector<Task> tasks) {
  std::vector<std::shared_ptr<void>> occupied;
  for (const Task& task : tasks) {
    if (task.pending) task.pending->keep();
    if (task.joins()) continue;
    occupied.push_back(task.comm->mark_in_progress());
    if (task.pending) occupied.push_back(task.pending->comm->mark_in_progress());
  }
  std::thread{[own = std::move(tasks), held = std::move(occupied)]() mutable {
    std::ranges::for_each(own, run_unattended);
    // This order matters, or the tasks would still count as calls once the state is ncclSuccess.
    own.clear();
    held.clear();
  }}.detach();
}

/// Each communicator's tasks get a thread. As in NCCL, only joining returns ncclInProgress.
ncclResult_t run(std::vector<Task> tasks) {
  ncclResult_t result = ncclSuccess;
  std::map<Comm*, std::vector<Task>> queues;
  for (Task& task : tasks) queues[task.comm.get()].push_back(std::move(task));
  std::vector<std::future<void>> running;
  for (auto& entry : queues) {
    std::vector<Task>& queue = entry.second;
    if (std::ranges::all_of(queue, &Task::in_background)) {
      if (queue.front().joins()) result = ncclInProgress;
      run_in_background(std::move(queue));
    } else {
      running.push_back(
          std::async(std::launch::async, [&queue] { std::ranges::for_each(queue, run_task); }));
    }
  }
  for (std::future<void>& one : running) one.get();
  return result;
}

/// Returns an empty group unless this one was the outermost.
Group end_group() {
  if (current_group.depth == 0) throw Failure{ncclInvalidUsage, "no group has been started"};
  return --current_group.depth == 0 ? std::exchange(current_group, {}) : Group{};
}

}  // namespace

ncclResult_t submit(Task task) {
  current_group.tasks.push_back(std::move(task));
  return current_group.depth == 0 ? run(std::exchange(current_group.tasks, {})) : ncclSuccess;
}

void submit(Operation operation) {
  if (current_group.depth > 0) return current_group.operations.push_back(std::move(operation));
  FollowUps later;
  issue(operation, later);
  for (const auto& step : later) step();
}

void fail_group() noexcept {
  if (current_group.depth > 0 && !current_group.failure)
    current_group.failure = std::current_exception();
}

}  // namespace compat

ncclResult_t ncclGroupStart() {
  ++compat::current_group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return compat::guarded(__func__, [] {
    compat::Group group = compat::end_group();
    if (group.failure) std::rethrow_exception(group.failure);
    if (!group.operations.empty()) compat::launch(group.operations);
    return compat::run(std::move(group.tasks));
  });
}

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* info) {
  if (info != nullptr) info->estimatedTime = NCCL_UNDEF_FLOAT;
  return compat::grouped(__func__, [] {
    compat::end_group();
    throw compat::Failure{ncclInvalidUsage, "ccl does not simulate groups; the calls were dropped"};
  });
}
