#pragma once

#include <chrono>
#include <memory>

#include "detail/util/function.hpp"
#include "detail/util/nodiscard.hpp"
#include "result.hpp"

namespace ccl::inline v1 {

namespace detail {
struct Deferred;
struct RequestAccess;
}  // namespace detail

struct Async {
  explicit Async() = default;
};

/// Pass this as a host call's last argument to get a `Request` at once, while the call goes on in
/// the background.
inline constexpr Async async{};

/// Host calls that are in progress. A default-constructed request is complete. Only one thread at a
/// time may use it, which need not be the thread that makes the communicator's calls.
///
/// The destructor waits for the calls, since their buffers are in use, and leaves a failure for the
/// communicator's next call. While an exception unwinds the stack it does not wait for peers, but
/// aborts the communicators of the unfinished calls.
class CCL_NODISCARD_CLASS Request {
 public:
  Request() = default;
  Request(Request&&) noexcept = default;
  Request& operator=(Request&&) noexcept = default;
  ~Request() = default;

  /// Returns when the calls are done, and throws if one of them failed.
  void wait();

  /// Like `wait`, but returns false if the calls are not done after about `limit`. They go on.
  [[nodiscard]] bool wait_for(std::chrono::nanoseconds limit);

  /// Returns whether the calls are done. If they are, it throws as `wait` would.
  bool test();

  /// Withdraws the receives that have not begun, whose messages then go to later receives. Returns
  /// whether all were withdrawn, and false if the request has calls but no receive. Other calls go
  /// on.
  bool cancel();

  /// Has `callback` called once, when the calls are done, with the error that `wait` would throw.
  /// It runs on the communicator's own thread, or at once if the calls are done already, and may
  /// run after `wait` has returned. It must not throw. It may use the library, but must not wait
  /// for another callback, and holds up the calls that nobody waits for. A request takes only one.
  void on_done(const detail::Function<void(const MaybeError&)>& callback);

  /// Returns the rank whose message the request's first receive has taken. It is -1 if there is
  /// none, and until `wait`, `wait_for` or `test` has found the calls done.
  [[nodiscard]] int source() const noexcept { return source_; }

 private:
  friend detail::RequestAccess;

  /// The first of the calls, or null once they have been found done. The deleter comes with them,
  /// so that a request can be destroyed without the runtime's definitions.
  std::unique_ptr<detail::Deferred, void (*)(detail::Deferred*)> calls_{nullptr, nullptr};
  int source_ = -1;
  bool all_withdrawn_ = true;
};

}  // namespace ccl::inline v1
