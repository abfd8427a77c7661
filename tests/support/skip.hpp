#pragma once

#include <string_view>

namespace ccl::testing {

/// Prints why the running case cannot run here and counts it. Defined in main.cpp.
void report_skip(std::string_view reason);

}  // namespace ccl::testing

/// Leaves a test case that this machine cannot run. Use it in the case's own body, since it
/// returns. Catch2 2.13 has no skip of its own.
#define CCL_SKIP(reason) return ::ccl::testing::report_skip(reason)
