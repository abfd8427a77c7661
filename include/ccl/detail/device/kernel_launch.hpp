#pragma once

#include <vector>

#include "../cuda/runtime.hpp"
#include "layout.hpp"
#include "norm_work.hpp"

// Loads and launches kernels by their addresses, which needs no nvcc.
namespace ccl::inline v1::detail {

/// Loads a kernel, unless it is null.
inline MaybeError load_kernel(const void* kernel) {
  if (kernel == nullptr) return {};
  cudaFuncAttributes attributes{};
  cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
  // A launch that needs more stack than any before it would also wait for the GPU.
  std::size_t stack = 0;
  if (status == cudaSuccess) status = cudaDeviceGetLimit(&stack, cudaLimitStackSize);
  if (status == cudaSuccess && stack < attributes.localSizeBytes)
    status = cudaDeviceSetLimit(cudaLimitStackSize, attributes.localSizeBytes);
  return cuda_failure(status, "load ccl's kernels (were they built for this GPU?)");
}

inline MaybeError load_registered_kernels() {
  std::vector<const void*> kernels{KernelRegistry::arrive, KernelRegistry::upload,
                                   KernelRegistry::install};
  for (const KernelRegistry* entry = KernelRegistry::first; entry != nullptr; entry = entry->next) {
    const KernelSet& set = entry->kernels;
    kernels.insert(kernels.end(), set.ll_small.begin(), set.ll_small.end());
    kernels.insert(kernels.end(),
                   {set.ll, set.ll_batch, set.simple, set.few_transfers, set.many_transfers});
    if (set.norm == nullptr) continue;
    kernels.insert(kernels.end(), set.norm->one_shot.begin(), set.norm->one_shot.end());
    kernels.insert(kernels.end(), {set.norm->two_shot, set.norm->local});
  }
  for (const void* kernel : kernels) {
    if (MaybeError error = load_kernel(kernel)) return error;
  }
  return {};
}

/// What is launched, and where.
struct KernelLaunch {
  const void* kernel;
  int blocks;
  int threads;
  Stream stream;
  /// The GPU may start the kernel while the stream's previous one ends, which hides most of the
  /// time between the two. It is CUDA's programmatic dependent launch.
  bool starts_early = false;
};

template <class... Parameters>
MaybeError launch_kernel(const KernelLaunch& launch, const Parameters*... parameters) {
  void* arguments[] = {const_cast<void*>(static_cast<const void*>(parameters))...};
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(static_cast<unsigned>(launch.blocks)),
                                  dim3(static_cast<unsigned>(launch.threads)),
                                  0,
                                  launch.stream,
                                  &early,
                                  launch.starts_early ? 1U : 0U};
  return cuda_failure(cudaLaunchKernelExC(&config, launch.kernel, arguments), "launch a kernel");
}

/// Knows which of the calls' kernels may start early. Only those that were compiled for sm_90 or
/// later wait for the previous kernel by themselves, and each file may have other targets.
class EarlyStarts {
 public:
  bool allows(const void* kernel) {
    for (const auto& [known, allowed] : kernels_) {
      if (known == kernel) return allowed;
    }
    cudaFuncAttributes attributes{};
    const bool found = !cuda_failure(cudaFuncGetAttributes(&attributes, kernel), "");
    return kernels_.emplace_back(kernel, found && attributes.ptxVersion >= 90).second;
  }

 private:
  std::vector<std::pair<const void*, bool>> kernels_;
};

/// Writes `parts` to device memory, in stream order.
inline MaybeError upload_parts(std::byte* target, std::span<const Extent> parts, Stream stream) {
  for (; !parts.empty(); target += sizeof(PartTable::parts)) {
    PartTable table{};
    for (; !parts.empty() && table.count < PartTable::capacity; parts = parts.subspan(1))
      table.parts[table.count++] = parts.front();
    if (MaybeError error = launch_kernel({KernelRegistry::upload, 1, PartTable::capacity, stream},
                                         &target, &table))
      return error;
  }
  return {};
}

}  // namespace ccl::inline v1::detail
