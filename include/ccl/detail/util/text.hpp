#pragma once

#include <sys/resource.h>

#include <cerrno>
#include <system_error>

#include "../../error.hpp"
#include "format.hpp"

// Messages are formatted by fmt. Each function here is a thin template over one that is compiled
// once, which keeps the code of several hundred messages small.
namespace ccl::inline v1::detail {

/// Like `fmt::format`, which only the large header declares.
template <class... Args>
std::string text(Format<Args...> format, const Args&... args) {
  return vtext(view_of(format), detail::make_format_args(args...));
}

/// Returns the soft limit, such as RLIMIT_FSIZE, or RLIM_INFINITY.
inline rlim_t resource_limit(int resource) {
  rlimit limit{};
  return ::getrlimit(resource, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

/// Returns the limits that can cause an errno value, as in " (ulimit -n is 64)", if any is set.
[[gnu::cold, gnu::noinline]] inline std::string limits_behind(int errno_value) {
  std::string note;
  const auto add = [&note](int resource, char flag, bool in_bytes) {
    const rlim_t limit = resource_limit(resource);
    if (limit == RLIM_INFINITY) return;
    note += text("{}ulimit -{} is {}{}", note.empty() ? " (" : ", ", flag,
                 in_bytes ? limit / 1024 : limit, in_bytes ? " KiB" : "");
  };
  if (errno_value == EMFILE) add(RLIMIT_NOFILE, 'n', false);
  if (errno_value == EFBIG) add(RLIMIT_FSIZE, 'f', true);
  // A thread whose stack cannot be mapped fails with EAGAIN.
  if (errno_value == ENOMEM || errno_value == EAGAIN) {
    add(RLIMIT_AS, 'v', true);
    add(RLIMIT_DATA, 'd', true);
  }
  if (errno_value == EAGAIN) add(RLIMIT_NPROC, 'u', false);
  return note.empty() ? note : note + ')';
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
