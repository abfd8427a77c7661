#include "comm.hpp"

#include <cstdint>
#include <utility>

namespace compat {
namespace {

/// Handles are numbers that are never used again, so a stale one is always found out.
struct Handles {
  std::mutex mutex;
  std::map<ncclComm_t, std::shared_ptr<Comm>> live;
  std::uintptr_t last = 0;

  auto entry_of(ncclComm_t handle) {
    require(handle != nullptr, "the communicator is null");
    const auto entry = live.find(handle);
    require(entry != live.end(), "the communicator was destroyed, or never made");
    return entry;
  }
};

/// Never destroyed: CUDA may be gone by then, and a rank that exits says goodbye without it.
Handles& handles() {
  static Handles& only = *new Handles;
  return only;
}

}  // namespace

// A window waits for the streams as it goes, and a failed operation is holding them.
Comm::~Comm() {
  if (communicator_ && communicator_->status()) communicator_->abort();
}

ncclComm_t Comm::publish(std::shared_ptr<Comm> comm) {
  const std::lock_guard lock{handles().mutex};
  auto* const handle = reinterpret_cast<ncclComm_t>(handles().last += alignof(std::max_align_t));
  handles().live.emplace(handle, std::move(comm));
  return handle;
}

std::shared_ptr<Comm> Comm::find(ncclComm_t handle) {
  const std::lock_guard lock{handles().mutex};
  return handles().entry_of(handle)->second;
}

std::shared_ptr<Comm> Comm::retire(ncclComm_t handle) {
  const std::lock_guard lock{handles().mutex};
  return std::move(handles().live.extract(handles().entry_of(handle)).mapped());
}

void Comm::settle(Communicator communicator) {
  const std::lock_guard lock{mutex_};
  communicator_ = std::move(communicator);
  if (aborted_) communicator_->abort();
}

void Comm::settle(std::exception_ptr failure) {
  const std::lock_guard lock{mutex_};
  join_failure_ = std::move(failure);
}

Communicator& Comm::joined() {
  const std::lock_guard lock{mutex_};
  if (join_failure_) std::rethrow_exception(join_failure_);
  require(communicator_.has_value(),
          "the communicator is still being made: end the group, and wait until "
          "ncclCommGetAsyncError gives ncclSuccess");
  return *communicator_;
}

bool Comm::is_ready() {
  if (const std::lock_guard lock{mutex_}; !communicator_ && !join_failure_) return false;
  joined().check();
  return true;
}

void Comm::abort() {
  const std::lock_guard lock{mutex_};
  aborted_ = true;
  if (communicator_) communicator_->abort();
}

}  // namespace compat

using compat::Comm;
using compat::guarded;
using compat::required;

ncclResult_t ncclGetVersion(int* version) {
  return guarded(__func__, [&] { required(version, "version") = NCCL_VERSION_CODE; });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return guarded(__func__, [&] {
    const std::shared_ptr<Comm> found = Comm::find(comm);
    required(state, "state") = guarded("the communicator has failed", [&] {
      return found->is_ready() ? ncclSuccess : ncclInProgress;
    });
  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  return guarded(__func__, [&] { required(size, "size") = Comm::find(comm)->joined().size(); });
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return guarded(__func__, [&] { required(device, "device") = Comm::find(comm)->device; });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return guarded(__func__, [&] { required(rank, "rank") = Comm::find(comm)->joined().rank(); });
}
