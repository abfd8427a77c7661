#pragma once

#include "step_entry.cuh"

namespace ccl::inline v1::detail::kernels {

/// The queue that a connection thread is working on.
struct CachedQueue {
  Queue queue;
  /// Where it lives in device memory, or null.
  Queue* stored;
  /// The range of the ranks to which this thread has sent through a proxy.
  int first_proxied;
  int last_proxied;
};

/// A block's shared memory.
struct Workspace {
  CachedQueue queues[warp_size];
  ChannelState state;
  WaitContext context;
  StepEntry entries[max_cached_ranks];
};

CCL_DEVICE Workspace& workspace() { return shared_variable<Workspace>(); }

/// The channel that a block runs. The threads of the first warp are its connection threads: thread
/// t waits for the ranks t, t + 32 and so on, and exchanges headers and credits with them.
class Channel {
 public:
  static_assert(max_cached_ranks == warp_size);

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
    if (is_connection_thread()) {
      cached().stored = nullptr;
      cached().first_proxied = comm.size;
      cached().last_proxied = -1;
      // The load overlaps that of the state.
      if (comm.size <= max_cached_ranks && serves(lane())) (void)connect(lane());
    }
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

  /// Moves on to another of a transfer's channels.
  CCL_DEVICE void select(int index) { index_ = index; }

  /// Waits until the proxy has forwarded all that was sent, so that the program may exit after the
  /// kernel.
  CCL_DEVICE bool flush() const {
    if (!comm.has_proxy) return true;
    bool ok = true;
    if (is_connection_thread()) {
#pragma unroll 1
      for (int peer = cached().first_proxied; ok && peer <= cached().last_proxied;
           peer += warp_size) {
        if (comm.queue(index_, peer) == nullptr) continue;
        PeerConnection connection = connect(peer);
        ok = !connection.is_proxied() || connection.reserve(queue_slots);
      }
    }
    return !__syncthreads_or(!ok);
  }

  /// Returns `ok`. If that is false, it tells the peers that this channel has given up.
  CCL_DEVICE bool end(bool ok) const {
    if (ok || !is_connection_thread()) return ok;
#pragma unroll 1
    for (int peer = lane(); peer < comm.size; peer += warp_size) {
      if (peer == comm.rank || !serves(peer)) continue;
      if (const Queue* const queue = comm.queue(index_, peer)) close_queue(*queue);
    }
    return false;
  }

  CCL_DEVICE Position position() const {
    Position me = workspace().state.position;
    if (comm.size <= max_cached_ranks) me.ring = workspace().state.ring;
    return me;
  }

  CCL_DEVICE static bool is_connection_thread() { return threadIdx.x < warp_size; }

  /// Calls `visit` with each rank that this connection thread has to attend to in a step, until it
  /// returns false.
  template <class Visit>
  CCL_DEVICE bool all_peers(const Step& step, const Visit& visit) const {
#pragma unroll 1
    for (int peer = lane(); (peer = next_peer(step, peer)) < comm.size; peer += warp_size) {
      if (!visit(peer)) return false;
    }
    return true;
  }

  /// Returns room in device memory for the entries of a step that has too many for shared memory,
  /// and otherwise null.
  CCL_DEVICE StepEntry* wide_entries(const Step& step) const {
    return comm.size > max_cached_ranks && is_wide(step)
               ? reinterpret_cast<StepEntry*>(workspace().state.endpoints)
               : nullptr;
  }

  /// Makes the queue to one of this connection thread's ranks the one that it works on.
  CCL_DEVICE PeerConnection connect(int peer) const {
    Queue* const stored = comm.queue(index_, peer);
    invariant(stored != nullptr);
    if (cached().stored != stored) {
      cached().queue = load_queue(*stored);
      cached().stored = stored;
    }
    return {cached().queue, *stored, workspace().context, peer};
  }

  /// The same, where each connection thread has only one rank.
  CCL_DEVICE PeerConnection sole_connection() const {
    return {cached().queue, *cached().stored, workspace().context, lane()};
  }

  CCL_DEVICE static bool has_shared_slots() { return workspace().state.shared_slots != nullptr; }

  /// Returns the next of the slots from which all peers read. `count` is how many this kernel has
  /// taken. The slot is free once every peer's queue has room, since each peer has then consumed
  /// all but its last three messages.
  CCL_DEVICE std::byte* take_shared_slot(std::uint32_t& count) const {
    const ChannelState& state = workspace().state;
    const std::uint32_t index = state.shared_count + count++;
    if (lane() == 0) comm.channels[index_].shared_count = index + 1;
    return state.shared_slots + index % queue_slots * state.shared_slot_bytes;
  }

  CCL_DEVICE static void note_proxied_send(int peer) {
    cached().first_proxied = min(cached().first_proxied, peer);
    cached().last_proxied = max(cached().last_proxied, peer);
  }

  CCL_DEVICE Signature signature(const Work& work) const {
    Signature call = work.signature;
    call.sequence = sequence_;
    return call;
  }

  const DeviceComm& comm;

 private:
  CCL_DEVICE static CachedQueue& cached() { return workspace().queues[threadIdx.x]; }
  CCL_DEVICE static bool is_wide(const Step& step) {
    return step.from.everyone() || step.to.everyone();
  }
  CCL_DEVICE bool serves(int peer) const {
    return only_peer_ < 0 ? peer < comm.size : peer == only_peer_;
  }

  /// Returns this thread's first rank from `peer` on that the step involves, or `size` or more.
  CCL_DEVICE int next_peer(const Step& step, int peer) const {
    if (only_peer_ >= 0)
      return peer <= only_peer_ && only_peer_ % warp_size == lane() ? only_peer_ : comm.size;
    if (comm.size <= max_cached_ranks || is_wide(step)) return peer;
    int next = comm.size;
    const auto consider = [&](int rank) {
      if (rank >= peer && rank % warp_size == lane()) next = min(next, rank);
    };
    consider(comm.rank);
#pragma unroll 1
    for (int i = 0; i < step.from.count(); ++i) consider(step.from[i]);
#pragma unroll 1
    for (int i = 0; i < step.to.count(); ++i) consider(step.to[i]);
    return next;
  }

  int index_;
  int only_peer_;
  std::uint32_t sequence_;
};

}  // namespace ccl::inline v1::detail::kernels
