#pragma once

#include <sys/resource.h>

namespace ccl::inline v1::detail {

/// Returns the soft limit, such as RLIMIT_FSIZE, or RLIM_INFINITY.
inline rlim_t resource_limit(int resource) {
  rlimit limit{};
  return ::getrlimit(resource, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

}  // namespace ccl::inline v1::detail
