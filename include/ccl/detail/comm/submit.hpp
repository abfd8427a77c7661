#pragma once

#include "device_counts.hpp"
#include "request_state.hpp"

// Passes a call to an executor, or adds it to the open group.
namespace ccl::inline v1::detail {

inline Error empty_communicator() {
  return invalid_argument(
      "the communicator is empty: default-made, moved from, or split off with a negative colour or "
      "in a group that has not ended");
}

[[gnu::cold]] inline Error async_in_group() {
  return invalid_argument(
      "ccl::async cannot be used inside a group; give it to the outermost group");
}

/// Gives the program an error of a communicator. An empty one has only `invalid_argument`s.
[[gnu::cold]] inline void raise_from(const CoreHandle& core, const Error& error,
                                     const std::source_location& where) {
  if (error.code() != Errc::invalid_argument) (*core)->unchecked->mark_reported(error);
  raise(located(error, where));
}

/// Locks the communicator for as long as `guard` lives.
inline MaybeError enter(const CoreHandle& core, CallGuard& guard, const char* name,
                        const std::source_location& where) {
  if (!core || !*core) return empty_communicator();
  return (*core)->enter(guard, name, where);
}

/// Moves the communicator's next spare call into the open group.
inline Deferred& defer(Deferred::Kind kind, const CoreHandle& core) {
  Deferred& call = (*core)->spare_call();
  (*core)->spare_calls.available.pop();
  call.kind = kind;
  if (kind != Deferred::Kind::host) call.host.call = {};
  if (open_group->empty() || open_group->back().core != call.core) call.owner = core;
  open_group->push(call);
  return call;
}

/// Tells `submit_to_host` and `start_on_host` how to treat a collective.
struct HostCollective {
  /// Turns the arguments into `task`, which may have been another call before.
  MaybeError admit(Core& core, Arguments& given, HostCall& task) const {
    task.reducer = reducer;
    task.call.parts = {};
    task.call.weight = reduction.weight;
    task.call.single_reduction = reduction.single_reduction;
    task.call.peer = -1;
    task.call.sends = false;
    return core.admit(given, false, task.call);
  }

  /// Makes an admitted call independent of its caller's stack.
  void detach(Deferred& call) const {
    call.detach(call.host.call, reduction);
    call.host.reducer.reduction = call.reduction.get();
  }

  const AnyReduction& reduction;
  const Reducer& reducer;
};

template <class Kind>
[[gnu::noinline]] MaybeError defer_host(const CoreHandle& core, Arguments& given,
                                        const Kind& kind) {
  Deferred& call = (*core)->spare_call();
  if (MaybeError error = kind.admit(**core, given, call.host)) return error;
  kind.detach(call);
  defer(Deferred::Kind::host, core);
  return std::nullopt;
}

/// Runs the call to its end, or adds it to the open group.
template <class Kind>
MaybeError submit_to_host(const CoreHandle& core, Arguments& given, const Kind& kind) {
  const ProfilerRange range{range_name_of(given.collective)};
  CallGuard guard;
  if (MaybeError error = enter(core, guard, name_of(given.collective), given.where)) return error;
  if (open_group != nullptr) return defer_host(core, given, kind);
  HostCall task;
  if (MaybeError error = kind.admit(**core, given, task)) return error;
  (*core)->host->run(task);
  return std::move(task.error);
}

/// Starts the call, and gives it to `request` unless it is done already.
template <class Kind>
MaybeError start_on_host(const CoreHandle& handle, Arguments& given, const Kind& kind,
                         Request& request) {
  if (open_group != nullptr) return async_in_group();
  const ProfilerRange range{range_name_of(given.collective)};
  CallGuard guard;
  if (MaybeError error = enter(handle, guard, name_of(given.collective), given.where)) return error;
  Core& core = **handle;
  HostExecutor& host = *core.host;
  Deferred& call = core.spare_call();
  if (MaybeError error = kind.admit(core, given, call.host)) return error;
  kind.detach(call);
  host.share();
  {
    const HostExecutor::Turn turn{host};
    host.submit(call.host);
    if (call.host.is_done() && RequestAccess::set_done(request, call)) return std::nullopt;
    core.spare_calls.available.pop();
    core.spare_calls.collect();
  }
  call.next = nullptr;
  core.pending.add(call);
  RequestAccess::adopt(request, call);
  return std::nullopt;
}

/// Launches the call's kernel, or adds the call to the open group.
inline MaybeError submit_to_device(const CoreHandle& core, Arguments& given,
                                   const AnyReduction& reduction, const DeviceArguments& device,
                                   const ExtraBuffers& extra = {}) {
  const ProfilerRange range{range_name_of(given.collective)};
  const auto bytes_at = [&](const void* object) {
    return ByteView{static_cast<const std::byte*>(object), device.reduction_bytes};
  };
  DeviceCall task{
      .call = {.weight = reduction.weight, .single_reduction = reduction.single_reduction},
      .kernels = device.kernels,
      .reduction = bytes_at(reduction.object),
      .stream = device.stream,
      .extra = extra};
  CallGuard guard;
  if (MaybeError error = enter(core, guard, name_of(given.collective), given.where)) return error;
  if (MaybeError error = (*core)->admit(given, true, task.call)) {
    const bool has_failed = error->code() != Errc::invalid_argument;
    if (has_failed && !(*core)->check(given, true, task.call)) (*core)->device->poison(task);
    return error;
  }
  if (task.call.signature.has(CallFlag::device_counts)) {
    const auto& counts = *static_cast<const DeviceCounts*>(reduction.object);
    if (MaybeError error = check_device_counts(**core, task.call, counts)) return error;
    task.extra = {counts.input.extent(), counts.output.extent()};
  }
  if (open_group == nullptr) return (*core)->device->launch(task);
  Deferred& call = defer(Deferred::Kind::device, core);
  DeviceCall& kept = call.device.emplace(task);
  call.detach(kept.call, reduction);
  kept.reduction = bytes_at(call.reduction.get());
  return {};
}

/// Runs a blocking collective task, such as a split, now or at the end of the open group, and
/// raises its error.
inline void submit_task(const CoreHandle& core, const char* name, const std::source_location& where,
                        Function<MaybeError(Core&)> task, bool after_failure = false) {
  const auto submit = [&]() -> MaybeError {
    CallGuard guard;
    if (MaybeError error = enter(core, guard, name, where)) return error;
    if (MaybeError error = after_failure ? MaybeError{} : (*core)->failure()) return error;
    if (open_group == nullptr) return (*core)->run_task(task, where);
    Deferred& call = defer(Deferred::Kind::task, core);
    call.host.call.where = where;
    call.task = std::move(task);
    return {};
  };
  if (const MaybeError error = submit()) raise_from(core, *error, where);
}

}  // namespace ccl::inline v1::detail
