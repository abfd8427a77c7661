#pragma once

#include <concepts>
#include <utility>

#include "detail/comm/group_launch.hpp"
#include "request.hpp"

namespace ccl::inline v1 {
namespace detail {

/// Collects this thread's calls while it lives. They are dropped unless it is closed.
class GroupScope {
 public:
  GroupScope() : outer_{std::exchange(open_group, &calls_)} {}
  GroupScope(const GroupScope&) = delete;
  GroupScope& operator=(const GroupScope&) = delete;
  ~GroupScope() { open_group = outer_; }

  /// Hands the calls to the enclosing group, or else starts them.
  Request close(bool wait) {
    open_group = outer_;
    if (outer_ != nullptr) {
      outer_->splice(outer_->end(), calls_);
      return {};
    }
    if (const MaybeError error = GroupLaunch::run(calls_, wait)) {
      raise(*error);
      return {};
    }
    return calls_.empty() ? Request{} : Request{std::move(calls_)};
  }

 private:
  DeferredCalls calls_;
  DeferredCalls* outer_;
};

inline Error async_in_group() {
  return invalid_argument(
      "ccl::async cannot be used inside a group; give it to the outermost group");
}

}  // namespace detail

/// Starts every operation that `fn` issues together, on any number of communicators. Returns when
/// the host ones are done and the device ones are enqueued. If `fn` throws, none is started.
template <std::invocable Body>
void group(Body&& fn) {
  detail::GroupScope scope;
  std::forward<Body>(fn)();
  scope.close(true).wait();
}

template <std::invocable Body>
[[nodiscard]] Request group(Body&& fn, Async /*how*/,
                            std::source_location where = std::source_location::current()) {
  if (detail::open_group != nullptr) {
    detail::raise(detail::located(detail::async_in_group(), where));
    return {};
  }
  detail::GroupScope scope;
  std::forward<Body>(fn)();
  return scope.close(false);
}

}  // namespace ccl::inline v1
