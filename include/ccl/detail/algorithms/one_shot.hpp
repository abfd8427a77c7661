#pragma once

#include "direct.hpp"

// One-shot all-reduce: every rank sends its whole input to every other rank, and each rank reduces
// all of it. That is one hop and the most traffic, which suits small calls.
//
//   rank 0: a --+--> a+b+c
//   rank 1: b --+--> a+b+c
//   rank 2: c --+--> a+b+c
namespace ccl::inline v1::detail {

struct OneShotAllReduce : Direct {
  static constexpr const char* variant = " (one-shot)";
  static constexpr Collective collective = Collective::all_reduce;
  static constexpr bool overwrites_sent_input = true;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int /*root*/, int index) {
    if (index == 0) return {2, {.to = others(me), .load = true}};
    return {2, reduce_all(me, 0, {}, 1)};
  }
  static constexpr Cost cost(const CostInput& in) {
    // A payload that another rank has just read comes from the shared cache, an eighth faster.
    return {.part = in.bytes,
            .sent = in.peers * (in.shares_payloads ? in.bytes - in.bytes / 8 : in.bytes),
            .copied = in.shares_payloads ? 0 : in.bytes,
            .steps = 2,
            .messages = in.peers};
  }
};

}  // namespace ccl::inline v1::detail
