#pragma once

#include "channel.cuh"
#include "ll.cuh"
#include "simple.cuh"

// The reduction loops of an `OrderedReduction`. Only the kernels of a program that asks for the
// pairwise order, or for a float result from narrow inputs, contain them.
namespace ccl::inline v1::detail::kernels {

template <std::size_t Size>
using UnitOfSize = std::conditional_t<Size == sizeof(uint4), uint4, UnsignedOfSize<Size>>;

/// Reduce the operands of `Depth` results, each one `Unit` long, and takes `Width` operands at a
/// time.
template <class Reduction, class Unit, int Width, int Depth>
class OrderedReduce {
  using Input = typename Reduction::Value;
  using Totals = Pack<decltype(Reduction::inner), Unit>;

 public:
  static constexpr int elements = Totals::elements;
  /// The input of one result.
  using Narrow = UnitOfSize<elements * sizeof(Input)>;
  using Operands = Narrow[Depth][Width];

  /// The first `valid` elements exist, counted from the first result, and results start `stride`
  /// elements apart.
  CCL_DEVICE OrderedReduce(const Reduction& reduction, int operands, bool finish, int valid,
                           int stride)
      : reduction_{reduction}, count_{operands}, finish_{finish}, valid_{valid}, stride_{stride} {}

  /// `load(first, operands)` fetches the operands from `first` on, or returns false. The pairwise
  /// order needs at least two. With `OneLoad`, there are at most `Width`.
  template <bool Pairwise, bool OneLoad = false, class Load, class WeightOf>
  CCL_DEVICE bool run(const Load& load, const WeightOf& weight_of, Unit (&results)[Depth]) const {
    Totals totals[Depth];
    // Whole subtrees that wait for their right neighbours. With one load, this is never touched.
    Unit waiting[Depth][max_levels];
#pragma unroll 1
    for (int first = 0; first < (OneLoad ? 1 : count_); first += Width) {
      Operands operands{};
      if (!load(first, operands)) return false;
#pragma unroll
      for (int d = 0; d < Depth; ++d) {
        if constexpr (Pairwise) {
          results[d] = fold_group(d, first, operands[d], weight_of);
          if (!OneLoad && count_ > Width)
            results[d] = join_group(d, first, results[d], weight_of, waiting[d]);
        } else {
#pragma unroll
          for (int i = 0; i < Width; ++i) {
            if (first + i < count_)
              add(totals[d], d, widened(operands[d][i]), weight_of(first + i), first + i == 0);
          }
        }
      }
    }
    if constexpr (!Pairwise) {
#pragma unroll
      for (int d = 0; d < Depth; ++d)
        results[d] = totals[d].result(reduction_.inner, finish_).unit[0];
    }
    return true;
  }

 private:
  /// A rank's number has 15 bits, and a group has at least four.
  static constexpr int max_levels = 13;

  CCL_DEVICE static Unit widened(const Narrow& narrow) {
    if constexpr (growth_of<Reduction> == 1) {
      return narrow;
    } else {
      Input inputs[elements];
      float floats[elements];
      memcpy(inputs, &narrow, sizeof narrow);
#pragma unroll
      for (int i = 0; i < elements; ++i) floats[i] = widen(inputs[i]);
      Unit unit;
      memcpy(&unit, floats, sizeof unit);
      return unit;
    }
  }

  CCL_DEVICE void add(Totals& totals, int d, const Unit& unit, Weight weight, bool first) const {
    totals.add(reduction_.inner, {unit}, weight, first, valid_ - d * stride_);
  }

  CCL_DEVICE Unit fold_pair(int d, const Unit& left, Weight left_weight, const Unit& right,
                            Weight right_weight, bool is_top) const {
    Totals totals;
    add(totals, d, left, left_weight, true);
    add(totals, d, right, right_weight, false);
    return totals.result(reduction_.inner, finish_ && is_top).unit[0];
  }

  /// Only a rank's own input has a weight. The last one may go up several levels unfolded.
  template <class WeightOf>
  CCL_DEVICE Unit fold_group(int d, int first, const Narrow (&operands)[Width],
                             const WeightOf& weight_of) const {
    Unit units[Width];
#pragma unroll
    for (int i = 0; i < Width; ++i) units[i] = widened(operands[i]);
#pragma unroll
    for (int level = 0; 1 << level < Width; ++level) {
#pragma unroll
      for (int i = 0; i < Width; i += 2 << level) {
        const int right = first + i + (1 << level);
        if (right >= count_) continue;
        units[i] = fold_pair(
            d, units[i], level == 0 ? weight_of(first + i) : 0, units[i + (1 << level)],
            level == 0 || right == count_ - 1 ? weight_of(right) : 0, 2 << level >= count_);
      }
    }
    return units[0];
  }

  /// The bits of a group's number say at which levels a subtree waits for it.
  template <class WeightOf>
  CCL_DEVICE Unit join_group(int d, int first, Unit unit, const WeightOf& weight_of,
                             Unit (&waiting)[max_levels]) const {
    const bool is_last = first + Width >= count_;
    Weight weight = first == count_ - 1 ? weight_of(first) : 0;
    int level = 0;
#pragma unroll 1
    for (int bits = first / Width; is_last ? bits != 0 : bits % 2 != 0; bits /= 2, ++level) {
      if (bits % 2 == 0) continue;
      unit = fold_pair(d, waiting[level], 0, unit, weight, is_last && bits == 1);
      weight = 0;
    }
    if (!is_last) waiting[level] = unit;
    return unit;
  }

  const Reduction& reduction_;
  int count_;
  bool finish_;
  int valid_;
  int stride_;
};

/// Calls `run` with `std::true_type` if the step is folded pairwise. A float result from narrow
/// inputs has one set of kernels for both orders, since CCL_REPRODUCIBLE may ask for either.
template <class Reduction, class Run>
CCL_DEVICE auto in_order_of_call(const Move& move, const Run& run) {
  if constexpr (growth_of<Reduction> != 1) {
    if (move.sources <= 2 || !workspace().context.signature.has(CallFlag::pairwise))
      return run(std::false_type{});
  }
  return run(std::true_type{});
}

/// Reduces a range of the sources that holds the inputs of whole units.
template <bool Pairwise, class Unit, int Width, int Depth, class Reduction>
CCL_DEVICE void fold_units(const Reduction& reduction, const Move& move, ByteRange range,
                           Tiles& tiles) {
  using Reduce = OrderedReduce<Reduction, Unit, Width, Depth>;
  using Narrow = typename Reduce::Narrow;
  constexpr std::uint32_t stride = warp_size * sizeof(Narrow);
  constexpr std::uint64_t tile = Depth * stride;
  // A single element may be less aligned than an integer of its size.
  constexpr bool is_aligned =
      sizeof(Unit) == sizeof(uint4) || alignof(typename Reduction::Value) == sizeof(Narrow);
  tiles.deal(static_cast<int>(divide_up(range.end - range.begin, tile)), [&](std::uint64_t index) {
    const std::uint64_t offset = range.begin + index * tile + lane() * sizeof(Narrow);
    if (offset >= range.end) return;
    const auto left = static_cast<std::uint32_t>(min(range.end - offset, tile));
    const auto load = [&](int first, typename Reduce::Operands& operands) {
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        const bool present = first + i < move.sources;
        const std::byte* const from = move.entries[present ? first + i : 0].source.address + offset;
#pragma unroll
        for (int d = 0; d < Depth; ++d) {
          if (!present || d * stride >= left) continue;
          if constexpr (is_aligned) {
            operands[d][i] = load_once<Narrow>(from + d * stride);
          } else {
            memcpy(&operands[d][i], from + d * stride, sizeof(Narrow));
          }
        }
      }
      return true;
    };
    Unit results[Depth];
    Reduce{reduction, move.sources, move.finish,
           static_cast<int>(left / sizeof(typename Reduction::Value)), warp_size * Reduce::elements}
        .template run<Pairwise>(
            load, [&](int operand) { return move.entries[operand].source.weight; }, results);
#pragma unroll 1
    for (int to = 0; to < move.destinations; ++to) {
      std::byte* const target =
          move.entries[to].destination.address + offset * growth_of<Reduction>;
#pragma unroll
      for (int d = 0; d < Depth; ++d) {
        if (d * stride >= left) continue;
        if constexpr (is_aligned) {
          global<Unit>(target)[d * warp_size] = results[d];
        } else {
          memcpy(target + d * stride, &results[d], sizeof(Unit));
        }
      }
    }
  });
}

template <bool Pairwise, class Reduction>
__device__ __noinline__ Tiles fold_simple(const Reduction reduction, const Move move, Tiles tiles) {
  constexpr std::uint32_t growth = growth_of<Reduction>;
  const std::uint64_t bytes = move.entries[0].source.bytes;
  const bool aligned =
      move.aligned || address_bits(move.entries, move.sources, move.destinations, 0) % 16 == 0;
  const std::uint64_t body = aligned ? bytes - bytes % (sizeof(uint4) / growth) : 0;
  if (body != bytes) {
    using One = UnitOfSize<sizeof(typename Reduction::Value) * growth>;
    fold_units<Pairwise, One, 8, 2>(reduction, move, {body, bytes}, tiles);
  }
  if (move.sources <= 4) {
    __builtin_assume(move.sources <= 4);
    fold_units<Pairwise, uint4, 4, 4>(reduction, move, {0, body}, tiles);
  } else {
    fold_units<Pairwise, uint4, 8, 2>(reduction, move, {0, body}, tiles);
  }
  return tiles;
}

template <class Inner, class Input>
CCL_DEVICE Tiles move_simple(const OrderedReduction<Inner, Input>& reduction, const Move& move,
                             Tiles tiles) {
  if (!move.reduces) return copy_simple(move, tiles);
  return in_order_of_call<OrderedReduction<Inner, Input>>(move, [&](auto pairwise) {
    return fold_simple<decltype(pairwise)::value>(reduction, move, tiles);
  });
}

/// Each thread takes one word of every source, which gives it as many words as the results grow.
template <bool Pairwise, class Reduction>
__device__ __noinline__ bool fold_ll(const Reduction reduction, const Move move,
                                     const WaitContext& context) {
  constexpr int growth = growth_of<Reduction>;
  constexpr int width = 4;
  using Reduce = OrderedReduce<Reduction, Word, width, growth>;
  const auto bytes = static_cast<std::uint32_t>(move.entries[0].source.bytes);
  for (std::uint32_t index = threadIdx.x; index * sizeof(Word) < bytes; index += blockDim.x) {
    const auto load = [&](int first, typename Reduce::Operands& operands) {
      const auto fetch = [&](int i) {
        return Fetch{first + i < move.sources ? &move.entries[first + i].source : nullptr, index};
      };
      Word words[width];
      if (!load_words(context, bytes, fetch, words)) return false;
#pragma unroll
      for (int i = 0; i < width * growth; ++i) {
        operands[i % growth][i / growth] =
            static_cast<typename Reduce::Narrow>(words[i / growth] >> i % growth * (64 / growth));
      }
      return true;
    };
    const auto valid =
        static_cast<int>((bytes - index * sizeof(Word)) / sizeof(typename Reduction::Value));
    Word results[growth];
    if (!Reduce{reduction, move.sources, move.finish, valid, Reduce::elements}
             .template run<Pairwise>(
                 load, [&](int operand) { return move.entries[operand].source.weight; }, results))
      return false;
#pragma unroll 1
    for (int to = 0; to < move.destinations; ++to) {
#pragma unroll
      for (int d = 0; d < growth; ++d) {
        if (d * Reduce::elements < valid)
          store_word(move.entries[to].destination, index * growth + d, bytes * growth, results[d]);
      }
    }
  }
  return true;
}

template <class Inner, class Input>
CCL_DEVICE bool move_ll(const OrderedReduction<Inner, Input>& reduction, const Move& move,
                        const WaitContext& context) {
  if (!move.reduces) return move_ll(NoReduction{}, move, context);
  return in_order_of_call<OrderedReduction<Inner, Input>>(move, [&](auto pairwise) {
    return fold_ll<decltype(pairwise)::value>(reduction, move, context);
  });
}

/// Reduce a word of each of a few ranks pairwise. `word_of` takes a constant, once it is unrolled.
template <class Reduction, class WordOf>
CCL_DEVICE Word fold_small(const Reduction& reduction, int ranks, const WordOf& word_of,
                           const Weight* weights, int valid) {
  using Reduce = OrderedReduce<Reduction, Word, max_small_ranks, 1>;
  const auto load = [&](int /*first*/, typename Reduce::Operands& operands) {
#pragma unroll
    for (int rank = 0; rank < max_small_ranks; ++rank) operands[0][rank] = word_of(rank);
    return true;
  };
  Word result[1];
  Reduce{reduction, ranks, true, valid, 0}.template run<true, true>(
      load, [&](int rank) { return weights[rank]; }, result);
  return result[0];
}

}  // namespace ccl::inline v1::detail::kernels
