// Giving a communicator's device memory back, and taking it again.
#include <ccl/detail/device/executor.hpp>
#include <cstdint>

#include "group.hpp"

namespace compat {
namespace {

ncclResult_t set_suspended(const std::shared_ptr<Comm>& comm, bool suspends) {
  const Joined joined = comm->joined();
  if (comm->is_revoked()) throw Failure{ncclInvalidUsage, "the communicator was revoked"};
  const auto change = [joined, suspends] {
    ccl::detail::CudaExecutor& device = executor_of(*joined);
    if (device.is_suspended() == suspends) {
      throw Failure{ncclInvalidUsage, suspends ? "the communicator is suspended already"
                                               : "the communicator is not suspended"};
    }
    if (suspends) device.await_kernels();
    joined->barrier({}, no_location);
    if (suspends ? device.suspend() : device.resume()) joined->check(no_location);
  };
  return submit(Task{comm, change, !comm->options.blocking});
}

std::uint64_t statistic(Communicator& joined, ncclCommMemStat_t which) {
  const ccl::detail::CudaExecutor& device = executor_of(joined);
  const auto [releasable, kept] = device.memory_use();
  switch (which) {
    case ncclStatGpuMemSuspend:
      return releasable;
    case ncclStatGpuMemSuspended:
      return device.is_suspended() ? 1 : 0;
    case ncclStatGpuMemPersist:
      return kept;
    case ncclStatGpuMemTotal:
      return releasable + kept;
  }
  throw Failure{ncclInvalidArgument, "there is no such statistic"};
}

}  // namespace
}  // namespace compat

using compat::Comm;
using compat::grouped;
using compat::guarded;
using compat::required;

// As in NCCL, other flags ask for nothing.
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags) {
  return grouped(__func__, [&] {
    const std::shared_ptr<Comm> found = Comm::find(comm);
    return (flags & NCCL_SUSPEND_MEM) != 0 ? compat::set_suspended(found, true) : ncclSuccess;
  });
}

ncclResult_t ncclCommResume(ncclComm_t comm) {
  return grouped(__func__, [&] { return compat::set_suspended(Comm::find(comm), false); });
}

ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value) {
  return guarded(__func__, [&] {
    required(value, "value") = 0;
    *value = Comm::find(comm)->ask(
        [&](compat::Communicator& joined) { return compat::statistic(joined, stat); });
  });
}
