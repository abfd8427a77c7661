#pragma once

#include "ll.cuh"
#include "simple.cuh"

// Runs a schedule's steps through the queues: ring, tree and direct alike.
namespace ccl::inline v1::detail::kernels {

__device__ __forceinline__ Endpoint plain(std::uintptr_t buffer, Extent piece, Weight weight = 0) {
  return {reinterpret_cast<std::byte*>(buffer + piece.offset), piece.bytes, weight, 0, -1};
}

template <class Reduction>
__device__ __forceinline__ void run_simple_data(const Reduction& reduction, const Step& step,
                                                int routes, int fanout) {
  if (step.only_moves()) return move_simple(routes, fanout);
  if constexpr (Reduces<Reduction>) reduce_simple(reduction, step.operands(), fanout, step.finish);
}

/// One step of one round. The attending threads set up the endpoints and exchange the headers, the
/// block moves the data, and the attending threads then free and publish the slots.
template <bool LL>
class StepRun {
 public:
  __device__ __forceinline__ StepRun(Channel& channel, const Work& work, const Step& step,
                                     int share, std::int64_t round)
      : channel_{channel}, work_{work}, step_{step}, share_{share}, round_{round} {}

  template <class Reduction>
  __device__ __forceinline__ bool run(const Reduction& reduction) {
    if (__syncthreads_or(channel_.attends() && !open())) return false;
    if (__syncthreads_or(!step_.greeting && !move_data(reduction))) return false;
    if (receives_) channel_.connection().release();
    if (!LL && sends_) {
      fence();
      post();
    }
    return true;
  }

 private:
  __device__ __forceinline__ bool open() {
    const int peer = channel_.peer();
    const bool is_reduce = step_.action == Action::reduce;
    Workspace& shared = channel_.shared;
    PeerConnection connection = channel_.connection();
    const int input_part = work_.slicing.input_part(step_, peer);
    const int output_part = work_.slicing.output_part(step_, peer);
    // A transfer's one attending thread stands in for its own rank as well.
    const bool is_own =
        is_reduce && (peer == channel_.device_comm.rank || is_transfer(work_.schedule.pattern));
    const Extent piece = slice(step_.action == Action::gather ? output_part : input_part);
    const bool travels = is_reduce || work_.slicing.travels(piece, round_);

    if (is_own && step_.load) {
      shared.sources[step_.position_of(channel_.device_comm.rank)] =
          plain(work_.input, piece, work_.weight);
    }
    if (is_own && step_.store) {
      shared.destinations[step_.to.count()] =
          plain(work_.output, output_part == input_part ? piece : slice(output_part));
    }
    if (const int index = step_.to.index_of(peer); index >= 0) {
      if (!is_reduce) shared.sources[index] = plain(work_.input, piece);
      sends_ = travels;
      bytes_ = step_.greeting ? 0 : static_cast<std::uint32_t>(piece.bytes);
      if (sends_ && !connection.reserve()) return false;
      shared.destinations[index] = {connection.outgoing_payload(LL), 0, 0,
                                    LL ? connection.outgoing_flag() : 0, peer};
      // Eager data announces itself, so the header can go ahead of it.
      if (LL && sends_) post();
    }
    if (const int index = step_.from.index_of(peer); index >= 0) {
      if (!is_reduce) shared.destinations[index] = plain(work_.output, piece);
      Header<4> header = channel_.header(work_, is_reduce ? input_part : output_part, 0);
      receives_ = travels;
      if (receives_ && !connection.receive<!LL>(header)) return false;
      shared.sources[is_reduce ? step_.position_of(peer) : index] = {
          connection.incoming_payload(LL), piece.bytes, header.words[header.weight],
          LL ? connection.incoming_flag() : 0, peer};
    }
    return true;
  }

  template <class Reduction>
  __device__ __forceinline__ bool move_data(const Reduction& reduction) const {
    const bool is_reduce = step_.action == Action::reduce;
    const int routes = is_reduce ? 1 : step_.from.count() + step_.to.count();
    const int fanout = is_reduce ? step_.to.count() + (step_.store ? 1 : 0) : 1;
    if constexpr (!LL) {
      run_simple_data(reduction, step_, routes, fanout);
    } else if (step_.only_moves()) {
      return move_ll(channel_.shared, routes, fanout);
    } else if constexpr (Reduces<Reduction>) {
      return reduce_ll(channel_.shared, reduction, step_.operands(), fanout, step_.finish);
    }
    return true;
  }

  __device__ __forceinline__ void post() const {
    const bool is_raw_input = step_.action == Action::scatter || (step_.load && step_.only_moves());
    if (channel_.connection().is_proxied()) channel_.connection().declare(bytes_, LL);
    channel_.connection().post(channel_.header(
        work_, work_.slicing.input_part(step_, channel_.peer()), is_raw_input ? work_.weight : 0));
  }

  __device__ __forceinline__ Extent slice(int part) const {
    return work_.slicing.slice(part, share_, round_);
  }

  Channel& channel_;
  const Work& work_;
  const Step& step_;
  int share_;
  std::int64_t round_;
  std::uint32_t bytes_ = 0;
  bool sends_ = false;
  bool receives_ = false;
};

/// `share` says which of the work's slices are this block's.
template <bool LL, class Reduction>
__device__ __forceinline__ bool run_schedule(Channel& channel, const Work& work,
                                             const Reduction& reduction, int share, int pass) {
  for (Cursor cursor{work.schedule, channel.shared.state.place, work.slicing.rounds, pass};
       cursor.advance();) {
    if (!StepRun<LL>{channel, work, cursor.step(), share, cursor.round()}.run(reduction)) {
      return false;
    }
  }
  return true;
}

}  // namespace ccl::inline v1::detail::kernels
