#pragma once

#include "prims/exit.cuh"
#include "prims/queue_protocol.cuh"

// The kernel for sends and receives, which ccl calls transfers. One launch runs a group's list of
// them. Each peer and direction has blocks of its own, so none waits for another. A transfer is
// divided among channels as a collective is, but one block may have to serve several of those.
namespace ccl::inline v1::detail::kernels {

template <class Protocol>
CCL_DEVICE void run_pass(Primitives<Send, Protocol>& prims) {
  prims.send();
}

template <class Protocol>
CCL_DEVICE void run_pass(Primitives<Receive, Protocol>& prims) {
  prims.recv();
}

/// Runs this block's channels of a transfer, which are `first` and every `work.blocks`th after it.
CCL_DEVICE bool run_transfer(const DeviceComm& comm, const Work& work, int first) {
  // The previous transfer's threads may still be using shared memory.
  __syncthreads();
  Channel channel{comm, work.first_channel + first, work.schedule.root};
  if (!channel.begin(work)) return false;
  const auto all_channels = [&](const auto& visit) {
    for (int index = first; index < work.slicing.channels; index += work.blocks) {
      channel.select(work.first_channel + index);
      if (!visit(index)) return false;
    }
    return true;
  };
  // The channels are served round by round. The peer may have spread them over its blocks
  // differently, and would otherwise wait on one that this block has not reached.
  const auto all_rounds = [&](const auto& make_protocol) {
    for (int round = 0; round < work.slicing.rounds; ++round) {
      const bool ok = all_channels([&](int index) {
        // The protocol runs only the given pass. A receive handles round r in pass r + 1.
        auto protocol = make_protocol(index, work.is_send() ? round : round + 1);
        return work.is_send() ? run_algorithm<Send>(protocol) : run_algorithm<Receive>(protocol);
      });
      if (!ok) return false;
    }
    return true;
  };
  const NoReduction none;
  const auto run_simple = [&](Pipeline<1>& pipeline) {
    return all_rounds([&](int index, int pass) {
      return Simple{channel, work, pipeline, index, pass, SimpleTraits::of<Send>()};
    });
  };
  const bool moved =
      work.protocol == Protocol::ll
          ? all_rounds([&](int index, int pass) { return LL{channel, work, none, index, pass}; })
          : Pipeline<1>::run(none, run_simple);
  // Waits for the proxy to forward what was sent, or else tells the peer that this has failed.
  if (moved && all_channels([&](int) { return channel.flush(); })) return true;
  all_channels([&](int) { return !channel.end(false); });
  return false;
}

/// Counts a captured transfer, since the host does not know how often a graph is replayed.
__device__ __noinline__ inline void count_replay(DeviceCommExtras& extras, int queue_set) {
  store_relaxed(&extras.status_block->replayed[queue_set], ++extras.replayed[queue_set]);
}

template <int Capacity>
__global__ void __launch_bounds__(block_threads, 1)
    sendrecv_kernel(const __grid_constant__ DeviceComm comm,
                    const __grid_constant__ WorkList<Capacity> list) {
  wait_for_previous_kernel();
  bool ok = true;
  for (int i = 0; ok && i < list.count; ++i) {
    const Work& work = list.works[i];
    const int first = static_cast<int>(blockIdx.x) - work.first_block;
    if (first < 0 || first >= work.blocks) continue;
    if (work.captured && first == 0 && threadIdx.x == blockDim.x - 1)
      count_replay(*comm.extras, work.queue_set());
    if (first < work.slicing.channels) ok = run_transfer(comm, work, first);
  }
  exit_block(comm, list.works[0].queue_set(), ok, list.works, list.count);
}

}  // namespace ccl::inline v1::detail::kernels
