#pragma once

#include "binary_tree.hpp"
#include "program.hpp"

namespace ccl::inline v1::detail {

/// Contributions climb to the top of the lane's tree, and the result comes back down.
CCL_HOST_DEVICE constexpr Program tree_all_reduce(const Place& place, int index) {
  const Peers children = Peers::of(place.first_child, place.second_child);
  const Peers parent = Peers::of(place.parent);
  if (place.parent < 0) {
    return {1, {.from = children, .to = children, .load = true, .store = true, .finish = true}};
  }
  if (index == 0) return {2, {.from = children, .to = parent, .load = true}};
  // A slice moves one level a round, up and then down.
  return {2, {.from = parent, .to = children, .store = true, .lag = 2 * place.depth}};
}

/// A tree over the ranks in their own order, turned so that `root` is on top.
class RootedTree {
 public:
  CCL_HOST_DEVICE constexpr RootedTree(int size, int root)
      : tree_{size, false}, size_{size}, root_{root} {}

  [[nodiscard]] CCL_HOST_DEVICE constexpr Peers parent(int rank) const {
    return Peers::of(rank_at(tree_.parent(position_of(rank))));
  }

  [[nodiscard]] CCL_HOST_DEVICE constexpr Peers children(int rank) const {
    const int position = position_of(rank);
    return Peers::of(rank_at(tree_.right_child(position)), rank_at(tree_.left_child(position)));
  }

 private:
  [[nodiscard]] CCL_HOST_DEVICE constexpr int position_of(int rank) const {
    return rank < root_ ? rank - root_ + size_ : rank - root_;
  }
  [[nodiscard]] CCL_HOST_DEVICE constexpr int rank_at(int position) const {
    if (position < 0) return -1;
    return position + root_ < size_ ? position + root_ : position + root_ - size_;
  }

  BinaryTree tree_;
  int size_;
  int root_;
};

CCL_HOST_DEVICE constexpr Program tree_broadcast(const Place& place, int root, int index) {
  const RootedTree tree{place.size, root};
  const bool is_root = place.rank == root;
  const Step step{.from = tree.parent(place.rank),
                  .to = tree.children(place.rank),
                  .load = is_root,
                  .store = true};
  return greeted(place, index, {1, step}, is_root, place.next == root);
}

CCL_HOST_DEVICE constexpr Program tree_reduce(const Place& place, int root, int index) {
  const RootedTree tree{place.size, root};
  const bool is_root = place.rank == root;
  const Step step{.from = tree.children(place.rank),
                  .to = tree.parent(place.rank),
                  .load = true,
                  .store = is_root,
                  .finish = is_root};
  return greeted(place, index, {1, step}, step.from.count() == 0,
                 tree.children(place.next).count() == 0);
}

}  // namespace ccl::inline v1::detail
