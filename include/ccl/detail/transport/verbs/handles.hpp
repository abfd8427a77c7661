#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <memory>
#include <string_view>

#include "../../../result.hpp"
#include "../../util/resource_limits.hpp"
#include "../../util/text.hpp"

namespace ccl::inline v1::detail {

/// Releases a libibverbs object with the function `Destroy`.
template <auto Destroy>
struct VerbsDeleter {
  template <class T>
  void operator()(T* handle) const noexcept {
    (void)Destroy(handle);
  }
};

using DeviceList = std::unique_ptr<ibv_device*, VerbsDeleter<&ibv_free_device_list>>;
using DeviceContext = std::unique_ptr<ibv_context, VerbsDeleter<&ibv_close_device>>;
using ProtectionDomain = std::unique_ptr<ibv_pd, VerbsDeleter<&ibv_dealloc_pd>>;
using MemoryRegion = std::unique_ptr<ibv_mr, VerbsDeleter<&ibv_dereg_mr>>;
using CompletionChannel =
    std::unique_ptr<ibv_comp_channel, VerbsDeleter<&ibv_destroy_comp_channel>>;
using CompletionQueue = std::unique_ptr<ibv_cq, VerbsDeleter<&ibv_destroy_cq>>;
using OwnedQueuePair = std::unique_ptr<ibv_qp, VerbsDeleter<&ibv_destroy_qp>>;

/// Queues and registered memory count as locked memory, so this names that limit if it may be the
/// cause.
[[gnu::cold]] inline Error verbs_error(int cause, std::string_view what) {
  Error error = system_error(cause, "cannot {}", what);
  const rlim_t limit = resource_limit(RLIMIT_MEMLOCK);
  if ((cause != ENOMEM && cause != EPERM) || limit == RLIM_INFINITY) return error;
  return {Errc::system,
          text("{}; `ulimit -l` is {} KiB, and RDMA needs it raised", error.what(), limit >> 10)};
}

}  // namespace ccl::inline v1::detail
