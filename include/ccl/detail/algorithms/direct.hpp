#pragma once

#include "program.hpp"

// Schedules in which data goes straight to where it is needed. Each element is folded once, in
// rank order.
namespace ccl::inline v1::detail {

CCL_HOST_DEVICE constexpr Peers others(const Position& place) {
  return Peers::all_but(place.rank, place.size);
}

CCL_HOST_DEVICE constexpr Step reduce_everyone(const Position& place, int part, Peers to, int lag) {
  return {.from = others(place),
          .to = to,
          .part = part,
          .load = true,
          .store = true,
          .finish = true,
          .lag = lag};
}

CCL_HOST_DEVICE constexpr Step copy_own_part(const Position& place, Peers to = {}) {
  return {.to = to, .part = place.rank, .load = true, .store = true};
}

CCL_HOST_DEVICE constexpr Step scatter_to(Peers to) {
  return {.action = Action::scatter, .to = to};
}

CCL_HOST_DEVICE constexpr Step gather_from(Peers from, int lag) {
  return {.action = Action::gather, .from = from, .lag = lag};
}

/// Every rank sends its input to every other, and each folds all of it: one hop.
CCL_HOST_DEVICE constexpr Program one_shot_all_reduce(const Position& place, int index) {
  if (index == 0) return {2, {.to = others(place), .load = true}};
  return {2, reduce_everyone(place, 0, {}, 1)};
}

/// Each rank folds one part and hands the result to all: two hops, and the least traffic.
CCL_HOST_DEVICE constexpr Program two_shot_all_reduce(const Position& place, int index) {
  if (index == 0) return {3, scatter_to(others(place))};
  if (index == 1) return {3, reduce_everyone(place, place.rank, others(place), 1)};
  return {3, gather_from(others(place), 2)};
}

CCL_HOST_DEVICE constexpr Program direct_reduce_scatter(const Position& place, int index) {
  return {2, index == 0 ? scatter_to(others(place)) : reduce_everyone(place, place.rank, {}, 1)};
}

CCL_HOST_DEVICE constexpr Program direct_all_gather(const Position& place, int index) {
  return {2, index == 0 ? copy_own_part(place, others(place)) : gather_from(others(place), 1)};
}

CCL_HOST_DEVICE constexpr Program direct_all_to_all(const Position& place, int index) {
  if (index == 0) return {3, scatter_to(others(place))};
  return {3, index == 1 ? copy_own_part(place) : gather_from(others(place), 1)};
}

CCL_HOST_DEVICE constexpr Program send_to(int peer, int part = 0) {
  return {1, {.to = Peers::of(peer), .part = part, .load = true}};
}

CCL_HOST_DEVICE constexpr Program receive_from(int peer, int part = 0) {
  return {1, {.from = Peers::of(peer), .part = part, .store = true}};
}

CCL_HOST_DEVICE constexpr Program direct_broadcast(const Position& place, int root, int index) {
  const Program at_root{1, {.to = others(place), .load = true, .store = true}};
  const bool is_root = place.rank == root;
  return greeted(place, index, is_root ? at_root : receive_from(root), is_root, place.next == root);
}

/// The root deals out parts, and each rank hands its part to all, so all share the copying.
CCL_HOST_DEVICE constexpr Program two_shot_broadcast(const Position& place, int root, int index) {
  const bool is_root = place.rank == root;
  if (index == 0) return {3, scatter_to(is_root ? others(place) : Peers{})};
  if (index == 2) return {3, gather_from(others(place), 2)};
  return {3,
          {.from = Peers::of(is_root ? -1 : root),
           .to = others(place),
           .part = place.rank,
           .load = is_root,
           .store = true,
           .lag = 1}};
}

CCL_HOST_DEVICE constexpr Program direct_reduce(const Position& place, int root, int index) {
  const Program at_root{1, reduce_everyone(place, 0, {}, 0)};
  const bool is_root = place.rank == root;
  return greeted(place, index, is_root ? at_root : send_to(root), !is_root, place.next != root);
}

CCL_HOST_DEVICE constexpr Program direct_scatter(const Position& place, int root, int index) {
  const Program at_root{2, index == 1 ? scatter_to(others(place)) : copy_own_part(place)};
  const bool is_root = place.rank == root;
  return greeted(place, index, is_root ? at_root : receive_from(root, place.rank), is_root,
                 place.next == root);
}

CCL_HOST_DEVICE constexpr Program direct_gather(const Position& place, int root, int index) {
  const Program at_root{2, index == 1 ? gather_from(others(place), 0) : copy_own_part(place)};
  const bool is_root = place.rank == root;
  return greeted(place, index, is_root ? at_root : send_to(root, place.rank), !is_root,
                 place.next != root);
}

}  // namespace ccl::inline v1::detail
