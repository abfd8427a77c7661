#pragma once

#include "prims/pack.cuh"
#include "prims/quick_channel.cuh"

// The schedules that have a quick form. Each returns false if a wait was given up. A thread loads
// all of its input before it stores any output, so they work in place.
namespace ccl::inline v1::detail::kernels {

using RankWords = Word[max_quick_ranks];

/// In rank order.
template <class Reduction, int Hops>
__device__ __forceinline__ Word reduce_ranks(const QuickChannel<Hops>& channel,
                                             const Reduction& reduction, Word own,
                                             const RankWords& words, std::uint32_t bytes) {
  Pack<Reduction, Word> totals;
  const auto valid = static_cast<int>(bytes / sizeof(typename Reduction::Value));
  channel.each_rank([&](int rank) {
    totals.add(reduction, {rank == channel.device_comm.rank ? own : words[rank]},
               channel.weight_of(rank), rank == 0, valid);
  });
  return totals.result(reduction, true).unit[0];
}

/// With `Parts`, each peer gets a part of its own. Without, no registers are kept for those.
template <bool Parts>
__device__ __forceinline__ bool send_one_hop(QuickChannel<1>& channel, Word& own) {
  const QuickWork& work = channel.work;
  const int own_rank = channel.device_comm.rank;
  const std::uint32_t bytes = channel.word_bytes(work.part_bytes);
  const auto sends = [&](int rank) { return bytes != 0 && work.targets.has(rank); };

  const auto input = [&](int rank) {
    return work.input + channel.offset + rank * work.input_stride;
  };

  RankWords words{};
  channel.with_access([&](auto access) {
    if (work.targets.bits != 0) own = access.load(input(own_rank), bytes);
    if (!Parts) return;
    channel.each_peer([&](int rank) { words[rank] = access.load(input(rank), bytes); });
  });
  const bool opened = channel.open([&](int peer, ShortRing ring) {
    const bool greets = peer == ring.next(channel.device_comm.size) && work.greeted.has(peer);
    const bool is_greeter = peer == ring.previous() && work.greeted.has(own_rank);
    return Traffic{work.targets.has(peer) || greets, work.sources.has(peer) || is_greeter};
  });
  if (!opened) return false;
  channel.each_peer([&](int rank) {
    if (sends(rank)) channel.send(0, rank, threadIdx.x, Parts ? words[rank] : own);
  });
  return true;
}

/// Any direct schedule of one hop. It sends just what the eager protocol would.
template <class Reduction>
__device__ __forceinline__ bool run_one_hop(QuickChannel<1>& channel, const Reduction& reduction) {
  const QuickWork& work = channel.work;
  const int own_rank = channel.device_comm.rank;
  const std::uint32_t bytes = channel.word_bytes(work.part_bytes);
  const auto receives = [&](int rank) { return bytes != 0 && work.sources.has(rank); };
  const auto output = [&](int rank) {
    return work.output + channel.offset + rank * work.output_stride;
  };
  Word own = 0;
  const bool sent =
      work.input_stride == 0 ? send_one_hop<false>(channel, own) : send_one_hop<true>(channel, own);
  if (!sent) return false;

  RankWords words;
  if (!channel.collect(0, receives, words)) return false;

  if constexpr (Reduces<Reduction>) {
    if (!receives(own_rank)) return true;
    const Word result = reduce_ranks(channel, reduction, own, words, bytes);
    channel.with_access([&](auto access) { access.store(output(0), bytes, result); });
  } else {
    channel.with_access([&](auto access) {
      channel.each_rank([&](int rank) {
        if (receives(rank)) access.store(output(rank), bytes, rank == own_rank ? own : words[rank]);
      });
    });
  }
  return true;
}

/// This thread's word in each part of an all-reduce's buffers.
class PartWords {
 public:
  __device__ __forceinline__ explicit PartWords(const QuickChannel<2>& channel)
      : work_{channel.work},
        offset_{channel.offset < work_.part_bytes ? channel.offset : work_.total} {}

  __device__ __forceinline__ std::uint32_t bytes(int part) const {
    return offset(part) < work_.total ? min(work_.total - offset(part), 8U) : 0;
  }

  template <class Access>
  __device__ __forceinline__ Word load(Access access, int part) const {
    return access.load(work_.input + offset(part), bytes(part));
  }

  template <class Access>
  __device__ __forceinline__ void store(Access access, int part, Word word) const {
    access.store(work_.output + offset(part), bytes(part), word);
  }

 private:
  __device__ __forceinline__ std::uint32_t offset(int part) const {
    return part * work_.part_bytes + offset_;
  }

  const QuickWork& work_;
  std::uint32_t offset_;
};

/// It sends just what the eager protocol would.
template <class Reduction>
__device__ __forceinline__ bool run_two_shot(QuickChannel<2>& channel, const Reduction& reduction) {
  const PartWords parts{channel};
  const int own_rank = channel.device_comm.rank;
  const std::uint32_t own_bytes = parts.bytes(own_rank);
  Word own = 0;
  RankWords words{};
  channel.with_access([&](auto access) {
    own = parts.load(access, own_rank);
    channel.each_peer([&](int rank) { words[rank] = parts.load(access, rank); });
  });
  if (!channel.open([](int, ShortRing) { return Traffic{true, true}; })) return false;
  channel.each_peer([&](int rank) {
    if (parts.bytes(rank) != 0) channel.send(0, rank, threadIdx.x, words[rank]);
  });
  if (!channel.collect(0, [&](int) { return own_bytes != 0; }, words)) return false;

  const Word result = reduce_ranks(channel, reduction, own, words, own_bytes);
  channel.each_peer([&](int rank) {
    if (own_bytes != 0) channel.send(1, rank, threadIdx.x, result);
  });
  if (!channel.collect(1, [&](int rank) { return parts.bytes(rank) != 0; }, words)) return false;
  channel.with_access([&](auto access) {
    parts.store(access, own_rank, result);
    channel.each_peer([&](int rank) { parts.store(access, rank, words[rank]); });
  });
  return true;
}

/// The steps of `ring_all_reduce`, with each turn round the ring packed into one message, a row of
/// lines for each step. Nothing is passed on before its sender's signature has been checked.
template <class Reduction>
__device__ __forceinline__ bool run_packed_ring(QuickChannel<2>& channel,
                                                const Reduction& reduction) {
  const PartWords parts{channel};
  const int size = channel.device_comm.size;
  RankWords inputs{};
  channel.with_access([&](auto access) {
    channel.each_rank([&](int part) { inputs[part] = parts.load(access, part); });
  });
  const auto input_of = [&](int wanted) {
    Word word = inputs[0];
#pragma unroll
    for (int part = 1; part < max_quick_ranks; ++part) word = part == wanted ? inputs[part] : word;
    return word;
  };
  const bool opened = channel.open([&](int peer, ShortRing ring) {
    return Traffic{peer == ring.next(size), peer == ring.previous()};
  });
  if (!opened) return false;

  const ShortRing ring = channel.ring();
  const int previous = ring.previous();
  const std::uint32_t row_lines = divide_up<std::uint32_t>(channel.work.slice_bytes, sizeof(Word));
  int part = previous;
  Word word = input_of(part);
#pragma unroll 1
  for (int step = 1; step < 2 * size - 1; ++step) {
    const int turn = step < size ? 0 : 1;
    const int row = step - 1 - turn * (size - 1);
    const std::uint32_t line = row * row_lines + threadIdx.x;
    if (parts.bytes(part) != 0) channel.send(turn, ring.next(size), line, word);

    part = ring.behind(step - turn * size);
    const std::uint32_t bytes = parts.bytes(part);
    const Word own = input_of(part);
    const bool received = channel.receive(turn, row == 0, [&] {
      if (bytes == 0) return -1;
      const Line got = channel.look(turn, previous, line);
      word = got.word();
      return channel.has_arrived(turn, previous, got) ? -1 : previous;
    });
    if (!received) return false;
    if (turn == 0) {
      Pack<Reduction, Word> totals;
      const auto valid = static_cast<int>(bytes / sizeof(typename Reduction::Value));
      totals.add(reduction, {word}, step == 1 ? channel.weight_of(previous) : 0, true, valid);
      totals.add(reduction, {own}, channel.work.weight, false, valid);
      word = totals.result(reduction, step == size - 1).unit[0];
    }
    if (step >= size - 1)
      channel.with_access([&](auto access) { parts.store(access, part, word); });
  }
  return true;
}

}  // namespace ccl::inline v1::detail::kernels
