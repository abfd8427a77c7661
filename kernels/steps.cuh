#pragma once

#include "bulk.cuh"
#include "eager.cuh"

// Runs a schedule's steps through the queues: ring, tree and direct alike.
namespace ccl::inline v1::detail::kernels {

__device__ __forceinline__ Endpoint plain(std::uintptr_t buffer, Extent piece, Weight weight = 0) {
  return {reinterpret_cast<std::byte*>(buffer + piece.offset), piece.bytes, weight, 0, -1};
}

template <class Fold>
__device__ __forceinline__ void run_bulk_data(const Fold& fold, const Step& step, int routes,
                                              int fanout) {
  if (step.only_moves()) return move_bulk(routes, fanout);
  if constexpr (Folds<Fold>) fold_bulk(fold, step.operands(), fanout, step.finish);
}

/// One step of one round. The attending threads set up the endpoints and exchange the headers, the
/// block moves the data, and the attending threads then free and publish the slots.
template <bool Eager>
class StepRun {
 public:
  __device__ __forceinline__ StepRun(Lane& lane, const Work& work, const Step& step, int share,
                                     std::int64_t round)
      : lane_{lane}, work_{work}, step_{step}, share_{share}, round_{round} {}

  template <class Fold>
  __device__ __forceinline__ bool run(const Fold& fold) {
    if (__syncthreads_or(lane_.attends() && !open())) return false;
    if (__syncthreads_or(!step_.greeting && !move_data(fold))) return false;
    if (receives_) lane_.channel().release();
    if (!Eager && sends_) {
      fence();
      post();
    }
    return true;
  }

 private:
  __device__ __forceinline__ bool open() {
    const int peer = lane_.peer();
    const bool is_fold = step_.action == Action::fold;
    Workspace& shared = lane_.shared;
    Channel channel = lane_.channel();
    const int input_part = work_.slicing.input_part(step_, peer);
    const int output_part = work_.slicing.output_part(step_, peer);
    // A transfer's one attending thread stands in for its own rank as well.
    const bool is_own =
        is_fold && (peer == lane_.station.rank || is_transfer(work_.schedule.pattern));
    const Extent piece = slice(step_.action == Action::gather ? output_part : input_part);
    const bool travels = is_fold || work_.slicing.travels(piece, round_);

    if (is_own && step_.load) {
      shared.sources[step_.position_of(lane_.station.rank)] =
          plain(work_.input, piece, work_.weight);
    }
    if (is_own && step_.store) {
      shared.destinations[step_.to.count()] =
          plain(work_.output, output_part == input_part ? piece : slice(output_part));
    }
    if (const int index = step_.to.index_of(peer); index >= 0) {
      if (!is_fold) shared.sources[index] = plain(work_.input, piece);
      sends_ = travels;
      bytes_ = step_.greeting ? 0 : static_cast<std::uint32_t>(piece.bytes);
      if (sends_ && !channel.reserve()) return false;
      shared.destinations[index] = {channel.outgoing_payload(Eager), 0, 0,
                                    Eager ? channel.outgoing_flag() : 0, peer};
      // Eager data announces itself, so the header can go ahead of it.
      if (Eager && sends_) post();
    }
    if (const int index = step_.from.index_of(peer); index >= 0) {
      if (!is_fold) shared.destinations[index] = plain(work_.output, piece);
      Header<4> header = lane_.header(work_, is_fold ? input_part : output_part, 0);
      receives_ = travels;
      if (receives_ && !channel.receive<!Eager>(header)) return false;
      shared.sources[is_fold ? step_.position_of(peer) : index] = {
          channel.incoming_payload(Eager), piece.bytes, header.words[header.weight],
          Eager ? channel.incoming_flag() : 0, peer};
    }
    return true;
  }

  template <class Fold>
  __device__ __forceinline__ bool move_data(const Fold& fold) const {
    const bool is_fold = step_.action == Action::fold;
    const int routes = is_fold ? 1 : step_.from.count() + step_.to.count();
    const int fanout = is_fold ? step_.to.count() + (step_.store ? 1 : 0) : 1;
    if constexpr (!Eager) {
      run_bulk_data(fold, step_, routes, fanout);
    } else if (step_.only_moves()) {
      return move_eager(lane_.shared, routes, fanout);
    } else if constexpr (Folds<Fold>) {
      return fold_eager(lane_.shared, fold, step_.operands(), fanout, step_.finish);
    }
    return true;
  }

  __device__ __forceinline__ void post() const {
    const bool is_raw_input = step_.action == Action::scatter || (step_.load && step_.only_moves());
    if (lane_.channel().is_proxied()) lane_.channel().declare(bytes_, Eager);
    lane_.channel().post(lane_.header(work_, work_.slicing.input_part(step_, lane_.peer()),
                                      is_raw_input ? work_.weight : 0));
  }

  __device__ __forceinline__ Extent slice(int part) const {
    return work_.slicing.slice(part, share_, round_);
  }

  Lane& lane_;
  const Work& work_;
  const Step& step_;
  int share_;
  std::int64_t round_;
  std::uint32_t bytes_ = 0;
  bool sends_ = false;
  bool receives_ = false;
};

/// `share` says which of the work's slices are this block's.
template <bool Eager, class Fold>
__device__ __forceinline__ bool run_schedule(Lane& lane, const Work& work, const Fold& fold,
                                             int share, int pass) {
  for (Cursor cursor{work.schedule, lane.shared.state.place, work.slicing.rounds, pass};
       cursor.advance();) {
    if (!StepRun<Eager>{lane, work, cursor.step(), share, cursor.round()}.run(fold)) {
      return false;
    }
  }
  return true;
}

}  // namespace ccl::inline v1::detail::kernels
