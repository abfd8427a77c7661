#pragma once

#include "channel.cuh"
#include "pack.cuh"

// Moves the data of a step between plain buffers, for the simple protocol and for zero copy. A few
// blocks must keep the memory system busy, so every thread has many loads in flight before it uses
// the first. That takes all the registers, so these functions are not inlined: what the caller
// needs afterwards is saved once, outside the loops.
namespace ccl::inline v1::detail::kernels {

CCL_DEVICE std::uintptr_t address_bits(const Endpoint* endpoints, int count, std::uint32_t offset) {
  std::uintptr_t bits = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i)
    bits |= reinterpret_cast<std::uintptr_t>(endpoints[i].address) + offset;
  return bits;
}

/// A range of a step's bytes.
struct ByteRange {
  std::uint64_t begin;
  std::uint64_t end;
};

/// Runs `wide` on as much as it can take, and `narrow` on the rest. `wide` returns where it
/// stopped. A long, misaligned range is first advanced to a cache line of its last destination,
/// since a store that straddles sectors costs double. Buffers that are off by the same amount are
/// then aligned.
template <std::uint32_t Element, class Wide, class Narrow>
CCL_DEVICE void by_alignment(const Endpoint* from, int operands, const Endpoint* to, int fanout,
                             const Wide& wide, const Narrow& narrow) {
  constexpr std::uint32_t line = 128;
  constexpr std::uint64_t min_worthwhile = 64 << 10;
  const auto last = reinterpret_cast<std::uintptr_t>(to[fanout - 1].address);
  const auto to_line = static_cast<std::uint32_t>(-last % line);
  const std::uint64_t bytes = from[0].bytes;
  const bool shifts = last % sizeof(uint4) != 0 && bytes >= min_worthwhile;
  const std::uint32_t head = shifts && to_line % Element == 0 ? to_line : 0;
  const std::uintptr_t bits = address_bits(from, operands, head) | address_bits(to, fanout, head);
  ByteRange rest{wide(ByteRange{head, bytes}, bits), bytes};
  if (rest.begin == bytes) rest = {0, head};
#pragma unroll 1
  while (rest.begin != rest.end) {
    narrow(rest);
    rest = {0, rest.end == bytes ? head : 0};
  }
}

/// Copies the whole units of a range, and returns where they end.
template <class Unit, int InFlight>
CCL_DEVICE std::uint64_t copy_units(const Endpoint& from, const Endpoint* to, int fanout,
                                    ByteRange range, const WarpGroup& group) {
  const std::uint64_t end = range.end - (range.end - range.begin) % sizeof(Unit);
  // A warp takes a whole tile, so that its accesses differ only by constants.
  constexpr std::uint32_t stride = 32 * sizeof(Unit);
  constexpr std::uint32_t tile = InFlight * stride;
  std::uint64_t offset = range.begin + group.thread / 32 * tile + group.thread % 32 * sizeof(Unit);
#pragma unroll 1
  for (; offset < end; offset += group.threads / 32 * tile) {
    const auto left = static_cast<std::uint32_t>(min<std::uint64_t>(end - offset, tile));
    const std::byte* const source = from.address + offset;
    Unit units[InFlight]{};
#pragma unroll
    for (int i = 0; i < InFlight; ++i) {
      if (i * stride < left) units[i] = load_once<Unit>(source + i * stride);
    }
#pragma unroll 1
    for (int j = 0; j < fanout; ++j) {
      // In place, the data is already where it belongs.
      if (to[j].address == from.address) continue;
      Unit* const target = global<Unit>(to[j].address + offset);
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        if (i * stride < left) target[i * 32] = units[i];
      }
    }
  }
  return end;
}

/// Copies source r to the `fanout` destinations from r * fanout on.
__device__ __noinline__ inline void copy_simple(int copies, int fanout) {
  const Workspace& shared = workspace();
  const WarpGroup group{copies};
  for (int copy = group.first_copy; copy < copies; copy += group.warps) {
    const Endpoint from = shared.sources[copy];
    const Endpoint* const to = shared.destinations + copy * fanout;
    if (fanout == 1 && to->address == from.address) continue;
    const auto wide = [&](ByteRange range, std::uintptr_t bits) {
      if (bits % sizeof(uint4) == 0) return copy_units<uint4, 8>(from, to, fanout, range, group);
      if (bits % sizeof(unsigned) != 0) return range.begin;
      return copy_units<unsigned, 16>(from, to, fanout, range, group);
    };
    by_alignment<1>(&from, 1, to, fanout, wide, [&](ByteRange range) {
      copy_units<unsigned char, 8>(from, to, fanout, range, group);
    });
  }
}

/// Reduces `bytes` at every `stride` of a range, element by element. It is the exact path of `avg`.
template <class Reduction>
__device__ __noinline__ void reduce_slowly(const Reduction reduction, int operands, int fanout,
                                           bool finish, ByteRange range, std::uint32_t bytes,
                                           std::uint32_t stride) {
  using Value = typename Reduction::Value;
  const Workspace& shared = workspace();
#pragma unroll 1
  for (std::uint64_t at = range.begin; at < range.end;) {
    const auto operand = [&](int index) {
      const Endpoint& source = shared.sources[index];
      return reduction.to_accumulator(*global<const Value>(source.address + at), source.weight);
    };
    auto total = operand(0);
#pragma unroll 1
    for (int index = 1; index < operands; ++index) total = reduction.combine(total, operand(index));
    const Value result = finish ? reduction.finish(total) : reduction.to_element(total);
#pragma unroll 1
    for (int to = 0; to < fanout; ++to)
      *global<Value>(shared.destinations[to].address + at) = result;
    at += sizeof(Value);
    if ((at - range.begin) % stride == bytes) at += stride - bytes;
  }
}

/// Reduces the whole packs of a range, and returns where they end. A thread loads `Depth` packs
/// from each of `Width` sources at a time.
template <class Unit, int Width, int Depth, class Reduction>
CCL_DEVICE std::uint64_t reduce_units(const Workspace& shared, const Reduction& exact, int operands,
                                      int fanout, bool finish, ByteRange range) {
  const auto& reduction = fast_form(exact);
  using Totals = Pack<FastForm<Reduction>, Unit>;
  using Bits = typename Totals::Bits;
  // Wide packs and wide totals leave room for fewer in the registers.
  constexpr int depth = max<int>(Depth * sizeof(uint4) / max(Totals::total_bytes, 16U), 1);
  constexpr int width = Totals::bytes > 64 ? 1 : (Totals::bytes > 32 ? min(Width, 4) : Width);
  constexpr std::uint32_t stride = block_threads * Totals::bytes;
  const std::uint64_t end = range.end - (range.end - range.begin) % Totals::bytes;

#pragma unroll 1
  for (std::uint64_t offset = range.begin + threadIdx.x * Totals::bytes; offset < end;
       offset += depth * stride) {
    const auto left = static_cast<std::uint32_t>(min<std::uint64_t>(end - offset, ~0U));
    Totals totals[depth];
    const auto add_sources = [&](int base, auto is_first) {
      Bits bits[width][depth]{};
#pragma unroll
      for (int s = 0; s < width; ++s) {
        const bool present = base + s < operands;
        const std::byte* const source = shared.sources[present ? base + s : 0].address + offset;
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
      for (int s = 0; s < width; ++s) {
        if (base + s >= operands) break;
        const Weight weight = shared.sources[base + s].weight;
#pragma unroll
        for (int i = 0; i < depth; ++i) {
          totals[i].add(reduction, bits[s][i], weight, decltype(is_first)::value && s == 0,
                        i * stride < left ? Totals::elements : 0);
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
      if (is_nan(zero)) {
        reduce_slowly(exact, operands, fanout, finish, {offset, offset + min(left, depth * stride)},
                      Totals::bytes, stride);
        continue;
      }
    }
    Bits results[depth];
#pragma unroll
    for (int i = 0; i < depth; ++i) results[i] = totals[i].result(reduction, finish);
#pragma unroll 1
    for (int to = 0; to < fanout; ++to) {
      Unit* const target = global<Unit>(shared.destinations[to].address + offset);
#pragma unroll
      for (int i = 0; i < depth; ++i) {
#pragma unroll
        for (int u = 0; u < Totals::units; ++u) {
          if (i * stride < left) target[i * stride / sizeof(Unit) + u] = results[i].unit[u];
        }
      }
    }
  }
  return end;
}

/// Reduces the first `operands` sources into the first `fanout` destinations.
template <class Reduction>
__device__ __noinline__ void reduce_simple(const Reduction reduction, int operands, int fanout,
                                           bool finish) {
  const Workspace& shared = workspace();
  const auto wide = [&](ByteRange range, std::uintptr_t bits) {
    if (bits % sizeof(uint4) != 0) return range.begin;
    if (operands <= 2) {
      __builtin_assume(operands <= 2);
      return reduce_units<uint4, 2, 4>(shared, reduction, operands, fanout, finish, range);
    }
    if (operands <= 4) {
      __builtin_assume(operands <= 4);
      return reduce_units<uint4, 4, 2>(shared, reduction, operands, fanout, finish, range);
    }
    return reduce_units<uint4, 8, 1>(shared, reduction, operands, fanout, finish, range);
  };
  using Value = typename Reduction::Value;
  using Narrow = UnsignedOfSize<min<std::size_t>(alignof(Value), 8)>;
  constexpr int depth = sizeof(Value) <= 4 ? 12 : 4;
  by_alignment<sizeof(Value)>(
      shared.sources, operands, shared.destinations, fanout, wide, [&](ByteRange range) {
        reduce_units<Narrow, 2, depth>(shared, reduction, operands, fanout, finish, range);
      });
}

}  // namespace ccl::inline v1::detail::kernels
