#pragma once

#include <utility>

namespace ccl::inline v1::detail {

/// A queue of objects that are linked through their member `next`. It neither owns nor allocates.
template <class Node>
class IntrusiveQueue {
 public:
  struct Iterator {
    Node* node;

    Node& operator*() const { return *node; }
    void operator++() { node = node->next; }
    bool operator==(const Iterator&) const = default;
  };

  [[nodiscard]] bool empty() const { return first_ == nullptr; }
  [[nodiscard]] Node& front() const { return *first_; }
  [[nodiscard]] Node& back() const { return *last_; }
  [[nodiscard]] Iterator begin() const { return {first_}; }
  [[nodiscard]] Iterator end() const { return {nullptr}; }

  void push(Node& node) {
    node.next = nullptr;
    (empty() ? first_ : last_->next) = &node;
    last_ = &node;
  }

  Node& pop() { return *std::exchange(first_, first_->next); }

  /// Moves all of `other` to the end.
  void append(IntrusiveQueue& other) {
    if (other.empty()) return;
    (empty() ? first_ : last_->next) = std::exchange(other.first_, nullptr);
    last_ = other.last_;
  }

  /// Removes the first node that passes `test` and returns it, or returns null.
  template <class Test>
  Node* take_if(Test test) {
    Node* previous = nullptr;
    for (Node* node = first_; node != nullptr; previous = std::exchange(node, node->next)) {
      if (!test(*node)) continue;
      (previous == nullptr ? first_ : previous->next) = node->next;
      if (node == last_) last_ = previous;
      return node;
    }
    return nullptr;
  }

 private:
  Node* first_ = nullptr;
  Node* last_ = nullptr;
};

/// An `IntrusiveQueue` that owns its nodes, which are made with `new`.
template <class Node>
class OwningQueue : public IntrusiveQueue<Node> {
 public:
  OwningQueue() = default;
  OwningQueue(const OwningQueue&) = delete;
  OwningQueue& operator=(const OwningQueue&) = delete;
  ~OwningQueue() { clear(); }

  void clear() {
    while (!this->empty()) delete &this->pop();
  }
};

}  // namespace ccl::inline v1::detail
