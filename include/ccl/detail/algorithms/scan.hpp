#pragma once

#include "direct.hpp"
#include "ring.hpp"

// Scans. Both algorithms fold from the left in rank order, so the op need not commute.
//
//   direct:  each rank sends its input to all     chain:  0 --a--> 1 --ab--> 2 --abc--> 3
//            higher ranks, in one hop
namespace ccl::inline v1::detail {

template <Collective Kind>
struct DirectScan : Direct {
  static constexpr Collective collective = Kind;
  static constexpr KernelFamily kernel = KernelFamily::none;
  static constexpr bool overwrites_sent_input = true;

  static constexpr ScheduleEntry at(const Position& me, int /*root*/, int index) {
    const int steps = me.size - me.rank;
    const Step send{.to = Peers::of(me.rank + index), .load = true};
    const Step fold{.from = Peers::below(me.rank),
                    .load = Kind == Collective::scan,
                    .store = true,
                    .finish = true,
                    .lag = 1};
    return with_header_check(me, index, {steps, index < steps ? send : fold}, me.rank == 0,
                             me.next == 0);
  }
  static constexpr Cost cost(const CostInput& in) {
    return {
        .part = in.bytes, .sent = in.peers * in.bytes, .copied = in.bytes, .messages = in.peers};
  }
};

template <Collective Kind>
struct ChainScan : Ring {
  static constexpr const char* variant = " (in rank order)";
  static constexpr Collective collective = Kind;
  static constexpr KernelFamily kernel = KernelFamily::none;
  static constexpr Links links = Links::some_pairs;
  static constexpr bool neighbours_only = false;

  static constexpr ScheduleEntry at(const Position& me, int /*root*/, int index) {
    const bool is_first = me.rank == 0;
    const bool is_last = me.rank == me.size - 1;
    ScheduleEntry entry{1,
                        {.from = Peers::of(me.rank - 1),
                         .to = Peers::of(is_last ? -1 : me.rank + 1),
                         .load = true,
                         .store = Kind == Collective::scan,
                         .finish = is_first}};
    if constexpr (Kind == Collective::exclusive_scan) {
      // Rank 0 stores `init` only after it has sent, since its output may be its input.
      if (is_first) {
        entry = {2, index == 1 ? entry.step : Step{.store = true, .finish = true}};
      } else if (is_last) {
        entry = receive_from(me.rank - 1);
      } else {
        entry.step.stores_received = true;
      }
    }
    return with_header_check(me, index, entry, is_first, me.next == 0);
  }
  static constexpr Cost cost(const CostInput& in) { return cost_of_chain(in); }
};

}  // namespace ccl::inline v1::detail
