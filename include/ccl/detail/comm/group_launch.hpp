#pragma once

#include "../os/parallel.hpp"
#include "core.hpp"

namespace ccl::inline v1::detail {

/// Starts the calls of a group together. The latch of each opens when it is done, or for a device
/// call enqueued.
class GroupLaunch {
 public:
  /// With `wait`, the caller's thread does the work where it can. Calls that remain in the list may
  /// still be running. If it returns an error, none of them has been started.
  static MaybeError run(DeferredCalls& calls, bool wait) {
    if (calls.empty()) return {};
    const ProfilerRange range{"ccl group"};
    // The group may be a communicator's last owner, which must outlive its guard.
    CoreHandle owner;
    std::vector<CoreHandle> other_owners;
    CallGuard guard;
    std::vector<CallGuard> other_guards;
    Core& first = calls.front().core();
    if (MaybeError error = enter(guard, calls.front())) return error;
    for (const Deferred& call : calls) {
      if (&call.core() == &first || index_of(other_owners, call.owner) >= 0) continue;
      other_owners.push_back(call.owner);
      if (MaybeError error = enter(other_guards.emplace_back(), call)) return error;
    }
    if (first.checks_overlap && calls.size() > 1) {
      if (MaybeError error = check_overlap(calls, first.buffer_uses)) return error;
    }
    if (wait && other_owners.empty() && is_exchange(calls)) return run_exchange(calls, owner);
    owner = calls.front().owner;
    GroupLaunch{calls}.start(wait);
    return {};
  }

 private:
  explicit GroupLaunch(DeferredCalls& calls) : calls_{calls} {}

  static MaybeError enter(CallGuard& guard, const Deferred& call) {
    const MaybeError error = call.core().enter(guard, "a group", call.call().where);
    return error ? located(*error, call.call().where) : error;
  }

  /// Returns whether all are host calls that this thread can run on one engine. That is an
  /// exchange, the most common group and often a short one, so it has a faster path.
  static bool is_exchange(const DeferredCalls& calls) {
    for (const Deferred& call : calls) {
      if (call.kind != Deferred::Kind::host) return false;
    }
    return !calls.front().core().host->in_background();
  }

  /// Runs the calls to their end, and returns the first error. Their latches stay closed, so that
  /// the communicator can reuse the calls for its next group.
  static MaybeError run_exchange(DeferredCalls& calls, CoreHandle& owner) {
    Core& core = calls.front().core();
    for (Deferred& call : calls) core.host->engine().enqueue(call.host);
    core.host->drive();
    for (const Deferred& call : calls) {
      if (!call.host.error) continue;
      core.unchecked->mark_reported(*call.host.error);
      return call.host.error;
    }
    owner = std::move(calls.front().owner);
    for (Deferred& call : calls) {
      call.owner.reset();
      call.reduction.reset();
    }
    core.spare_calls.splice(core.spare_calls.begin(), calls);
    return {};
  }

  void start(bool wait) {
    for (Deferred& call : calls_) {
      call.communicator = call.owner;
      call.unchecked = call.core().unchecked;
      if (!wait) call.core().pending.add(call);
    }
    enqueue_device_calls();
    start_host_calls(wait);
    for (Deferred& call : calls_) call.owner.reset();
  }

  [[nodiscard]] std::vector<Core*> cores_with(Deferred::Kind kind) const {
    std::vector<Core*> cores;
    for (const Deferred& call : calls_) {
      if (call.kind == kind && index_of(cores, &call.core()) < 0) cores.push_back(&call.core());
    }
    return cores;
  }

  void enqueue_device_calls() {
    const std::vector<Core*> cores = cores_with(Deferred::Kind::device);
    std::vector<Stream> taken;
    std::vector<DeviceCall> jobs;
    for (Core* core : cores) {
      jobs.clear();
      for (const Deferred& call : calls_) {
        if (call.device && &call.core() == core) jobs.push_back(*call.device);
      }
      record_error(*core, core->device->fork(jobs, taken));
    }
    for (Core* core : cores) record_error(*core, core->device->launch_forked());
    for (Core* core : cores) record_error(*core, core->device->join());
    for (Deferred& call : calls_) {
      if (call.kind == Deferred::Kind::device) call.finished.open();
    }
  }

  void record_error(const Core& core, const MaybeError& error) {
    if (!error) return;
    core.unchecked->record(*error);
    for (Deferred& call : calls_) {
      const bool affected = call.kind == Deferred::Kind::device && &call.core() == &core;
      if (affected && !call.host.error) call.host.error = error;
    }
  }

  void start_host_calls(bool wait) {
    const std::vector<Core*> with_tasks = cores_with(Deferred::Kind::task);
    std::vector<HostEngine*> engines;
    bool oversubscribed = false;
    for (Core* core : cores_with(Deferred::Kind::host)) {
      if (index_of(with_tasks, core) >= 0) continue;
      const bool drive_here = wait && with_tasks.empty() && !core->host->in_background();
      start_in_order(*core, drive_here);
      if (drive_here) engines.push_back(&core->host->engine());
      oversubscribed = oversubscribed || core->host->oversubscribed();
    }
    Driver{}.drive(engines, oversubscribed, [] {});
    run_tasks(with_tasks);
  }

  /// Tasks block, so each communicator that has any gets a thread.
  void run_tasks(const std::vector<Core*>& cores) {
    if (cores.empty()) return;
    const MaybeError error = run_in_parallel(static_cast<int>(cores.size()), [&](int index) {
      start_in_order(*cores[static_cast<std::size_t>(index)], false);
    });
    if (!error) return;
    for (Deferred& call : calls_) {
      if (call.kind == Deferred::Kind::device || index_of(cores, &call.core()) < 0) continue;
      call.host.error = call.core().control().fail(*error);
      call.finished.open();
    }
  }

  void start_in_order(Core& core, bool drive_here) {
    for (Deferred& call : calls_) {
      if (call.kind == Deferred::Kind::device || &call.core() != &core) continue;
      call.host.finished = &call.finished;
      if (call.kind == Deferred::Kind::task) {
        const MaybeError error = core.run_task(call.task, call.call().where);
        if (error) call.host.error = located(*error, call.call().where);
        call.finished.open();
      } else if (drive_here) {
        core.host->engine().enqueue(call.host);
      } else {
        core.host->submit(call.host);
      }
    }
  }

  DeferredCalls& calls_;
};

}  // namespace ccl::inline v1::detail
