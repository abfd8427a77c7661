#pragma once

#include "../os/parallel.hpp"
#include "submit.hpp"

namespace ccl::inline v1::detail {

/// Starts the calls of a group together. A device call counts as done once it is enqueued.
class GroupLaunch {
 public:
  /// With `wait`, the caller's thread does the work where it can. Calls that remain in the list may
  /// still be running. If it returns an error, none of them is running.
  static MaybeError run(DeferredCalls& calls, bool wait) {
    if (calls.empty()) return std::nullopt;
    const ProfilerRange range{"ccl group"};
    // The group may be a communicator's last owner, which must outlive its guard.
    const CoreHandle owner = std::move(calls.front().owner);
    CallGuard guard;
    Core& first = *calls.front().core;
    if (MaybeError error = enter(guard, calls.front())) return error;
    if (!is_exchange(calls)) return GroupLaunch{calls}.run_mixed(owner, wait);
    if (first.checks_overlap && may_overlap(calls)) {
      if (MaybeError error = check_overlap(calls, first.buffer_uses)) return error;
    }
    return wait ? run_exchange(first, calls) : start_exchange(first, calls);
  }

 private:
  explicit GroupLaunch(DeferredCalls& calls) : calls_{calls} {}

  static MaybeError enter(CallGuard& guard, const Deferred& call) {
    const MaybeError error = call.core->enter(guard, "a group", call.call().where);
    if (!error) return std::nullopt;
    return located(*error, call.call().where);
  }

  /// Returns whether all are host calls of one communicator. That is an exchange, the most common
  /// group and often a short one, so it has a faster path.
  static bool is_exchange(const DeferredCalls& calls) {
    for (const Deferred& call : calls) {
      if (call.kind != Deferred::Kind::host || call.owner) return false;
    }
    return true;
  }

  /// Runs the calls to their end, and returns the first error.
  static MaybeError run_exchange(Core& core, DeferredCalls& calls) {
    const auto enqueue = [&](HostEngine& engine) {
      for (Deferred& call : calls) engine.enqueue(call.host);
    };
    core.host->run(enqueue, AllDone{&calls.front()});
    for (Deferred& call : calls) {
      if (call.reset()) continue;
      core.unchecked->mark_reported(*call.host.error);
      return call.host.error;
    }
    core.spare_calls.available.append(calls);
    return std::nullopt;
  }

  static MaybeError start_exchange(Core& core, DeferredCalls& calls) {
    core.host->share();
    {
      const HostExecutor::Turn turn{*core.host};
      for (Deferred& call : calls) core.host->submit(call.host);
      core.spare_calls.collect();
    }
    list_buffers(calls);
    return std::nullopt;
  }

  static void list_buffers(DeferredCalls& calls) {
    for (Deferred& call : calls) {
      if (!call.host.is_done()) call.core->pending.add(call);
    }
  }

  /// The first call's communicator, which `first` owns, has been entered.
  [[gnu::noinline]] MaybeError run_mixed(const CoreHandle& first, bool wait) {
    std::vector<CoreHandle> owners;
    std::vector<CallGuard> guards;
    for (Deferred& call : calls_) {
      const CoreHandle owner = std::move(call.owner);
      if (!owner || owner == first || index_of(owners, owner) >= 0) continue;
      owners.push_back(owner);
      if (MaybeError error = enter(guards.emplace_back(), call)) return error;
    }
    if ((*first)->checks_overlap && may_overlap(calls_)) {
      if (MaybeError error = check_overlap(calls_, (*first)->buffer_uses)) return error;
    }
    enqueue_device_calls();
    start_host_calls(wait);
    if (!wait) list_buffers(calls_);
    return {};
  }

  [[nodiscard]] std::vector<Core*> cores_with(Deferred::Kind kind) const {
    std::vector<Core*> cores;
    for (const Deferred& call : calls_) {
      if (call.kind == kind && index_of(cores, call.core) < 0) cores.push_back(call.core);
    }
    return cores;
  }

  void enqueue_device_calls() {
    const std::vector<Core*> cores = cores_with(Deferred::Kind::device);
    std::vector<Stream> taken;
    std::vector<DeviceCall> tasks;
    for (Core* core : cores) {
      tasks.clear();
      for (const Deferred& call : calls_) {
        if (call.device && call.core == core) tasks.push_back(*call.device);
      }
      record_error(*core, core->device->fork(tasks, taken));
    }
    for (Core* core : cores) record_error(*core, core->device->launch_forked());
    for (Core* core : cores) record_error(*core, core->device->join());
    for (Deferred& call : calls_) {
      if (call.kind == Deferred::Kind::device) call.host.mark_done();
    }
  }

  void record_error(const Core& core, const MaybeError& error) {
    if (!error) return;
    core.unchecked->record(*error);
    for (Deferred& call : calls_) {
      const bool affected = call.kind == Deferred::Kind::device && call.core == &core;
      if (affected && !call.host.error) call.host.error = error;
    }
  }

  void start_host_calls(bool wait) {
    const std::vector<Core*> with_tasks = cores_with(Deferred::Kind::task);
    if (wait && with_tasks.empty()) return run_host_calls();
    for (Core* core : cores_with(Deferred::Kind::host)) {
      if (index_of(with_tasks, core) < 0) start_in_order(*core);
    }
    run_tasks(with_tasks);
  }

  void run_host_calls() {
    for (Deferred& call : calls_) {
      if (call.kind != Deferred::Kind::host) continue;
      const HostExecutor::Turn turn{*call.executor};
      call.executor->engine().enqueue(call.host);
    }
    drive_calls(calls_.front());
  }

  /// Tasks block, so each communicator that has any gets a thread.
  void run_tasks(const std::vector<Core*>& cores) {
    if (cores.empty()) return;
    const MaybeError error = run_in_parallel(static_cast<int>(cores.size()), [&](int index) {
      start_in_order(*cores[static_cast<std::size_t>(index)]);
    });
    if (!error) return;
    for (Deferred& call : calls_) {
      if (call.kind == Deferred::Kind::device || index_of(cores, call.core) < 0) continue;
      call.core->host->engine().tracker().has_failed_call.store(true, std::memory_order_relaxed);
      call.host.error = call.core->control().fail(*error);
      call.host.mark_done();
    }
  }

  void start_in_order(Core& core) {
    for (Deferred& call : calls_) {
      if (call.kind == Deferred::Kind::device || call.core != &core) continue;
      if (call.kind == Deferred::Kind::task) {
        const MaybeError error = core.run_task(call.task, call.call().where);
        if (error) call.host.error = located(*error, call.call().where);
        call.host.mark_done();
      } else {
        core.host->share();
        const HostExecutor::Turn turn{*core.host};
        core.host->submit(call.host);
      }
    }
  }

  DeferredCalls& calls_;
};

}  // namespace ccl::inline v1::detail
