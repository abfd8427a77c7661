#pragma once

#include "wait_policy.cuh"

namespace ccl::inline v1::detail::kernels {

/// Goes before every message, whatever the protocol, so ranks that disagree always find out.
template <int Words>
struct Header {
  static constexpr int weight = 3;
  /// Three words of signature, the weight, and any more that the protocol needs.
  Word words[Words];
};

template <int Words = 4>
__device__ __forceinline__ Header<Words> make_header(const Signature& call, Weight weight) {
  const auto signature = same_bits<Header<3>>(call);
  return {{signature.words[0], signature.words[1], signature.words[2], weight}};
}

/// The peer, and a transfer in the other direction, may be updating their counters meanwhile.
__device__ __forceinline__ Queue load_queue(const Queue& home) {
  const auto* const lines = reinterpret_cast<const std::byte*>(&home);
  const Line counters = load_line(lines, 0);
  return {static_cast<std::uint32_t>(counters.low),
          static_cast<std::uint32_t>(counters.low >> 32),
          static_cast<std::uint32_t>(counters.high),
          static_cast<std::uint32_t>(counters.high >> 32),
          home.inbox,
          home.outbox,
          home.simple_inbox,
          home.simple_outbox,
          home.remote,
          home.forwarded};
}

enum class Arrival { pending, right, wrong };

/// One thread's hold on the queue to one peer. The counters in `local` are written through to
/// `home`, where the next kernel finds them.
class PeerConnection {
 public:
  __device__ __forceinline__ PeerConnection(const DeviceComm& device_comm, Queue& local,
                                            Queue& home, const Task& task, int peer)
      : device_comm_{device_comm}, local_{local}, home_{home}, task_{task}, peer_{peer} {}

  __device__ __forceinline__ std::uint32_t outgoing_flag() const { return flag_of(local_.sent); }
  __device__ __forceinline__ std::uint32_t incoming_flag() const {
    return flag_of(local_.received);
  }

  __device__ __forceinline__ std::byte* outgoing_payload(bool ll) const {
    return ll ? slot(local_.outbox, local_.sent) + header_bytes
              : simple_slot(local_.simple_outbox, local_.sent);
  }
  __device__ __forceinline__ std::byte* incoming_payload(bool ll) const {
    return ll ? slot(local_.inbox, local_.received) + header_bytes
              : simple_slot(local_.simple_inbox, local_.received);
  }

  __device__ __forceinline__ bool is_proxied() const { return local_.forwarded != nullptr; }

  /// Before `post`, to a proxy.
  __device__ __forceinline__ void declare(std::uint32_t bytes, bool ll) const {
    store_line(slot(local_.outbox, local_.sent), manifest_line, 2 * bytes + (ll ? 1 : 0),
               outgoing_flag());
  }

  /// Waits for free slots. Like every wait, it returns false if the communicator has failed.
  __device__ __forceinline__ bool reserve(std::uint32_t slots = 1) {
    WaitPolicy wait_policy;
    while (local_.sent - local_.acknowledged > queue_slots - slots) {
      if (wait_policy.is_exhausted(task_, peer_)) return false;
      local_.acknowledged = load_relaxed(is_proxied() ? local_.forwarded : &home_.acknowledged);
      if (is_proxied()) home_.acknowledged = local_.acknowledged;
    }
    return true;
  }

  template <int Words>
  __device__ __forceinline__ void post(const Header<Words>& header) {
    std::byte* const lines = slot(local_.outbox, local_.sent);
    const std::uint32_t flag = outgoing_flag();
#pragma unroll
    for (int i = 0; i < Words; ++i) store_line(lines, i, header.words[i], flag);
    home_.sent = ++local_.sent;
  }

  /// Looks for the next header, and checks it against the signature that `header` holds. With
  /// `Acquire`, what the peer wrote before its fence is then visible. A longer header invites this
  /// rank into the peer's buffers, so it counts only while the peer has not given up.
  template <bool Acquire, int Words>
  __device__ __forceinline__ Arrival poll(Header<Words>& header) const {
    constexpr int signature_words = Header<Words>::weight;
    const std::byte* const lines = slot(local_.inbox, local_.received);
    const std::uint32_t flag = incoming_flag();
    Line got[Words];
#pragma unroll
    for (int i = 1; i < Words; ++i) got[i] = load_line(lines, i);
    bool whole = Words == signature_words + 1 || !is_closed();
    got[0] = load_line<Acquire>(lines, 0);

    bool signed_fully = true;
    bool same = true;
#pragma unroll
    for (int i = 0; i < Words; ++i) {
      (i < signature_words ? signed_fully : whole) &= got[i].has(flag);
      if (i < signature_words) same &= got[i].word() == header.words[i];
    }
    if (signed_fully && !same) {
      const SignatureWords own{{header.words[0], header.words[1], header.words[2]}};
      // A collective's first block finds it too, and knows the call's number.
      if (blockIdx.x != 0 && same_bits<Signature>(own).collective != Collective::transfer)
        return Arrival::pending;
      report(task_, FaultKind::mismatch, peer_, own, lines);
      return Arrival::wrong;
    }
    if (!signed_fully || !whole) return Arrival::pending;
#pragma unroll
    for (int i = signature_words; i < Words; ++i) header.words[i] = got[i].word();
    return Arrival::right;
  }

  template <bool Acquire, int Words>
  __device__ __forceinline__ bool receive(Header<Words>& header) const {
    for (WaitPolicy wait_policy; !wait_policy.is_exhausted(task_, peer_);) {
      const Arrival arrival = poll<Acquire>(header);
      if (arrival != Arrival::pending) return arrival == Arrival::right;
    }
    return false;
  }

  /// Frees the oldest slot, once a barrier has shown that the block's loads from it have returned.
  /// The store needs no fence: a load that has returned cannot see what the peer writes later.
  __device__ __forceinline__ void release() {
    if (is_due_for_wiping(local_.received)) {
      clean(slot(local_.inbox, local_.received), device_comm_.ll_slot_bytes);
    }
    home_.received = ++local_.received;
    store_relaxed(&local_.remote->acknowledged, local_.received);
  }

  __device__ __forceinline__ std::uint32_t received() const { return local_.received; }

  __device__ __forceinline__ bool has_arrived(std::uint32_t count) const {
    return load_line<true>(slot(local_.inbox, count), 0).has(flag_of(count));
  }

  /// Whether that message has the signature of `header` too.
  __device__ __forceinline__ bool has_arrived(std::uint32_t count, const Header<4>& header) const {
    bool same = true;
    for (int i = 0; i < header.weight; ++i) {
      const Line line = load_line(slot(local_.inbox, count), i);
      same &= line.has(flag_of(count)) && line.word() == header.words[i];
    }
    return same;
  }

  __device__ __forceinline__ bool is_closed() const { return load_relaxed(&home_.closed) != 0; }

  __device__ __forceinline__ void close() {
    fence();
    store_relaxed(&local_.remote->closed, 1);
  }

 private:
  __device__ __noinline__ static void clean(std::byte* lines, std::uint32_t bytes) {
    for (std::uint32_t i = 0; i < bytes / sizeof(Line); ++i) store_line(lines, i, 0, 0);
    fence();
  }

  __device__ __forceinline__ std::byte* slot(std::byte* ring, std::uint32_t count) const {
    return ring + count % queue_slots * device_comm_.ll_slot_bytes;
  }
  __device__ __forceinline__ std::byte* simple_slot(std::byte* ring, std::uint32_t count) const {
    return ring + count % queue_slots * device_comm_.simple_slot_bytes;
  }

  const DeviceComm& device_comm_;
  Queue& local_;
  Queue& home_;
  const Task& task_;
  int peer_;
};

}  // namespace ccl::inline v1::detail::kernels
