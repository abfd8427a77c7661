#pragma once

#include "peer_connection.cuh"

namespace ccl::inline v1::detail::kernels {

/// Where a step reads or writes.
struct Endpoint {
  std::byte* address;
  /// Of a source.
  std::uint64_t bytes;
  Weight weight;
  /// What its lines carry, or 0 for plain memory.
  std::uint32_t flag;
  int rank;
};

/// A block's shared memory.
struct Workspace {
  Queue queues[max_device_ranks];
  ChannelState state;
  Task task;
  Endpoint sources[max_device_ranks];
  Endpoint destinations[max_device_ranks];
};

__device__ __forceinline__ Workspace& workspace() { return shared_variable<Workspace>(); }

/// A block's part in its rank's calls. Thread p attends to the queue to rank p, and all threads
/// move the data.
class Channel {
 public:
  /// `only_peer` is the one queue that a transfer uses, or -1 for all.
  __device__ __forceinline__ Channel(const DeviceComm& own, int index, int only_peer = -1)
      : device_comm{own}, shared{workspace()}, index_{index}, only_peer_{only_peer} {
    constexpr int state_vectors = sizeof(ChannelState) / sizeof(uint4);
    const int from_end = static_cast<int>(blockDim.x - 1 - threadIdx.x);
    if (from_end < state_vectors) {
      reinterpret_cast<uint4*>(&shared.state)[from_end] =
          reinterpret_cast<const uint4*>(&device_comm.channels[index])[from_end];
    }
    if (from_end == 0) shared.task.extras = device_comm.extras;
    if (attends()) shared.queues[peer()] = load_queue(home());
    __syncthreads();
    sequence_ = shared.state.calls;
  }

  /// Returns false if an earlier kernel failed, which leaves the queues in no known state.
  __device__ __forceinline__ bool begin(const Work& work) {
    if (only_peer_ < 0 && work.pass <= 0) ++sequence_;
    // Read only by threads that have waited long, when this store is long done.
    if (threadIdx.x == blockDim.x - 1) {
      shared.task.signature = signature(work);
      if (only_peer_ < 0) device_comm.channels[index_].calls = sequence_;
    }
    return shared.state.failed == 0;
  }

  /// A kernel ends only when its proxy has sent everything on, so the program may then exit. Not
  /// for a receive, whose queue a send may be using meanwhile.
  __device__ __forceinline__ bool see_off() const {
    if (!device_comm.has_proxy) return true;
    return !__syncthreads_or(attends() && connection().is_proxied() &&
                             !connection().reserve(queue_slots));
  }

  /// Returns `done`. If that is false, the peers are told that this channel has given up.
  __device__ __forceinline__ bool conclude(bool done) const {
    if (!done && attends() && peer() != device_comm.rank) connection().close();
    return done;
  }

  __device__ __forceinline__ int peer() const { return static_cast<int>(threadIdx.x); }

  __device__ __forceinline__ bool attends() const {
    return only_peer_ < 0 ? peer() < device_comm.size : peer() == only_peer_;
  }

  __device__ __forceinline__ PeerConnection connection() const {
    return {device_comm, shared.queues[peer()], home(), shared.task, peer()};
  }

  template <int Words = 4>
  __device__ __forceinline__ Header<Words> header(const Work& work, int part, Weight weight) const {
    return make_header<Words>(signature_of_part(signature(work), work.slicing, part), weight);
  }

  const DeviceComm& device_comm;
  Workspace& shared;

 private:
  __device__ __forceinline__ Signature signature(const Work& work) const {
    Signature call = work.signature;
    call.sequence = sequence_;
    return call;
  }

  __device__ __forceinline__ Queue& home() const {
    return device_comm.queues[index_ * device_comm.size + peer()];
  }

  int index_;
  int only_peer_;
  std::uint32_t sequence_;
};

/// The warps that serve one of several routes. With fewer warps than routes, each takes several.
struct Team {
  __device__ __forceinline__ explicit Team(int routes) {
    const int warp = static_cast<int>(threadIdx.x / 32);
    warps = static_cast<int>(blockDim.x / 32);
    first_route = routes == 1 ? 0 : warp % routes;
    thread = routes == 1 ? threadIdx.x : warp / routes * 32 + threadIdx.x % 32;
    threads = routes == 1 ? blockDim.x : (warps - first_route + routes - 1) / routes * 32;
  }

  int warps;
  int first_route;
  std::uint32_t thread;
  std::uint32_t threads;
};

}  // namespace ccl::inline v1::detail::kernels
