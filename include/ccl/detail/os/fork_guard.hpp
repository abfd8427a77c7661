#pragma once

#include <unistd.h>

namespace ccl::inline v1::detail {

/// Tells an object from its copy in a forked child. The copy shares sockets and epoll sets with
/// the original, so its destructor must leave them as they are.
class ForkGuard {
 public:
  [[nodiscard]] bool original() const noexcept { return ::getpid() == process_; }

 private:
  pid_t process_ = ::getpid();
};

}  // namespace ccl::inline v1::detail
