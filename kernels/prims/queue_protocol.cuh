#pragma once

#include "ll.cuh"
#include "primitives.cuh"
#include "simple.cuh"

// The LL and simple protocols, which run any step by sending one message through each queue that
// it names. They differ in how the payload is written (ll.cuh, simple.cuh), and in whether the
// header goes before or after it.
namespace ccl::inline v1::detail::kernels {

/// A connection thread's part in one step.
template <bool IsLL>
class StepConnection {
 public:
  CCL_DEVICE StepConnection(const Channel& channel, const Work& work, const Step& step)
      : channel_{channel}, work_{work}, step_{step} {}

  /// Waits for a free slot and for the peer's header, and fills in the step's endpoints.
  CCL_DEVICE bool wait(int channel_index, std::int64_t round) {
    const int peer = channel_.peer();
    const bool is_reduce = step_.action == Action::reduce;
    PeerConnection connection = channel_.connection();
    const auto slice_of = [&](int part) { return work_.slicing.slice(part, channel_index, round); };
    const int input_part = work_.slicing.input_part(step_, peer);
    const int output_part = work_.slicing.output_part(step_, peer);
    const Extent slice = slice_of(step_.action == Action::gather ? output_part : input_part);
    const bool has_message = is_reduce || work_.slicing.has_message(slice, round);
    // The thread of this rank sets up the user's buffers. A transfer has only the peer's thread.
    const bool is_own =
        is_reduce && (peer == channel_.comm.rank || is_transfer(work_.schedule.algorithm));

    if (is_own && step_.load) {
      workspace().sources[step_.position_of(channel_.comm.rank)] =
          Endpoint::plain(work_.input, slice, work_.weight);
    }
    if (is_own && step_.store) {
      workspace().destinations[step_.to.count()] =
          Endpoint::plain(work_.output, output_part == input_part ? slice : slice_of(output_part));
    }
    if (const int index = step_.to.index_of(peer); index >= 0) {
      if (!is_reduce) workspace().sources[index] = Endpoint::plain(work_.input, slice);
      sends_ = has_message;
      bytes_ = step_.header_only ? 0 : static_cast<std::uint32_t>(slice.bytes);
      if (sends_ && !connection.reserve()) return false;
      workspace().destinations[index] = {connection.outgoing_payload(IsLL), 0, 0,
                                         IsLL ? connection.outgoing_flag() : 0, peer};
      // LL data carries its own flags, so the header can go ahead of it.
      if (IsLL && sends_) post();
    }
    if (const int index = step_.from.index_of(peer); index >= 0) {
      if (!is_reduce) workspace().destinations[index] = Endpoint::plain(work_.output, slice);
      Header<> header = header_of(is_reduce ? input_part : output_part, 0);
      receives_ = has_message;
      if (receives_ && !connection.receive<!IsLL>(header)) return false;
      workspace().sources[is_reduce ? step_.position_of(peer) : index] = {
          connection.incoming_payload(IsLL), slice.bytes, header.weight(),
          IsLL ? connection.incoming_flag() : 0, peer};
    }
    return true;
  }

  /// Frees the slot that was read, and publishes the one that was written.
  CCL_DEVICE void release_and_post() const {
    if (receives_) channel_.connection().release();
    if (!IsLL && sends_) {
      fence();
      post();
    }
  }

 private:
  CCL_DEVICE Header<> header_of(int part, Weight weight) const {
    return make_header(signature_of_part(channel_.signature(work_), work_.slicing, part), weight);
  }

  CCL_DEVICE void post() const {
    const bool is_raw_input = step_.action == Action::scatter || (step_.load && step_.only_moves());
    PeerConnection connection = channel_.connection();
    if (connection.is_proxied()) connection.post_size(bytes_, IsLL);
    connection.post(header_of(work_.slicing.input_part(step_, channel_.peer()),
                              is_raw_input ? work_.weight : 0));
  }

  const Channel& channel_;
  const Work& work_;
  const Step& step_;
  std::uint32_t bytes_ = 0;
  bool sends_ = false;
  bool receives_ = false;
};

/// Moves a step's data from the channel's sources to its destinations.
template <bool IsLL, class Reduction>
CCL_DEVICE bool move_data(const Reduction& reduction, const Step& step, int copies, int fanout) {
  if (step.only_moves()) {
    if constexpr (IsLL) return copy_ll(copies, fanout);
    if constexpr (!IsLL) copy_simple(copies, fanout);
  } else if constexpr (Reduces<Reduction>) {
    if constexpr (IsLL) return reduce_ll(reduction, step.operands(), fanout, step.finish);
    if constexpr (!IsLL) reduce_simple(reduction, step.operands(), fanout, step.finish);
  }
  return true;
}

/// Runs the steps of one call on one channel. `channel_index` says which of each round's slices are
/// this block's, and `pass` picks one pass or `all_passes`.
template <bool IsLL, class Reduction>
class QueueProtocol {
 public:
  CCL_DEVICE QueueProtocol(const Channel& channel, const Work& call, const Reduction& reduction,
                           int channel_index, int pass)
      : work{call},
        channel_{channel},
        reduction_{reduction},
        channel_index_{channel_index},
        passes_{call.slicing.rounds, pass} {}

  /// Runs a step of any shape, if it is due in this pass. Returns false, on all threads, if a wait
  /// was aborted.
  CCL_DEVICE bool run(const Step& step) const {
    if (!passes_.is_due(step)) return true;
    StepConnection<IsLL> connection{channel_, work, step};
    if (__syncthreads_or(channel_.is_connection_thread() &&
                         !connection.wait(channel_index_, passes_.round(step))))
      return false;
    const bool is_reduce = step.action == Action::reduce;
    const int copies = is_reduce ? 1 : step.from.count() + step.to.count();
    const int fanout = is_reduce ? step.to.count() + (step.store ? 1 : 0) : 1;
    if (__syncthreads_or(!step.header_only && !move_data<IsLL>(reduction_, step, copies, fanout)))
      return false;
    connection.release_and_post();
    return true;
  }

  template <unsigned ShapeBits>
  CCL_DEVICE bool run(const Step& step) const {
    return run(Shape::apply(ShapeBits, step));
  }

  CCL_DEVICE bool next_pass(int last_lag) { return passes_.next(last_lag); }
  CCL_DEVICE Position position() const { return channel_.position(); }

  const Work& work;

 private:
  const Channel& channel_;
  const Reduction& reduction_;
  int channel_index_;
  Passes passes_;
};

template <class Reduction>
using LL = QueueProtocol<true, Reduction>;
template <class Reduction>
using Simple = QueueProtocol<false, Reduction>;

}  // namespace ccl::inline v1::detail::kernels
