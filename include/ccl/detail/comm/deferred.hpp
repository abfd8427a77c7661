#pragma once

#include "../api/any_communicator.hpp"
#include "../device/interface.hpp"
#include "../host/engine.hpp"
#include "unchecked_failure.hpp"

namespace ccl::inline v1::detail {

class PendingBuffers;

/// A call in a group or a request. It runs after the function that made it has returned, so it has
/// its own copy of everything but the buffers.
struct Deferred {
  enum class Kind { host, device, task };

  Deferred(Kind own_kind, const CoreHandle& core) : kind{own_kind}, owner{core} {}

  Kind kind;
  /// This keeps the communicator alive until the call is started.
  CoreHandle owner;
  /// After that, a `Request` reaches the communicator through this.
  std::weak_ptr<CoreSlot> communicator;
  std::shared_ptr<UncheckedFailure> unchecked;
  PendingBuffers* listed_in = nullptr;
  std::shared_ptr<const void> reduction;
  std::vector<Extent> parts;
  /// A copy for other threads to read, since the engine writes a sequence number into the original.
  Signature signature;

  HostCall host;
  Latch finished;
  std::optional<DeviceCall> device;
  /// A blocking collective task, such as a split. Its error goes into `host.error`.
  Function<MaybeError(Core&)> task;

  [[nodiscard]] Core& core() const { return **owner; }

  /// The call of a task holds only its source location.
  [[nodiscard]] const Call& call() const { return device ? device->call : host.call; }

  void copy_call(Call& kept, const Call& call) {
    kept = call;
    signature = call.signature;
    if (call.parts.empty()) return;
    parts.assign(call.parts.begin(), call.parts.end());
    kept.parts = parts;
  }
};

using DeferredCalls = std::list<Deferred>;

/// Collects this thread's calls while it is inside a group, and is null otherwise. Every library in
/// the process sees the same one, so that a group may span them.
[[gnu::visibility("default")]] inline thread_local DeferredCalls* open_group = nullptr;

}  // namespace ccl::inline v1::detail
