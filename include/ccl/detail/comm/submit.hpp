#pragma once

#include "../host/transfers/transfers.hpp"
#include "request_state.hpp"

// Sends a call on its way: to an executor at once, or into the group that is open.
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

/// Locks the communicator for as long as `guard` lives, and turns the arguments into `call`.
inline MaybeError admit(const CoreHandle& core, CallGuard& guard, Arguments& given,
                        const AnyReduction& reduction, bool on_device, Call& call) {
  if (!core || !*core) return empty_communicator();
  if (MaybeError error = (*core)->enter(guard, name_of(given.collective), given.where))
    return error;
  call.weight = reduction.weight;
  call.single_reduction = reduction.single_reduction;
  return (*core)->admit(given, on_device, call);
}

/// Adds a call to the open group.
inline Deferred& defer(Deferred::Kind kind, const CoreHandle& core) {
  Deferred& call = (*core)->spare_call();
  (*core)->spare_calls.available.pop();
  call.kind = kind;
  call.host.call = {};
  if (open_group->empty() || open_group->back().core != call.core) call.owner = core;
  open_group->push(call);
  return call;
}

[[gnu::noinline]] inline void defer_host(const CoreHandle& core, const HostCall& job,
                                         const AnyReduction& reduction) {
  Deferred& call = defer(Deferred::Kind::host, core);
  call.host.call = job.call;
  call.detach(call.host.call, reduction);
  call.host.reducer = {job.reducer.run, call.reduction.get(), job.reducer.granule};
}

/// Gives the engine its queues for sends and receives.
[[gnu::cold]] inline void add_transfers(HostExecutor& host) {
  const HostExecutor::Turn turn{host};
  host.engine().transfers() = std::make_unique<Transfers>(host.engine());
}

/// Only the code for transfers refers to their queues, so other programs do not contain them.
template <bool IsTransfer>
void prepare(HostExecutor& host) {
  if constexpr (IsTransfer) {
    if (!host.engine().transfers()) add_transfers(host);
  }
}

/// Runs the call to its end, or adds it to the open group. `job` comes with its reducer.
template <bool IsTransfer>
MaybeError submit_to_host(const CoreHandle& core, Arguments& given, const AnyReduction& reduction,
                          HostCall& job) {
  const ProfilerRange range{range_name_of(given.collective)};
  CallGuard guard;
  if (MaybeError error = admit(core, guard, given, reduction, false, job.call)) return error;
  prepare<IsTransfer>(*(*core)->host);
  if (open_group != nullptr) {
    defer_host(core, job, reduction);
  } else {
    (*core)->host->run(job);
  }
  return std::move(job.error);
}

/// Starts the call, and gives it to `request` unless it is done already.
template <bool IsTransfer>
MaybeError start_on_host(const CoreHandle& handle, Arguments& given, const AnyReduction& reduction,
                         const Reducer& reducer, Request& request) {
  if (open_group != nullptr) return async_in_group();
  if (!handle || !*handle) return empty_communicator();
  const ProfilerRange range{range_name_of(given.collective)};
  Core& core = **handle;
  CallGuard guard;
  if (MaybeError error = core.enter(guard, name_of(given.collective), given.where)) return error;
  Deferred& call = core.spare_call();
  HostCall& job = call.host;
  job.call = {.weight = reduction.weight, .single_reduction = reduction.single_reduction};
  if (MaybeError error = core.admit(given, false, job.call)) return error;
  call.detach(job.call, reduction);
  job.reducer = {reducer.run, call.reduction.get(), reducer.granule};
  prepare<IsTransfer>(*core.host);
  core.host->share();
  {
    const HostExecutor::Turn turn{*core.host};
    core.host->submit(job);
    if (job.is_done() && RequestAccess::set_done(request, call)) return {};
    core.spare_calls.available.pop();
    core.spare_calls.collect();
  }
  call.next = nullptr;
  core.pending.add(call);
  RequestAccess::adopt(request, call);
  return {};
}

/// Launches the call's kernel, or adds the call to the open group.
inline MaybeError submit_to_device(const CoreHandle& core, Arguments& given,
                                   const AnyReduction& reduction, const DeviceArguments& device) {
  const ProfilerRange range{range_name_of(given.collective)};
  const auto bytes_at = [&](const void* object) {
    return ByteView{static_cast<const std::byte*>(object), device.reduction_bytes};
  };
  DeviceCall job{.call = {},
                 .kernels = device.kernels,
                 .reduction = bytes_at(reduction.object),
                 .stream = device.stream};
  CallGuard guard;
  if (MaybeError error = admit(core, guard, given, reduction, true, job.call)) {
    const bool has_failed = error->code() != Errc::invalid_argument;
    if (has_failed && !(*core)->check(given, true, job.call)) (*core)->device->poison(job);
    return error;
  }
  if (open_group == nullptr) return (*core)->device->launch(job);
  Deferred& call = defer(Deferred::Kind::device, core);
  DeviceCall& kept = call.device.emplace(job);
  call.detach(kept.call, reduction);
  kept.reduction = bytes_at(call.reduction.get());
  return {};
}

/// Runs a blocking collective task, such as a split, now or at the end of the open group, and
/// raises its error.
inline void submit_task(const CoreHandle& core, const char* name, const std::source_location& where,
                        Function<MaybeError(Core&)> task, bool after_failure = false) {
  const auto submit = [&]() -> MaybeError {
    if (!core || !*core) return empty_communicator();
    CallGuard guard;
    if (MaybeError error = (*core)->enter(guard, name, where)) return error;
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
