#pragma once

#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "../device/interface.hpp"
#include "../host/engine.hpp"
#include "../util/function.hpp"
#include "unseen_failure.hpp"

namespace ccl::inline v1::detail {

struct Core;
class PendingBuffers;

struct CoreDeleter {
  inline void operator()(Core* core) const;
};

/// What a Communicator points to. It is empty until a `split` inside a group has run.
using CoreSlot = std::unique_ptr<Core, CoreDeleter>;

/// A call that runs after the function that made it has returned, with its own copy of all but the
/// buffers.
struct Deferred {
  enum class Kind { host, device, task };

  Deferred(Kind own_kind, const std::shared_ptr<CoreSlot>& core) : kind{own_kind}, owner{core} {}

  Kind kind;
  /// Held only until the call is started.
  std::shared_ptr<CoreSlot> owner;
  /// From then on, for its `Request`.
  std::weak_ptr<CoreSlot> communicator;
  std::shared_ptr<UnseenFailure> unseen;
  PendingBuffers* listed_in = nullptr;
  std::shared_ptr<const void> reduction;
  std::vector<Extent> parts;
  /// For other threads to read, since the engine numbers the call's own.
  Signature signature;

  HostJob host;
  Latch finished;
  std::optional<DeviceJob> device;
  /// A blocking collective step, such as a split. Its error lands in `host.error`.
  Function<MaybeError()> task;

  [[nodiscard]] Core& core() const { return **owner; }

  /// An task's has only its place.
  [[nodiscard]] const Call& call() const { return device ? device->call : host.call; }

  void keep(Call& kept, const Call& call) {
    kept = call;
    signature = call.signature;
    if (call.parts.empty()) return;
    parts.assign(call.parts.begin(), call.parts.end());
    kept.parts = parts;
  }
};

using DeferredCalls = std::list<Deferred>;

/// Where this thread's calls go while it is inside a group, else null. Visible to every library in
/// the process, so that a group may span them.
[[gnu::visibility("default")]] inline thread_local DeferredCalls* open_group = nullptr;

}  // namespace ccl::inline v1::detail
