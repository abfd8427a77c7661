#pragma once

#include <string>
#include <system_error>

#include "../../error.hpp"
#include "format.hpp"
#include "resource_limits.hpp"

// Messages are formatted by fmt. Each function here is a thin template over one that is compiled
// once, which keeps the code of several hundred messages small.
namespace ccl::inline v1::detail {

/// Like `fmt::format`, which only the large header declares.
template <class... Args>
std::string text(Format<Args...> format, const Args&... args) {
  return vtext(view_of(format), detail::make_format_args(args...));
}

[[gnu::cold, gnu::noinline]] inline Error verror(Errc code, int errno_value, FormatView format,
                                                 FormatArgs args) {
  std::string message = vtext(format, args);
  if (code == Errc::system) {
    message += ": " + std::generic_category().message(errno_value) + limits_behind(errno_value);
  }
  return {code, message};
}

template <class... Args>
Error invalid_argument(Format<Args...> format, const Args&... args) {
  return verror(Errc::invalid_argument, 0, view_of(format), detail::make_format_args(args...));
}

/// The message is followed by what `errno_value` means.
template <class... Args>
Error system_error(int errno_value, Format<Args...> format, const Args&... args) {
  return verror(Errc::system, errno_value, view_of(format), detail::make_format_args(args...));
}

}  // namespace ccl::inline v1::detail
