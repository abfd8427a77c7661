#pragma once

#include "prims/primitives.cuh"

// The direct algorithms, in which a primitive talks to all other ranks at once, or to the root.
// Their schedules are in algorithms/one_shot.hpp, two_shot.hpp and direct.hpp, and ring.cuh
// explains how `run_pass` is called. Large calls skip the queues where they can: see zero_copy.cuh.
namespace ccl::inline v1::detail::kernels {

template <class Protocol>
CCL_DEVICE void run_pass(Primitives<OneShotAllReduce, Protocol>& prims) {
  prims.send();
  prims.recv_reduce_copy();
}

template <class Protocol>
CCL_DEVICE void run_pass(Primitives<TwoShotAllReduce, Protocol>& prims) {
  prims.scatter();
  prims.recv_reduce_copy_send();
  prims.gather();
}

template <class Protocol>
CCL_DEVICE void run_pass(Primitives<DirectReduceScatter, Protocol>& prims) {
  prims.scatter();
  prims.recv_reduce_copy();
}

template <class Protocol>
CCL_DEVICE void run_pass(Primitives<DirectAllGather, Protocol>& prims) {
  prims.copy_send();
  prims.gather();
}

template <class Protocol>
CCL_DEVICE void run_pass(Primitives<DirectAllToAll, Protocol>& prims) {
  prims.scatter();
  prims.copy();
  prims.gather();
}

// In a call with a root, some ranks would only send, and never notice that the others are in a
// different call. The first `header_only` sends those ranks a header, and the second checks it.

template <class Protocol>
CCL_DEVICE void run_pass(Primitives<DirectBroadcast, Protocol>& prims) {
  prims.header_only();
  prims.is_root() ? prims.copy_send() : prims.recv();
  prims.header_only();
}

template <class Protocol>
CCL_DEVICE void run_pass(Primitives<DirectReduce, Protocol>& prims) {
  prims.header_only();
  prims.is_root() ? prims.recv_reduce_copy() : prims.send();
  prims.header_only();
}

template <class Protocol>
CCL_DEVICE void run_pass(Primitives<DirectScatter, Protocol>& prims) {
  prims.header_only();
  prims.is_root() ? prims.scatter() : prims.recv();
  if (prims.is_root()) prims.copy();
  prims.header_only();
}

template <class Protocol>
CCL_DEVICE void run_pass(Primitives<DirectGather, Protocol>& prims) {
  prims.header_only();
  prims.is_root() ? prims.gather() : prims.send();
  if (prims.is_root()) prims.copy();
  prims.header_only();
}

}  // namespace ccl::inline v1::detail::kernels
