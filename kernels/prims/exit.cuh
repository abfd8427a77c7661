#pragma once

#include "wait_policy.cuh"

// How a kernel ends. A kernel that has failed leaves no plausible value in its outputs.
namespace ccl::inline v1::detail::kernels {

inline constexpr unsigned millisecond = 1'000'000;

/// Fills part of a buffer with `poison_byte`. All threads of the block call it.
__device__ __noinline__ inline void poison(std::uintptr_t buffer, Extent extent) {
  const std::uintptr_t begin = buffer + extent.offset;
  const std::uintptr_t end = begin + extent.bytes;
  const std::uintptr_t first = min(round_up<std::uintptr_t>(begin, sizeof(uint4)), end);
  const std::uintptr_t last = first + (end - first) / sizeof(uint4) * sizeof(uint4);
  for (auto at = first + threadIdx.x * sizeof(uint4); at < last; at += blockDim.x * sizeof(uint4))
    *reinterpret_cast<uint4*>(at) = {~0U, ~0U, ~0U, ~0U};
  if (threadIdx.x < first - begin)
    *reinterpret_cast<std::uint8_t*>(begin + threadIdx.x) = poison_byte;
  if (threadIdx.x < end - last) *reinterpret_cast<std::uint8_t*>(last + threadIdx.x) = poison_byte;
}

/// Counts this block as finished. It is called after the block's last barrier, when the block has
/// read all of its input. The count wraps to 0 with the last block, so nothing has to reset it.
///
/// The increment is relaxed and returns nothing, so it costs a call no time. A store to the output
/// may still be in flight, but it holds a correct value.
CCL_DEVICE void count_block_exit(KernelExit& state) {
  if (gridDim.x == 1 || threadIdx.x != blockDim.x - 1) return;
  increment_wrapping(&state.blocks, gridDim.x - 1);
}

/// Returns true in one of the failed blocks, once all other blocks have ended. Until then they may
/// still send from a buffer that is also an output.
__device__ __noinline__ inline bool wait_for_other_blocks(const DeviceComm& comm,
                                                          KernelExit& state) {
  if (!__syncthreads_or(threadIdx.x == 0 && atomicExch(&state.claimed, 1U) == 0)) {
    count_block_exit(state);
    return false;
  }
  if (threadIdx.x == 0) {
    while (load_relaxed(&state.blocks) != gridDim.x - 1) __nanosleep(10'000);
    // Gives their last stores time to arrive.
    if (gridDim.x > 1) __nanosleep(millisecond);
    state = {};
    // The queues are in an unknown state, so every later call fails as it begins.
    for (int channel = 0; channel < comm.extras->channels; ++channel)
      comm.channels[channel].failed = 1;
    store_relaxed(&comm.extras->status_block->call_failed, 1);
    fence();
  }
  __syncthreads();
  return true;
}

/// Every block ends here. If the kernel has failed, one block poisons the outputs of all its calls.
template <std::uint32_t Growth = 1>
CCL_DEVICE void exit_block(const DeviceComm& comm, int queue_set, bool ok, const Work* works,
                           int count) {
  KernelExit& state = comm.exits[queue_set];
  if (ok) return count_block_exit(state);
  if (!wait_for_other_blocks(comm, state)) return;
  for (int i = 0; i < count; ++i) poison(works[i].output, works[i].written(comm.rank, Growth));
  while (load_relaxed(&comm.extras->status_block->hold) != 0) __nanosleep(millisecond);
}

}  // namespace ccl::inline v1::detail::kernels
