#pragma once

#include "scratch.hpp"

// All-reduce by recursive halving and doubling (Rabenseifner). At level k, a rank's partner is the
// rank whose number differs in bit k. While halving, partners swap halves of what they hold and
// each reduces the half that it keeps. The doubling levels then retrace those steps with results.
//
//              start     halve, bit 0   halve, bit 1   swap, bit 2   double, bit 1   double, bit 0
//   rank 0    a b c d      a b . .        a . . .        A . . .        A B . .         A B C D
//   rank 1    a b c d      . . c d        . . c .        . . C .        . . C D         A B C D
//   rank 2    a b c d      a b . .        . b . .        . B . .        A B . .         A B C D
//   ...
// Once a single part is left, partners swap it whole and both reduce it, which saves a hop. So 2^k
// ranks take 2k - 1 hops, and send about as much as in a ring. With other rank counts, some ranks
// first hand their input to a neighbour, and get the result from it at the end.
namespace ccl::inline v1::detail {

struct HalvingDoubling : ScratchAlgorithm {
  static constexpr const char* name = "halving_doubling";
  static constexpr Collective collective = Collective::all_reduce;

  static constexpr int parts(int size) { return 1 << max(log2_floor(size) - 1, 0); }
  static constexpr ScheduleEntry at(const Position& me, int /*root*/, int index) {
    return at_with_parts(me, index, parts(me.size));
  }
  static constexpr Cost cost(const CostInput& in) {
    return cost_with_parts(in, parts(static_cast<int>(in.size)));
  }

 protected:
  static constexpr ScheduleEntry at_with_parts(const Position& me, int index, int parts) {
    if (me.size == 1) return {1, {.load = true, .store = true, .finish = true}};
    const int steps = 2 * (log2_floor(me.size) + log2_floor(parts)) + 4;
    const Slots all{0, parts};
    if (index == 0) return {steps, copy_to_scratch(0, all)};
    if (index == steps - 1) return {steps, copy_from_scratch(0, all)};

    // The first positions of the ring form pairs, and only the even one of a pair goes on.
    const bool paired = me.ring_position < 2 * surplus(me.size);
    const bool sits_out = paired && me.ring_position % 2 == 1;
    const bool in_levels = index > 1 && index < steps - 2;
    if (in_levels && !sits_out) return {steps, exchange(me, index - 2, parts, paired)};
    if (in_levels || !paired) return {steps};
    const Peers neighbour = Peers::of(me.ring[me.ring_position ^ 1]);
    const bool starting = index == 1;
    if (sits_out == starting)
      return {steps, {.to = neighbour, .load = true, .slots = all, .partial = !starting}};
    return {steps, {.from = neighbour, .load = starting, .store = true, .slots = all}};
  }

  static constexpr Cost cost_with_parts(const CostInput& in, int parts) {
    const auto size = static_cast<int>(in.size);
    const auto halvings = static_cast<std::uint64_t>(log2_floor(parts));
    const auto swaps = static_cast<std::uint64_t>(log2_floor(size)) - halvings;
    const std::uint64_t pair_hops = surplus(size) == 0 ? 0 : 2;
    const std::uint64_t part = in.bytes >> halvings;
    return scratch_cost(in, 2 * halvings + swaps + pair_hops,
                        2 * (in.bytes - part) + swaps * part + pair_hops * in.bytes);
  }

 private:
  /// Returns how many ranks there are beyond a power of two.
  static constexpr int surplus(int size) { return size - (1 << log2_floor(size)); }

  /// Returns the slots that the rank with this number holds after `level`.
  static constexpr Slots held(int number, int level, int parts) {
    Slots slots{0, parts};
    for (int bit = 0; bit <= level && slots.count > 1; ++bit) {
      slots.count /= 2;
      slots.first += (number >> bit & 1) * slots.count;
    }
    return slots;
  }

  /// Each level has two steps: a send and then a receive.
  static constexpr Step exchange(const Position& me, int index, int parts, bool paired) {
    const int levels = log2_floor(me.size);
    const int pairs = surplus(me.size);
    const bool reduces = index / 2 < levels;
    const int level = reduces ? index / 2 : levels + log2_floor(parts) - 1 - index / 2;
    const int own = paired ? me.ring_position / 2 : me.ring_position - pairs;
    const int other = own ^ 1 << level;
    const Peers partner = Peers::of(me.ring[other + min(other, pairs)]);
    const bool sends = index % 2 == 0;
    const Slots slots = held(sends == reduces ? other : own, level, parts);
    const bool partial = paired || index > 1;
    if (sends) return {.to = partner, .load = true, .slots = slots, .partial = partial};
    return {.from = partner,
            .load = reduces,
            .store = true,
            .finish = reduces && level == levels - 1,
            .slots = slots,
            .partial = partial,
            .own_first = own < other};
  }
};

}  // namespace ccl::inline v1::detail
