#pragma once

#include <algorithm>
#include <utility>

#include "detail/base/nodiscard.hpp"
#include "detail/base/raise.hpp"
#include "detail/core/deferred.hpp"

namespace ccl::inline v1 {

namespace detail {
class GroupScope;
}  // namespace detail

struct Async {
  explicit Async() = default;
};

/// As a call's last argument: return a Request at once, and go on in the background.
inline constexpr Async async{};

/// Host calls in progress. A default-made one is complete.
class CCL_NODISCARD_CLASS Request {
 public:
  Request() = default;

  Request(Request&& other) noexcept { calls_.swap(other.calls_); }
  Request& operator=(Request&& other) noexcept {
    Request taken{std::move(other)};
    calls_.swap(taken.calls_);
    return *this;
  }

  /// Waits, since the buffers are in use. A failure is left for the communicator's next call.
  ~Request() { (void)finish(); }

  /// Returns when the calls are done, and throws if one failed.
  void wait() {
    if (const MaybeError error = finish()) detail::raise(*error);
  }

  /// Whether the calls are done. If so, it throws as `wait` would.
  bool test() {
    const auto done = [](const detail::Deferred& call) { return call.finished.is_open(); };
    if (!std::all_of(calls_.begin(), calls_.end(), done)) return false;
    wait();
    return true;
  }

 private:
  friend detail::GroupScope;

  explicit Request(detail::DeferredCalls calls) : calls_{std::move(calls)} {}

  MaybeError finish() noexcept {
    MaybeError error;
    for (detail::Deferred& call : calls_) {
      call.finished.wait();
      if (!error) error = call.host.error;
    }
    calls_.clear();
    return error;
  }

  detail::DeferredCalls calls_;
};

}  // namespace ccl::inline v1
