#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "operation.hpp"

// A call is run at once, or at the end of the calling thread's outermost group.
namespace compat {

/// Gives out a handle now, and takes it back if it is not kept: joining may fail, or be dropped
/// with its group.
class PendingHandle {
 public:
  PendingHandle(ncclComm_t& place, std::shared_ptr<Comm> promised)
      : comm{std::move(promised)}, place_{&place}, handle_{Comm::publish(comm)} {
    place = handle_;
  }
  PendingHandle(const PendingHandle&) = delete;
  PendingHandle& operator=(const PendingHandle&) = delete;
  ~PendingHandle() {
    if (place_ == nullptr) return;
    *place_ = nullptr;
    guarded("ncclGroupEnd", [this] { Comm::retire(handle_); });
  }

  void keep() { place_ = nullptr; }

  const std::shared_ptr<Comm> comm;

 private:
  ncclComm_t* place_;
  ncclComm_t handle_;
};

/// A step that waits for other ranks, which this thread may be driving too.
struct Task {
  /// The tasks of one communicator run in order, on its device.
  std::shared_ptr<Comm> comm;
  std::function<void()> run;
  /// Whether nobody waits for the task. Its result is then the state of the communicator that it
  /// makes.
  bool in_background = false;
  /// The handle of the communicator that the task makes, if it makes one.
  std::shared_ptr<PendingHandle> pending{};

  /// Returns whether the task makes `comm` itself, and not a child of it.
  [[nodiscard]] bool joins() const { return pending && pending->comm == comm; }
};

/// A task of `owner` that fills `made` with what `make` returns.
template <class Make>
Task making(ncclComm_t& place, const std::shared_ptr<Comm>& made,
            const std::shared_ptr<Comm>& owner, Make make) {
  return {owner, [made, make = std::move(make)] { made->finish_join(make()); },
          !owner->options.blocking, std::make_shared<PendingHandle>(place, made)};
}

ncclResult_t submit(Task task);
void submit(Operation operation);

/// Makes the end of the open group, if any, fail with the exception in flight and start nothing.
void fail_group() noexcept;

/// Like `guarded`, for a call that can be part of a group.
template <class Body>
ncclResult_t grouped(const char* function, const Body& body) noexcept {
  return guarded(function, [&] {
    try {
      return body();
    } catch (...) {
      fail_group();
      throw;
    }
  });
}

}  // namespace compat
