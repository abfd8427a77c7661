#pragma once

#include <vector>

// The standard algorithms instantiate about a dozen functions for each use, in every user's build.
namespace ccl::inline v1::detail {

/// Returns the first element that passes `test`, or null.
template <class List, class Test>
auto find_in(List& list, Test test) -> decltype(&*list.begin()) {
  for (auto& element : list) {
    if (test(element)) return &element;
  }
  return nullptr;
}

/// Erases the elements of a std::list that pass `test`.
template <class List, class Test>
void erase_where(List& list, Test test) {
  for (auto at = list.begin(); at != list.end();) test(*at) ? at = list.erase(at) : ++at;
}

/// Returns the ranks below `size` that pass `test`, in order.
template <class Test>
std::vector<int> ranks_where(int size, Test test) {
  std::vector<int> ranks;
  for (int rank = 0; rank < size; ++rank) {
    if (test(rank)) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace ccl::inline v1::detail
