#pragma once

#include "pack.cuh"
#include "step_entry.cuh"

// Moves the data of a step between plain buffers, for the Simple protocol and for zero copy. A few
// blocks must keep the memory system busy, so every thread has many loads in flight before it uses
// the first. That takes all the registers, so these functions are not inlined: what the caller
// needs afterwards is saved once, outside the loops.
namespace ccl::inline v1::detail::kernels {

/// Deals tiles, which are what a warp moves at once, to the warps in turn. The turn carries over
/// from one range to the next, so all warps get equally many, however short the ranges are.
struct Tiles {
  /// The index of this warp's next tile, counted from the start of the next range.
  int next;
  int warps;

  template <class Visit>
  CCL_DEVICE void deal(int count, const Visit& visit) {
#pragma unroll 1
    for (; next < count; next += warps) visit(static_cast<std::uint64_t>(next));
    next -= count;
  }
};

CCL_DEVICE std::uintptr_t address_bits(const StepEntry* entries, int sources, int destinations,
                                       std::uint32_t offset) {
  std::uintptr_t bits = 0;
#pragma unroll 1
  for (int i = 0; i < max(sources, destinations); ++i) {
    if (i < sources) bits |= reinterpret_cast<std::uintptr_t>(entries[i].source.address) + offset;
    if (i < destinations)
      bits |= reinterpret_cast<std::uintptr_t>(entries[i].destination.address) + offset;
  }
  return bits;
}

/// A range of a step's bytes.
struct ByteRange {
  std::uint64_t begin;
  std::uint64_t end;
};

/// Where wide accesses can start, and the bits of all addresses from there on.
struct Alignment {
  std::uint32_t head;
  std::uintptr_t bits;
};

/// A long, misaligned range is advanced to a cache line of its last destination, since a store that
/// straddles sectors costs double. Buffers that are off by the same amount are then aligned.
template <std::uint32_t Element>
CCL_DEVICE Alignment align(const StepEntry* entries, int sources, int destinations) {
  constexpr std::uint32_t line = 128;
  constexpr std::uint64_t min_worthwhile = 64 << 10;
  const auto last = reinterpret_cast<std::uintptr_t>(entries[destinations - 1].destination.address);
  const auto to_line = static_cast<std::uint32_t>(-last % line);
  const bool shifts = last % sizeof(uint4) != 0 && entries[0].source.bytes >= min_worthwhile;
  const std::uint32_t head = shifts && to_line % Element == 0 ? to_line : 0;
  return {head, address_bits(entries, sources, destinations, head)};
}

/// Runs `narrow` on the first `head` and the last `tail` of `bytes`, and returns the range between.
/// That is moved last, so that nothing else has to stay in the registers meanwhile.
template <class Narrow>
CCL_DEVICE ByteRange trim(std::uint64_t bytes, std::uint32_t head, std::uint64_t tail,
                          const Narrow& narrow) {
#pragma unroll 1
  for (ByteRange rest{bytes - tail, bytes};; rest = {0, head}) {
    if (rest.begin != rest.end) narrow(rest);
    if (rest.end != bytes || head == 0) return {head, bytes - tail};
  }
}

/// Only 16-byte units are moved in whole tiles, which need no checks of their bounds. That keeps
/// the loops of a large call short enough for the instruction cache.
template <class Unit>
inline constexpr bool has_whole_tiles = sizeof(Unit) == sizeof(uint4);

/// Returns how many of a tile's bytes lie from `offset` on.
template <class Unit>
CCL_DEVICE std::uint32_t bytes_left(std::uint64_t offset, std::uint64_t end, std::uint64_t tile) {
  return static_cast<std::uint32_t>(has_whole_tiles<Unit> ? tile
                                                          : min(end - min(offset, end), tile));
}

/// The range holds whole units.
template <class Unit, int InFlight>
CCL_DEVICE void copy_units(const StepEntry* entries, int fanout, ByteRange range, Tiles& tiles) {
  const std::uint64_t end = range.end;
  constexpr std::uint32_t stride = warp_size * sizeof(Unit);
  constexpr std::uint64_t tile = InFlight * stride;
  const std::byte* const from = entries[0].source.address;
  tiles.deal(static_cast<int>(divide_up(end - range.begin, tile)), [&](std::uint64_t index) {
    const std::uint64_t offset = range.begin + index * tile + lane() * sizeof(Unit);
    const std::uint32_t left = bytes_left<Unit>(offset, end, tile);
    if (left == 0) return;
    Unit units[InFlight]{};
#pragma unroll
    for (int i = 0; i < InFlight; ++i) {
      if (i * stride < left) units[i] = load_once<Unit>(from + offset + i * stride);
    }
#pragma unroll 1
    for (int j = 0; j < fanout; ++j) {
      std::byte* const to = entries[j].destination.address;
      // In place, the data is already where it belongs.
      if (to == from) continue;
      Unit* const target = global<Unit>(to + offset);
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        if (i * stride < left) target[i * warp_size] = units[i];
      }
    }
  });
}

__device__ __noinline__ inline Tiles copy_simple(const Move move, Tiles tiles) {
  const int fanout = move.fanout();
#pragma unroll 1
  for (const StepEntry* copy = move.entries; copy != move.entries + move.sources; ++copy) {
    if (fanout == 1 && copy->destination.address == copy->source.address) continue;
    const auto [head, bits] = move.aligned ? Alignment{} : align<1>(copy, 1, fanout);
    const std::uint64_t bytes = copy->source.bytes;
    const std::uint64_t tail =
        bits % sizeof(unsigned) == 0 ? (bytes - head) % sizeof(unsigned) : bytes - head;
    const ByteRange words = trim(bytes, head, tail, [&](ByteRange range) {
      copy_units<unsigned char, 8>(copy, fanout, range, tiles);
    });
    constexpr int depth = 16;
    const std::uint64_t rest = words.end - words.begin;
    const std::uint64_t wide_end =
        words.end - (bits % sizeof(uint4) == 0 ? rest % (depth * warp_size * sizeof(uint4)) : rest);
    if (wide_end != words.end) copy_units<unsigned, 16>(copy, fanout, {wide_end, words.end}, tiles);
    copy_units<uint4, depth>(copy, fanout, {words.begin, wide_end}, tiles);
  }
  return tiles;
}

/// Reduces a thread's packs of `bytes` in a tile, element by element. It is the exact path of
/// `avg`.
template <class Reduction>
__device__ __noinline__ void reduce_slowly(const Reduction reduction, const Move move,
                                           ByteRange range, std::uint32_t bytes) {
  using Value = typename Reduction::Value;
  const std::uint32_t stride = warp_size * bytes;
#pragma unroll 1
  for (std::uint64_t at = range.begin; at < range.end;) {
    const auto operand = [&](int index) {
      const Endpoint& source = move.entries[index].source;
      return reduction.to_accumulator(*global<const Value>(source.address + at), source.weight);
    };
    auto total = operand(0);
#pragma unroll 1
    for (int index = 1; index < move.sources; ++index)
      total = reduction.combine(total, operand(index));
    const Value result = move.finish ? reduction.finish(total) : reduction.to_element(total);
#pragma unroll 1
    for (int to = 0; to < move.destinations; ++to)
      *global<Value>(move.entries[to].destination.address + at) = result;
    at += sizeof(Value);
    if ((at - range.begin) % stride == bytes) at += stride - bytes;
  }
}

/// A thread loads `depth` packs from each of `width` sources at a time. Wide packs and wide totals
/// leave room for fewer in the registers than `Depth` and `Width`.
template <class Reduction, class Unit, int Width, int Depth>
struct ReduceTile {
  using Totals = Pack<FastForm<Reduction>, Unit>;
  static constexpr int register_bytes = 96 * 4;
  static constexpr int width = Totals::bytes > 64 ? 1
                                                  : (Totals::bytes > 32 ? min(Width, 4) : Width);
  static constexpr int fitting =
      register_bytes / (width * max(Totals::bytes, 4U) + Totals::total_bytes);
  static constexpr int depth = max(min(fitting, Depth), 1);
  static constexpr std::uint64_t bytes = depth * warp_size * Totals::bytes;
};

/// Reduces a range of whole packs.
template <class Unit, int Width, int Depth, class Reduction>
CCL_DEVICE void reduce_units(const Reduction& exact, const Move& move, ByteRange range,
                             Tiles& tiles) {
  const auto& reduction = fast_form(exact);
  using Tile = ReduceTile<Reduction, Unit, Width, Depth>;
  using Totals = typename Tile::Totals;
  using Bits = typename Totals::Bits;
  constexpr int width = Tile::width;
  constexpr int depth = Tile::depth;
  constexpr std::uint32_t stride = warp_size * Totals::bytes;
  constexpr std::uint64_t tile = Tile::bytes;
  const std::uint64_t end = range.end;
  const int operands = move.sources;

  tiles.deal(static_cast<int>(divide_up(end - range.begin, tile)), [&](std::uint64_t index) {
    const std::uint64_t offset = range.begin + index * tile + lane() * Totals::bytes;
    const std::uint32_t left = bytes_left<Unit>(offset, end, tile);
    if (left == 0) return;
    Totals totals[depth];
    const auto add_sources = [&](int base, auto is_first) {
      Bits bits[width][depth]{};
#pragma unroll
      for (int s = 0; s < width; ++s) {
        const bool present = base + s < operands;
        const std::byte* const source =
            move.entries[present ? base + s : 0].source.address + offset;
#pragma unroll
        for (int i = 0; i < depth; ++i) {
#pragma unroll
          for (int u = 0; u < Totals::units; ++u) {
            const std::byte* const at = source + i * stride + u * sizeof(Unit);
            if (present && i * stride < left) bits[s][i].unit[u] = load_once<Unit>(at);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < depth; ++i) {
#pragma unroll
        for (int s = 0; s < width; ++s) {
          const bool first = decltype(is_first)::value && s == 0;
          if (first || base + s < operands) {
            totals[i].add(reduction, bits[s][i], move.entries[base + s].source.weight, first,
                          i * stride < left ? Totals::elements : 0);
          }
        }
      }
    };
    add_sources(0, std::true_type{});
#pragma unroll 1
    for (int base = width; base < operands; base += width) add_sources(base, std::false_type{});

    if constexpr (is_wide_mean_reduction<Reduction>) {
      typename Reduction::Wide zero = 0;
#pragma unroll
      for (int i = 0; i < depth; ++i) zero += totals[i].times_zero();
      if (is_nan(zero)) return reduce_slowly(exact, move, {offset, offset + left}, Totals::bytes);
    }
    Bits results[depth];
#pragma unroll
    for (int i = 0; i < depth; ++i) results[i] = totals[i].result(reduction, move.finish);
#pragma unroll 1
    for (int to = 0; to < move.destinations; ++to) {
      Unit* const target = global<Unit>(move.entries[to].destination.address + offset);
#pragma unroll
      for (int i = 0; i < depth; ++i) {
#pragma unroll
        for (int u = 0; u < Totals::units; ++u) {
          if (i * stride < left) target[i * stride / sizeof(Unit) + u] = results[i].unit[u];
        }
      }
    }
  });
}

template <class Reduction>
__device__ __noinline__ Tiles reduce_simple(const Reduction reduction, const Move move,
                                            Tiles tiles) {
  using Value = typename Reduction::Value;
  using Narrow = UnsignedOfSize<min<std::size_t>(alignof(Value), 8)>;
  const auto [head, bits] =
      move.aligned ? Alignment{}
                   : align<sizeof(Value)>(move.entries, move.sources, move.destinations);
  const std::uint64_t bytes = move.entries[0].source.bytes;
  // With zero copy, memory is busy enough, and deeper loads of a pair only slow it.
  const bool is_pair = move.sources == 2 && move.staged;
  std::uint64_t tail = bytes - head;
  if (bits % sizeof(uint4) == 0) {
    tail = is_pair             ? tail % ReduceTile<Reduction, uint4, 2, 8>::bytes
           : move.sources <= 4 ? tail % ReduceTile<Reduction, uint4, 4, 4>::bytes
                               : tail % ReduceTile<Reduction, uint4, 8, 2>::bytes;
  }
  const ByteRange body = trim(bytes, head, tail, [&](ByteRange range) {
    reduce_units<Narrow, 2, sizeof(Value) <= 4 ? 12 : 4>(reduction, move, range, tiles);
  });
  if (is_pair) {
    __builtin_assume(move.sources == 2);
    reduce_units<uint4, 2, 8>(reduction, move, body, tiles);
  } else if (move.sources <= 4) {
    __builtin_assume(move.sources <= 4);
    reduce_units<uint4, 4, 4>(reduction, move, body, tiles);
  } else {
    reduce_units<uint4, 8, 2>(reduction, move, body, tiles);
  }
  return tiles;
}

/// Moves this warp's tiles of a step, and returns the `Tiles` for the next step.
template <class Reduction>
CCL_DEVICE Tiles move_simple(const Reduction& reduction, const Move& move, Tiles tiles) {
  if constexpr (Reduces<Reduction>) {
    if (move.reduces) return reduce_simple(reduction, move, tiles);
  }
  return copy_simple(move, tiles);
}

}  // namespace ccl::inline v1::detail::kernels
