#pragma once

#include <functional>
#include <memory>

#include "operation.hpp"

// A call is run at once, or at the end of the calling thread's outermost group.
namespace compat {

/// A step that waits for other ranks, which this thread may be driving too.
struct Task {
  /// The tasks of one communicator run in order, on its device.
  std::shared_ptr<Comm> comm;
  std::function<void()> run;
  /// `run` only starts it, so the caller is told ncclInProgress.
  bool in_background = false;
};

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
