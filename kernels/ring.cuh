#pragma once

#include "prims/primitives.cuh"

// The ring all-reduce, NCCL's `runRing`. Each block runs one channel's ring: it receives from the
// previous rank and sends to the next. The buffer has a part for each rank, and one call of
// `run_pass` moves the next slice of every part. Each primitive takes its peers and its part from
// the next step of the schedule in algorithms/ring.hpp, so there are no offsets here.
//
// The `__global__` functions are in entry.cuh. The one for small calls inlines `run_pass`. Those
// for LL and Simple have a loop that looks up the next primitive here (prims/step_loop.cuh). The
// ring's other collectives need no `run_pass`, since that loop can also follow a schedule directly.
namespace ccl::inline v1::detail::kernels {

template <class Protocol>
CCL_DEVICE void run_pass(Primitives<RingAllReduce, Protocol>& prims) {
  // Reduce-scatter: each part goes round once, and collects every rank's contribution.
  prims.send();
  prims.recv_reduce_send(/*times=*/prims.size() - 2);
  // This rank's part is now complete.
  prims.recv_reduce_copy_send();
  // All-gather: the complete parts go round once more.
  prims.recv_copy_send(/*times=*/prims.size() - 2);
  prims.recv();
}

}  // namespace ccl::inline v1::detail::kernels
