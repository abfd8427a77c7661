#pragma once

namespace ccl::inline v1::detail {

/// One of two trees over the positions 0 to size - 1. At most one position has children in both,
/// so with half the data in each tree every rank sends about as much as in a ring.
class BinaryTree {
 public:
  constexpr BinaryTree(int size, bool second) : size_{size}, second_{second} {}

  [[nodiscard]] constexpr int parent(int position) const {
    const int node = to_node(position);
    if (node == 0) return -1;
    const int span = node & -node;
    const bool is_left_child = (node & 2 * span) == 0 && node + span < size_;
    return to_position(is_left_child ? node + span : node - span);
  }

  [[nodiscard]] constexpr int left_child(int position) const {
    const int node = to_node(position);
    const int half = (node & -node) / 2;
    return half > 0 ? to_position(node - half) : -1;
  }

  [[nodiscard]] constexpr int right_child(int position) const {
    const int node = to_node(position);
    int half = node == 0 ? 1 << 30 : (node & -node) / 2;
    while (half >= size_ - node) half /= 2;
    return half > 0 ? to_position(node + half) : -1;
  }

  [[nodiscard]] constexpr int depth(int position) const {
    int levels = 0;
    for (int above = parent(position); above >= 0; above = parent(above)) ++levels;
    return levels;
  }

  /// Returns the greatest depth in a tree of that size.
  static constexpr int height(int size) {
    int levels = 0;
    while ((size - 1) >> levels != 0) ++levels;
    return levels;
  }

  [[nodiscard]] constexpr int top() const { return to_position(0); }

 private:
  // Nodes are numbered in order, so a node's lowest set bit is its height and the odd ones are
  // leaves. The second tree renumbers positions so that their parity flips.
  [[nodiscard]] constexpr int to_node(int position) const { return renumber(position, size_ - 1); }
  [[nodiscard]] constexpr int to_position(int node) const { return renumber(node, 1); }
  [[nodiscard]] constexpr int renumber(int number, int shift) const {
    if (!second_) return number;
    return size_ % 2 == 0 ? size_ - 1 - number : (number + shift) % size_;
  }

  int size_;
  bool second_;
};

}  // namespace ccl::inline v1::detail
