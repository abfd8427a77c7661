#pragma once

#include "device_counts.cuh"
#include "direct.cuh"
#include "install.cuh"
#include "prims/ll_small.cuh"
#include "prims/step_loop.cuh"
#include "ring.cuh"
#include "sendrecv.cuh"
#include "tree.cuh"
#include "zero_copy.cuh"

// The entry points of the collectives' kernels, one for each protocol. device/planner.hpp chooses
// among them. A call is one launch, and each block is one channel. The algorithms are in ring.cuh,
// tree.cuh and direct.cuh.
namespace ccl::inline v1::detail::kernels {

/// Small calls have a kernel for each algorithm, so that the compiler folds the schedule away.
template <class Row, class Reduction>
__global__ void __launch_bounds__(max_small_threads)
    ll_small_kernel(const __grid_constant__ DeviceComm comm, const __grid_constant__ Work work,
                    const __grid_constant__ Reduction reduction) {
  LLSmall<Row, Reduction> protocol{comm, work, reduction};
  wait_for_previous_kernel();
  protocol.end(protocol.begin() && run_algorithm<Row>(protocol) && protocol.check_headers());
}

template <class Reduction>
__global__ void __launch_bounds__(block_threads)
    ll_kernel(const __grid_constant__ DeviceComm comm, const __grid_constant__ Work work,
              const __grid_constant__ Reduction reduction) {
  const int block = static_cast<int>(blockIdx.x);
  wait_for_previous_kernel();
  Channel channel{comm, block};
  const bool ok = channel.begin(work) && run_steps(LL{channel, work, reduction, block, work.pass});
  exit_block<growth_of<Reduction>>(comm, collective_queue_set, channel.end(ok && channel.flush()),
                                   &work, 1);
}

/// Runs many small calls of a group, one after the other.
template <class Reduction>
__global__ void __launch_bounds__(block_threads)
    ll_batch_kernel(const __grid_constant__ DeviceComm comm,
                    const __grid_constant__ LongWorkList list,
                    const __grid_constant__ Reduction reduction) {
  const int block = static_cast<int>(blockIdx.x);
  wait_for_previous_kernel();
  Channel channel{comm, block};
  bool ok = true;
  for (int i = 0; ok && i < list.count; ++i) {
    const Work& work = list.works[i];
    if (block >= work.slicing.channels) continue;
    ok = channel.begin(work) && run_steps(LL{channel, work, reduction, block, all_passes});
  }
  exit_block<growth_of<Reduction>>(comm, collective_queue_set, channel.end(ok && channel.flush()),
                                   list.works, list.count);
}

template <class Reduction>
inline constexpr bool has_zero_copy =
    growth_of<Reduction> == 1 && !std::is_same_v<Reduction, DeviceCounts>;

/// Runs a call by zero copy if it was planned so and all buffers are within reach, and otherwise by
/// the Simple protocol.
template <class Reduction>
CCL_DEVICE bool run_simple(const Channel& channel, const Work& work, const Reduction& reduction) {
  if constexpr (has_zero_copy<Reduction>) {
    if (work.protocol == Protocol::zero_copy) {
      const Position me{.rank = channel.comm.rank, .size = channel.comm.size};
      Step step;
      const auto look_up = [&]<class Row>(Row) {
        if constexpr (Row::zero_copy_step >= 0)
          step = Row::at(me, work.schedule.root, Row::zero_copy_step).step;
      };
      visit_row<Reduction>(work.schedule.algorithm, look_up, Algorithms{});
      const ZeroCopy::Outcome outcome = ZeroCopy{channel, work, step}.run(reduction);
      if (outcome != ZeroCopy::Outcome::unreachable) return outcome == ZeroCopy::Outcome::done;
    }
  }
  const auto control = [&](Pipeline<max_cached_ranks>& pipeline) {
    SimpleTraits traits{};
    const auto look_up = [&]<class Row>(Row) { traits = SimpleTraits::of<Row>(); };
    visit_row<Reduction>(work.schedule.algorithm, look_up, Algorithms{});
    const int block = static_cast<int>(blockIdx.x);
    return run_steps<Reduction>(Simple<Pipeline<max_cached_ranks>, growth_of<Reduction>>{
        channel, work, pipeline, block, work.pass, traits});
  };
  return Pipeline<max_cached_ranks>::run(reduction, control) && channel.flush();
}

template <class Reduction>
__global__ void __launch_bounds__(block_threads, 1)
    simple_kernel(const __grid_constant__ DeviceComm comm, const __grid_constant__ Work work,
                  const __grid_constant__ Reduction reduction) {
  wait_for_previous_kernel();
  Channel channel{comm, static_cast<int>(blockIdx.x)};
  const bool ok = channel.begin(work) && run_simple(channel, work, reduction);
  exit_block<growth_of<Reduction>>(comm, collective_queue_set, channel.end(ok), &work, 1);
}

/// An all_to_all_v whose counts are in device memory.
template <class Counts>
__global__ void __launch_bounds__(block_threads, 1)
    device_counts_kernel(const __grid_constant__ DeviceComm comm, const __grid_constant__ Work work,
                         const __grid_constant__ Counts counts) {
  wait_for_previous_kernel();
  Channel channel{comm, static_cast<int>(blockIdx.x)};
  const CountExchange exchange{channel, work, counts};
  const bool ok = channel.begin(work) && exchange.run() &&
                  run_simple(channel, CountExchange::planned(), counts);
  exchange.write_counts(ok);
  exit_block(comm, collective_queue_set, channel.end(ok), &work, 1);
}

// The runtime's own kernels. They are templates only so that a header can define them.

/// One thread counts its rank in at the process barrier. The last rank to arrive releases all, so
/// no rank is released before it has reset its own flag here.
template <class Arrival>
__global__ void arrive_kernel(const __grid_constant__ DeviceComm comm,
                              const __grid_constant__ Arrival arrival) {
  const auto flag = [&](int rank) {
    return reinterpret_cast<std::uint32_t*>(&arrival.slots[rank].released);
  };
  BarrierSlot& own = arrival.slots[comm.rank];
  Signature call = arrival.signature;
  call.sequence = comm.channels[0].calls;
  const auto signature = same_bits<SignatureWords>(call);
  for (int i = 0; i < signature_words; ++i) store_relaxed(&own.signature[i], signature.words[i]);
  store_relaxed(flag(comm.rank), 0);
  fence();
  const unsigned long long before = atomicAdd_system(arrival.counter, 1ULL);
  store_relaxed(&own.arrivals, before / comm.size + 1);
  if ((before + 1) % comm.size != 0) return;
  fence();
  for (int rank = 0; rank < comm.size; ++rank) store_relaxed(flag(rank), 1);
}

template <class Table>
__global__ void upload_kernel(Extent* target, const __grid_constant__ Table table) {
  if (static_cast<int>(threadIdx.x) < table.count) target[threadIdx.x] = table.parts[threadIdx.x];
}

}  // namespace ccl::inline v1::detail::kernels
