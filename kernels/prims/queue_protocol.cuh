#pragma once

#include "channel.cuh"
#include "ll.cuh"
#include "pipeline.cuh"
#include "primitives.cuh"

// The LL and Simple protocols, which run any step by sending one message through each queue that
// it names. They differ in how the payload is written (ll.cuh, simple.cuh), and in whether the
// header is complete before or after it.
namespace ccl::inline v1::detail::kernels {

/// A connection thread's part in one round of one step.
template <bool IsLL>
class StepConnections {
 public:
  /// `share` says which of the round's slices are this channel's. With a `shared_slot`, the
  /// result goes there and to the output, and the peers get only a header.
  CCL_DEVICE StepConnections(const Channel& channel, const Work& work, const Step& step, int share,
                             std::int64_t round, std::byte* shared_slot = nullptr)
      : channel_{channel},
        work_{work},
        step_{step},
        share_{share},
        round_{round},
        shared_slot_{shared_slot} {}

  /// Waits for free slots and for the peers' headers, and fills in the step's entries.
  CCL_DEVICE bool wait(StepEntry* entries, Directions directions = {}) const {
    if (!directions.sends && step_.from.count() == 0) return true;
    if (!directions.receives && step_.action == Action::gather) return true;
    return all_peers([&](int peer) { return wait_for(peer, entries, directions); });
  }

  /// Frees the slots that an LL step has read.
  CCL_DEVICE void release() const {
    all_peers([&](int peer) {
      if (step_.from.index_of(peer) >= 0 && has_message(peer))
        channel_.connect(peer).release().send();
      return true;
    });
  }

 private:
  template <class Visit>
  CCL_DEVICE bool all_peers(const Visit& visit) const {
#pragma unroll 1
    for (int peer = lane(); (peer = channel_.next_peer(step_, peer)) < channel_.comm.size;
         peer += warp_size) {
      if (!visit(peer)) return false;
    }
    return true;
  }

  CCL_DEVICE bool is_reduce() const { return step_.action == Action::reduce; }
  CCL_DEVICE Extent slice_of(int part) const { return work_.slicing.slice(part, share_, round_); }

  /// Returns the part that this rank and `peer` exchange.
  CCL_DEVICE int part_for(int peer) const {
    return step_.action == Action::gather ? work_.slicing.output_part(step_, peer)
                                          : work_.slicing.input_part(step_, peer);
  }

  CCL_DEVICE bool has_message(int peer) const {
    return !work_.slicing.pairwise() || work_.slicing.has_message(slice_of(part_for(peer)), round_);
  }

  CCL_DEVICE Header<> header_of(int part, Weight weight) const {
    return make_header(signature_of_part(channel_.signature(work_), work_.slicing, part), weight);
  }

  CCL_DEVICE bool wait_for(int peer, StepEntry* entries, Directions directions) const {
    const int part = part_for(peer);
    const Extent slice = slice_of(part);
    // The thread of this rank sets up the user's buffers. A transfer has only the peer's thread.
    if (directions.sends && is_reduce() &&
        (peer == channel_.comm.rank || is_transfer(work_.schedule.algorithm))) {
      if (step_.load) {
        entries[step_.position_of(channel_.comm.rank)].source =
            Endpoint::plain(work_.input, slice, work_.weight);
      }
      if (step_.store) {
        const int output_part = work_.slicing.output_part(step_, peer);
        if (shared_slot_ != nullptr) entries[0].destination = {shared_slot_, 0, 0, 0, peer};
        entries[shared_slot_ != nullptr ? 1 : step_.to.count()].destination =
            Endpoint::plain(work_.output, output_part == part ? slice : slice_of(output_part));
      }
    }
    const int to = directions.sends ? step_.to.index_of(peer) : -1;
    const int from = directions.receives ? step_.from.index_of(peer) : -1;
    if (to < 0 && from < 0) return true;
    PeerConnection connection = channel_.connect(peer);
    const bool exchanges = work_.slicing.has_message(slice, round_);
    if (to >= 0) {
      if (!is_reduce()) entries[to].source = Endpoint::plain(work_.input, slice);
      if (exchanges && !connection.reserve()) return false;
      if (shared_slot_ == nullptr) {
        entries[to].destination = {connection.outgoing_payload(IsLL), 0, 0,
                                   IsLL ? connection.outgoing_flag() : 0, peer};
      }
      const LastHeaderLine last =
          exchanges ? start_message(connection, peer, part, slice) : LastHeaderLine{};
      // LL data carries its own flags, so the whole header can go ahead of it.
      if constexpr (IsLL) last.post();
      if constexpr (!IsLL) entries[to].header = last;
    }
    if (from >= 0) {
      if (!is_reduce()) entries[from].destination = Endpoint::plain(work_.output, slice);
      Header<> header = header_of(part, 0);
      if (exchanges && !connection.receive<!IsLL>(header)) return false;
      const bool is_shared = !IsLL && !is_reduce() && header.weight() != 0;
      entries[is_reduce() ? step_.position_of(peer) : from].source = {
          is_shared ? connection.at_peer(header.weight()) : connection.incoming_payload(IsLL),
          slice.bytes, header.weight(), IsLL ? connection.incoming_flag() : 0, peer};
      if constexpr (!IsLL) entries[from].credit = exchanges ? connection.release() : Credit{};
    }
    return true;
  }

  CCL_DEVICE LastHeaderLine start_message(PeerConnection& connection, int peer, int part,
                                          Extent slice) const {
    if (connection.is_proxied()) {
      connection.post_size(step_.header_only ? 0 : static_cast<std::uint32_t>(slice.bytes), IsLL);
      channel_.note_proxied_send(peer);
    }
    if (shared_slot_ != nullptr)
      return connection.start_post(header_of(part, connection.distance_to(shared_slot_)));
    const bool is_raw_input = step_.action == Action::scatter || (step_.load && step_.only_moves());
    return connection.start_post(header_of(part, is_raw_input ? work_.weight : 0));
  }

  const Channel& channel_;
  const Work& work_;
  const Step& step_;
  int share_;
  std::int64_t round_;
  std::byte* shared_slot_;
};

/// Runs the steps of one call on one channel, with all threads of the block in each step.
template <class Reduction>
class LL {
 public:
  /// `share` says which of each round's slices are this channel's, and `pass` picks one pass or
  /// `all_passes`.
  CCL_DEVICE LL(const Channel& channel, const Work& call, const Reduction& reduction, int share,
                int pass)
      : work{call},
        channel_{channel},
        reduction_{reduction},
        share_{share},
        passes_{call.slicing.rounds, pass} {}

  /// Runs a step of any shape, if it is due in this pass. Returns false, on all threads, if a wait
  /// was aborted.
  CCL_DEVICE bool run(const Step& step) const {
    if (!passes_.is_due(step)) return true;
    const StepConnections<true> connections{channel_, work, step, share_, passes_.round(step)};
    StepEntry* const wide = channel_.wide_entries(step);
    StepEntry* const entries = wide != nullptr ? wide : workspace().entries;
    if (__syncthreads_or(Channel::is_connection_thread() && !connections.wait(entries)) ||
        __syncthreads_or(!move_ll(reduction_, Move::of(step, entries), workspace().context)))
      return false;
    if (Channel::is_connection_thread()) connections.release();
    return true;
  }

  CCL_DEVICE bool next_pass(int last_lag) { return passes_.next(last_lag); }
  CCL_DEVICE Position position() const { return channel_.position(); }

  const Work& work;

 private:
  const Channel& channel_;
  const Reduction& reduction_;
  int share_;
  Passes passes_;
};

/// The properties of an algorithm that the Simple protocol needs. See `AlgorithmDefaults`.
struct SimpleTraits {
  int rounds_per_pass;
  bool overwrites_sent_input;
  bool ends_in_all_gather;

  template <class Row>
  CCL_DEVICE static SimpleTraits of() {
    return {Row::rounds_per_pass, Row::overwrites_sent_input, Row::ends_in_all_gather};
  }
};

/// Turns the steps of one call on one channel into tasks. Only the control warps run it.
template <class Pipeline>
class Simple {
 public:
  CCL_DEVICE Simple(const Channel& channel, const Work& call, Pipeline& pipeline, int share,
                    int pass, SimpleTraits traits)
      : work{call},
        channel_{channel},
        pipeline_{pipeline},
        share_{share},
        passes_{call.slicing.rounds, pass, traits.rounds_per_pass},
        traits_{traits} {}

  /// Issues a step of any shape, for each round in which it is due in this pass. Returns false, on
  /// all threads of the warp, if a wait was aborted.
  CCL_DEVICE bool run(const Step& step) {
    do {
      if (passes_.is_due(step) && !issue(step)) return false;
    } while (passes_.next_round());
    return true;
  }

  CCL_DEVICE bool next_pass(int last_lag) {
    pass_start_ = pipeline_.issued();
    return passes_.next(last_lag);
  }

  CCL_DEVICE Position position() const { return channel_.position(); }

  const Work& work;

 private:
  CCL_DEVICE bool issue(const Step& step) {
    const Directions directions = Pipeline::directions();
    StepEntry* const entries = pipeline_.prepare(channel_.wide_entries(step));
    const bool is_gathered = directions.sends && traits_.ends_in_all_gather &&
                             step.action == Action::reduce && step.to.everyone();
    std::byte* const shared_slot =
        is_gathered ? channel_.take_shared_slot(shared_slots_taken_) : nullptr;
    const StepConnections<false> connections{channel_,   work, step, share_, passes_.round(step),
                                             shared_slot};
    if (warp_any(entries == nullptr || !connections.wait(entries, directions))) return false;
    // Workers do not wait for each other, so one could overwrite what another has yet to send.
    if (directions.receives && traits_.overwrites_sent_input && step.from.count() > 0) {
      const bool lags = step.lag > 0 && work.slicing.rounds > 1;
      Pipeline::wait_until_moved(lags ? pass_start_ : pipeline_.issued());
    }
    const Slicing& slicing = work.slicing;
    const std::uint64_t bits = work.input | work.output | slicing.part_bytes | slicing.slice_bytes;
    const bool aligned = bits % sizeof(uint4) == 0 && slicing.table == nullptr;
    Move move = Move::of(step, entries, aligned);
    if (shared_slot != nullptr) move.destinations = 2;
    pipeline_.issue(move, step.from.count(), step.to.count());
    return true;
  }

  const Channel& channel_;
  Pipeline& pipeline_;
  int share_;
  Passes passes_;
  SimpleTraits traits_;
  std::uint32_t shared_slots_taken_ = 0;
  /// The number of tasks before this pass.
  std::uint32_t pass_start_ = 0;
};

}  // namespace ccl::inline v1::detail::kernels
