#pragma once

#include "direct.cuh"
#include "zero_copy.cuh"

// The kernels. `Fold` has no `Value` in those that only move bytes.
namespace ccl::inline v1::detail::kernels {

template <class Fold, bool TwoShot>
__global__ void __launch_bounds__(most_eager_threads)
    quick(const __grid_constant__ Station station, const __grid_constant__ Work work,
          const __grid_constant__ Fold fold) {
  QuickAllReduce<Fold, TwoShot>{station, work}.run(fold);
}

template <class Fold>
__global__ void __launch_bounds__(most_eager_threads)
    eager(const __grid_constant__ Station station, const __grid_constant__ Work work,
          const __grid_constant__ Fold fold) {
  const int block = static_cast<int>(blockIdx.x);
  Lane lane{station, block};
  if (lane.begin(work) && !(run_schedule<true>(lane, work, fold, block) && lane.see_off()))
    lane.fail();
}

template <class Fold>
__global__ void __launch_bounds__(bulk_threads, 1)
    bulk(const __grid_constant__ Station station, const __grid_constant__ Work work,
         const __grid_constant__ Fold fold) {
  const int block = static_cast<int>(blockIdx.x);
  Lane lane{station, block};
  if (!lane.begin(work)) return;
  if (work.protocol == Protocol::zero_copy) {
    const ZeroCopy::Outcome outcome = ZeroCopy{lane, work}.run(fold);
    if (outcome == ZeroCopy::Outcome::failed) lane.fail();
    if (outcome != ZeroCopy::Outcome::declined) return;
  }
  if (!(run_schedule<false>(lane, work, fold, block) && lane.see_off())) lane.fail();
}

/// Many small collectives, one after the other.
template <class Fold>
__global__ void __launch_bounds__(bulk_threads)
    batch(const __grid_constant__ Station station, const __grid_constant__ LongWorkList list,
          const __grid_constant__ Fold fold) {
  const int block = static_cast<int>(blockIdx.x);
  Lane lane{station, block};
  for (int i = 0; i < list.count; ++i) {
    const Work& work = list.works[i];
    if (block >= work.slicing.lanes) continue;
    if (!lane.begin(work)) return;
    if (!run_schedule<true>(lane, work, fold, block)) return lane.fail();
  }
  if (!lane.see_off()) lane.fail();
}

/// Sends and receives. Each peer and direction has its own blocks, so none waits for another.
template <class List, class Fold>
__global__ void __launch_bounds__(bulk_threads, 1)
    transfers(const __grid_constant__ Station station, const __grid_constant__ List list,
              const __grid_constant__ Fold fold) {
  for (int i = 0; i < list.count; ++i) {
    const Work& work = list.works[i];
    const int share = static_cast<int>(blockIdx.x) - work.first_block;
    if (share < 0 || share >= work.slicing.lanes) continue;
    // The last transfer's attending thread may still be at work in shared memory.
    __syncthreads();
    Lane lane{station, work.first_lane + share, work.schedule.root};
    if (!lane.begin(work)) return;
    const bool done = work.protocol == Protocol::eager
                          ? run_schedule<true>(lane, work, fold, share)
                          : run_schedule<false>(lane, work, fold, share);
    if (!done || !lane.see_off()) return lane.fail();
  }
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
