#pragma once

#include "../device/norm_work.hpp"
#include "any_communicator.hpp"
#include "typing.hpp"

// The typed part of all_reduce_rms_norm.
namespace ccl::inline v1::detail {

template <class T>
concept NormElement = RealElement<T> && (sizeof(T) == 2 || sizeof(T) == 4);

template <bool HasDevice, class In, class Residual, class Weight, class Out>
consteval bool check_norm_types() {
  using T = ElementOf<Out>;
  // The buffers are checked one at a time, so that a mistake in several is reported once.
  if constexpr (!check_buffer<In>()) {  // NOLINT(bugprone-branch-clone)
    return false;
  } else if constexpr (!check_buffer<Out>()) {
    return false;
  } else if constexpr (!check_buffer<Residual>()) {
    return false;
  } else if constexpr (!check_buffer<Weight>()) {
    return false;
  } else {
    constexpr bool writable = Writable<Residual> && Writable<Out>;
    constexpr bool same = std::same_as<ElementOf<In>, T> && std::same_as<ElementOf<Residual>, T> &&
                          std::same_as<ElementOf<Weight>, T>;
    static_assert(writable, "ccl: the residual and the output must not be const");
    static_assert(same, "ccl: all four buffers must have the same element type");
    static_assert(NormElement<T>, "ccl: all_reduce_rms_norm takes bfloat16, float16 or float");
    static_assert(HasDevice,
                  "ccl: a call with a stream needs a stack with CudaP2p, such as ccl::CudaStack");
    return writable && same && NormElement<T> && HasDevice;
  }
}

template <class T>
void norm_call(const AnyCommunicator& comm, Arguments&& given, Buffer residual, Buffer weight,
               float epsilon, Stream stream) {
  given.collective = Collective::all_reduce_rms_norm;
  given.element = Element<T>::kind;
  given.element_size = sizeof(T);
  comm.run_norm(given, residual, weight, epsilon,
                {&NormKernelsOf<typename Element<T>::Stored>::get(), sizeof(NormOperands), stream});
}

}  // namespace ccl::inline v1::detail
