#pragma once

namespace ccl::inline v1 {

/// The order in which a reproducible reduction folds the ranks' elements.
enum class Order {
  /// From the left, ((0 1) 2) 3. Narrow floats are rounded once, at the end.
  rank,
  /// A fixed tree, (0 1) (2 3): the ranks are split at the largest power of two below their number,
  /// each side is folded likewise, and the two results are folded. Every fold's result is rounded
  /// to the output's type.
  pairwise,
};

}  // namespace ccl::inline v1
