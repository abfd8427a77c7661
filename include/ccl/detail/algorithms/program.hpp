#pragma once

#include "position.hpp"
#include "step.hpp"

namespace ccl::inline v1::detail {

/// A schedule is a function of a rank's place and an index. It returns how many steps the rank
/// has, and the one at that index. The last step has the longest lag.
struct Program {
  int steps = 0;
  Step step{};
};

/// A rank that only sends would finish without learning that the others disagree, so it also hears
/// from the rank before it in the ring. `inner` is the schedule's answer for `index - 1`.
CCL_HOST_DEVICE constexpr Program greeted(const Position& place, int index, const Program& inner,
                                          bool only_sends, bool next_only_sends) {
  const int steps = inner.steps + 2;
  if (index > 0 && index < steps - 1) return {steps, inner.step};
  const bool alone = place.size == 1;
  return {steps,
          {.from = Peers::of(index > 0 && only_sends && !alone ? place.previous : -1),
           .to = Peers::of(index == 0 && next_only_sends && !alone ? place.next : -1),
           .lag = index > 0 ? inner.step.lag : 0,
           .greeting = true}};
}

}  // namespace ccl::inline v1::detail
