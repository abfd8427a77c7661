#pragma once

#include "prims/primitives.cuh"

// The tree all-reduce. Each block runs one channel's tree, by the schedule in algorithms/tree.hpp.
// The broadcast runs some slices behind the reduce, so one call of `run_pass` sends a new slice up
// and an older one down. The rank without a parent is the "top", since "root" is a call's argument.
//
// ring.cuh explains how `run_pass` is called. The tree's broadcast and reduce need none.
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
