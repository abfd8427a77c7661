#pragma once

#include "../detail/comm/group_launch.hpp"
#include "../group.hpp"

namespace ccl::inline v1 {

CCL_IMPL void Request::wait() {
  if (calls_) detail::RequestAccess::wait(*this, detail::Clock::time_point::max());
}

CCL_IMPL bool Request::wait_for(std::chrono::nanoseconds limit) {
  if (!calls_ || limit.count() <= 0) return test();
  constexpr std::chrono::nanoseconds max_limit = std::chrono::years{100};
  return detail::RequestAccess::wait(*this, detail::Clock::now() + std::min(limit, max_limit));
}

CCL_IMPL bool Request::test() { return !calls_ || detail::RequestAccess::test(*this); }

CCL_IMPL bool Request::cancel() {
  if (calls_) detail::RequestAccess::cancel(*this);
  return all_withdrawn_;
}

CCL_IMPL void Request::on_done(const detail::Function<void(const MaybeError&)>& callback) {
  calls_ ? detail::RequestAccess::on_done(*calls_, callback) : callback({});
}

namespace detail {

/// Collects the calls that `body` makes on this thread.
inline void collect_calls(const Function<void()>& body, DeferredCalls& calls) {
  const ScopeExit restore{[outer = std::exchange(open_group, &calls)] { open_group = outer; }};
  body();
}

CCL_IMPL void run_group(const Function<void()>& body) {
  DeferredCalls calls;
  collect_calls(body, calls);
  if (open_group != nullptr) return open_group->append(calls);
  if (const MaybeError error = GroupLaunch::run(calls, true)) return raise(*error);
  if (!calls.empty()) RequestAccess::adopt(calls).wait();
}

CCL_IMPL Request start_group(const Function<void()>& body, const std::source_location& where) {
  if (open_group != nullptr) {
    raise(located(async_in_group(), where));
    return {};
  }
  DeferredCalls calls;
  collect_calls(body, calls);
  if (const MaybeError error = GroupLaunch::run(calls, false)) {
    raise(*error);
    return {};
  }
  return calls.empty() ? Request{} : RequestAccess::adopt(calls);
}

}  // namespace detail
}  // namespace ccl::inline v1
