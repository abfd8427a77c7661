#pragma once

#include "prims/steps.cuh"

namespace ccl::inline v1::detail::kernels {

/// Runs the one step of a direct schedule that all data passes through, with the peers' buffers in
/// place of the queues. That leaves nothing for the other steps to carry.
class ZeroCopy {
 public:
  enum class Outcome { done, failed, declined };

  __device__ __forceinline__ ZeroCopy(Channel& channel, const Work& work)
      : channel_{channel},
        work_{work},
        step_{sole_step(work.schedule,
                        {.rank = channel.device_comm.rank, .size = channel.device_comm.size})},
        has_peer_{channel.attends() && channel.peer() != channel.device_comm.rank},
        opening_{has_peer_ ? channel.connection().received() : 0} {}

  /// Every rank sees every offer, so all decline or none does.
  template <class Reduction>
  __device__ __forceinline__ Outcome run(const Reduction& reduction) {
    bool exposed = true;
    if (__syncthreads_or(channel_.attends() && !meet(exposed))) return withdraw();
    if (__syncthreads_or(!exposed)) return Outcome::declined;
    const int ends = step_.to.count() + 1;
    run_simple_data(reduction, step_, scatters() ? ends : 1, scatters() ? 1 : ends);
    __syncthreads();
    return __syncthreads_or(has_peer_ && !part()) ? withdraw() : Outcome::done;
  }

 private:
  enum { input_word = 4, output_word, exposure_word, offer_words };

  __device__ __forceinline__ bool meet(bool& exposed) {
    const int peer = channel_.peer();
    Header<offer_words> offer = channel_.header<offer_words>(work_, 0, work_.weight);
    offer.words[input_word] =
        work_.input - base(BufferAccess::input_window, channel_.device_comm.rank);
    offer.words[output_word] =
        work_.output - base(BufferAccess::output_window, channel_.device_comm.rank);
    offer.words[exposure_word] = work_.exposure;
    if (has_peer_) {
      PeerConnection connection = channel_.connection();
      if (!connection.reserve()) return false;
      // Releases what the stream's earlier work did to the buffers.
      fence();
      connection.post(offer);
      if (!await_offer(connection, offer)) return false;
      connection.release();
    }
    exposed =
        work_.exposure != BufferAccess::hidden && offer.words[exposure_word] == work_.exposure;

    const Extent piece = share(channel_.device_comm.rank);
    const int destination = has_peer_ ? step_.to.index_of(peer) : step_.to.count();
    if (scatters()) {
      channel_.shared.sources[destination] = plain(work_.input, share(peer));
    } else if (has_peer_ ? step_.from.index_of(peer) >= 0 : step_.load) {
      channel_.shared.sources[step_.position_of(peer)] =
          plain(offer.words[input_word] + base(BufferAccess::input_window, peer), piece,
                offer.words[offer.weight]);
    }
    if (destination >= 0) {
      channel_.shared.destinations[destination] =
          plain(offer.words[output_word] + base(BufferAccess::output_window, peer), piece);
    }
    return true;
  }

  /// A peer whose kernel has failed waits for this one to leave, and the host that would end this
  /// one
  /// may be stopped. So it ends by itself, once the host has had its time.
  __device__ __forceinline__ bool await_offer(const PeerConnection& connection,
                                              Header<offer_words>& offer) const {
    constexpr std::uint64_t hosts_turn_ns = 1'000'000'000;
    const Task& task = channel_.shared.task;
    std::uint64_t deadline = 0;
    std::uint32_t polls = 0;
    for (WaitPolicy wait_policy; !wait_policy.is_exhausted(task, channel_.peer());) {
      const Arrival arrival = connection.poll<true>(offer);
      if (arrival != Arrival::pending) return arrival == Arrival::right;
      const int quitter = ++polls % 4096 == 0 ? peer_that_gave_up() : -1;
      if (quitter < 0) continue;
      if (deadline == 0) deadline = nanoseconds() + hosts_turn_ns;
      if (nanoseconds() > deadline) report(task, FaultKind::peer_failed, quitter);
    }
    return false;
  }

  __device__ __forceinline__ int peer_that_gave_up() const {
    const DeviceComm& device_comm = channel_.device_comm;
#pragma unroll 1
    for (int peer = 0; peer < device_comm.size; ++peer) {
      if (load_relaxed(&device_comm.queues[blockIdx.x * device_comm.size + peer].closed) != 0)
        return peer;
    }
    return -1;
  }

  __device__ __forceinline__ bool scatters() const { return step_.action == Action::scatter; }

  __device__ __forceinline__ bool part() const {
    PeerConnection connection = channel_.connection();
    Header<4> header = channel_.header(work_, 0, 0);
    if (!connection.reserve()) return false;
    fence();
    connection.post(header);
    if (!connection.receive<true>(header)) return false;
    connection.release();
    return true;
  }

  /// The user may free the buffers once this kernel ends, so peers that were invited into them must
  /// have left or died. One that has not started sees the closed queue and never will.
  __device__ __forceinline__ Outcome withdraw() const {
    if (!has_peer_) return Outcome::failed;
    constexpr std::uint64_t in_flight_ns = 1'000'000;
    // A process's kernels outlive its sockets by a moment.
    constexpr std::uint64_t dying_ns = 500'000'000;
    const DeviceCommExtras& extras = *channel_.device_comm.extras;
    PeerConnection connection = channel_.connection();
    connection.close();
    store_relaxed(&extras.status_block->withdrawing, 1);
    const std::uint64_t start = nanoseconds();
    std::uint64_t alive_at = start;
    while (!connection.is_closed() && connection.received() - opening_ < 2 &&
           !connection.has_arrived(opening_ + 1)) {
      const std::uint64_t now = nanoseconds();
      const bool started = connection.received() != opening_ ||
                           connection.has_arrived(opening_, channel_.header(work_, 0, 0));
      if ((load_relaxed(&extras.status_block->dead) >> channel_.peer() & 1) == 0) alive_at = now;
      if (now - start > (started ? extras.timeout_ns : in_flight_ns) || now - alive_at > dying_ns)
        break;
    }
    return Outcome::failed;
  }

  __device__ __forceinline__ std::uintptr_t base(int (*window)(int), int rank) const {
    if (work_.exposure <= BufferAccess::plain) return 0;
    return channel_.device_comm.extras
        ->windows[window(work_.exposure) * channel_.device_comm.size + rank];
  }

  /// All of this block's slices of a part, in one stretch.
  __device__ __forceinline__ Extent share(int part) const {
    Slicing whole = work_.slicing;
    whole.slice_bytes *= static_cast<std::uint64_t>(whole.rounds);
    return whole.slice(part, static_cast<int>(blockIdx.x), 0);
  }

  Channel& channel_;
  const Work& work_;
  Step step_;
  bool has_peer_;
  /// The number of the peer's first message.
  std::uint32_t opening_;
};

}  // namespace ccl::inline v1::detail::kernels
