#pragma once

#include <concepts>
#include <memory>
#include <type_traits>
#include <utility>

#include "../../group.hpp"
#include "../base/function.hpp"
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
struct FoldState {
  const void* fold = nullptr;
  std::shared_ptr<const void> (*copy)(const void*) = nullptr;
  Weight weight = 0;
  bool single_fold = false;
};

template <class Fold>
FoldState state_of(const BoundFold<Fold>& bound) {
  const auto copy = []([[maybe_unused]] const void* fold) -> std::shared_ptr<const void> {
    if constexpr (std::is_empty_v<Fold>) {
      // Needs no allocation, and no control block compiled for each type and op.
      static constexpr Fold stateless{};
      return {std::shared_ptr<const void>{}, &stateless};
    } else {
      return std::make_shared<Fold>(*static_cast<const Fold*>(fold));
    }
  };
  return {&bound.fold, copy, bound.weight, needs_single_fold<Fold>};
}

inline MaybeError admit(const CoreHandle& core, Arguments& given, const FoldState& state,
                        bool on_device, Call& call) {
  if (!core || !*core) return no_communicator();
  call.weight = state.weight;
  call.single_fold = state.single_fold;
  return (*core)->admit(given, on_device, call);
}

inline Deferred& defer(Deferred::Kind kind, const CoreHandle& core, const FoldState& state = {}) {
  DeferredCalls& calls = *open_group;
  DeferredCalls& spare = (*core)->spare_calls;
  if (kind == Deferred::Kind::host && !spare.empty()) {
    calls.splice(calls.end(), spare, spare.begin());
    calls.back().owner = core;
  } else {
    calls.emplace_back(kind, core);
  }
  if (state.copy != nullptr) calls.back().fold = state.copy(state.fold);
  return calls.back();
}

[[gnu::noinline]] inline void defer_host(const CoreHandle& core, const HostJob& job,
                                         const FoldState& state) {
  Deferred& call = defer(Deferred::Kind::host, core, state);
  call.keep(call.host.call, job.call);
  call.host.reducer = {job.reducer.run, call.fold.get(), job.reducer.granule};
}

inline void issue_on_host(const CoreHandle& core, Arguments& given, const FoldState& state,
                          const Reducer& reducer) {
  const ProfilerRange range{range_name_of(given.collective)};
  HostJob job{reducer};
  if (const MaybeError error = admit(core, given, state, false, job.call)) return raise(*error);
  if (open_group != nullptr) return defer_host(core, job, state);
  (*core)->host->run(job);
  if (job.error) raise(*job.error);
}

inline void issue_on_device(const CoreHandle& core, Arguments& given, const FoldState& state,
                            DeviceJob job) {
  const ProfilerRange range{range_name_of(given.collective)};
  if (const MaybeError error = admit(core, given, state, true, job.call)) return raise(*error);
  if (open_group == nullptr) {
    if (const MaybeError error = (*core)->device->launch(job)) raise(*error);
    return;
  }
  Deferred& call = defer(Deferred::Kind::device, core, state);
  DeviceJob& kept = call.device.emplace(job);
  call.keep(kept.call, job.call);
  kept.fold = {static_cast<const std::byte*>(call.fold.get()), job.fold.size()};
}

/// Runs a blocking collective step now, or at the end of the open group.
inline void issue_errand(const CoreHandle& core, const std::source_location& where,
                         Function<MaybeError(Core&)> step, bool after_failure = false) {
  if (!core || !*core) return raise(no_communicator());
  if (const MaybeError error = after_failure ? MaybeError{} : (*core)->failure())
    return raise(*error);
  auto errand = [step = std::move(step), where, &owner = **core] {
    owner.errand_place = where;
    return step(owner);
  };
  if (open_group != nullptr) {
    defer(Deferred::Kind::errand, core).errand = std::move(errand);
  } else if (const MaybeError error = errand()) {
    raise(*error);
  }
}

/// `Fold` is NoOp where nothing is folded.
template <class Fold, class How>
void issue_fold(const CoreHandle& core, Arguments& given, const BoundFold<Fold>& bound,
                const How& how) {
  constexpr bool folds = !std::same_as<Fold, NoOp>;
  const FoldState state = folds ? state_of(bound) : FoldState{};
  if constexpr (OnStream<How>) {
    DeviceJob job{.call = {}, .kernels = &KernelsOf<Fold>::get(), .fold = {}};
    if constexpr (is_functor_fold<Fold>) {
      static_assert(std::is_class_v<decltype(Fold::op)>,
                    "ccl: with a stream, the op must be a functor that is callable on the device");
    }
    if constexpr (!is_stateless<Fold>) job.fold = std::as_bytes(std::span{&bound.fold, 1});
    if constexpr (!std::same_as<How, int>) {
      job.stream = how;
    } else if (how != 0) {
      return raise(invalid_argument("the last argument is ", how, ", which is no stream"));
    }
    issue_on_device(core, given, state, job);
  } else if constexpr (folds) {
    issue_on_host(core, given, state, make_reducer(bound.fold));
  } else {
    issue_on_host(core, given, state, {});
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
    return group([&] { issue<HasDevice>(core, given, input, output, op, Blocking{}); }, how);
  } else {
    using T = ElementOf<Out>;
    given.input = buffer_of(input);
    given.output = buffer_of(output);
    given.element = Element<T>::kind;
    given.element_size = sizeof(T);
    if constexpr (std::same_as<Op, NoOp>) {
      issue_fold(core, given, BoundFold<NoOp>{}, how);
    } else {
      given.op = op_code<Op>;
      issue_fold(core, given, bind_fold<T>(op, core && *core ? (*core)->size() : 1), how);
    }
  }
}

}  // namespace ccl::inline v1::detail
