#pragma once

#include <memory>
#include <utility>

#include "detail/util/nodiscard.hpp"

namespace ccl::inline v1 {

namespace detail {
class RequestState;
}  // namespace detail

struct Async {
  explicit Async() = default;
};

/// Pass this as a host call's last argument to get a `Request` at once, while the call goes on in
/// the background.
inline constexpr Async async{};

/// Host calls that are in progress. A default-constructed request is complete. Only one thread at a
/// time may use it.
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

  /// Not part of the interface.
  explicit Request(std::shared_ptr<detail::RequestState> state) : state_{std::move(state)} {}

  /// Returns when the calls are done, and throws if one of them failed.
  void wait();

  /// Returns whether the calls are done. If they are, it throws as `wait` would.
  bool test();

  /// Withdraws the receives that have not begun, whose messages then go to later receives. Returns
  /// whether all were withdrawn, and false if the request has calls but no receive. Other calls go
  /// on.
  bool cancel();

 private:
  /// The only owner. Unlike a unique_ptr, it can be destroyed without the state's definition.
  std::shared_ptr<detail::RequestState> state_;
};

}  // namespace ccl::inline v1
