#pragma once

#include "kernel_set.hpp"

// Instantiates the kernels that a call needs, in the file that makes the call.
#if defined(__CUDACC__)

// kernels/ stands beside include/ in the source tree, and inside include/ccl/ once installed.
#if __has_include("../../kernels/entry.cuh")
#include "../../kernels/entry.cuh"
#else
#include "../../../../kernels/entry.cuh"
#endif

namespace ccl::inline v1::detail {

/// The emulator overloads this function to learn the parameters of each kernel.
template <class Kernel>
const void* kernel_address(Kernel* kernel) {
  return reinterpret_cast<const void*>(kernel);
}

template <class Reduction, Collective Kind>
struct __attribute__((visibility("hidden"))) KernelsOf {
  static const KernelSet& get() {
    (void)&registration;
    static const KernelSet kernels = instantiate(Algorithms{});
    return kernels;
  }

 private:
  static constexpr bool reduces = kernels::Reduces<Reduction>;
  using Op = std::conditional_t<reduces, Reduction, kernels::NoReduction>;

  template <class... Rows>
  static KernelSet instantiate(AlgorithmList<Rows...> /*table*/) {
    if constexpr (Kind == Collective::transfer) {
      return {.few_transfers = kernel_address(&kernels::sendrecv_kernel<ShortWorkList::capacity>),
              .many_transfers = kernel_address(&kernels::sendrecv_kernel<LongWorkList::capacity>)};
    } else if constexpr (std::is_same_v<Reduction, DeviceCounts>) {
      return {.simple = kernel_address(&kernels::device_counts_kernel<Reduction>)};
    } else {
      return {.ll_small = {small_kernel<Rows>()...},
              .ll = kernel_address(&kernels::ll_kernel<Op>),
              .ll_batch = kernel_address(&kernels::ll_batch_kernel<Op>),
              .simple = kernel_address(&kernels::simple_kernel<Op>),
              .granule = granule()};
    }
  }

  static constexpr std::size_t element_size() {
    if constexpr (reduces) return sizeof(typename Reduction::Value);
    return 1;
  }

  template <class Row>
  static const void* small_kernel() {
    constexpr bool serves = Kind == Collective::barrier ? std::is_same_v<Row, OneShotAllReduce>
                                                        : Row::collective == Kind;
    if constexpr (serves && kernels::serves<Op, Row> && growth_of<Op> == 1 &&
                  kernels::HasKernel<Row> && Row::ll_small_messages_per_slot(max_small_ranks) > 0 &&
                  sizeof(kernels::Word) % element_size() == 0) {
      return kernel_address(&kernels::ll_small_kernel<Row, Op>);
    }
    return nullptr;
  }

  static constexpr std::uint32_t granule() {
    constexpr std::size_t least = common_multiple(element_size(), sizeof(uint4));
    static_assert(least <= 2048,
                  "ccl: on a device, an element that is reduced can have at most "
                  "128 bytes, or 2048 if its size is a multiple of 16");
    static_assert(sizeof(Reduction) <= 1024, "ccl: a functor for a device can have at most 1 KiB");
    // Slices are whole cache lines too, if the element size allows it.
    return static_cast<std::uint32_t>(512 % least == 0 ? 512 : least);
  }

  static inline const KernelRegistry registration{get()};
};

[[gnu::visibility("hidden")]] inline const void* const upload_registration =
    KernelRegistry::upload = kernel_address(&kernels::upload_kernel<PartTable>);
[[gnu::visibility("hidden")]] inline const void* const arrive_registration =
    KernelRegistry::arrive = kernel_address(&kernels::arrive_kernel<BarrierArrival>);
[[gnu::visibility("hidden")]] inline const void* const install_registration =
    KernelRegistry::install = kernel_address(&kernels::install_kernel<QueueBatch>);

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
