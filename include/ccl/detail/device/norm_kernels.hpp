#pragma once

#include "kernels.hpp"
#include "norm_work.hpp"

// Instantiates the kernels of all_reduce_rms_norm, in the file that makes the call.
#if defined(__CUDACC__)

#if __has_include("../../kernels/norm/entry.cuh")
#include "../../kernels/norm/entry.cuh"
#else
#include "../../../../kernels/norm/entry.cuh"
#endif

namespace ccl::inline v1::detail {

template <class T>
struct __attribute__((visibility("hidden"))) NormKernelsOf {
  static const KernelSet& get() {
    (void)&registration;
    static const NormKernels norm{
        .one_shot = {one_shot<0>(), one_shot<1>(), one_shot<2>()},
        .two_shot = kernel_address(&kernels::fused_norm_kernel<T, kernels::TwoShotExchange<T>>),
        .local = kernel_address(&kernels::local_norm_kernel<T>)};
    static const KernelSet all = [] {
      KernelSet set = KernelsOf<PlainReduction<T, OpCode::sum>, Collective::all_reduce>::get();
      set.norm = &norm;
      return set;
    }();
    return all;
  }

 private:
  template <std::size_t Index>
  static const void* one_shot() {
    constexpr int ranks = one_shot_shapes[Index].ranks;
    constexpr int slots = one_shot_shapes[Index].slots;
    return kernel_address(
        &kernels::fused_norm_kernel<T, kernels::OneShotExchange<T, ranks, slots>>);
  }

  static inline const KernelRegistry registration{get()};
};

}  // namespace ccl::inline v1::detail

#else

namespace ccl::inline v1::detail {

template <class T>
struct NormKernelsOf : KernelsOf<T, Collective::all_reduce> {};

}  // namespace ccl::inline v1::detail

#endif
