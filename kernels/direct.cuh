#pragma once

#include "channel.cuh"
#include "pack.cuh"

namespace ccl::inline v1::detail::kernels {

/// The direct all-reduces for calls so small that the time goes into instructions and round trips
/// to the cache. It sends just what the eager protocol would for one round of their schedules, but
/// sets up all hops at once, and each thread sees one word through them. The last warp attends to
/// the queues, and has no words unless the block is full.
template <class Fold, bool TwoShot>
class QuickAllReduce {
 public:
  __device__ __forceinline__ QuickAllReduce(const Station& station, const Work& work)
      : station_{station},
        work_{work},
        peer_{static_cast<int>(threadIdx.x + 32 - blockDim.x)},
        part_bytes_{static_cast<std::uint32_t>(work.slicing.part_bytes)},
        total_{static_cast<std::uint32_t>(work.slicing.total)} {
    const auto slice = static_cast<std::uint32_t>(work.slicing.slice_bytes);
    offset_ = blockIdx.x * slice + threadIdx.x * sizeof(Word);
    if (threadIdx.x * sizeof(Word) >= slice || offset_ >= part_bytes_) offset_ = total_;
  }

  __device__ __forceinline__ void run(const Fold& fold) {
    const int own_part = TwoShot ? station_.rank : 0;
    const Word own = load_input(own_part);
    Word words[most_quick_ranks]{};
    if (TwoShot) each_peer([&](int rank) { words[rank] = load_input(rank); });

    if (__syncthreads_or(attends() && !open())) return fail();
    each_peer([&](int rank) { send(0, rank, TwoShot ? rank : 0, TwoShot ? words[rank] : own); });
    if (!receive(0, words)) return fail();

    Pack<Fold, Word> totals;
    const auto valid = static_cast<int>(bytes_at(own_part) / sizeof(typename Fold::Value));
    each_rank([&](int rank) {
      totals.add(fold, {rank == station_.rank ? own : words[rank]}, shared().weights[rank],
                 rank == 0, valid);
    });
    const Word result = totals.result(fold, true).unit[0];
    store_output(own_part, result);
    if constexpr (TwoShot) {
      each_peer([&](int rank) { send(1, rank, own_part, result); });
      if (!receive(1, words)) return fail();
      each_peer([&](int rank) { store_output(rank, words[rank]); });
    }
    if (has_peer()) channel().release();
  }

 private:
  static constexpr int hops = TwoShot ? 2 : 1;

  struct alignas(16) Slot {
    std::byte* lines;
    std::uint32_t flag;
  };

  struct Shared {
    Queue queues[most_quick_ranks];
    Slot outgoing[hops][most_quick_ranks];
    Slot incoming[hops][most_quick_ranks];
    Weight weights[most_quick_ranks];
    Errand errand;
  };

  __device__ __forceinline__ bool open() const {
    LaneState& state = station_.lanes[blockIdx.x];
    const uint2 calls_and_failed = *reinterpret_cast<const uint2*>(&state.calls);
    Queue queue = load_queue(home());
    Signature call = work_.signature;
    call.sequence = calls_and_failed.x + 1;
    // All the attending threads store the same.
    shared().errand = {station_.extras, call};
    shared().weights[peer_] = work_.weight;
    Channel channel{station_, queue, home(), shared().errand, peer_};
    const bool ready = calls_and_failed.y == 0 && (!has_peer() || channel.reserve(hops));
    if (ready && has_peer()) {
#pragma unroll
      for (int hop = 0; hop < hops; ++hop) {
        shared().outgoing[hop][peer_] = {channel.outgoing_payload(true), channel.outgoing_flag()};
        shared().incoming[hop][peer_] = {channel.incoming_payload(true), channel.incoming_flag()};
        channel.post(make_header(call, hop == 0 ? work_.weight : 0));
        ++queue.received;
      }
      queue.received -= hops;
    }
    shared().queues[peer_] = queue;
    return ready;
  }

  __device__ __forceinline__ void send(int hop, int rank, int part, Word word) const {
    const Slot slot = shared().outgoing[hop][rank];
    if (bytes_at(part) != 0) store_line(slot.lines, threadIdx.x, word, slot.flag);
  }

  /// Returns once the whole block has its words, and every peer's signature has been checked.
  __device__ __forceinline__ bool receive(int hop, Word (&words)[most_quick_ranks]) const {
    bool done = true;
    if (has_peer()) {
      if (hop > 0) channel().release();
      Header<4> header = make_header(shared().errand.signature, 0);
      done = channel().template receive<false>(header);
      if (hop == 0) shared().weights[peer_] = header.words[header.weight];
    } else if (attends() && hop == 0) {
      station_.lanes[blockIdx.x].calls = shared().errand.signature.sequence;
    }
    for (Patience patience; done;) {
      const int awaited = poll(hop, words);
      if (awaited < 0) break;
      done = !patience.is_exhausted(shared().errand, awaited);
    }
    return !__syncthreads_or(!done);
  }

  /// Loads from all peers at once. Returns one whose word has not arrived, or -1.
  __device__ __forceinline__ int poll(int hop, Word (&words)[most_quick_ranks]) const {
    const auto expects = [&](int rank) {
      return bytes_at(hop > 0 ? rank : (TwoShot ? station_.rank : 0)) != 0;
    };
    Line lines[most_quick_ranks]{};
    each_peer([&](int rank) {
      if (expects(rank)) lines[rank] = load_line(shared().incoming[hop][rank].lines, threadIdx.x);
    });
    int awaited = -1;
    each_peer([&](int rank) {
      if (expects(rank) && !lines[rank].has(shared().incoming[hop][rank].flag)) awaited = rank;
    });
#pragma unroll
    for (int rank = 0; rank < most_quick_ranks; ++rank) words[rank] = lines[rank].word();
    return awaited;
  }

  __device__ __forceinline__ void fail() const {
    if (threadIdx.x == 0) station_.lanes[blockIdx.x].failed = 1;
    if (has_peer()) channel().close();
    hold_stream(*station_.extras);
  }

  /// Unrolled, so that arrays indexed by rank stay in registers.
  template <class Visit>
  __device__ __forceinline__ void each_rank(const Visit& visit) const {
#pragma unroll
    for (int rank = 0; rank < most_quick_ranks; ++rank) {
      if (rank > 0 && rank % 2 == 0 && rank >= station_.size) break;
      if (rank == 0 || rank < station_.size) visit(rank);
    }
  }

  template <class Visit>
  __device__ __forceinline__ void each_peer(const Visit& visit) const {
    each_rank([&](int rank) {
      if (rank != station_.rank) visit(rank);
    });
  }

  __device__ __forceinline__ std::uint32_t offset_at(int part) const {
    return part * part_bytes_ + offset_;
  }

  /// How much of this thread's word in a part exists. Only one-shot calls may end in half a word.
  __device__ __forceinline__ std::uint32_t bytes_at(int part) const {
    if (offset_at(part) >= total_) return 0;
    return TwoShot ? 8 : smaller(total_ - offset_at(part), 8U);
  }

  template <class Unit>
  __device__ __forceinline__ Unit* at(std::uintptr_t buffer, int part) const {
    return global<Unit>(reinterpret_cast<std::byte*>(buffer + offset_at(part)));
  }

  __device__ __forceinline__ Word load_input(int part) const {
    const std::uint32_t bytes = bytes_at(part);
    if constexpr (TwoShot) {
      return bytes != 0 ? *at<Word>(work_.input, part) : 0;
    } else {
      const std::uint32_t* const halves = at<std::uint32_t>(work_.input, part);
      return (bytes != 0 ? halves[0] : 0) | Word{bytes == 8 ? halves[1] : 0} << 32;
    }
  }

  __device__ __forceinline__ void store_output(int part, Word word) const {
    const std::uint32_t bytes = bytes_at(part);
    if constexpr (TwoShot) {
      if (bytes != 0) *at<Word>(work_.output, part) = word;
    } else {
      std::uint32_t* const halves = at<std::uint32_t>(work_.output, part);
      if (bytes != 0) halves[0] = static_cast<std::uint32_t>(word);
      if (bytes == 8) halves[1] = static_cast<std::uint32_t>(word >> 32);
    }
  }

  __device__ __forceinline__ bool attends() const { return peer_ >= 0 && peer_ < station_.size; }
  __device__ __forceinline__ bool has_peer() const { return attends() && peer_ != station_.rank; }

  __device__ __forceinline__ Queue& home() const {
    return station_.queues[blockIdx.x * station_.size + peer_];
  }

  __device__ __forceinline__ Channel channel() const {
    return {station_, shared().queues[peer_], home(), shared().errand, peer_};
  }

  __device__ __forceinline__ static Shared& shared() { return shared_variable<Shared>(); }

  const Station& station_;
  const Work& work_;
  int peer_;
  std::uint32_t part_bytes_;
  std::uint32_t total_;
  /// Of this thread's word within a part, or past the end of all if it has none.
  std::uint32_t offset_;
};

}  // namespace ccl::inline v1::detail::kernels
