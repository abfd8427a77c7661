#pragma once

#include "../util/raise.hpp"
#include "core.hpp"

// Sends a call on its way: to an executor at once, or into the group that is open.
namespace ccl::inline v1::detail {

inline Error empty_communicator() {
  return invalid_argument(
      "the communicator is empty: default-made, moved from, or split off with a negative colour or "
      "in a group that has not ended");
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
inline Deferred& defer(Deferred::Kind kind, const CoreHandle& core,
                       const AnyReduction& reduction = {}) {
  DeferredCalls& calls = *open_group;
  DeferredCalls& spare = (*core)->spare_calls;
  if (kind == Deferred::Kind::host && !spare.empty()) {
    calls.splice(calls.end(), spare, spare.begin());
    calls.back().owner = core;
  } else {
    calls.emplace_back(kind, core);
  }
  if (reduction.copy != nullptr) calls.back().reduction = reduction.copy(reduction.object);
  return calls.back();
}

[[gnu::noinline]] inline void defer_host(const CoreHandle& core, const HostCall& job,
                                         const AnyReduction& reduction) {
  Deferred& call = defer(Deferred::Kind::host, core, reduction);
  call.copy_call(call.host.call, job.call);
  call.host.reducer = {job.reducer.run, call.reduction.get(), job.reducer.granule};
}

/// Runs the call to its end, or adds it to the open group.
inline MaybeError submit_to_host(const CoreHandle& core, Arguments& given,
                                 const AnyReduction& reduction, const Reducer& reducer) {
  const ProfilerRange range{range_name_of(given.collective)};
  CallGuard guard;
  HostCall job{reducer};
  if (MaybeError error = admit(core, guard, given, reduction, false, job.call)) return error;
  if (open_group != nullptr) {
    defer_host(core, job, reduction);
  } else {
    (*core)->host->run(job);
  }
  return std::move(job.error);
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
  Deferred& call = defer(Deferred::Kind::device, core, reduction);
  DeviceCall& kept = call.device.emplace(job);
  call.copy_call(kept.call, job.call);
  kept.reduction = bytes_at(call.reduction.get());
  return {};
}

/// Runs a blocking collective task, such as a split, now or at the end of the open group.
inline MaybeError submit_task(const CoreHandle& core, const char* name,
                              const std::source_location& where, Function<MaybeError(Core&)> task,
                              bool after_failure = false) {
  if (!core || !*core) return empty_communicator();
  CallGuard guard;
  if (MaybeError error = (*core)->enter(guard, name, where)) return error;
  if (MaybeError error = after_failure ? MaybeError{} : (*core)->failure()) return error;
  if (open_group == nullptr) return (*core)->run_task(task, where);
  Deferred& call = defer(Deferred::Kind::task, core);
  call.host.call.where = where;
  call.task = std::move(task);
  return {};
}

}  // namespace ccl::inline v1::detail
