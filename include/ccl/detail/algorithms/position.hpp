#pragma once

#include "step.hpp"

namespace ccl::inline v1::detail {

/// A rank's position in the ring and the tree of one channel. A missing neighbour is -1.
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
  /// The tree's top is the rank that has no parent.
  int top = 0;
  bool next_is_leaf = false;
};

}  // namespace ccl::inline v1::detail
