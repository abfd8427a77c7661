#pragma once

#include "any_communicator.hpp"
#include "type_digest.hpp"

// The only code that is instantiated for each call: it checks the types, picks the reduction loop
// or the kernels for them, and hands bytes to the runtime.
namespace ccl::inline v1::detail {

template <class How>
using Outcome = std::conditional_t<std::same_as<How, Async>, Request, void>;

/// `Narrow` is the type of an input that is reduced to `float`, and otherwise `void`.
template <Collective Kind, class Narrow, bool MayBePairwise, class Reduction>
const KernelSet& kernels_for([[maybe_unused]] const AnyCommunicator& comm,
                             [[maybe_unused]] const Arguments& given) {
  if constexpr (!std::is_void_v<Narrow>) {
    return KernelsOf<OrderedReduction<Reduction, Narrow>, Kind>::get();
  } else {
    if constexpr (MayBePairwise && !needs_single_reduction<Reduction>) {
      if ((given.flags & CallFlag::pairwise) != 0 && comm.size() > 2)
        return KernelsOf<OrderedReduction<Reduction>, Kind>::get();
    }
    return KernelsOf<Reduction, Kind>::get();
  }
}

/// `Reduction` is `NoOp` in a call that only moves data.
template <Collective Kind, class Narrow = void, bool MayBePairwise = false, class Reduction,
          class How>
Outcome<How> submit(const AnyCommunicator& comm, Arguments& given,
                    const BoundReduction<Reduction>& bound, const How& how) {
  constexpr bool reduces = !std::same_as<Reduction, NoOp>;
  AnyReduction reduction;
  if constexpr (reduces) reduction = erase_reduction(bound);
  if constexpr (std::same_as<How, StreamWithCounts>) {
    given.flags = CallFlag::device_counts;
    const BoundReduction<DeviceCounts> counts{how.counts};
    comm.run(given, erase_reduction(counts),
             DeviceArguments{&KernelsOf<DeviceCounts, Kind>::get(), sizeof(DeviceCounts), how});
  } else if constexpr (OnStream<How>) {
    if constexpr (is_functor_reduction<Reduction>) {
      static_assert(std::is_class_v<decltype(Reduction::op)>,
                    "ccl: with a stream, the op must be a functor that is callable on the device");
    }
    comm.run(given, reduction,
             DeviceArguments{&kernels_for<Kind, Narrow, MayBePairwise, Reduction>(comm, given),
                             is_stateless<Reduction> ? 0 : sizeof(Reduction), how});
  } else if constexpr (Kind == Collective::transfer && std::same_as<How, Async>) {
    return comm.start_transfer(given);
  } else if constexpr (Kind == Collective::transfer) {
    comm.transfer(given);
  } else {
    Reducer reducer;
    if constexpr (reduces) reducer = make_reducer(bound.reduction);
    if constexpr (!std::is_void_v<Narrow>) reducer = widening<Narrow>(reducer);
    if constexpr (std::same_as<How, Async>) {
      return comm.start(given, reduction, reducer);
    } else {
      comm.run(given, reduction, reducer);
    }
  }
}

/// `In` and `Out` are the types as the user passed them, so that a temporary is seen as one. Only
/// an exclusive scan has an `init`.
template <bool HasDevice, Collective Kind, class In, class Out, bool AnyOrder = false, class Op,
          class How>
Outcome<How> typed_call(const AnyCommunicator& comm, Arguments& given,
                        std::remove_reference_t<In>& input, std::remove_reference_t<Out>& output,
                        const Op& op, const How& how, [[maybe_unused]] const ElementOf<Out>* init) {
  using Input = ElementOf<In>;
  using T = ElementOf<Out>;
  if constexpr (is_reproducible<Op>) {
    given.flags = CallFlag::reproducible;
    if (op.order == Order::pairwise) given.flags |= CallFlag::pairwise;
    constexpr bool any_order = std::same_as<Op, Reproducible<decltype(Op::op), true>>;
    return typed_call<HasDevice, Kind, In, Out, any_order>(comm, given, input, output, op.op, how,
                                                           init);
  } else if constexpr (!check_types<Kind, In, Out, Op>()) {  // NOLINT(bugprone-branch-clone)
    return Outcome<How>();
  } else if constexpr (!check_mode<HasDevice, Kind, T, Op, How>()) {
    return Outcome<How>();
  } else {
    given.collective = Kind;
    given.input = buffer_of(input);
    given.output = buffer_of(output);
    given.element = Element<Input>::kind;
    given.element_size = sizeof(Input);
    given.holds_addresses = holds_addresses<T>();
    given.type_digest = type_digest<T>(op);
    if constexpr (std::same_as<Op, NoOp>) {
      return submit<Kind>(comm, given, BoundReduction<NoOp>{}, how);
    } else if constexpr (Kind == Collective::exclusive_scan) {
      given.op = op_code<Op>;
      given.init_digest = static_cast<std::uint16_t>(digest_of_value(*init) >> 48);
      return submit<Kind>(comm, given, with_init(bind_reduction<T>(op, 1), *init), how);
    } else {
      given.op = op_code<Op>;
      const int ranks = op_code<Op> == OpCode::avg ? max(comm.size(), 1) : 1;
      if constexpr (Widens<Kind, Input, T, Op>) {
        given.flags |= CallFlag::widens;
        return submit<Kind, typename Element<Input>::Stored>(comm, given,
                                                             bind_reduction<T>(op, ranks), how);
      } else {
        constexpr bool pairwise =
            AnyOrder && has_pairwise_kernels(Element<T>::kind, op_code<Op>, sizeof(T));
        return submit<Kind, void, pairwise>(comm, given, bind_reduction<T>(op, ranks), how);
      }
    }
  }
}

}  // namespace ccl::inline v1::detail
