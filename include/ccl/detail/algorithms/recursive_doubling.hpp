#pragma once

#include "halving_doubling.hpp"

// All-reduce by recursive doubling, which is halving and doubling with a single part: at every
// level, partners swap all that they have. 2^k ranks take only k hops, which suits small calls.
//
//   rank 0: a --+-- a+b --+---- a+b+c+d
//   rank 1: b --+-- a+b --|-+-- a+b+c+d
//   rank 2: c --+-- c+d --+-|-- a+b+c+d
//   rank 3: d --+-- c+d ----+-- a+b+c+d
namespace ccl::inline v1::detail {

struct RecursiveDoubling : HalvingDoubling {
  static constexpr const char* name = "recursive_doubling";

  static constexpr int parts(int /*size*/) { return 1; }
  static constexpr ScheduleEntry at(const Position& me, int /*root*/, int index) {
    return at_with_parts(me, index, 1);
  }
  static constexpr Cost cost(const CostInput& in) { return cost_with_parts(in, 1); }
};

}  // namespace ccl::inline v1::detail
