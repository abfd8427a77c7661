#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "operation.hpp"

// A call is run at once, or at the end of the calling thread's outermost group.
namespace compat {

/// Gives out a handle now, and takes it back if it is not kept: joining may fail, or be dropped
/// with its group.
class Promise {
 public:
  Promise(ncclComm_t& place, std::shared_ptr<Comm> promised)
      : comm{std::move(promised)}, place_{&place}, handle_{Comm::publish(comm)} {
    place = handle_;
  }
  Promise(const Promise&) = delete;
  Promise& operator=(const Promise&) = delete;
  ~Promise() {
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
  /// Nobody waits for it. Its outcome is the state of the communicator that it makes.
  bool in_background = false;
  /// Of the communicator that it makes, if any.
  std::shared_ptr<Promise> promise{};

  /// It makes `comm` itself, and not a child.
  [[nodiscard]] bool joins() const { return promise && promise->comm == comm; }
};

/// A task of `owner` that fills `made` with what `make` returns.
template <class Make>
Task making(ncclComm_t& place, const std::shared_ptr<Comm>& made,
            const std::shared_ptr<Comm>& owner, Make make) {
  return {owner, [made, make] { made->settle(make()); }, !owner->options.blocking,
          std::make_shared<Promise>(place, made)};
}

ncclResult_t submit(Task task);
void submit(Operation operation);

/// Makes the end of the open group, if any, fail with the exception in flight and start nothing.
void spoil_group() noexcept;

/// `guarded`, for a call that can be part of a group.
template <class Body>
ncclResult_t grouped(const char* function, const Body& body) noexcept {
  return guarded(function, [&] {
    try {
      return body();
    } catch (...) {
      spoil_group();
      throw;
    }
  });
}

}  // namespace compat
