#pragma once

#include "../detail/comm/request_state.hpp"
#include "../group.hpp"

namespace ccl::inline v1 {

CCL_IMPL void Request::wait() {
  if (state_) state_->wait();
}
CCL_IMPL bool Request::test() { return !state_ || state_->test(); }
CCL_IMPL bool Request::cancel() { return !state_ || state_->cancel(); }

namespace detail {

/// Returns the calls that `body` makes on this thread. They are dropped if it throws.
inline DeferredCalls collect_calls(const Function<void()>& body) {
  DeferredCalls calls;
  const ScopeExit restore{[outer = std::exchange(open_group, &calls)] { open_group = outer; }};
  body();
  return calls;
}

CCL_IMPL void run_group(const Function<void()>& body) {
  DeferredCalls calls = collect_calls(body);
  if (open_group != nullptr) return open_group->splice(open_group->end(), calls);
  if (const MaybeError error = GroupLaunch::run(calls, true)) return raise(*error);
  if (!calls.empty()) RequestState{std::move(calls)}.wait();
}

CCL_IMPL Request start_group(const Function<void()>& body, const std::source_location& where) {
  if (open_group != nullptr) {
    raise(located(invalid_argument(
                      "ccl::async cannot be used inside a group; give it to the outermost group"),
                  where));
    return {};
  }
  DeferredCalls calls = collect_calls(body);
  if (const MaybeError error = GroupLaunch::run(calls, false)) {
    raise(*error);
    return {};
  }
  return calls.empty() ? Request{} : Request{std::make_shared<RequestState>(std::move(calls))};
}

}  // namespace detail
}  // namespace ccl::inline v1
