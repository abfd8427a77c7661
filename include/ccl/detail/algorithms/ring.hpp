#pragma once

#include "program.hpp"

namespace ccl::inline v1::detail {

/// Step `index` of two turns round the ring. In the first each part collects contributions and
/// ends at its owner; in the second the owners' parts are passed on.
CCL_HOST_DEVICE constexpr Step ring_step(const Position& place, int index, int first, int last) {
  const int owner = place.size - 1;
  int position = place.ring_position - 1 - index;
  while (position < 0) position += place.size;
  return {.from = Peers::of(index > first ? place.previous : -1),
          .to = Peers::of(index < last ? place.next : -1),
          .part = place.ring[position],
          .load = index <= owner,
          .store = index >= owner,
          .finish = index == owner};
}

CCL_HOST_DEVICE constexpr Program ring_all_reduce(const Position& place, int index) {
  return {2 * place.size - 1, ring_step(place, index, 0, 2 * place.size - 2)};
}

CCL_HOST_DEVICE constexpr Program ring_reduce_scatter(const Position& place, int index) {
  return {place.size, ring_step(place, index, 0, place.size - 1)};
}

CCL_HOST_DEVICE constexpr Program ring_all_gather(const Position& place, int index) {
  const int first = place.size - 1;
  Step step = ring_step(place, first + index, first, 2 * first);
  step.finish = false;
  return {place.size, step};
}

/// The ring, cut open before the root.
CCL_HOST_DEVICE constexpr Program ring_broadcast(const Position& place, int root, int index) {
  const bool is_root = place.rank == root;
  const Step step{.from = Peers::of(is_root ? -1 : place.previous),
                  .to = Peers::of(place.next == root ? -1 : place.next),
                  .load = is_root,
                  .store = true};
  return greeted(place, index, {1, step}, is_root, place.next == root);
}

/// The ring, cut open after the root.
CCL_HOST_DEVICE constexpr Program ring_reduce(const Position& place, int root, int index) {
  const bool is_root = place.rank == root;
  const Step step{.from = Peers::of(place.previous == root ? -1 : place.previous),
                  .to = Peers::of(is_root ? -1 : place.next),
                  .load = true,
                  .store = is_root,
                  .finish = is_root};
  return greeted(place, index, {1, step}, place.previous == root, is_root);
}

}  // namespace ccl::inline v1::detail
