#pragma once

#include "prims/primitives.cuh"

// The ring kernel. Each block runs one channel's ring: it receives from the previous rank and sends
// to the next. Every primitive takes its peers and its part of the buffers from the next step of
// the schedule in algorithms/ring.hpp, and one pass moves one slice of each part.
//
// Small calls compile this function as it stands. For LL and Simple, the loop in
// prims/step_loop.cuh asks it which primitive comes next, and runs that in the one copy of the step
// code. Reduce-scatter, all-gather, broadcast and reduce run in that loop straight from their
// schedules.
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
