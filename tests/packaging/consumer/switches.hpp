#pragma once

#include <ccl/version.hpp>
#include <cstdio>

/// Prints the version, and the features that the including file was compiled with.
static void print_switches() {
  std::printf("%.*s", static_cast<int>(ccl::version.size()), ccl::version.data());
#if !defined(CCL_NO_ENV)
  std::printf(" environment");
#endif
#if !defined(CCL_NO_LOG)
  std::printf(" logging");
#endif
#if defined(__cpp_exceptions)
  std::printf(" exceptions");
#endif
#if defined(__cpp_rtti)
  std::printf(" rtti");
#endif
  std::printf("\n");
}
