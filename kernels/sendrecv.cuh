#pragma once

#include "prims/exit.cuh"
#include "prims/queue_protocol.cuh"

// The kernel for sends and receives. One launch runs a list of them. Each peer and direction has
// blocks of its own, so none waits for another.
namespace ccl::inline v1::detail::kernels {

template <class Protocol>
CCL_DEVICE void run_pass(Primitives<Send, Protocol>& prims) {
  prims.send();
}

template <class Protocol>
CCL_DEVICE void run_pass(Primitives<Receive, Protocol>& prims) {
  prims.recv();
}

/// Runs one round of a transfer on one of its channels, or all rounds if `round` is `all_passes`.
CCL_DEVICE bool run_transfer(const DeviceComm& comm, const Work& work, int share, int round) {
  // The previous transfer's threads may still be using shared memory.
  __syncthreads();
  Channel channel{comm, work.first_channel + share, work.schedule.root};
  if (!channel.begin(work)) return false;
  // When passes run separately, a receive is one pass behind its round.
  const int pass = round == all_passes || work.is_send() ? round : round + 1;
  const auto run = [&](auto protocol) {
    return work.is_send() ? run_algorithm<Send>(protocol) && channel.flush()
                          : run_algorithm<Receive>(protocol);
  };
  const NoReduction none;
  return channel.end(work.protocol == Protocol::ll
                         ? run(LL<NoReduction>{channel, work, none, share, pass})
                         : run(Simple<NoReduction>{channel, work, none, share, pass}));
}

/// Counts a captured transfer, since the host does not know how often a graph is replayed.
__device__ __noinline__ inline void count_replay(DeviceCommExtras& extras, int queue_set) {
  store_relaxed(&extras.status_block->replayed[queue_set], ++extras.replayed[queue_set]);
}

template <int Capacity>
__global__ void __launch_bounds__(block_threads, 1)
    sendrecv_kernel(const __grid_constant__ DeviceComm comm,
                    const __grid_constant__ WorkList<Capacity> list) {
  bool ok = true;
  for (int i = 0; ok && i < list.count; ++i) {
    const Work& work = list.works[i];
    const int first = static_cast<int>(blockIdx.x) - work.first_block;
    if (first < 0 || first >= work.blocks) continue;
    if (work.captured && first == 0 && threadIdx.x == blockDim.x - 1)
      count_replay(*comm.extras, work.queue_set());
    // A block with several channels serves them round by round. The peer may have spread them over
    // its blocks differently, and would otherwise wait on one that this block has not reached.
    const bool by_rounds = work.slicing.channels > work.blocks;
    for (int round = 0; ok && round < (by_rounds ? work.slicing.rounds : 1); ++round) {
      for (int share = first; ok && share < work.slicing.channels; share += work.blocks)
        ok = run_transfer(comm, work, share, by_rounds ? round : all_passes);
    }
  }
  exit_block(comm, list.works[0].queue_set(), ok, list.works, list.count);
}

}  // namespace ccl::inline v1::detail::kernels
