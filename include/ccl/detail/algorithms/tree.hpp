#pragma once

#include "program.hpp"

namespace ccl::inline v1::detail {

/// Contributions climb to the top of the channel's tree, and the result comes back down.
CCL_HOST_DEVICE constexpr Program tree_all_reduce(const Position& place, int index) {
  const Peers& children = place.children;
  const Peers parent = Peers::of(place.parent);
  if (place.parent < 0) {
    return {1, {.from = children, .to = children, .load = true, .store = true, .finish = true}};
  }
  if (index == 0) return {2, {.from = children, .to = parent, .load = true}};
  // A slice moves one level a round, up and then down.
  return {2, {.from = parent, .to = children, .store = true, .lag = 2 * place.depth}};
}

/// The root hands its data to the top of the tree, from where it comes down to all.
CCL_HOST_DEVICE constexpr Program tree_broadcast(const Position& place, int root, int index) {
  const bool is_top = place.parent < 0;
  const bool starts = is_top && place.rank == root;
  Program inner{1,
                {.from = Peers::of(starts ? -1 : (is_top ? root : place.parent)),
                 .to = place.children,
                 .load = starts,
                 .store = true}};
  if (place.rank == root && !is_top) {
    inner.steps = 2;
    inner.step.lag = place.depth + 1;
    if (index == 1) inner.step = {.to = Peers::of(place.top), .load = true};
  }
  return greeted(place, index, inner, starts, place.next == root && root == place.top);
}

/// Contributions climb to the top of the tree, which hands the result to the root.
CCL_HOST_DEVICE constexpr Program tree_reduce(const Position& place, int root, int index) {
  const bool is_top = place.parent < 0;
  const bool is_root = place.rank == root;
  Program inner{1,
                {.from = place.children,
                 .to = Peers::of(is_top ? (is_root ? -1 : root) : place.parent),
                 .load = true,
                 .store = is_top && is_root,
                 .finish = is_top}};
  if (is_root && !is_top) {
    inner.steps = 2;
    if (index > 1)
      inner.step = {.from = Peers::of(place.top), .store = true, .lag = place.depth + 1};
  }
  return greeted(place, index, inner, place.children.count() == 0 && !is_root,
                 place.next_is_leaf && place.next != root);
}

}  // namespace ccl::inline v1::detail
