#pragma once

#include "wait_policy.cuh"

// How a kernel ends. One that has failed leaves no plausible value in its outputs.
namespace ccl::inline v1::detail::kernels {

inline constexpr unsigned millisecond = 1'000'000;

/// All threads of the block.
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

__device__ __forceinline__ void poison(const DeviceComm& device_comm, const Work& work) {
  poison(work.output, work.written(device_comm.rank));
}

template <int Capacity>
__device__ __forceinline__ void poison(const DeviceComm& device_comm,
                                       const WorkList<Capacity>& list) {
  for (int i = 0; i < list.count; ++i) poison(device_comm, list.works[i]);
}

/// Counts this block out, after its last barrier: it has then read all of its input. The count
/// returns to 0 with the last block, so nothing need reset it.
///
/// Relaxed, and with no answer to wait for, so that it costs a call no time. A store to the output
/// may still be on its way, and holds a right value.
__device__ __forceinline__ void count_out(KernelExit& ending) {
  if (gridDim.x == 1 || threadIdx.x != blockDim.x - 1) return;
  increment_wrapping(&ending.blocks, gridDim.x - 1);
}

/// In one of the blocks that fail, it returns true once all others have ended. Until then they may
/// still send from a buffer that is also an output.
__device__ __noinline__ inline bool outlast_other_blocks(const DeviceComm& device_comm,
                                                         KernelExit& ending) {
  if (!__syncthreads_or(threadIdx.x == 0 && atomicExch(&ending.claimed, 1U) == 0)) {
    count_out(ending);
    return false;
  }
  if (threadIdx.x == 0) {
    while (load_relaxed(&ending.blocks) != gridDim.x - 1) __nanosleep(10'000);
    // Lets their last stores land.
    if (gridDim.x > 1) __nanosleep(millisecond);
    ending = {};
    // The queues are in no known state, so every later call fails as it begins.
    for (int channel = 0; channel < device_comm.extras->channels; ++channel)
      device_comm.channels[channel].failed = 1;
    store_relaxed(&device_comm.extras->status_block->call_failed, 1);
    fence();
  }
  __syncthreads();
  return true;
}

/// The last thing that every block does. `line` is one that no other kernel is using.
template <class Poison>
__device__ __forceinline__ void end_block(const DeviceComm& device_comm, int line, bool done,
                                          const Poison& poison_outputs) {
  KernelExit& ending = device_comm.extras->endings[line];
  if (done) return count_out(ending);
  if (!outlast_other_blocks(device_comm, ending)) return;
  poison_outputs();

  while (load_relaxed(&device_comm.extras->status_block->hold) != 0) __nanosleep(millisecond);
}

}  // namespace ccl::inline v1::detail::kernels
