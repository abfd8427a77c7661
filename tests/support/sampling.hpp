#pragma once

#include <cstdlib>

namespace ccl::testing {

/// Returns whether to run the next of a case's many combinations. With DEV_QUICK, ThreadSanitizer
/// takes a third of them, since they differ little in what their threads share. The other builds
/// take all.
inline bool is_sampled() {
#if defined(CCL_TEST_THREAD_SANITIZED)
  // The sum of two digits lets every value of the innermost generator have its turn.
  static int next = 0;
  const int turn = next++;
  return std::getenv("DEV_QUICK") == nullptr || (turn + turn / 3) % 3 == 0;
#else
  return true;
#endif
}

}  // namespace ccl::testing
