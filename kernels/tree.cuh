#pragma once

#include "prims/primitives.cuh"

// The tree kernel. Each block runs one channel's tree, by the schedule in algorithms/tree.hpp. The
// step down lags behind the step up, so one pass sends a new slice up and an older one down.
//
// Broadcast and reduce go only one way, and run straight from their schedules
// (prims/step_loop.cuh).
namespace ccl::inline v1::detail::kernels {

template <class Protocol>
CCL_DEVICE void run_pass(Primitives<TreeAllReduce, Protocol>& prims) {
  if (prims.position().parent < 0) {
    prims.recv_reduce_copy_send();  // The top reduces its children's sums, and sends them back.
  } else if (prims.position().children.count() == 0) {
    prims.send();  // A leaf starts the reduce up...
    prims.recv();  // ...and ends the broadcast down.
  } else {
    prims.recv_reduce_send();  // Reduce up, from the children to the parent.
    prims.recv_copy_send();    // Broadcast down, from the parent to the children.
  }
}

}  // namespace ccl::inline v1::detail::kernels
