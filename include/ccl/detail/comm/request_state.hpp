#pragma once

#include <exception>

#include "../util/raise.hpp"
#include "group_launch.hpp"

namespace ccl::inline v1::detail {

/// The calls behind a `Request`, which have all been started.
class RequestState {
 public:
  explicit RequestState(DeferredCalls calls) : calls_{std::move(calls)} {}
  RequestState(const RequestState&) = delete;
  RequestState& operator=(const RequestState&) = delete;

  /// No thread of a forked child would ever finish the calls, so a child does not wait.
  ~RequestState() {
    if (!guard_.original()) return;
    if (std::uncaught_exceptions() > exceptions_) abort_unfinished();
    finish();
  }

  void wait() {
    if (calls_.empty()) return;
    if (!guard_.original()) return raise(forked_error());
    finish();
    MaybeError first;
    for (const Deferred& call : std::exchange(calls_, {})) {
      if (!call.host.error) continue;
      if (call.host.error->code() != Errc::invalid_argument)
        call.unchecked->mark_reported(*call.host.error);
      if (!first) first = call.host.error;
    }
    if (first) raise(*first);
  }

  bool test() {
    const auto done = [](const Deferred& call) { return call.finished.is_open(); };
    if (guard_.original() && !std::all_of(calls_.begin(), calls_.end(), done)) return false;
    wait();
    return true;
  }

  bool cancel() {
    if (calls_.empty() || !guard_.original()) return all_withdrawn_;
    int receives = 0;
    int withdrawn = 0;
    // In reverse order, or a message could go to a receive behind one that is being withdrawn.
    for (auto call = calls_.rbegin(); call != calls_.rend(); ++call) {
      if (!call->host.call.is_transfer() || call->host.call.sends) continue;
      const auto core = call->communicator.lock();
      if (core && !call->finished.is_open()) (*core)->host->withdraw(call->host);
      ++receives;
      withdrawn += call->host.withdrawn ? 1 : 0;
    }
    all_withdrawn_ = receives != 0 && withdrawn == receives;
    return all_withdrawn_;
  }

 private:
  [[gnu::cold]] void abort_unfinished() {
    for (Deferred& call : calls_) {
      if (call.finished.is_open() && !call.host.error) continue;
      call.unchecked->dismiss();
      const auto core = call.communicator.lock();
      if (core && !call.finished.is_open())
        (*core)->abort_on_exception(
            QueuedCall{&call.host.call, &call.signature, core->get(), false}.to_string());
    }
  }

  void finish() noexcept {
    for (Deferred& call : calls_) {
      call.finished.wait();
      if (call.listed_in != nullptr) call.listed_in->remove(call);
    }
  }

  DeferredCalls calls_;
  ForkGuard guard_;
  /// How many exceptions were in flight when the request was made.
  int exceptions_ = std::uncaught_exceptions();
  bool all_withdrawn_ = false;
};

}  // namespace ccl::inline v1::detail
