#pragma once

#include "shared_engine.hpp"

namespace ccl::inline v1::detail {

/// The engines of the process that have a progress thread. A thread that waits for long on one
/// communicator may be waiting for its own calls on another, and need not leave those for a tick.
/// Each shared library may have its own list, so an engine keeps a pointer to the one it is in.
class BackgroundEngines {
 public:
  /// Like `instance_of_process`, but it does not allocate, since any call's wait may be the first.
  [[gnu::cold]] static BackgroundEngines& get() {
    static constinit BackgroundEngines only;
    static ForkGuard guard;
    const auto no_fork = ForkWatch::get().hold();
    if (!std::exchange(guard, {}).original()) std::construct_at(&only);
    return only;
  }

  // None of these may be called during a turn.

  void add(SharedEngine& engine) {
    const std::lock_guard lock{lock_};
    engines_.push(engine);
  }

  void remove(const SharedEngine& engine) {
    const std::lock_guard lock{lock_};
    engines_.take_if([&](const SharedEngine& one) { return &one == &engine; });
  }

  /// Has the progress threads drive the calls that this thread has started, but for `driven`.
  void hand_over(std::span<SharedEngine* const> driven) {
    const std::lock_guard lock{lock_};
    for (SharedEngine& engine : engines_) {
      if (index_of(driven, &engine) < 0) engine.hand_over();
    }
  }

 private:
  TicketLock lock_;
  IntrusiveQueue<SharedEngine> engines_;
};

}  // namespace ccl::inline v1::detail
