#pragma once

#include <type_traits>

#include "kernel_set.hpp"

#if defined(__CUDACC__)

// kernels/ stands beside include/ in the source tree, and inside include/ccl/ once installed.
#if __has_include("../../kernels/entry.cuh")
#include "../../kernels/entry.cuh"
#else
#include "../../../../kernels/entry.cuh"
#endif

namespace ccl::inline v1::detail {

template <class Kernel>
const void* kernel_address(Kernel* kernel) {
  return reinterpret_cast<const void*>(kernel);
}

template <class Reduction>
struct __attribute__((visibility("hidden"))) TypedKernels {
  static const KernelSet& get() {
    (void)&enlisted;
    static const KernelSet kernels = gather();
    return kernels;
  }

 private:
  static KernelSet gather() {
    KernelSet set{.ll = kernel_address(&kernels::ll<Reduction>),
                  .simple = kernel_address(&kernels::simple<Reduction>),
                  .batch = kernel_address(&kernels::batch<Reduction>)};
    if constexpr (kernels::Reduces<Reduction>) {
      constexpr std::size_t granule =
          common_multiple(sizeof(typename Reduction::Value), sizeof(uint4));
      static_assert(granule <= 2048,
                    "ccl: on a device, an element that is reduced can have at most "
                    "128 bytes, or 2048 if its size is a multiple of 16");
      static_assert(sizeof(Reduction) <= 1024,
                    "ccl: a functor for a device can have at most 1 KiB");
      // Whole sectors of the cache, where that is no burden.
      set.granule = static_cast<std::uint32_t>(512 % granule == 0 ? 512 : granule);
      if constexpr (sizeof(kernels::Word) % sizeof(typename Reduction::Value) == 0) {
        set.one_hop = kernel_address(&kernels::one_hop<Reduction>);
        set.two_shot = kernel_address(&kernels::two_shot<Reduction>);
        set.packed_ring = kernel_address(&kernels::packed_ring<Reduction>);
      }
    } else {
      set.one_hop = kernel_address(&kernels::one_hop<Reduction>);
      set.few_transfers = kernel_address(&kernels::transfers<ShortWorkList, Reduction>);
      set.many_transfers = kernel_address(&kernels::transfers<LongWorkList, Reduction>);
    }
    return set;
  }

  static inline const KernelRegistry enlisted{get()};
};

template <class Reduction, Collective Kind>
struct KernelsOf : TypedKernels<Reduction> {};

[[gnu::visibility("hidden")]] inline const void* const upload_kernel = KernelRegistry::upload =
    kernel_address(&kernels::upload<PartTable>);
[[gnu::visibility("hidden")]] inline const void* const arrive_kernel = KernelRegistry::arrive =
    kernel_address(&kernels::arrive<BarrierArrival>);

}  // namespace ccl::inline v1::detail

#else

namespace ccl::inline v1::detail {

template <class Reduction, Collective Kind>
struct KernelsOf {
  static_assert(std::is_void_v<Reduction>, "ccl: a call with a stream must be compiled by nvcc");
  static const KernelSet& get();
};

}  // namespace ccl::inline v1::detail

#endif
