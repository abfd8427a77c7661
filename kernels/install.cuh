#pragma once

#include "prims/wait_policy.cuh"

namespace ccl::inline v1::detail::kernels {

/// Puts new queues into the rank's table. It leaves their counters alone, so it may run again, even
/// beside a kernel that uses them. It is a template only so that a header can define it.
template <class Batch>
__global__ void install_kernel(Batch* batch) {
  constexpr std::size_t first_word = offsetof(Queue, inbox) / sizeof(Word);
  constexpr std::size_t words = sizeof(Queue) / sizeof(Word) - first_word;
  const std::size_t count = words * static_cast<std::size_t>(batch->count);
  for (std::size_t index = threadIdx.x; index < count; index += blockDim.x) {
    const QueuePatch& patch = batch->patches[index / words];
    const std::size_t word = first_word + index % words;
    store_relaxed(reinterpret_cast<Word*>(patch.target) + word,
                  load_relaxed(reinterpret_cast<const Word*>(&patch.queue) + word));
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  fence();
  store_relaxed(&batch->installed, 1);
}

}  // namespace ccl::inline v1::detail::kernels
