#pragma once

#include "channel.cuh"

// A connection thread's part in a step of the LL or the Simple protocol.
namespace ccl::inline v1::detail::kernels {

/// What is to be done for one rank in a step. It is the same in every round.
struct Role {
  /// The part of the buffers, and how far from it the output's part lies.
  Extent part;
  std::uint64_t output_shift;
  /// What the header says of it.
  std::uint64_t count;
  Weight weight;
  /// These are indices of the step's entries, or -1: the rank's place among the step's receivers
  /// and senders, and those of its message, the input and the output.
  int to;
  int from;
  int source;
  int input;
  int output;
  bool header_only;
  bool gathers;

  /// With `shares`, the result goes to a slot from which all peers read, and to the output.
  CCL_DEVICE static Role of(const Work& work, const Step& step, int own, int peer, bool shares) {
    const Slicing& slicing = work.slicing;
    const bool is_reduce = step.action == Action::reduce;
    const bool gathers = step.action == Action::gather;
    const int output_part = slicing.output_part(step, peer);
    const int index = gathers ? output_part : slicing.input_part(step, peer);
    const Extent part = slicing.part(index);
    const int to = step.to.index_of(peer);
    const int from = step.from.index_of(peer);
    // The thread of this rank sets up the user's buffers. A transfer has only the peer's thread.
    const bool is_own = peer == own || is_transfer(work.schedule.algorithm);
    const bool is_raw_input = step.action == Action::scatter || (step.load && step.only_moves());
    const int last = shares ? 1 : step.to.count();
    return {part,
            output_part == index ? 0 : slicing.part(output_part).offset - part.offset,
            signature_of_part(work.signature, slicing, index).count,
            is_raw_input ? work.weight : 0,
            to,
            from,
            is_reduce ? step.position_of(peer) : from,
            is_reduce ? (is_own && step.load ? step.position_of(own) : -1) : to,
            is_reduce ? (is_own && step.store ? last : -1) : from,
            step.header_only,
            gathers};
  }
};

/// One round of a role. Results are `Growth` times as large as inputs. Only the direct algorithms
/// allow more than 1, and in them a peer that is sent a result also sends an operand.
template <bool IsLL, std::uint32_t Growth>
class StepConnection {
 public:
  CCL_DEVICE StepConnection(const Channel& channel, const Work& work, const Role& role, int peer,
                            int channel_in_call, std::int64_t round)
      : channel_{channel},
        work_{work},
        role_{role},
        peer_{peer},
        slice_{work.slicing.slice_of(role.part, channel_in_call, round)},
        has_message_{work.slicing.has_message(slice_, round)} {}

  /// Waits for a free slot and for the peer's header, and fills in the role's entries. With a
  /// `shared_slot`, the peer gets only a header.
  CCL_DEVICE bool wait(StepEntry* entries, std::byte* shared_slot = nullptr) const {
    if (role_.input >= 0)
      entries[role_.input].source = Endpoint::plain(work_.input, slice_, work_.weight);
    if (role_.output >= 0) {
      entries[role_.output].destination =
          Endpoint::plain(work_.output + role_.output_shift, grown(slice_, Growth));
      if (shared_slot != nullptr) entries[0].destination = {shared_slot, 0, 0, 0, peer_};
    }
    if (role_.to < 0 && role_.from < 0) return true;
    PeerConnection connection = channel_.connect(peer_);
    return (role_.to < 0 || start_send(connection, entries[role_.to], shared_slot)) &&
           (role_.from < 0 || receive(connection, entries));
  }

  /// Frees the slot that an LL step has read.
  CCL_DEVICE void release() const {
    if (role_.from >= 0 && has_message_) channel_.connect(peer_).release().send();
  }

 private:
  CCL_DEVICE std::uint64_t bytes(bool is_result) const {
    return slice_.bytes * (is_result ? Growth : 1);
  }

  CCL_DEVICE Header<> header(Weight weight) const {
    Signature call = channel_.signature(work_);
    call.count = role_.count;
    return make_header(call, weight);
  }

  CCL_DEVICE bool start_send(PeerConnection& connection, StepEntry& entry,
                             const std::byte* shared_slot) const {
    if (shared_slot == nullptr) {
      entry.destination = {connection.outgoing_payload(IsLL), 0, 0,
                           IsLL ? connection.outgoing_flag() : 0, peer_};
    }
    LastHeaderLine last{};
    if (has_message_) {
      if (!connection.reserve()) return false;
      if (connection.is_proxied()) {
        connection.post_size(
            role_.header_only ? 0 : static_cast<std::uint32_t>(bytes(role_.from >= 0)), IsLL);
        Channel::note_proxied_send(peer_);
      }
      last = connection.start_post(
          header(shared_slot != nullptr ? connection.distance_to(shared_slot) : role_.weight));
    }
    // LL data carries its own flags, so the whole header can go ahead of it.
    if constexpr (IsLL) last.post();
    if constexpr (!IsLL) entry.header = last;
    return true;
  }

  CCL_DEVICE bool receive(PeerConnection& connection, StepEntry* entries) const {
    Header<> got = header(0);
    if (has_message_ && !connection.receive<!IsLL>(got)) return false;
    const bool is_shared = !IsLL && role_.gathers && got.weight() != 0;
    entries[role_.source].source = {
        is_shared ? connection.at_peer(got.weight()) : connection.incoming_payload(IsLL),
        bytes(role_.gathers), got.weight(), IsLL ? connection.incoming_flag() : 0, peer_};
    if constexpr (!IsLL)
      entries[role_.from].credit = has_message_ ? connection.release() : Credit{};
    return true;
  }

  const Channel& channel_;
  const Work& work_;
  const Role& role_;
  int peer_;
  Extent slice_;
  bool has_message_;
};

}  // namespace ccl::inline v1::detail::kernels
