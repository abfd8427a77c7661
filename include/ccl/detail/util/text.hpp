#pragma once

#include <iterator>
#include <string>
#include <system_error>

// A build without logging links no library, so it compiles the part of fmt that it uses.
#if defined(CCL_NO_LOG) && !defined(FMT_VERSION) && !defined(FMT_HEADER_ONLY)
#define FMT_HEADER_ONLY 1
#endif

// From fmt 11 on, core.h includes the large format.h, which nvcc cannot always compile.
#if __has_include(<fmt/base.h>)
#include <fmt/base.h>
#else
// fmt 9 turns constexpr off under nvcc, yet needs it in C++20. The macro is fmt's own: core.h
// defines it in any case.
#if defined(__NVCC__) && !defined(FMT_USE_CONSTEXPR)
#define FMT_USE_CONSTEXPR 1
#endif
#include <fmt/core.h>
#endif

#include "../../error.hpp"
#include "resource_limits.hpp"

// Messages are formatted by fmt. Each function here is a thin template over one that is compiled
// once, which keeps the code of several hundred messages small.
namespace ccl::inline v1::detail {

/// A format string that is checked against `Args` at compile time.
template <class... Args>
using Format = fmt::format_string<const Args&...>;

fmt::string_view view_of(const auto& format) {
#if FMT_VERSION >= 110000
  return format.get();
#else
  return format;
#endif
}

[[gnu::noinline]] inline std::string vtext(fmt::string_view format, fmt::format_args args) {
#if FMT_VERSION >= 110000
  std::string out;
  fmt::vformat_to(std::back_inserter(out), format, args);
  return out;
#else
  // Not vformat_to, whose name clang 18 and later mangle otherwise than the GCC that built fmt.
  return fmt::vformat(format, args);
#endif
}

/// Like `fmt::format`, which only the large header declares.
template <class... Args>
std::string text(Format<Args...> format, const Args&... args) {
  return vtext(view_of(format), fmt::make_format_args(args...));
}

[[gnu::cold, gnu::noinline]] inline Error verror(Errc code, int errno_value,
                                                 fmt::string_view format, fmt::format_args args) {
  std::string message = vtext(format, args);
  if (code == Errc::system) {
    message += ": " + std::generic_category().message(errno_value) + limits_behind(errno_value);
  }
  return {code, message};
}

template <class... Args>
Error invalid_argument(Format<Args...> format, const Args&... args) {
  return verror(Errc::invalid_argument, 0, view_of(format), fmt::make_format_args(args...));
}

/// The message is followed by what `errno_value` means.
template <class... Args>
Error system_error(int errno_value, Format<Args...> format, const Args&... args) {
  return verror(Errc::system, errno_value, view_of(format), fmt::make_format_args(args...));
}

}  // namespace ccl::inline v1::detail
