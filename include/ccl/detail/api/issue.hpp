#pragma once

#include <concepts>
#include <memory>
#include <type_traits>
#include <utility>

#include "../../group.hpp"
#include "../util/function.hpp"
#include "type_digest.hpp"
#include "typing.hpp"

// Sends a typed call on its way: at once, into the open group, or into the background.
namespace ccl::inline v1::detail {

using CoreHandle = std::shared_ptr<CoreSlot>;

inline Error no_communicator() {
  return invalid_argument(
      "the communicator is empty: default-made, moved from, or split off with a negative colour or "
      "in a group that has not ended");
}

/// A fold on the caller's stack, and how to copy it for a call that is put off.
struct ReductionState {
  const void* reduction = nullptr;
  std::shared_ptr<const void> (*copy)(const void*) = nullptr;
  Weight weight = 0;
  bool single_reduction = false;
};

template <class Reduction>
ReductionState state_of(const BoundReduction<Reduction>& bound) {
  const auto copy = []([[maybe_unused]] const void* reduction) -> std::shared_ptr<const void> {
    if constexpr (std::is_empty_v<Reduction>) {
      // Needs no allocation, and no control block compiled for each type and op.
      static constexpr Reduction stateless{};
      return {std::shared_ptr<const void>{}, &stateless};
    } else {
      return std::make_shared<Reduction>(*static_cast<const Reduction*>(reduction));
    }
  };
  return {&bound.reduction, copy, bound.weight, needs_single_reduction<Reduction>};
}

/// Gives the program an error of its communicator, which may be empty.
[[gnu::cold]] inline void raise_from(const CoreHandle& core, const Error& error,
                                     const std::source_location& where) {
  if (error.code() != Errc::invalid_argument) (*core)->unseen->tell(error);
  raise(located(error, where));
}

inline MaybeError admit(const CoreHandle& core, CallGuard& guard, Arguments& given,
                        const ReductionState& state, bool on_device, Call& call) {
  if (!core || !*core) return no_communicator();
  if (MaybeError error = (*core)->enter(guard, name_of(given.collective), given.where))
    return error;
  call.weight = state.weight;
  call.single_reduction = state.single_reduction;
  return (*core)->admit(given, on_device, call);
}

inline Deferred& defer(Deferred::Kind kind, const CoreHandle& core,
                       const ReductionState& state = {}) {
  DeferredCalls& calls = *open_group;
  DeferredCalls& spare = (*core)->spare_calls;
  if (kind == Deferred::Kind::host && !spare.empty()) {
    calls.splice(calls.end(), spare, spare.begin());
    calls.back().owner = core;
  } else {
    calls.emplace_back(kind, core);
  }
  if (state.copy != nullptr) calls.back().reduction = state.copy(state.reduction);
  return calls.back();
}

[[gnu::noinline]] inline void defer_host(const CoreHandle& core, const HostJob& job,
                                         const ReductionState& state) {
  Deferred& call = defer(Deferred::Kind::host, core, state);
  call.keep(call.host.call, job.call);
  call.host.reducer = {job.reducer.run, call.reduction.get(), job.reducer.granule};
}

inline MaybeError issue_on_host(const CoreHandle& core, Arguments& given,
                                const ReductionState& state, const Reducer& reducer) {
  const ProfilerRange range{range_name_of(given.collective)};
  CallGuard guard;
  HostJob job{reducer};
  if (MaybeError error = admit(core, guard, given, state, false, job.call)) return error;
  if (open_group != nullptr) {
    defer_host(core, job, state);
  } else {
    (*core)->host->run(job);
  }
  return std::move(job.error);
}

inline MaybeError issue_on_device(const CoreHandle& core, Arguments& given,
                                  const ReductionState& state, DeviceJob job) {
  const ProfilerRange range{range_name_of(given.collective)};
  CallGuard guard;
  if (MaybeError error = admit(core, guard, given, state, true, job.call)) {
    const bool has_failed = error->code() != Errc::invalid_argument;
    if (has_failed && !(*core)->check(given, true, job.call)) (*core)->device->poison(job);
    return error;
  }
  if (open_group == nullptr) return (*core)->device->launch(job);
  Deferred& call = defer(Deferred::Kind::device, core, state);
  DeviceJob& kept = call.device.emplace(job);
  call.keep(kept.call, job.call);
  kept.reduction = {static_cast<const std::byte*>(call.reduction.get()), job.reduction.size()};
  return {};
}

/// Runs a blocking collective step now, or at the end of the open group.
inline void issue_task(const CoreHandle& core, const char* name, const std::source_location& where,
                       Function<MaybeError(Core&)> step, bool after_failure = false) {
  const auto issue = [&]() -> MaybeError {
    if (!core || !*core) return no_communicator();
    CallGuard guard;
    if (MaybeError error = (*core)->enter(guard, name, where)) return error;
    if (MaybeError error = after_failure ? MaybeError{} : (*core)->failure()) return error;
    auto task = [step = std::move(step), where, &owner = **core] {
      owner.task_place = where;
      return step(owner);
    };
    if (open_group == nullptr) return task();
    Deferred& call = defer(Deferred::Kind::task, core);
    call.host.call.where = where;
    call.task = [task = std::move(task), where] {
      const MaybeError error = task();
      return error ? located(*error, where) : error;
    };
    return {};
  };
  if (const MaybeError error = issue()) raise_from(core, *error, where);
}

/// `Reduction` is NoOp where nothing is folded.
template <class Reduction, class How>
MaybeError issue_reduction(const CoreHandle& core, Arguments& given,
                           const BoundReduction<Reduction>& bound, const How& how) {
  constexpr bool reduces = !std::same_as<Reduction, NoOp>;
  const ReductionState state = reduces ? state_of(bound) : ReductionState{};
  if constexpr (OnStream<How>) {
    DeviceJob job{.call = {}, .kernels = &KernelsOf<Reduction>::get(), .reduction = {}};
    if constexpr (is_functor_reduction<Reduction>) {
      static_assert(std::is_class_v<decltype(Reduction::op)>,
                    "ccl: with a stream, the op must be a functor that is callable on the device");
    }
    if constexpr (!is_stateless<Reduction>)
      job.reduction = std::as_bytes(std::span{&bound.reduction, 1});
    job.stream = how;
    return issue_on_device(core, given, state, job);
  } else if constexpr (reduces) {
    return issue_on_host(core, given, state, make_reducer(bound.reduction));
  } else {
    return issue_on_host(core, given, state, {});
  }
}

template <class How>
using Outcome = std::conditional_t<std::same_as<How, Async>, Request, void>;

template <bool HasDevice, class In, class Out, class Op, class How>
Outcome<How> issue(const CoreHandle& core, Arguments& given, In&& input, Out&& output, const Op& op,
                   const How& how) {
  static_assert(HasDevice || !OnStream<How>,
                "ccl: a call with a stream needs a stack with CudaP2p, such as ccl::CudaStack");
  if constexpr (!check_types<In, Out, Op>() || (!HasDevice && OnStream<How>)) {
    return Outcome<How>();
  } else if constexpr (std::same_as<How, Async>) {
    return group([&] { issue<HasDevice>(core, given, input, output, op, Blocking{}); }, how,
                 given.where);
  } else {
    using T = ElementOf<Out>;
    given.input = buffer_of(input);
    given.output = buffer_of(output);
    given.element = Element<T>::kind;
    given.element_size = sizeof(T);
    given.holds_addresses = holds_addresses<T>();
    constexpr bool reduces = !std::same_as<Op, NoOp>;
    given.type_digest = type_digest < T, reduces && op_code<Op> == OpCode::functor > (op);
    const auto bind = [&] {
      if constexpr (reduces) {
        given.op = op_code<Op>;
        return bind_reduction<T>(op, core && *core ? (*core)->size() : 1);
      } else {
        return BoundReduction<NoOp>{};
      }
    };
    if (const MaybeError error = issue_reduction(core, given, bind(), how))
      raise_from(core, *error, given.where);
  }
}

}  // namespace ccl::inline v1::detail
