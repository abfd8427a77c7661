#pragma once

namespace ccl::inline v1::detail {

/// A rank's neighbours in one lane of a plan; -1 where there is none.
struct Place {
  int rank = 0;
  int size = 1;

  /// All ranks, in the ring's order.
  const int* ring = nullptr;
  int ring_position = 0;
  int previous = -1;
  int next = -1;

  int parent = -1;
  int first_child = -1;
  int second_child = -1;
  int depth = 0;
};

}  // namespace ccl::inline v1::detail
