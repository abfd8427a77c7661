#pragma once

#include <ccl/detail/device/norm_lines.hpp>

#include "../prims/peer_connection.cuh"
#include "../prims/peer_signals.cuh"
#include "rows.cuh"

// Sums a block's rows with those of the same block on the other ranks. These exchanges use no
// queues for their data, and so follow no schedule of the table.
//
// Data is its own flag, as in Lamport's buffers: an inbox is zero until a vector arrives, and its
// reader clears it again. So the workers never wait at a fence. A block has two inboxes, and may
// write to a peer's in round k + 1 once the peer has signalled that it is in round k. The peer has
// then cleared that inbox, in round k - 1. A control warp exchanges these signals beside the data.
namespace ccl::inline v1::detail::kernels {

/// A fused kernel's parameters.
struct FusedCall {
  const DeviceComm& comm;
  const NormWork& work;
  const WindowHandle& inboxes;

  CCL_DEVICE PeerSignals signals(int peer) const { return {inboxes, blockIdx.x, peer}; }

  /// The rounds of all earlier calls. It changes only after the block's last barrier, and so does
  /// the number of calls.
  CCL_DEVICE std::uint32_t& rounds() const { return signals(comm.rank).sent(SignalKind::barrier); }

  CCL_DEVICE WaitContext context() const {
    WaitContext call{comm.extras, work.signature};
    if (blockIdx.x == 0) call.signature.sequence = comm.channels[0].calls + 1;
    return call;
  }

  /// After a failure the inboxes are in an unknown state. Relaxed: a transfer's kernel may set it.
  CCL_DEVICE std::uint32_t failed() const { return load_relaxed(&comm.channels[0].failed); }
};

/// Like `check_status`. A sum is late if any rank is, so a rank that has not reached the round is
/// named before the one whose data is missing.
__device__ __noinline__ inline std::uint64_t check_round(const DeviceComm& comm,
                                                         const NormWork& work,
                                                         const WindowHandle& inboxes,
                                                         std::uint32_t round, int sender,
                                                         std::uint64_t since) {
  const FusedCall call{comm, work, inboxes};
#pragma unroll 1
  for (int peer = 0; peer < comm.size; ++peer) {
    if (peer != comm.rank && !call.signals(peer).has_arrived(SignalKind::barrier, round + 1))
      sender = peer;
  }
  return check_status(call.context(), sender, since);
}

/// A vector as it travels. Each half arrives whole, and its first word is inverted. A word of all
/// ones would then look absent. It holds NaN in every type, and so does the word that replaces it.
struct SentVector {
  Word halves[2];

  CCL_DEVICE static SentVector of(const RowVector& bits) {
    const auto half = [&](int first) {
      return Word{bits.words[first + 1]} << 32 | max(~bits.words[first], 1U);
    };
    return {{half(0), half(2)}};
  }

  CCL_DEVICE std::uint32_t word(int index) const {
    return static_cast<std::uint32_t>(halves[index / 2] >> index % 2 * 32);
  }
  CCL_DEVICE bool has_arrived() const { return min(word(0), word(2)) != 0; }
  CCL_DEVICE RowVector bits() const { return {{~word(0), word(1), ~word(2), word(3)}}; }
};

/// Stands in for the vectors that a thread does not wait for. It looks as if it had arrived.
struct Unused {
  CCL_DEVICE SentVector operator()(int /*index*/) const { return {{1, 1}}; }
};

/// Gives a worker thread its vector in each line of the current round's inboxes. A line is
/// addressed by a pointer and a constant number of lines after it, which costs no instruction.
class Inboxes {
 public:
  CCL_DEVICE explicit Inboxes(const FusedCall& call) : call_{call} {}

  /// Call this after loading the input, whose loads would otherwise wait behind these two.
  CCL_DEVICE void begin_round(std::uint32_t of_call) {
    round_ = call_.rounds() + of_call;
    failed_ = call_.failed();
  }

  /// Returns false if the communicator has failed.
  CCL_DEVICE bool is_ok() const { return failed_ == 0; }

  CCL_DEVICE int rank() const { return call_.comm.rank; }
  CCL_DEVICE int size() const { return call_.comm.size; }
  CCL_DEVICE const NormWork& work() const { return call_.work; }
  CCL_DEVICE TwoShotLines two_shot_lines() const {
    return {call_.comm, call_.work, static_cast<int>(blockIdx.x), warp()};
  }

  CCL_DEVICE std::byte* line(int owner, std::uint32_t number) const {
    const std::uint32_t inbox = 2 * blockIdx.x + round_ % 2;
    return call_.inboxes.buffers[owner] +
           (inbox * norm_inbox_bytes + number * norm_line_bytes + lane() * norm_vector_bytes);
  }

  /// After a failure it sends nothing, since a peer may still be using the inbox.
  CCL_DEVICE void send(std::byte* first, int after, const SentVector& vector) const {
    if (is_ok()) store_pair(first + after * norm_line_bytes, vector.halves[0], vector.halves[1]);
  }

  /// Waits for the vectors that are `wanted`, loading all of them at once. They lie `Stride` lines
  /// apart, and stay in the inbox. The others get the value `preset(i)`. That is set again after
  /// each `check_round`, so that they need not be kept in registers during it.
  template <int Stride, int Count, class Wanted, class Preset, class SenderOf>
  CCL_DEVICE void receive(const std::byte* first, SentVector (&vectors)[Count],
                          const Wanted& wanted, const Preset& preset, const SenderOf& sender_of) {
    for (std::uint64_t since = 0;; failed_ = since == 0 ? 1 : 0) {
#pragma unroll
      for (int i = 0; i < Count; ++i) vectors[i] = preset(i);
#pragma unroll 1
      for (std::uint32_t polls = 0; polls < WaitPolicy::polls_between_checks; ++polls) {
        bool complete = true;
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          Word* const halves = vectors[i].halves;
          if (wanted(i))
            load_pair<false>(first + i * Stride * norm_line_bytes, halves[0], halves[1]);
        }
#pragma unroll
        for (int i = 0; i < Count; ++i) complete &= vectors[i].has_arrived();
        if (complete || !is_ok()) return;
      }
      int sender = 0;
#pragma unroll
      for (int i = 0; i < Count; ++i) sender = vectors[i].has_arrived() ? sender : sender_of(i);
      since = check_round(call_.comm, call_.work, call_.inboxes, round_, sender, since);
    }
  }

  template <int Stride, int Count, class Wanted>
  CCL_DEVICE static void clear(std::byte* first, const Wanted& wanted) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (wanted(i)) store_pair(first + i * Stride * norm_line_bytes, 0, 0);
    }
  }

  /// Receives and clears one vector for each slot in use, from the first lines of the inbox.
  CCL_DEVICE void take_slots(RowVector (&values)[max_norm_slots], int used, int sender) {
    const auto wanted = [&](int slot) { return slot < used; };
    std::byte* const first = line(rank(), warp());
    SentVector sent[max_norm_slots];
    receive<norm_sum_lines>(first, sent, wanted, Unused{}, [&](int /*slot*/) { return sender; });
    clear<norm_sum_lines, max_norm_slots>(first, wanted);
#pragma unroll
    for (int slot = 0; slot < max_norm_slots; ++slot) values[slot] = sent[slot].bits();
  }

  /// Returns the sum of the ranks' vectors, in rank order and rounded once.
  template <class T, int Ranks>
  CCL_DEVICE RowVector sum_of(const SentVector* terms) const {
    auto sum = Floats<T>::of(terms[0].bits());
#pragma unroll
    for (int rank = 1; rank < Ranks; ++rank) {
      if (rank >= size()) break;
      sum.add(terms[rank].bits());
    }
    return sum.rounded();
  }

 private:
  const FusedCall& call_;
  std::uint32_t round_ = 0;
  std::uint32_t failed_ = 0;
};

// An exchange's `send` starts a round. Its `receive` then replaces this rank's values by the sums.

/// Every rank sends its rows to all others, and adds up all of them.
template <class T, int Ranks, int Slots>
class OneShotExchange {
 public:
  static constexpr int slots = Slots;

  CCL_DEVICE explicit OneShotExchange(const FusedCall& call) : inboxes_{call} {}

  CCL_DEVICE void send(const RowVector (&values)[Slots], int used, std::uint32_t round) {
    inboxes_.begin_round(round);
#pragma unroll
    for (int peer = 0; peer < Ranks; ++peer) {
      if (!is_peer(peer)) continue;
      std::byte* const first = inboxes_.line(peer, inboxes_.rank() * warps + warp());
#pragma unroll
      for (int slot = 0; slot < Slots; ++slot) {
        if (slot < used) inboxes_.send(first, slot * Ranks * warps, SentVector::of(values[slot]));
      }
    }
  }

  CCL_DEVICE bool receive(RowVector (&values)[Slots], int used) {
    // These go by slot and then by rank.
    SentVector terms[Slots * Ranks];
    const auto own = [&](int i) { return SentVector::of(values[i / Ranks]); };
    const auto wanted = [&](int i) { return i / Ranks < used && is_peer(i % Ranks); };
    std::byte* const first = inboxes_.line(inboxes_.rank(), warp());
    inboxes_.receive<warps>(first, terms, wanted, own, [](int i) { return i % Ranks; });
    Inboxes::clear<warps, Slots * Ranks>(first, wanted);
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      if (slot < used) values[slot] = inboxes_.sum_of<T, Ranks>(terms + slot * Ranks);
    }
    return inboxes_.is_ok();
  }

 private:
  static constexpr int warps = norm_sum_lines;
  static_assert(Slots * Ranks * warps * norm_line_bytes <= norm_inbox_bytes);

  CCL_DEVICE bool is_peer(int rank) const {
    return rank < inboxes_.size() && rank != inboxes_.rank();
  }

  Inboxes inboxes_;
};

/// Two ranks swap their rows. The order of two terms does not matter.
template <class T>
class OneShotExchange<T, 2, max_norm_slots> {
 public:
  static constexpr int slots = max_norm_slots;

  CCL_DEVICE explicit OneShotExchange(const FusedCall& call) : inboxes_{call} {}

  CCL_DEVICE void send(const RowVector (&values)[slots], int used, std::uint32_t round) {
    inboxes_.begin_round(round);
    std::byte* const first = inboxes_.line(1 - inboxes_.rank(), warp());
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) {
      if (slot < used) inboxes_.send(first, slot * norm_sum_lines, SentVector::of(values[slot]));
    }
  }

  CCL_DEVICE bool receive(RowVector (&values)[slots], int used) {
    RowVector theirs[slots];
    inboxes_.take_slots(theirs, used, 1 - inboxes_.rank());
#pragma unroll
    for (int slot = 0; slot < slots; ++slot)
      values[slot] = add_vectors<T>(values[slot], theirs[slot]);
    return inboxes_.is_ok();
  }

 private:
  Inboxes inboxes_;
};

/// A reduce-scatter and then an all-gather, by the lines that `TwoShotLines` gives. A rank's own
/// terms and sums pass through its inbox too.
template <class T>
class TwoShotExchange {
 public:
  static constexpr int slots = max_norm_slots;

  CCL_DEVICE explicit TwoShotExchange(const FusedCall& call) : inboxes_{call} {}

  CCL_DEVICE void send(const RowVector (&values)[slots], int used, std::uint32_t round) {
    inboxes_.begin_round(round);
    const TwoShotLines lines = inboxes_.two_shot_lines();
    std::byte* const first = inboxes_.line(lines.owner(), lines.term_line());
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) {
      if (slot < used) inboxes_.send(first, slot * norm_term_lines, SentVector::of(values[slot]));
    }
    lines.for_each_sum(used, [&](std::uint32_t terms, std::uint32_t sum) { reduce(terms, sum); });
    // The other warps would slow down those that reduce, if they polled meanwhile.
    named_barrier<1, true>(static_cast<int>(inboxes_.work().workers));
  }

  CCL_DEVICE bool receive(RowVector (&values)[slots], int used) {
    inboxes_.take_slots(values, used, inboxes_.two_shot_lines().owner());
    return inboxes_.is_ok();
  }

 private:
  CCL_DEVICE void reduce(std::uint32_t term_line, std::uint32_t sum_line) {
    const auto exists = [&](int rank) { return rank < inboxes_.size(); };
    std::byte* const first = inboxes_.line(inboxes_.rank(), term_line);
    SentVector terms[max_norm_ranks];
    inboxes_.receive<1>(first, terms, exists, Unused{}, [](int rank) { return rank; });
    const auto sum = SentVector::of(inboxes_.sum_of<T, max_norm_ranks>(terms));
#pragma unroll
    for (int rank = 0; rank < max_norm_ranks; ++rank) {
      if (exists(rank)) inboxes_.send(inboxes_.line(rank, sum_line), 0, sum);
    }
    Inboxes::clear<1, max_norm_ranks>(first, exists);
  }

  Inboxes inboxes_;
};

/// The last warp of a fused block. Each of its threads serves one peer.
class NormControl {
 public:
  CCL_DEVICE explicit NormControl(const FusedCall& call) : call_{call}, rounds_{call.work} {}

  /// Joins the workers' barrier in each round, and returns the same result as they do.
  CCL_DEVICE bool run() {
    const bool serves = lane() < call_.comm.size && lane() != call_.comm.rank;
    const PeerSignals signals = call_.signals(serves ? lane() : call_.comm.rank);
    const bool has_header = serves && blockIdx.x == 0;
    Queue queue = has_header ? load_queue(stored_queue()) : Queue{};
    const WaitContext context = call_.context();
    std::uint32_t count = call_.rounds();
    bool ok = call_.failed() == 0;
    for (bool is_first = true, more = true; more; is_first = false) {
      ++count;
      // The end of the previous kernel has published what that cleared.
      if (!is_first) fence();
      if (serves && ok) signals.send(SignalKind::barrier, count);
      if (is_first && has_header) ok = ok && exchange_headers(queue, context);
      more = rounds_.advance();
      if (more) prefetch_round();
      // A header shows as well that the peer has ended its previous kernel, and saves a load.
      const bool is_known = has_header && is_first && !more;
      if (serves && !is_known) ok = ok && signals.wait(SignalKind::barrier, count, context);
      if (!__syncthreads_or(!ok)) continue;
      if (has_header) close_queue(stored_queue());
      return false;
    }
    if (lane() != 0) return true;
    call_.rounds() = count;
    if (blockIdx.x == 0) call_.comm.channels[0].calls = context.signature.sequence;
    return true;
  }

 private:
  static constexpr std::uint32_t prefetched_bytes = 128;

  CCL_DEVICE Queue& stored_queue() const { return call_.comm.queues[lane()]; }

  /// The first channel's queues carry the signature, so that a rank in any other call finds out.
  CCL_DEVICE bool exchange_headers(Queue& queue, const WaitContext& context) const {
    PeerConnection connection{queue, stored_queue(), context, lane()};
    Header<> header = make_header(context.signature, 0);
    if (!connection.reserve()) return false;
    connection.post(header);
    if (!connection.receive<false>(header)) return false;
    connection.release().send();
    return true;
  }

  /// The workers have no registers left in which to load the next round early.
  CCL_DEVICE void prefetch_round() const {
    const NormWork& work = call_.work;
    const std::uint64_t begin = rounds_.row_offset() + rounds_.column();
    const std::uint64_t end = min(begin + rounds_.slots() * work.piece_bytes,
                                  rounds_.row_offset() + rounds_.bytes_left());
#pragma unroll 1
    for (auto at = begin + lane() * prefetched_bytes; at < end;
         at += warp_size * prefetched_bytes) {
      prefetch(work.input + at);
      prefetch(work.operands.residual + at);
    }
  }

  const FusedCall& call_;
  NormRounds rounds_;
};

}  // namespace ccl::inline v1::detail::kernels
