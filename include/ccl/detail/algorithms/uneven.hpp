#pragma once

#include "direct.hpp"

// gather_v and scatter_v, in which only the root knows every count. Their parts are listed as those
// of an all_to_all_v in which only the root's pairs have any elements. Only those pairs talk, each
// for as many rounds as its own part needs.
namespace ccl::inline v1::detail {

template <Collective Kind>
struct DirectUneven : Direct {
  static constexpr Collective collective = Kind;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& me, int root, int index) {
    constexpr bool gathers = Kind == Collective::gather_v;
    const bool is_root = me.rank == root;
    const bool sends = is_root != gathers;
    const Peers peers = is_root ? others(me) : Peers::of(root);
    const Step exchange = sends ? scatter_to(peers) : gather_from(peers, 0);
    const ScheduleEntry inner{is_root ? 2 : 1, index == 2 ? copy_own_part(me) : exchange};
    ScheduleEntry entry = with_header_check(me, index, inner, sends, (me.next == root) != gathers);
    // A header carries its part's count, so it takes a part that is empty on every rank.
    if (entry.step.header_only && me.size > 1)
      entry.step.part = (root == 0 ? 1 : 0) + (gathers ? 0 : me.size);
    return entry;
  }
};

using DirectGatherV = DirectUneven<Collective::gather_v>;
using DirectScatterV = DirectUneven<Collective::scatter_v>;

}  // namespace ccl::inline v1::detail
