#include "comm.hpp"

#include <atomic>
#include <ccl/detail/device/executor.hpp>
#include <chrono>
#include <cstdint>
#include <future>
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

/// The table is never destroyed. CUDA may be gone by then, and a rank that exits tells its peers
/// without it.
Handles& handles() {
  static Handles& only = *new Handles;
  return only;
}

/// Returns true if nothing has failed, or if another rank has aborted and no call of this rank has
/// failed by it yet. PyTorch would blame such an error on work that has completed, and end the
/// process.
bool is_unaffected(Communicator& communicator) {
  ccl::detail::Core& core = core_of(communicator);
  if (!core.guard.original()) return false;
  core.device->collect_faults();
  const ccl::MaybeError failure = core.control().health().recorded();
  return !failure || (failure->code() == ccl::Errc::aborted && !core.device->has_failed_call() &&
                      !core.unchecked->is_known());
}

/// Fails the communicator on every rank, unless this rank has nothing pending. The caller must
/// first make sure that no new call can begin.
void interrupt(const Joined& joined, int device) {
  if (joined.use_count() > 1 || joined->status()) return joined->abort();
  // Acquire: pairs with the release by which the last call let go of it.
  std::atomic_thread_fence(std::memory_order_acquire);
  // The query gets a thread, since CUDA may block it behind a thread of the program that waits for
  // a pending kernel.
  std::future<bool> idle = std::async(std::launch::async, [&] {
    return cudaSetDevice(device) == cudaSuccess && core_of(*joined).device->is_idle();
  });
  if (idle.wait_for(std::chrono::seconds{3}) != std::future_status::ready || !idle.get())
    joined->abort();
}

}  // namespace

ccl::detail::CudaExecutor& executor_of(Communicator& communicator) {
  return static_cast<ccl::detail::CudaExecutor&>(*core_of(communicator).device);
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

void Comm::finish_join(Communicator communicator) {
  core_of(communicator).checks_overlap = false;
  const std::lock_guard lock{mutex_};
  if (failure_) return communicator.abort();
  communicator_ = std::make_shared<Communicator>(std::move(communicator));
}

void Comm::finish_join(std::exception_ptr failure) {
  const std::lock_guard lock{mutex_};
  failure_ = std::move(failure);
}

std::shared_ptr<void> Comm::mark_in_progress() {
  {
    const std::lock_guard lock{mutex_};
    ++occupants_;
  }
  return {nullptr, [self = shared_from_this()](void*) {
            const std::lock_guard lock{self->mutex_};
            --self->occupants_;
            self->vacated_.notify_all();
          }};
}

const Joined& Comm::await(std::unique_lock<std::mutex>& lock) {
  vacated_.wait(lock, [this] { return occupants_ == 0 || failure_; });
  if (failure_) std::rethrow_exception(failure_);
  require(communicator_ != nullptr,
          "the communicator is still being made: end the group, and wait until "
          "ncclCommGetAsyncError gives ncclSuccess");
  return communicator_;
}

Joined Comm::joined() {
  std::unique_lock lock{mutex_};
  return await(lock);
}

Joined Comm::usable() {
  std::unique_lock lock{mutex_};
  const Joined& joined = await(lock);
  if (revoked_) throw Failure{ncclInvalidUsage, "the communicator was revoked"};
  if (executor_of(*joined).is_suspended())
    throw Failure{ncclInvalidUsage, "the communicator is suspended; call ncclCommResume first"};
  return joined;
}

bool Comm::is_ready() {
  const std::lock_guard lock{mutex_};
  if (failure_) std::rethrow_exception(failure_);
  if (occupants_ > 0 || !communicator_) return false;
  if (!revoked_ && !is_unaffected(*communicator_)) communicator_->check();
  return true;
}

bool Comm::has_ended() {
  const std::lock_guard lock{mutex_};
  return failure_ != nullptr;
}

bool Comm::is_revoked() {
  const std::lock_guard lock{mutex_};
  return revoked_;
}

void Comm::revoke() {
  const std::lock_guard lock{mutex_};
  if (failure_) std::rethrow_exception(failure_);
  require(communicator_ != nullptr, "the communicator is still being made");
  revoked_ = true;
  interrupt(communicator_, device);
  if (communicator_.use_count() == 1) core_of(*communicator_).device->synchronize();
}

void Comm::abort() {
  std::unique_lock lock{mutex_};
  failure_ = std::make_exception_ptr(Failure{ncclInvalidUsage, "the communicator was aborted"});
  vacated_.notify_all();
  const Joined leaving = std::move(communicator_);
  lock.unlock();
  if (leaving) interrupt(leaving, device);
}

void Comm::destroy() {
  std::unique_lock lock{mutex_};
  vacated_.wait(lock, [this] { return occupants_ == 0; });
  const Joined leaving = std::move(communicator_);
  lock.unlock();
}

}  // namespace compat
