#pragma once

#include "../prims/exit.cuh"
#include "exchange.cuh"

// The entry points of all_reduce_rms_norm's kernels.
namespace ccl::inline v1::detail::kernels {

CCL_DEVICE void poison_rows(const NormWork& work, Extent rows) {
  poison(reinterpret_cast<std::uintptr_t>(work.output), rows);
  poison(reinterpret_cast<std::uintptr_t>(work.operands.residual), rows);
}

template <class T, class Exchange>
__global__ void __launch_bounds__(max_norm_workers + warp_size, 1)
    fused_norm_kernel(const __grid_constant__ DeviceComm comm,
                      const __grid_constant__ NormWork work,
                      const __grid_constant__ WindowHandle inboxes) {
  const FusedCall call{comm, work, inboxes};
  wait_for_previous_kernel();
  const bool ok = threadIdx.x < work.workers ? normalise_rows<T>(work, Exchange{call})
                                             : NormControl{call}.run();
  KernelExit& state = comm.exits[collective_queue_set];
  if (ok) return count_block_exit(state);
  if (!wait_for_other_blocks(comm, state)) return;
  poison_rows(work, {0, work.bytes});
  while (load_relaxed(&comm.extras->status_block->hold) != 0) __nanosleep(millisecond);
}

/// The exchange after a separate all-reduce. The input holds the sums already, unless that failed.
struct NoExchange {
  static constexpr int slots = max_norm_slots;
  std::uint32_t failed;

  CCL_DEVICE static void send(const RowVector (& /*values*/)[slots], int /*used*/,
                              std::uint32_t /*round*/) {}
  CCL_DEVICE bool receive(RowVector (& /*values*/)[slots], int /*used*/) const {
    return failed == 0;
  }
};

template <class T>
__global__ void __launch_bounds__(max_norm_workers, 1)
    local_norm_kernel(const __grid_constant__ DeviceComm comm,
                      const __grid_constant__ NormWork work,
                      const __grid_constant__ WindowHandle /*inboxes*/) {
  wait_for_previous_kernel();
  // Relaxed: the all-reduce has ended, and only a transfer's kernel may still set it.
  if (normalise_rows<T>(work, NoExchange{load_relaxed(&comm.channels[0].failed)})) return;
  const NormRounds rounds{work};
  poison_rows(work, {rounds.row_offset(), rounds.bytes_left()});
}

}  // namespace ccl::inline v1::detail::kernels
