#pragma once

#include <ccl/detail/algorithms/plan.hpp>
#include <ccl/detail/algorithms/schedule.hpp>
#include <cstddef>
#include <string>
#include <vector>

namespace ccl::testing {

/// Follows one part twice round a ring all-reduce, and returns the first fault or nothing. That
/// takes 2N steps, where running all parts takes 2N^2.
inline std::string fault_in_ring_part(const detail::Plan& plan, int channel, int part) {
  using detail::item;
  const detail::Schedule schedule{detail::algorithm_id<detail::RingAllReduce>};
  const auto size = static_cast<std::size_t>(plan.size());
  std::vector<int> loads(size);
  std::vector<int> stores(size);
  int contributions = 0;
  int finishes = 0;
  int sender = -1;
  for (int rank = plan.position(part, channel).next, index = 0; rank >= 0; ++index) {
    const detail::ScheduleEntry entry = schedule.at(plan.position(rank, channel), index);
    const detail::Step& step = entry.step;
    const std::string who = "rank " + std::to_string(rank);
    if (index >= entry.steps || step.part != part) return who + " expects another part";
    if ((step.from.count() == 0 ? -1 : step.from[0]) != sender)
      return who + " expects another sender";
    if (step.load && ++item(loads, rank) > 1) return who + " contributes twice";
    contributions += step.load ? 1 : 0;
    finishes += step.finish ? 1 : 0;
    if (step.store && (contributions != plan.size() || finishes != 1))
      return who + " has a wrong result";
    item(stores, rank) += step.store ? 1 : 0;
    sender = rank;
    rank = step.to.count() == 0 ? -1 : step.to[0];
  }
  return stores == std::vector<int>(size, 1) ? ""
                                             : "some rank does not store the part exactly once";
}

}  // namespace ccl::testing
