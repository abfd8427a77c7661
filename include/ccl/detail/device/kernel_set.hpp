#pragma once

#include "../algorithms/slicing.hpp"
#include "../algorithms/table.hpp"

/// What `cudaStream_t` points to. Naming it keeps CUDA's headers out of host programs.
struct CUstream_st;  // NOLINT(readability-identifier-naming)

// What a typed device call hands to the untyped runtime.
namespace ccl::inline v1::detail {

using Stream = CUstream_st*;

struct NormKernels;

/// The addresses of the kernels that can run a call, as cudaLaunchKernel takes them.
struct KernelSet {
  /// By algorithm. It is null if there is no such kernel, or if elements do not fit 8-byte words.
  std::array<const void*, algorithm_count> ll_small{};
  /// All reducing collectives of one type and op share these, and so do all that only move data.
  const void* ll = nullptr;
  const void* ll_batch = nullptr;
  const void* simple = nullptr;
  /// A transfer has only these, for a short and for a long list.
  const void* few_transfers = nullptr;
  const void* many_transfers = nullptr;
  /// Slices are multiples of this many bytes, so that they hold whole elements and whole vectors.
  std::uint32_t granule = 512;
  /// Only all_reduce_rms_norm has these, beside those of its all-reduce.
  const NormKernels* norm = nullptr;
};

/// One integer of 4 or 8 bytes for each rank, in device memory.
struct CountArray {
  std::uintptr_t address = 0;
  std::uint64_t length = 0;
  std::uint32_t count_size = 0;
  bool is_signed = false;

  [[nodiscard]] Extent extent() const { return {address, length * count_size}; }
};

/// What the kernel of an all_to_all_v with counts on the device takes in place of a reduction.
struct DeviceCounts {
  CountArray input;
  CountArray output;
  /// The most elements that the buffers hold.
  std::uint64_t input_capacity = 0;
  std::uint64_t output_capacity = 0;
};

/// `get()` returns the kernels for a call of that kind. kernels.hpp defines it.
template <class Reduction, Collective Kind>
struct KernelsOf;

/// Lists every kernel that the program has instantiated. CUDA loads a kernel at its first launch,
/// and may then wait for a running kernel that is itself waiting for this rank. So each set is
/// registered before `main`, and a communicator loads them all when it is made. A shared library
/// has a list of its own.
struct __attribute__((visibility("hidden"))) KernelRegistry {
  explicit KernelRegistry(const KernelSet& set) noexcept : kernels{set}, next{first} {
    first = this;
  }

  /// Returns whether the program calls all_reduce_rms_norm anywhere.
  static bool has_norm() {
    const KernelRegistry* entry = first;
    while (entry != nullptr && entry->kernels.norm == nullptr) entry = entry->next;
    return entry != nullptr;
  }

  const KernelSet& kernels;
  const KernelRegistry* next;

  static inline const KernelRegistry* first = nullptr;
  /// The runtime's own kernels. They are null if nvcc has compiled no part of the program, which
  /// then makes no device call.
  static inline const void* upload = nullptr;
  static inline const void* arrive = nullptr;
  static inline const void* install = nullptr;
};

}  // namespace ccl::inline v1::detail
