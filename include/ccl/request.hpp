#pragma once

#include <algorithm>
#include <exception>
#include <optional>
#include <utility>

#include "detail/comm/core.hpp"
#include "detail/util/nodiscard.hpp"
#include "detail/util/raise.hpp"

namespace ccl::inline v1 {

namespace detail {
class GroupScope;
}  // namespace detail

struct Async {
  explicit Async() = default;
};

/// As a call's last argument: return a Request at once, and go on in the background.
inline constexpr Async async{};

/// Host calls in progress. A default-made one is complete. One thread at a time.
class CCL_NODISCARD_CLASS Request {
 public:
  Request() = default;
  Request(Request&& other) noexcept { swap(other); }
  Request& operator=(Request&& other) noexcept {
    Request taken{std::move(other)};
    swap(taken);
    return *this;
  }

  /// Waits, since the buffers are in use. A failure is left for the communicator's next call. While
  /// an exception unwinds it, it does not wait for peers: it aborts the calls' communicators.
  ~Request() {
    if (calls_.empty() || is_forked()) return;
    if (std::uncaught_exceptions() > exceptions_) abort_unfinished();
    finish();
  }

  /// Returns when the calls are done, and throws if one failed.
  void wait() {
    if (calls_.empty()) return;
    if (is_forked()) return detail::raise(detail::forked_error());
    finish();
    MaybeError first;
    for (const detail::Deferred& call : std::exchange(calls_, {})) {
      if (!call.host.error) continue;
      if (call.host.error->code() != Errc::invalid_argument) call.unseen->tell(*call.host.error);
      if (!first) first = call.host.error;
    }
    if (first) detail::raise(*first);
  }

  /// Whether the calls are done. If so, it throws as `wait` would.
  bool test() {
    const auto done = [](const detail::Deferred& call) { return call.finished.is_open(); };
    if (!is_forked() && !std::all_of(calls_.begin(), calls_.end(), done)) return false;
    wait();
    return true;
  }

  /// Withdraws the receives that have not begun, whose messages then go to later receives. Returns
  /// whether all were withdrawn, and false if it had calls but no receive. Other calls go on.
  bool cancel() {
    if (calls_.empty() || is_forked()) return withdrawn_;
    int receives = 0;
    int withdrawn = 0;
    // The last first, or a message could go to a receive behind one that is withdrawn.
    for (auto call = calls_.rbegin(); call != calls_.rend(); ++call) {
      if (!call->host.call.is_transfer() || call->host.call.sends) continue;
      const auto core = call->communicator.lock();
      if (core && !call->finished.is_open()) (*core)->host->withdraw(call->host);
      ++receives;
      withdrawn += call->host.withdrawn ? 1 : 0;
    }
    withdrawn_ = receives != 0 && withdrawn == receives;
    return withdrawn_;
  }

 private:
  friend detail::GroupScope;

  explicit Request(detail::DeferredCalls calls)
      : calls_{std::move(calls)},
        guard_{detail::ForkGuard{}},
        exceptions_{std::uncaught_exceptions()},

        withdrawn_{false} {}

  void swap(Request& other) noexcept {
    calls_.swap(other.calls_);
    std::swap(guard_, other.guard_);
    std::swap(exceptions_, other.exceptions_);

    std::swap(withdrawn_, other.withdrawn_);
  }

  /// No thread of a forked child would ever finish the calls.
  [[nodiscard]] bool is_forked() const { return guard_ && !guard_->original(); }

  [[gnu::cold]] void abort_unfinished() {
    for (detail::Deferred& call : calls_) {
      if (call.finished.is_open() && !call.host.error) continue;
      call.unseen->dismiss();
      const auto core = call.communicator.lock();
      if (core && !call.finished.is_open())
        (*core)->abort_on_exception(
            detail::PlacedCall{&call.host.call, &call.signature, core->get(), false}.to_string());
    }
  }

  void finish() noexcept {
    for (detail::Deferred& call : calls_) {
      call.finished.wait();
      if (call.listed_in != nullptr) call.listed_in->remove(call);
    }
  }

  detail::DeferredCalls calls_;
  std::optional<detail::ForkGuard> guard_;
  /// How many were in flight when it was made.
  int exceptions_ = 0;

  bool withdrawn_ = true;
};

}  // namespace ccl::inline v1
