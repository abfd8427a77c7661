#pragma once

#include "peer_connection.cuh"

namespace ccl::inline v1::detail::kernels {

/// A place where a step reads or writes: a user's buffer, or a slot of a queue.
struct Endpoint {
  std::byte* address;
  /// Only sources have a size and a weight.
  std::uint64_t bytes;
  Weight weight;
  /// The flag of its LL lines, or 0 for plain memory.
  std::uint32_t flag;
  int rank;

  CCL_DEVICE static Endpoint plain(std::uintptr_t buffer, Extent slice, Weight weight = 0) {
    return {reinterpret_cast<std::byte*>(buffer + slice.offset), slice.bytes, weight, 0, -1};
  }
};

/// A block's shared memory.
struct Workspace {
  Queue queues[max_device_ranks];
  ChannelState state;
  WaitContext context;
  Endpoint sources[max_device_ranks];
  Endpoint destinations[max_device_ranks];
};

CCL_DEVICE Workspace& workspace() { return shared_variable<Workspace>(); }

/// The channel that a block runs. Thread p is the connection thread for rank p: it waits for that
/// peer, and exchanges headers and credits with it. All threads move the data.
class Channel {
 public:
  /// A transfer passes the one peer that it talks to.
  CCL_DEVICE Channel(const DeviceComm& own, int index, int only_peer = -1)
      : comm{own}, index_{index}, only_peer_{only_peer} {
    constexpr int state_vectors = sizeof(ChannelState) / sizeof(uint4);
    const int from_end = static_cast<int>(blockDim.x - 1 - threadIdx.x);
    if (from_end < state_vectors) {
      reinterpret_cast<uint4*>(&workspace().state)[from_end] =
          reinterpret_cast<const uint4*>(&comm.channels[index])[from_end];
    }
    if (from_end == 0) workspace().context.extras = comm.extras;
    if (is_connection_thread()) workspace().queues[peer()] = load_queue(stored_queue());
    __syncthreads();
    sequence_ = workspace().state.calls;
  }

  /// Starts a call. Returns false if an earlier kernel failed, which leaves the queues in an
  /// unknown state.
  CCL_DEVICE bool begin(const Work& work) {
    if (only_peer_ < 0 && work.pass <= 0) ++sequence_;
    // This needs no barrier: only threads that have waited long or failed read the context.
    if (threadIdx.x == blockDim.x - 1) {
      workspace().context.signature = signature(work);
      if (only_peer_ < 0) comm.channels[index_].calls = sequence_;
    }
    return workspace().state.failed == 0;
  }

  /// Waits until the proxy has forwarded all messages, so that the program may exit after the
  /// kernel. A receive must not call it, since a send may be using the same queue.
  CCL_DEVICE bool flush() const {
    if (!comm.has_proxy) return true;
    return !__syncthreads_or(is_connection_thread() && connection().is_proxied() &&
                             !connection().reserve(queue_slots));
  }

  /// Returns `ok`. If that is false, it tells the peers that this channel has given up.
  CCL_DEVICE bool end(bool ok) const {
    if (!ok && is_connection_thread() && peer() != comm.rank) connection().close();
    return ok;
  }

  CCL_DEVICE Position position() const {
    Position me = workspace().state.position;
    me.ring = workspace().state.ring;
    return me;
  }

  CCL_DEVICE static int peer() { return static_cast<int>(threadIdx.x); }

  CCL_DEVICE bool is_connection_thread() const {
    return only_peer_ < 0 ? peer() < comm.size : peer() == only_peer_;
  }

  CCL_DEVICE PeerConnection connection() const {
    return {comm, workspace().queues[peer()], stored_queue(), workspace().context, peer()};
  }

  CCL_DEVICE Signature signature(const Work& work) const {
    Signature call = work.signature;
    call.sequence = sequence_;
    return call;
  }

  const DeviceComm& comm;

 private:
  CCL_DEVICE Queue& stored_queue() const { return comm.queues[index_ * comm.size + peer()]; }

  int index_;
  int only_peer_;
  std::uint32_t sequence_;
};

/// The warps that serve one of several copies. With fewer warps than copies, each serves several.
struct WarpGroup {
  CCL_DEVICE explicit WarpGroup(int copies) {
    const int warp = static_cast<int>(threadIdx.x / 32);
    warps = static_cast<int>(blockDim.x / 32);
    first_copy = copies == 1 ? 0 : warp % copies;
    thread = copies == 1 ? threadIdx.x : warp / copies * 32 + threadIdx.x % 32;
    threads = copies == 1 ? blockDim.x : (warps - first_copy + copies - 1) / copies * 32;
  }

  int warps;
  int first_copy;
  std::uint32_t thread;
  std::uint32_t threads;
};

}  // namespace ccl::inline v1::detail::kernels
