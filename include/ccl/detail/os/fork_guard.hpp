#pragma once

#include "fork_watch.hpp"

namespace ccl::inline v1::detail {

/// Tells an object from its copy in a forked child. The copy has lost its threads and sockets, and
/// shares its epoll sets with the original, so its destructor must leave them all as they are.
class ForkGuard {
 public:
  [[nodiscard]] bool original() const noexcept { return watch_->generation() == generation_; }

 private:
  const ForkWatch* watch_ = &ForkWatch::get();
  unsigned generation_ = watch_->generation();
};

}  // namespace ccl::inline v1::detail
