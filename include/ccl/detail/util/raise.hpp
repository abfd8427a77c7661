#pragma once

#include <cstdio>
#include <cstdlib>

#include "../../error.hpp"

namespace ccl::inline v1::detail {

/// Every error reaches the user through this function. Without exceptions it may return.
[[gnu::cold, gnu::noinline]] inline void raise(const Error& error) {
#if defined(__cpp_exceptions)
  throw error;
#else
  if (const ErrorHandler handler = error_handler.load()) return handler(error);
  (void)std::fprintf(stderr, "ccl: %s: %s\n", to_string(error.code()).data(), error.what());
  std::abort();
#endif
}

}  // namespace ccl::inline v1::detail
