#pragma once

#include "../api/any_communicator.hpp"
#include "../device/interface.hpp"
#include "../host/executor.hpp"
#include "unchecked_failure.hpp"

namespace ccl::inline v1::detail {

struct Deferred;
struct PendingBucket;

/// A buffer of a pending request, as `PendingBuffers` lists it.
struct PendingBuffer {
  const Deferred* call = nullptr;
  /// This is null while the buffer is not listed.
  PendingBucket* bucket = nullptr;
  PendingBuffer* next = nullptr;
  /// The pointer that points to this.
  PendingBuffer** link = nullptr;
};

/// A call in a group or a request. It runs after the function that made it has returned, so it has
/// its own copy of everything but the buffers. A communicator reuses those of its host calls.
struct Deferred {
  enum class Kind { host, device, task };

  Deferred(Core& own, const std::shared_ptr<HostExecutor>& host_executor,
           const std::shared_ptr<UncheckedFailure>& failure)
      : core{&own}, executor{host_executor}, unchecked{failure} {}

  Kind kind = Kind::host;
  Deferred* next = nullptr;
  /// A request may use this only during a turn, and only if the executor has not stopped.
  Core* core;
  /// This keeps the communicator alive until the group is started. A call that follows another of
  /// its communicator needs none.
  CoreHandle owner;
  std::shared_ptr<HostExecutor> executor;
  std::shared_ptr<UncheckedFailure> unchecked;
  ForkGuard guard;
  /// The first call of a request knows how many exceptions were in flight when that was made.
  int exceptions = 0;
  bool has_callback = false;
  /// The buffer that is read, and the one that is written.
  std::array<PendingBuffer, 2> buffers{{{this}, {this}}};
  std::shared_ptr<const void> reduction;
  std::vector<Extent> parts;
  /// A collective has this copy for other threads, since the engine numbers the original.
  Signature signature;

  /// This also holds the outcome of a device call or a task.
  HostCall host;
  std::optional<DeviceCall> device;
  /// A blocking collective task, such as a split.
  Function<MaybeError(Core&)> task;

  /// The call of a task holds only its source location.
  [[nodiscard]] const Call& call() const { return device ? device->call : host.call; }

  /// Copies what `kept`, which is this object's own call, still shares with the caller.
  void detach(Call& kept, const AnyReduction& given) {
    signature = kept.signature;
    if (given.copy != nullptr) reduction = given.copy(given.object);
    if (kept.parts.empty()) return;
    parts.assign(kept.parts.begin(), kept.parts.end());
    kept.parts = parts;
  }

  [[nodiscard]] bool is_reusable() const { return kind == Kind::host && !host.error; }

  /// Returns whether the call can be used again, and if so prepares it for that.
  bool reset() {
    if (!is_reusable()) return false;
    reduction.reset();
    // Relaxed: no other thread knows of the call any more.
    host.done.store(false, std::memory_order_relaxed);
    host.in_background = host.withdrawn = has_callback = false;
    host.source = -1;
    return true;
  }
};

using DeferredCalls = OwningQueue<Deferred>;

/// The calls of a request, from the first on.
struct CallRange {
  Deferred* first;

  [[nodiscard]] DeferredCalls::Iterator begin() const { return {first}; }
  [[nodiscard]] static DeferredCalls::Iterator end() { return {nullptr}; }
};

/// The calls that a communicator keeps for reuse, so that groups and requests stop allocating.
struct SpareCalls {
  static constexpr int max_returned = 1024;

  /// Makes the returned calls available. This needs both the `CallGuard` and a turn.
  void collect() {
    if (!available.empty()) return;
    available.append(returned);
    returned_count = 0;
  }

  [[nodiscard]] bool has_room_for(int calls) const {
    return returned_count + calls <= max_returned;
  }

  /// Returns whether the call is kept for reuse. This needs a turn.
  bool take_back(Deferred& call) {
    if (!has_room_for(1) || !call.reset()) return false;
    returned.push(call);
    ++returned_count;
    return true;
  }

  /// This belongs to the thread that holds the `CallGuard`.
  DeferredCalls available;
  /// Requests may end on any thread, so they return their calls here, during a turn.
  DeferredCalls returned;
  int returned_count = 0;
};

/// Collects this thread's calls while it is inside a group, and is null otherwise. Every library in
/// the process sees the same one, so that a group may span them.
[[gnu::visibility("default")]] inline thread_local DeferredCalls* open_group = nullptr;

}  // namespace ccl::inline v1::detail
