#pragma once

#include "any_communicator.hpp"
#include "type_digest.hpp"

// The only code that is instantiated for each call: it checks the types, picks the reduction loop
// or the kernels for them, and hands bytes to the runtime.
namespace ccl::inline v1::detail {

template <class How>
using Outcome = std::conditional_t<std::same_as<How, Async>, Request, void>;

/// `Reduction` is `NoOp` in a call that only moves data.
template <Collective Kind, class Reduction, class How>
Outcome<How> submit(const AnyCommunicator& comm, Arguments& given,
                    const BoundReduction<Reduction>& bound, const How& how) {
  constexpr bool reduces = !std::same_as<Reduction, NoOp>;
  AnyReduction reduction;
  if constexpr (reduces) reduction = erase_reduction(bound);
  if constexpr (OnStream<How>) {
    if constexpr (is_functor_reduction<Reduction>) {
      static_assert(std::is_class_v<decltype(Reduction::op)>,
                    "ccl: with a stream, the op must be a functor that is callable on the device");
    }
    comm.run(given, reduction,
             DeviceArguments{&KernelsOf<Reduction, Kind>::get(),
                             is_stateless<Reduction> ? 0 : sizeof(Reduction), how});
  } else {
    Reducer reducer;
    if constexpr (reduces) reducer = make_reducer(bound.reduction);
    if constexpr (std::same_as<How, Async>) {
      return comm.start(given, reduction, reducer);
    } else {
      comm.run(given, reduction, reducer);
    }
  }
}

/// `In` and `Out` are the types as the user passed them, so that a temporary is seen as one.
template <bool HasDevice, Collective Kind, class In, class Out, class Op, class How>
Outcome<How> typed_call(const AnyCommunicator& comm, Arguments& given,
                        std::remove_reference_t<In>& input, std::remove_reference_t<Out>& output,
                        const Op& op, const How& how) {
  static_assert(HasDevice || !OnStream<How>,
                "ccl: a call with a stream needs a stack with CudaP2p, such as ccl::CudaStack");
  if constexpr (!check_types<In, Out, Op>() || (!HasDevice && OnStream<How>)) {
    return Outcome<How>();
  } else {
    using T = ElementOf<Out>;
    given.collective = Kind;
    given.input = buffer_of(input);
    given.output = buffer_of(output);
    given.element = Element<T>::kind;
    given.element_size = sizeof(T);
    given.holds_addresses = holds_addresses<T>();
    given.type_digest = type_digest<T>(op);
    if constexpr (std::same_as<Op, NoOp>) {
      return submit<Kind>(comm, given, BoundReduction<NoOp>{}, how);
    } else {
      given.op = op_code<Op>;
      const int ranks = op_code<Op> == OpCode::avg ? max(comm.size(), 1) : 1;
      return submit<Kind>(comm, given, bind_reduction<T>(op, ranks), how);
    }
  }
}

}  // namespace ccl::inline v1::detail
