#pragma once

#include <bit>

#include "algorithm.hpp"

// Scratch lets a schedule keep partial results, and put several parts in one message. It has a slot
// for each part, which holds that part's slice of the current round. Slot 0 holds `Step::part`, and
// the other parts follow in order, wrapping round. Slices are cut so small that all slots together
// fit in one message, so scratch never exceeds a chunk. All steps must have a lag of 0.
namespace ccl::inline v1::detail {

struct ScratchAlgorithm : AlgorithmDefaults {
  static constexpr bool uses_scratch = true;

 protected:
  static constexpr int log2_floor(int n) { return 31 - std::countl_zero(static_cast<unsigned>(n)); }
  static constexpr int log2_ceil(int n) { return log2_floor(2 * n - 1); }

  static constexpr Step copy_to_scratch(int first_part, Slots slots) {
    return {.part = first_part, .store = true, .action = Action::to_scratch, .slots = slots};
  }
  static constexpr Step copy_from_scratch(int first_part, Slots slots) {
    return {.part = first_part, .store = true, .action = Action::from_scratch, .slots = slots};
  }

  /// The cost of a schedule that sends one message in each hop.
  static constexpr Cost scratch_cost(const CostInput& in, std::uint64_t hops, std::uint64_t sent) {
    return {.part = in.bytes,
            .sent = sent,
            .copied = 2 * in.bytes,
            .hops = hops,
            .messages = hops,
            .lockstep = true};
  }
};

}  // namespace ccl::inline v1::detail
