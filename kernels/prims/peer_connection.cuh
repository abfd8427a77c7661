#pragma once

#include "wait_policy.cuh"

namespace ccl::inline v1::detail::kernels {

inline constexpr int header_words = signature_words + 1;

/// Every message has a header, whatever the protocol, so ranks that disagree always find out. It
/// holds the signature, the weight, and any further words that the protocol needs.
template <int Words = header_words>
struct Header {
  Word words[Words];

  CCL_DEVICE Weight weight() const { return words[signature_words]; }
};

template <int Words = header_words>
CCL_DEVICE Header<Words> make_header(const Signature& call, Weight weight) {
  const auto signature = same_bits<SignatureWords>(call);
  return {{signature.words[0], signature.words[1], signature.words[2], weight}};
}

/// Loads the counters atomically, since the peer and a transfer in the other direction update
/// theirs.
CCL_DEVICE Queue load_queue(const Queue& stored) {
  const auto* const lines = reinterpret_cast<const std::byte*>(&stored);
  const Line counters = load_line(lines, 0);
  return {static_cast<std::uint32_t>(counters.low),
          static_cast<std::uint32_t>(counters.low >> 32),
          static_cast<std::uint32_t>(counters.high),
          static_cast<std::uint32_t>(counters.high >> 32),
          stored.inbox,
          stored.outbox,
          stored.simple_inbox,
          stored.simple_outbox,
          stored.remote,
          stored.forwarded,
          stored.simple_slot_bytes,
          stored.ll_slot_bytes,
          stored.proxied};
}

/// Tells the peer that this rank has given up, and no longer touches its buffers.
CCL_DEVICE void close_queue(const Queue& queue) {
  if (queue.remote == nullptr) return;
  fence();
  store_relaxed(&queue.remote->closed, 1);
}

/// The line of a header that is written last, and that the receiver acquires. It may be empty.
struct LastHeaderLine {
  std::byte* line;
  Word word;
  std::uint32_t flag;

  CCL_DEVICE void post() const {
    if (line != nullptr) store_line(line, 0, word, flag);
  }
};

/// Lets a sender use a slot again. It may be empty.
struct Credit {
  std::uint32_t* counter;
  std::uint32_t count;

  /// A barrier must have shown that the block's loads from the slot have returned. The store needs
  /// no fence: a load that has returned cannot see what the peer writes later.
  CCL_DEVICE void send() const {
    if (counter != nullptr) store_relaxed(counter, count);
  }
};

enum class Arrival { pending, matched, mismatched };

/// One thread's connection to one peer: a queue of slots in each direction. The counters in
/// `cached` are written through to `stored`, where the next kernel finds them.
class PeerConnection {
 public:
  CCL_DEVICE PeerConnection(Queue& cached, Queue& stored, const WaitContext& context, int peer)
      : cached_{cached}, stored_{stored}, context_{context}, peer_{peer} {}

  CCL_DEVICE std::uint32_t outgoing_flag() const { return flag_of(cached_.sent); }
  CCL_DEVICE std::uint32_t incoming_flag() const { return flag_of(cached_.received); }

  CCL_DEVICE std::byte* outgoing_payload(bool ll) const {
    return ll ? slot(cached_.outbox, cached_.sent) + header_bytes
              : simple_slot(cached_.simple_outbox, cached_.sent);
  }
  CCL_DEVICE std::byte* incoming_payload(bool ll) const {
    return ll ? slot(cached_.inbox, cached_.received) + header_bytes
              : simple_slot(cached_.simple_inbox, cached_.received);
  }

  /// The peer maps this rank's whole arena, so a distance from the queue names a place in it.
  CCL_DEVICE Word distance_to(const std::byte* own) const {
    return static_cast<Word>(own - reinterpret_cast<const std::byte*>(&stored_));
  }
  CCL_DEVICE std::byte* at_peer(Word distance) const {
    return reinterpret_cast<std::byte*>(cached_.remote) + distance;
  }

  CCL_DEVICE bool is_proxied() const { return cached_.proxied; }

  /// Tells a proxy the size and the protocol of the message that is posted next.
  CCL_DEVICE void post_size(std::uint32_t bytes, bool ll) const {
    store_line(slot(cached_.outbox, cached_.sent), proxy_size_line, 2 * bytes + (ll ? 1 : 0),
               outgoing_flag());
  }

  /// Waits for free slots. Like every wait, it returns false if the communicator has failed.
  CCL_DEVICE bool reserve(std::uint32_t slots = 1) {
    WaitPolicy wait;
    while (cached_.sent - cached_.acknowledged > queue_slots - slots) {
      if (wait.should_abort(context_, peer_)) return false;
      const bool is_elsewhere = cached_.forwarded != nullptr;
      cached_.acknowledged = load_relaxed(is_elsewhere ? cached_.forwarded : &stored_.acknowledged);
      if (is_elsewhere) stored_.acknowledged = cached_.acknowledged;
    }
    return true;
  }

  /// Takes the reserved slot, and writes all of its header but the line that it returns.
  template <int Words>
  CCL_DEVICE LastHeaderLine start_post(const Header<Words>& header) {
    std::byte* const lines = slot(cached_.outbox, cached_.sent);
    const std::uint32_t flag = outgoing_flag();
#pragma unroll
    for (int i = 1; i < Words; ++i) store_line(lines, i, header.words[i], flag);
    stored_.sent = ++cached_.sent;
    return {lines, header.words[0], flag};
  }

  template <int Words>
  CCL_DEVICE void post(const Header<Words>& header) {
    start_post(header).post();
  }

  /// Polls once for the next header, and checks it against the signature in `header`. With
  /// `Acquire`, what the peer wrote before its fence is then visible. A longer header lets this
  /// rank into the peer's buffers, so it counts only while the peer has not closed the queue.
  template <bool Acquire, int Words>
  CCL_DEVICE Arrival poll(Header<Words>& header) const {
    const std::byte* const lines = slot(cached_.inbox, cached_.received);
    const std::uint32_t flag = incoming_flag();
    Line got[Words];
#pragma unroll
    for (int i = 1; i < Words; ++i) got[i] = load_line(lines, i);
    bool complete = Words == header_words || !is_closed();
    got[0] = load_line<Acquire>(lines, 0);

    bool has_signature = true;
    bool same = true;
#pragma unroll
    for (int i = 0; i < Words; ++i) {
      (i < signature_words ? has_signature : complete) &= got[i].has(flag);
      if (i < signature_words) same &= got[i].word() == header.words[i];
    }
    if (has_signature && !same) {
      const SignatureWords own{{header.words[0], header.words[1], header.words[2]}};
      // A collective's first block finds the mismatch too, and knows the call's number.
      if (blockIdx.x != 0 && same_bits<Signature>(own).collective != Collective::transfer)
        return Arrival::pending;
      report(context_, FaultKind::mismatch, peer_, own, lines);
      return Arrival::mismatched;
    }
    if (!has_signature || !complete) return Arrival::pending;
#pragma unroll
    for (int i = signature_words; i < Words; ++i) header.words[i] = got[i].word();
    return Arrival::matched;
  }

  template <bool Acquire, int Words>
  CCL_DEVICE bool receive(Header<Words>& header) const {
    for (WaitPolicy wait; !wait.should_abort(context_, peer_);) {
      const Arrival arrival = poll<Acquire>(header);
      if (arrival != Arrival::pending) return arrival == Arrival::matched;
    }
    return false;
  }

  /// Ends the use of the oldest slot's header and LL lines, and returns the credit for the slot.
  [[nodiscard]] CCL_DEVICE Credit release() {
    if (must_clear_slot(cached_.received)) {
      clear_slot(slot(cached_.inbox, cached_.received), cached_.ll_slot_bytes);
    }
    stored_.received = ++cached_.received;
    return {&cached_.remote->acknowledged, cached_.received};
  }

  CCL_DEVICE std::uint32_t received() const { return cached_.received; }

  CCL_DEVICE bool has_arrived(std::uint32_t count) const {
    return load_line<true>(slot(cached_.inbox, count), 0).has(flag_of(count));
  }

  /// Returns whether message `count` has arrived, and has the signature of `header`.
  CCL_DEVICE bool has_arrived(std::uint32_t count, const Header<>& header) const {
    bool same = true;
    for (int i = 0; i < signature_words; ++i) {
      const Line line = load_line(slot(cached_.inbox, count), i);
      same &= line.has(flag_of(count)) && line.word() == header.words[i];
    }
    return same;
  }

  CCL_DEVICE bool is_closed() const { return load_relaxed(&stored_.closed) != 0; }

  CCL_DEVICE void close() const { close_queue(cached_); }

 private:
  __device__ __noinline__ static void clear_slot(std::byte* lines, std::uint32_t bytes) {
    for (std::uint32_t i = 0; i < bytes / sizeof(Line); ++i) store_line(lines, i, 0, 0);
    fence();
  }

  CCL_DEVICE std::byte* slot(std::byte* slots, std::uint32_t count) const {
    return slots + count % queue_slots * cached_.ll_slot_bytes;
  }
  CCL_DEVICE std::byte* simple_slot(std::byte* slots, std::uint32_t count) const {
    return slots + count % queue_slots * cached_.simple_slot_bytes;
  }

  Queue& cached_;
  Queue& stored_;
  const WaitContext& context_;
  int peer_;
};

}  // namespace ccl::inline v1::detail::kernels
