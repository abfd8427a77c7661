#pragma once

#include "prims/queue_protocol.cuh"

namespace ccl::inline v1::detail::kernels {

/// Runs a direct algorithm straight between the ranks' buffers. The ranks swap addresses, run the
/// one step of the schedule that all data passes through, and then wait for each other. That step
/// reads and writes the peers' buffers in place of the queues, so the other steps are not needed.
class ZeroCopy {
 public:
  enum class Outcome { done, failed, unreachable };

  CCL_DEVICE ZeroCopy(const Channel& channel, const Work& work, const Step& step)
      : channel_{channel}, work_{work}, step_{step} {}

  /// Every rank sees every rank's addresses, so either all return `unreachable` or none does.
  template <class Reduction>
  CCL_DEVICE Outcome run(const Reduction& reduction) {
    bool reachable = true;
    if (!__syncthreads_or(has_rank_ && !exchange_addresses(reachable))) {
      if (__syncthreads_or(!reachable)) return Outcome::unreachable;
      Move move = Move::of(step_, workspace().entries);
      move.staged = false;
      move.destinations = step_.to.count() + 1;
      if (scatters()) move.sources = move.destinations;
      move_simple(reduction, move, Tiles{warp(), block_threads / warp_size});
      __syncthreads();
      if (!__syncthreads_or(has_peer_ && !signal_done())) return Outcome::done;
    }
    if (has_peer_) wait_for_peer_to_leave();
    return Outcome::failed;
  }

 private:
  enum { input_word = header_words, output_word, access_word, address_words };

  /// Swaps buffer addresses with this thread's peer, and fills in that peer's endpoints.
  CCL_DEVICE bool exchange_addresses(bool& reachable) {
    const int peer = lane();
    Header<address_words> addresses =
        make_header<address_words>(channel_.signature(work_), work_.weight);
    addresses.words[input_word] =
        work_.input - base(BufferAccess::input_window, channel_.comm.rank);
    addresses.words[output_word] =
        work_.output - base(BufferAccess::output_window, channel_.comm.rank);
    addresses.words[access_word] = work_.access;
    if (has_peer_) {
      PeerConnection connection = channel_.sole_connection();
      if (!connection.reserve()) return false;
      // Releases what the stream's earlier work did to the buffers.
      fence();
      connection.post(addresses);
      if (!receive_addresses(connection, addresses)) return false;
      connection.release().send();
    }
    reachable = work_.access != BufferAccess::none && addresses.words[access_word] == work_.access;

    const Extent slice = slice_of(channel_.comm.rank);
    const int destination = has_peer_ ? step_.to.index_of(peer) : step_.to.count();
    if (scatters()) {
      workspace().entries[destination].source = Endpoint::plain(work_.input, slice_of(peer));
    } else if (has_peer_ ? step_.from.index_of(peer) >= 0 : step_.load) {
      workspace().entries[step_.position_of(peer)].source =
          Endpoint::plain(addresses.words[input_word] + base(BufferAccess::input_window, peer),
                          slice, addresses.weight());
    }
    if (destination >= 0) {
      workspace().entries[destination].destination = Endpoint::plain(
          addresses.words[output_word] + base(BufferAccess::output_window, peer), slice);
    }
    return true;
  }

  /// A peer whose kernel has failed waits for this kernel to leave, and this rank's host, which
  /// would end it, may be stopped. So the wait ends by itself once the host has had time to act.
  CCL_DEVICE bool receive_addresses(const PeerConnection& connection,
                                    Header<address_words>& addresses) const {
    constexpr std::uint64_t host_grace_ns = 1'000'000'000;
    const WaitContext& context = workspace().context;
    std::uint64_t deadline = 0;
    std::uint32_t polls = 0;
    for (WaitPolicy wait; !wait.should_abort(context, lane());) {
      const Arrival arrival = connection.poll<true>(addresses);
      if (arrival != Arrival::pending) return arrival == Arrival::matched;
      const int failed_peer = ++polls % 4096 == 0 ? find_failed_peer() : -1;
      if (failed_peer < 0) continue;
      if (deadline == 0) deadline = nanoseconds() + host_grace_ns;
      if (nanoseconds() > deadline)
        report(context, FaultKind::peer_failed, failed_peer, context.sent());
    }
    return false;
  }

  CCL_DEVICE int find_failed_peer() const {
    const DeviceComm& comm = channel_.comm;
#pragma unroll 1
    for (int peer = 0; peer < comm.size; ++peer) {
      if (load_relaxed(&comm.queue(static_cast<int>(blockIdx.x), peer)->closed) != 0) return peer;
    }
    return -1;
  }

  CCL_DEVICE bool scatters() const { return step_.action == Action::scatter; }

  /// Tells the peer that this block has left its buffers, and waits to hear the same.
  CCL_DEVICE bool signal_done() const {
    PeerConnection connection = channel_.sole_connection();
    Header<> header = make_header(channel_.signature(work_), 0);
    if (!connection.reserve()) return false;
    fence();
    connection.post(header);
    if (!connection.receive<true>(header)) return false;
    connection.release().send();
    return true;
  }

  /// Ends a failed call. The user may free the buffers once this kernel ends, so the peers that
  /// know their addresses must have left or died. A peer that has not started sees the closed
  /// queue, and never will start.
  CCL_DEVICE void wait_for_peer_to_leave() const {
    constexpr std::uint64_t in_flight_ns = 1'000'000;
    // A process's kernels outlive its sockets by a moment.
    constexpr std::uint64_t dying_ns = 500'000'000;
    const DeviceCommExtras& extras = *channel_.comm.extras;
    PeerConnection connection = channel_.sole_connection();
    connection.close();
    store_relaxed(&extras.status_block->awaiting_peers, 1);
    const std::uint64_t start = nanoseconds();
    std::uint64_t alive_at = start;
    while (!connection.is_closed() && connection.received() - first_message_ < 2 &&
           !connection.has_arrived(first_message_ + 1)) {
      const std::uint64_t now = nanoseconds();
      const bool started =
          connection.received() != first_message_ ||
          connection.has_arrived(first_message_, make_header(channel_.signature(work_), 0));
      if ((load_relaxed(&extras.status_block->dead) >> lane() & 1) == 0) alive_at = now;
      if (now - start > (started ? extras.timeout_ns : in_flight_ns) || now - alive_at > dying_ns)
        break;
    }
  }

  CCL_DEVICE std::uintptr_t base(int (*window)(int), int rank) const {
    if (work_.access <= BufferAccess::plain) return 0;
    return channel_.comm.extras->windows[window(work_.access) * channel_.comm.size + rank];
  }

  /// Returns all of this block's slices of a part, as one range.
  CCL_DEVICE Extent slice_of(int part) const {
    Slicing whole = work_.slicing;
    whole.slice_bytes *= static_cast<std::uint64_t>(whole.rounds);
    return whole.slice(part, static_cast<int>(blockIdx.x), 0);
  }

  const Channel& channel_;
  const Work& work_;
  const Step& step_;
  /// Zero copy is for so few ranks that each has a connection thread of its own.
  bool has_rank_ = static_cast<int>(threadIdx.x) < channel_.comm.size;
  bool has_peer_ = has_rank_ && lane() != channel_.comm.rank;
  /// The number of the peer's first message in this call.
  std::uint32_t first_message_ = has_peer_ ? channel_.sole_connection().received() : 0;
};

}  // namespace ccl::inline v1::detail::kernels
