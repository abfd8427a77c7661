#include "group.hpp"

#include <future>
#include <map>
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

void run_in_order(const std::vector<Task>& tasks) {
  check_cuda(cudaSetDevice(tasks.front().comm->device), "select the device");
  for (const Task& task : tasks) task.run();
}

/// Each communicator's tasks get a thread.
ncclResult_t run(std::vector<Task> tasks) {
  ncclResult_t result = ncclSuccess;
  std::map<Comm*, std::vector<Task>> queues;
  for (Task& task : tasks) {
    if (task.in_background) result = ncclInProgress;
    queues[task.comm.get()].push_back(std::move(task));
  }
  std::vector<std::future<void>> running;
  running.reserve(queues.size());
  for (const auto& [comm, queue] : queues)
    running.push_back(std::async(std::launch::async, run_in_order, std::cref(queue)));
  for (std::future<void>& one : running) one.get();
  return result;
}

/// Empty unless it was the outermost.
Group end_group() {
  if (current_group.depth == 0) throw Failure{ncclInvalidUsage, "no group has been started"};
  return --current_group.depth == 0 ? std::exchange(current_group, {}) : Group{};
}

}  // namespace

ncclResult_t submit(Task task) {
  if (current_group.depth == 0) return run({std::move(task)});
  current_group.tasks.push_back(std::move(task));
  return ncclSuccess;
}

void submit(Operation operation) {
  if (current_group.depth > 0) return current_group.operations.push_back(std::move(operation));
  FollowUps later;
  issue(operation, later);
  for (const auto& step : later) step();
}

void spoil_group() noexcept {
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

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* /*info*/) {
  return compat::grouped(__func__, [] {
    compat::end_group();
    throw compat::Failure{ncclInvalidUsage, "ccl does not simulate groups; the calls were dropped"};
  });
}
