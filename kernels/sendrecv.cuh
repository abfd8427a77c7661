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

/// Runs this block's channels of a transfer, which are `first` and every `work.blocks`th after it.
CCL_DEVICE bool run_transfer(const DeviceComm& comm, const Work& work, int first) {
  // The previous transfer's threads may still be using shared memory.
  __syncthreads();
  Channel channel{comm, work.first_channel + first, work.schedule.root};
  if (!channel.begin(work)) return false;
  const auto all_channels = [&](const auto& visit) {
    for (int share = first; share < work.slicing.channels; share += work.blocks) {
      channel.select(work.first_channel + share);
      if (!visit(share)) return false;
    }
    return true;
  };
  // The channels are served round by round. The peer may have spread them over its blocks
  // differently, and would otherwise wait on one that this block has not reached.
  const auto all_rounds = [&](const auto& make_protocol) {
    for (int round = 0; round < work.slicing.rounds; ++round) {
      const bool ok = all_channels([&](int share) {
        // When passes run separately, a receive is one pass behind its round.
        auto protocol = make_protocol(share, work.is_send() ? round : round + 1);
        return work.is_send() ? run_algorithm<Send>(protocol) : run_algorithm<Receive>(protocol);
      });
      if (!ok) return false;
    }
    return true;
  };
  const NoReduction none;
  const auto control = [&](Pipeline<1>& pipeline) {
    return all_rounds([&](int share, int pass) {
      return Simple{channel, work, pipeline, share, pass, SimpleTraits::of<Send>()};
    });
  };
  const bool moved =
      work.protocol == Protocol::ll
          ? all_rounds([&](int share, int pass) { return LL{channel, work, none, share, pass}; })
          : Pipeline<1>::run(none, control);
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
