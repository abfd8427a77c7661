#pragma once

#include "config.hpp"
#include "detail/util/linkage.hpp"

namespace ccl::inline v1 {

/// Returns this process's number among its job's ranks on this host, which is usually the GPU to
/// use. It is 0 without a launcher. docs/launching.md says where the number comes from.
int local_rank(const Config& config = {});

}  // namespace ccl::inline v1

#if defined(CCL_INCLUDE_IMPL)
#include "impl/local_rank.hpp"
#endif
