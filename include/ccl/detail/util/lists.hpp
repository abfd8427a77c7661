#pragma once

#include <cstddef>

namespace ccl::inline v1::detail {

/// Indexes a container with an int. Ranks and devices are numbered with ints, since -1 means none.
template <class List>
auto& item(List& list, int index) {
  return list[static_cast<std::size_t>(index)];
}

template <class List>
int count_of(const List& list) {
  return static_cast<int>(list.size());
}

/// Returns -1 if the value is not in the list.
template <class List, class Value>
int index_of(const List& list, const Value& value) {
  for (int index = 0; index < count_of(list); ++index) {
    if (item(list, index) == value) return index;
  }
  return -1;
}

}  // namespace ccl::inline v1::detail
