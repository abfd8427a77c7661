#pragma once

#include "quick.cuh"
#include "zero_copy.cuh"

// The kernels. `Fold` has no `Value` in those that only move bytes.
namespace ccl::inline v1::detail::kernels {

template <class Fold>
__global__ void __launch_bounds__(most_eager_threads)
    one_hop(const __grid_constant__ Station station, const __grid_constant__ QuickWork work,
            const __grid_constant__ Fold fold) {
  QuickLane<1> lane{station, work};
  run_one_hop(lane, fold) ? lane.close() : lane.fail();
}

template <class Fold>
__global__ void __launch_bounds__(most_eager_threads)
    two_shot(const __grid_constant__ Station station, const __grid_constant__ QuickWork work,
             const __grid_constant__ Fold fold) {
  QuickLane<2> lane{station, work};
  run_two_shot(lane, fold) ? lane.close() : lane.fail();
}

template <class Fold>
__global__ void __launch_bounds__(most_eager_threads)
    packed_ring(const __grid_constant__ Station station, const __grid_constant__ QuickWork work,
                const __grid_constant__ Fold fold) {
  QuickLane<2> lane{station, work};
  run_packed_ring(lane, fold) ? lane.close() : lane.fail();
}

template <class Fold>
__global__ void __launch_bounds__(most_eager_threads)
    eager(const __grid_constant__ Station station, const __grid_constant__ Work work,
          const __grid_constant__ Fold fold) {
  const int block = static_cast<int>(blockIdx.x);
  Lane lane{station, block};
  const bool done =
      lane.begin(work) && run_schedule<true>(lane, work, fold, block, work.pass) && lane.see_off();
  end_block(station, collective_line, lane.conclude(done), [&] { poison(station, work); });
}

template <class Fold>
__device__ __forceinline__ bool run_bulk(Lane& lane, const Work& work, const Fold& fold) {
  if (work.protocol == Protocol::zero_copy) {
    const ZeroCopy::Outcome outcome = ZeroCopy{lane, work}.run(fold);
    if (outcome != ZeroCopy::Outcome::declined) return outcome == ZeroCopy::Outcome::done;
  }
  return run_schedule<false>(lane, work, fold, static_cast<int>(blockIdx.x), work.pass) &&
         lane.see_off();
}

template <class Fold>
__global__ void __launch_bounds__(bulk_threads, 1)
    bulk(const __grid_constant__ Station station, const __grid_constant__ Work work,
         const __grid_constant__ Fold fold) {
  Lane lane{station, static_cast<int>(blockIdx.x)};
  const bool done = lane.begin(work) && run_bulk(lane, work, fold);
  end_block(station, collective_line, lane.conclude(done), [&] { poison(station, work); });
}

/// Many small collectives, one after the other.
template <class Fold>
__global__ void __launch_bounds__(bulk_threads)
    batch(const __grid_constant__ Station station, const __grid_constant__ LongWorkList list,
          const __grid_constant__ Fold fold) {
  const int block = static_cast<int>(blockIdx.x);
  Lane lane{station, block};
  bool done = true;
  for (int i = 0; done && i < list.count; ++i) {
    const Work& work = list.works[i];
    if (block >= work.slicing.lanes) continue;
    done = lane.begin(work) && run_schedule<true>(lane, work, fold, block, all_passes);
  }
  end_block(station, collective_line, lane.conclude(done && lane.see_off()),
            [&] { poison(station, list); });
}

template <class Fold>
__device__ __forceinline__ bool transfer(const Station& station, const Work& work, const Fold& fold,
                                         int share, int pass) {
  // The last transfer's attending thread may still be at work in shared memory.
  __syncthreads();
  Lane lane{station, work.first_lane + share, work.schedule.root};
  if (!lane.begin(work)) return false;
  const bool done = work.protocol == Protocol::eager
                        ? run_schedule<true>(lane, work, fold, share, pass)
                        : run_schedule<false>(lane, work, fold, share, pass);
  return lane.conclude(done && (work.schedule.pattern == Pattern::receive || lane.see_off()));
}

/// No host knows how often a graph is replayed, so the kernel counts its transfers.
__device__ __noinline__ inline void count_replay(StationExtras& extras, int line) {
  store_relaxed(&extras.bulletin->replayed[line], ++extras.replayed[line]);
}

/// Each peer and direction has its own blocks, so none waits for another. A block with several
/// lanes serves them round by round, since the peer may do the same with others.
template <class List, class Fold>
__device__ __forceinline__ bool run_transfers(const Station& station, const List& list,
                                              const Fold& fold) {
  for (int i = 0; i < list.count; ++i) {
    const Work& work = list.works[i];
    const int first_share = static_cast<int>(blockIdx.x) - work.first_block;
    if (first_share < 0 || first_share >= work.blocks) continue;
    if (work.captured && first_share == 0 && threadIdx.x == blockDim.x - 1)
      count_replay(*station.extras, work.line());
    const bool by_rounds = work.slicing.lanes > work.blocks;
    const int first_pass = work.schedule.pattern == Pattern::receive ? 1 : 0;
    for (int round = 0; round < (by_rounds ? work.slicing.rounds : 1); ++round) {
      for (int share = first_share; share < work.slicing.lanes; share += work.blocks) {
        if (!transfer(station, work, fold, share, by_rounds ? first_pass + round : all_passes))
          return false;
      }
    }
  }
  return true;
}

template <class List, class Fold>
__global__ void __launch_bounds__(bulk_threads, 1)
    transfers(const __grid_constant__ Station station, const __grid_constant__ List list,
              const __grid_constant__ Fold fold) {
  const bool done = run_transfers(station, list, fold);
  end_block(station, list.works[0].line(), done, [&] { poison(station, list); });
}

/// One thread counts its rank in at the turnstile. The last to arrive opens every gate, so none
/// opens before its owner has shut it here.
template <class Pass>
__global__ void arrive(const __grid_constant__ Station station,
                       const __grid_constant__ Pass ticket) {
  const auto gate = [&](int rank) {
    return reinterpret_cast<std::uint32_t*>(&ticket.gates[rank].open);
  };
  StreamGate& own = ticket.gates[station.rank];
  Signature call = ticket.signature;
  call.sequence = station.lanes[0].calls;
  const auto words = same_bits<Header<3>>(call);
  for (int i = 0; i < 3; ++i) store_relaxed(&own.signature[i], words.words[i]);
  store_relaxed(gate(station.rank), 0);
  fence();
  const unsigned long long before = atomicAdd_system(ticket.tally, 1ULL);
  store_relaxed(&own.arrivals, before / station.size + 1);
  if ((before + 1) % station.size != 0) return;
  fence();
  for (int rank = 0; rank < station.size; ++rank) store_relaxed(gate(rank), 1);
}

template <class Table>
__global__ void upload(Extent* target, const __grid_constant__ Table table) {
  if (static_cast<int>(threadIdx.x) < table.count) target[threadIdx.x] = table.parts[threadIdx.x];
}

}  // namespace ccl::inline v1::detail::kernels
