#pragma once

#include "../../result.hpp"
#include "../util/text.hpp"

namespace ccl::inline v1::detail {

inline MaybeError check_size(int size) {
  if (size >= 1) return {};
  return invalid_argument("the size is {}; it must be at least 1", size);
}

inline MaybeError check_rank(int rank, int size) {
  if (rank >= 0 && rank < size) return {};
  return invalid_argument("the rank is {}; it must be from 0 to {}", rank, size - 1);
}

}  // namespace ccl::inline v1::detail
