#pragma once

#include "../engine.hpp"

// Sends and receives on host memory. Each direction between two ranks has a link of its own, with a
// SendQueue at one end and a ReceiveQueue at the other.
//
// Messages are sent in order and in slices, without asking, and stay in the link until a receive
// takes them. Only a receiver that waits for another tag reads past a message, and keeps it in its
// own memory. Once it keeps too much, it tells the sender to hold back (TransferSignals). The
// sender then only offers its messages, and sends each when a receive has accepted it. That is
// MPI's eager protocol, with its rendezvous protocol as the fallback.
//
// A receiver writes nothing to the link but the answers to offers, for which the sender waits. So a
// sender may leave as soon as its sends are done: a socket that is closed with unread data would
// lose what it has not yet delivered.
namespace ccl::inline v1::detail {

enum class FrameKind : std::uint8_t {
  /// The next slice of the oldest accepted message or, if there is none, of the latest message.
  slice,
  offer,
  /// Offers the rest of the message whose slices were interrupted.
  offer_rest,
  accept,
};

/// An envelope holds the send's signature, and then a word with the kind and the offer's number.
inline Envelope make_frame(const Signature& call, FrameKind kind, std::uint64_t offer,
                           std::uint64_t payload_bytes) {
  return {{call.word(0), call.word(1), call.word(2), offer << 8 | static_cast<std::uint64_t>(kind)},
          payload_bytes};
}

inline Signature signature_of(const Envelope& frame) {
  return load_unaligned<Signature>(reinterpret_cast<const std::byte*>(&frame));
}
inline FrameKind kind_of(const Envelope& frame) { return FrameKind(frame.tag[3] & 0xff); }
inline std::uint64_t offer_of(const Envelope& frame) { return frame.tag[3] >> 8; }

/// After a longer slice a queue lets the others go on, so that an exchange moves both ways at once.
inline constexpr std::size_t max_short_slice = 4096;

inline const HostCall* first_needed(const CallQueue& receives) {
  return find_in(receives, [](const HostCall& task) { return task.is_needed(); });
}

/// What the queues of all peers share.
struct TransferState {
  explicit TransferState(HostEngine& engine)
      : membership{engine.membership()},
        tracker{engine.tracker()},
        links{engine.links()},
        workers{engine.workers()},
        largest_slice{engine.model().largest_chunk()} {}

  [[nodiscard]] int rank() const { return membership.control.rank(); }
  [[nodiscard]] TransferSignals& signals() const { return membership.transfers.signals(); }

  /// Returns the link that carries `sender`'s messages to `receiver`.
  static int link_id(int sender, int receiver) { return sender < receiver ? 1 : 0; }

  /// Returns null after failing the communicator.
  [[gnu::cold]] Link* checked(const Result<Link*>& link) const {
    if (!link) membership.control.fail(own_failure(rank(), link.error()));
    return link ? *link : nullptr;
  }

  /// Returns the link on which offers are accepted. A link to oneself has only one direction.
  [[gnu::cold]] Link* return_link(int peer, Link* forward) const {
    return peer == rank() ? checked(links.connect(1, peer)) : forward;
  }

  void record(const Call& call) const {
    membership.diagnosis.journals().host.record(call.signature, false, max(call.peer, -1),
                                                call.sends, call.where);
  }

  /// Adds the send that was lost to the error. The link that found its peer gone does not know it.
  [[gnu::cold]] void fail_all(CallQueue& queue) const {
    while (!queue.empty()) {
      HostCall& task = queue.pop();
      MaybeError error = membership.control.health().failure();
      if (task.call.sends && error->code() == Errc::peer_lost &&
          error->culprit() == task.call.peer) {
        const std::string send = text("; rank {} never received rank {}'s {}", task.call.peer,
                                      rank(), record_of(task.call).to_string());
        error = Error{error->code(), error->what() + send, task.call.peer, error->culprit_in_job()};
      }
      tracker.fail(task, error);
    }
  }

  Membership& membership;
  CallTracker& tracker;
  LinkTable& links;
  CallWorkers& workers;
  std::uint64_t largest_slice;
  StallReporter stalls{membership.diagnosis, WaitKind::host_transfer};
  /// The receives from any source that have no message yet.
  CallQueue from_any;
  StallTimer from_any_timer;
  TimedCopier output_copier = TimedCopier::to_memory();
};

}  // namespace ccl::inline v1::detail
