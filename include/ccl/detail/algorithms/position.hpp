#pragma once

#include "step.hpp"

namespace ccl::inline v1::detail {

/// A rank's neighbours in one channel of a plan; -1 where there is none.
struct Position {
  int rank = 0;
  int size = 1;

  /// All ranks, in the ring's order.
  const int* ring = nullptr;
  int ring_position = 0;
  int previous = -1;
  int next = -1;

  int parent = -1;
  Peers children{};
  int depth = 0;
  /// The rank that has no parent.
  int top = 0;
  bool next_is_leaf = false;
};

}  // namespace ccl::inline v1::detail
