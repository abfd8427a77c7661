#pragma once

#include "quick.cuh"
#include "zero_copy.cuh"

// The kernels. `Reduction` has no `Value` in those that only move bytes.
namespace ccl::inline v1::detail::kernels {

template <class Reduction>
__global__ void __launch_bounds__(max_ll_threads)
    one_hop(const __grid_constant__ DeviceComm device_comm, const __grid_constant__ QuickWork work,
            const __grid_constant__ Reduction reduction) {
  QuickChannel<1> channel{device_comm, work};
  run_one_hop(channel, reduction) ? channel.close() : channel.fail();
}

template <class Reduction>
__global__ void __launch_bounds__(max_ll_threads)
    two_shot(const __grid_constant__ DeviceComm device_comm, const __grid_constant__ QuickWork work,
             const __grid_constant__ Reduction reduction) {
  QuickChannel<2> channel{device_comm, work};
  run_two_shot(channel, reduction) ? channel.close() : channel.fail();
}

template <class Reduction>
__global__ void __launch_bounds__(max_ll_threads)
    packed_ring(const __grid_constant__ DeviceComm device_comm,
                const __grid_constant__ QuickWork work,
                const __grid_constant__ Reduction reduction) {
  QuickChannel<2> channel{device_comm, work};
  run_packed_ring(channel, reduction) ? channel.close() : channel.fail();
}

template <class Reduction>
__global__ void __launch_bounds__(max_ll_threads)
    ll(const __grid_constant__ DeviceComm device_comm, const __grid_constant__ Work work,
       const __grid_constant__ Reduction reduction) {
  const int block = static_cast<int>(blockIdx.x);
  Channel channel{device_comm, block};
  const bool done = channel.begin(work) &&
                    run_schedule<true>(channel, work, reduction, block, work.pass) &&
                    channel.see_off();
  end_block(device_comm, collective_line, channel.conclude(done),
            [&] { poison(device_comm, work); });
}

template <class Reduction>
__device__ __forceinline__ bool run_simple(Channel& channel, const Work& work,
                                           const Reduction& reduction) {
  if (work.protocol == Protocol::zero_copy) {
    const ZeroCopy::Outcome outcome = ZeroCopy{channel, work}.run(reduction);
    if (outcome != ZeroCopy::Outcome::declined) return outcome == ZeroCopy::Outcome::done;
  }
  return run_schedule<false>(channel, work, reduction, static_cast<int>(blockIdx.x), work.pass) &&
         channel.see_off();
}

template <class Reduction>
__global__ void __launch_bounds__(simple_threads, 1)
    simple(const __grid_constant__ DeviceComm device_comm, const __grid_constant__ Work work,
           const __grid_constant__ Reduction reduction) {
  Channel channel{device_comm, static_cast<int>(blockIdx.x)};
  const bool done = channel.begin(work) && run_simple(channel, work, reduction);
  end_block(device_comm, collective_line, channel.conclude(done),
            [&] { poison(device_comm, work); });
}

/// Many small collectives, one after the other.
template <class Reduction>
__global__ void __launch_bounds__(simple_threads)
    batch(const __grid_constant__ DeviceComm device_comm, const __grid_constant__ LongWorkList list,
          const __grid_constant__ Reduction reduction) {
  const int block = static_cast<int>(blockIdx.x);
  Channel channel{device_comm, block};
  bool done = true;
  for (int i = 0; done && i < list.count; ++i) {
    const Work& work = list.works[i];
    if (block >= work.slicing.channels) continue;
    done = channel.begin(work) && run_schedule<true>(channel, work, reduction, block, all_passes);
  }
  end_block(device_comm, collective_line, channel.conclude(done && channel.see_off()),
            [&] { poison(device_comm, list); });
}

template <class Reduction>
__device__ __forceinline__ bool transfer(const DeviceComm& device_comm, const Work& work,
                                         const Reduction& reduction, int share, int pass) {
  // The last transfer's attending thread may still be at work in shared memory.
  __syncthreads();
  Channel channel{device_comm, work.first_channel + share, work.schedule.root};
  if (!channel.begin(work)) return false;
  const bool done = work.protocol == Protocol::ll
                        ? run_schedule<true>(channel, work, reduction, share, pass)
                        : run_schedule<false>(channel, work, reduction, share, pass);
  return channel.conclude(done && (work.schedule.pattern == Pattern::receive || channel.see_off()));
}

/// No host knows how often a graph is replayed, so the kernel counts its transfers.
__device__ __noinline__ inline void count_replay(DeviceCommExtras& extras, int line) {
  store_relaxed(&extras.status_block->replayed[line], ++extras.replayed[line]);
}

/// Each peer and direction has its own blocks, so none waits for another. A block with several
/// channels serves them round by round, since the peer may do the same with others.
template <class List, class Reduction>
__device__ __forceinline__ bool run_transfers(const DeviceComm& device_comm, const List& list,
                                              const Reduction& reduction) {
  for (int i = 0; i < list.count; ++i) {
    const Work& work = list.works[i];
    const int first_share = static_cast<int>(blockIdx.x) - work.first_block;
    if (first_share < 0 || first_share >= work.blocks) continue;
    if (work.captured && first_share == 0 && threadIdx.x == blockDim.x - 1)
      count_replay(*device_comm.extras, work.line());
    const bool by_rounds = work.slicing.channels > work.blocks;
    const int first_pass = work.schedule.pattern == Pattern::receive ? 1 : 0;
    for (int round = 0; round < (by_rounds ? work.slicing.rounds : 1); ++round) {
      for (int share = first_share; share < work.slicing.channels; share += work.blocks) {
        if (!transfer(device_comm, work, reduction, share,
                      by_rounds ? first_pass + round : all_passes))
          return false;
      }
    }
  }
  return true;
}

template <class List, class Reduction>
__global__ void __launch_bounds__(simple_threads, 1)
    transfers(const __grid_constant__ DeviceComm device_comm, const __grid_constant__ List list,
              const __grid_constant__ Reduction reduction) {
  const bool done = run_transfers(device_comm, list, reduction);
  end_block(device_comm, list.works[0].line(), done, [&] { poison(device_comm, list); });
}

/// One thread counts its rank in at the process barrier. The last to arrive opens every gate, so
/// none opens before its owner has shut it here.
template <class Pass>
__global__ void arrive(const __grid_constant__ DeviceComm device_comm,
                       const __grid_constant__ Pass ticket) {
  const auto gate = [&](int rank) {
    return reinterpret_cast<std::uint32_t*>(&ticket.gates[rank].open);
  };
  StreamGate& own = ticket.gates[device_comm.rank];
  Signature call = ticket.signature;
  call.sequence = device_comm.channels[0].calls;
  const auto words = same_bits<Header<3>>(call);
  for (int i = 0; i < 3; ++i) store_relaxed(&own.signature[i], words.words[i]);
  store_relaxed(gate(device_comm.rank), 0);
  fence();
  const unsigned long long before = atomicAdd_system(ticket.tally, 1ULL);
  store_relaxed(&own.arrivals, before / device_comm.size + 1);
  if ((before + 1) % device_comm.size != 0) return;
  fence();
  for (int rank = 0; rank < device_comm.size; ++rank) store_relaxed(gate(rank), 1);
}

template <class Table>
__global__ void upload(Extent* target, const __grid_constant__ Table table) {
  if (static_cast<int>(threadIdx.x) < table.count) target[threadIdx.x] = table.parts[threadIdx.x];
}

}  // namespace ccl::inline v1::detail::kernels
