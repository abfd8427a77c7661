#pragma once

#include <sys/resource.h>

#include <cerrno>
#include <string>

namespace ccl::inline v1::detail {

/// The soft limit, such as RLIMIT_FSIZE, or RLIM_INFINITY.
inline rlim_t resource_limit(int resource) {
  rlimit limit{};
  return ::getrlimit(resource, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

/// The limits that can cause an errno value, as in " (ulimit -n is 64)". Empty if none is set.
[[gnu::cold, gnu::noinline]] inline std::string limits_behind(int errno_value) {
  std::string note;
  const auto add = [&note](int resource, const char* flag, bool in_bytes) {
    const rlim_t limit = resource_limit(resource);
    if (limit == RLIM_INFINITY) return;
    note.append(note.empty() ? " (ulimit " : ", ulimit ").append(flag).append(" is ");
    note.append(std::to_string(in_bytes ? limit / 1024 : limit)).append(in_bytes ? " KiB" : "");
  };
  if (errno_value == EMFILE) add(RLIMIT_NOFILE, "-n", false);
  if (errno_value == EFBIG) add(RLIMIT_FSIZE, "-f", true);
  // A thread whose stack cannot be mapped fails with EAGAIN.
  if (errno_value == ENOMEM || errno_value == EAGAIN) {
    add(RLIMIT_AS, "-v", true);
    add(RLIMIT_DATA, "-d", true);
  }
  if (errno_value == EAGAIN) add(RLIMIT_NPROC, "-u", false);
  return note.empty() ? note : note + ")";
}

}  // namespace ccl::inline v1::detail
