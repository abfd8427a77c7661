#pragma once

#include <exception>

#include "../util/raise.hpp"
#include "core.hpp"

namespace ccl::inline v1::detail {

/// Tells whether all calls of a list are done. It looks at each done call only once.
struct AllDone {
  bool operator()() const {
    while (pending != nullptr && pending->host.is_done()) pending = pending->next;
    return pending == nullptr;
  }

  mutable const Deferred* pending;
};

/// Marks the calls of a list as awaited while it lives.
class Awaiting {
 public:
  explicit Awaiting(Deferred* first) : first_{first} { mark(true); }
  Awaiting(const Awaiting&) = delete;
  Awaiting& operator=(const Awaiting&) = delete;
  ~Awaiting() { mark(false); }

 private:
  void mark(bool has_waiter) const {
    for (Deferred& call : CallRange{first_})
      call.host.has_waiter.store(has_waiter, std::memory_order_relaxed);
  }

  Deferred* first_;
};

/// Drives the calls' engines on this thread, until the calls are done or the deadline has passed.
/// Returns whether they are done.
inline bool drive_calls(Deferred& first, Clock::time_point deadline = Clock::time_point::max()) {
  const AllDone all_done{&first};
  if (all_done()) return true;
  // Another thread may be using the engine of a call that is done, and without a lock.
  const Deferred& pending = *all_done.pending;
  SharedEngine* const own = pending.executor.get();
  Driver driver{{&own, 1}, pending.executor->oversubscribed()};
  std::vector<SharedEngine*> several;
  for (const Deferred& call : CallRange{pending.next}) {
    SharedEngine* const engine = call.executor.get();
    if (engine == own || call.host.is_done() || index_of(several, engine) >= 0) continue;
    if (several.empty()) several.push_back(own);
    several.push_back(engine);
    driver = {several, driver.oversubscribed || call.executor->oversubscribed()};
  }
  const Awaiting awaiting{&first};
  const bool done = driver.drive([&all_done] { return all_done(); }, deadline);
  for (SharedEngine* engine : driver.engines) engine->leave();
  return done;
}

/// Implements `Request`, whose calls have all been started. No thread of a forked child would ever
/// finish them, so a child does not wait.
struct RequestAccess {
  static void adopt(Request& request, Deferred& first) {
    first.exceptions = std::uncaught_exceptions();
    request.calls_ = {&first, &abandon};
    request.all_withdrawn_ = false;
  }

  static Request adopt(DeferredCalls& calls) {
    Request request;
    adopt(request, std::exchange<IntrusiveQueue<Deferred>>(calls, {}).front());
    return request;
  }

  /// Completes a new request with a call that is done, and resets the call. Returns false if the
  /// call has failed, so that the request has to keep it.
  static bool set_done(Request& request, Deferred& call) {
    request.source_ = call.host.source;
    request.all_withdrawn_ = false;
    return call.reset();
  }

  static bool wait(Request& request, Clock::time_point deadline) {
    if (!request.calls_->guard.original()) return refuse_child();
    if (spin(request)) return true;
    if (!drive_calls(*request.calls_, deadline)) return false;
    complete(request);
    return true;
  }

  static bool test(Request& request) {
    if (!request.calls_->guard.original()) return refuse_child();
    advance_once(request.calls_.get());
    if (!AllDone{request.calls_.get()}()) return false;
    complete(request);
    return true;
  }

  [[gnu::cold]] static void cancel(Request& request) {
    if (!request.calls_->guard.original()) return;
    int receives = 0;
    int withdrawn = 0;
    const auto is_receive = [](const Call& call) { return call.is_transfer() && !call.sends; };
    for (Deferred& call : CallRange{request.calls_.get()}) {
      if (!is_receive(call.host.call)) continue;
      // One turn withdraws all the receives of a communicator. Between turns, a message could go to
      // a receive behind one that has been withdrawn.
      if (!call.host.is_done()) withdraw_all(call, is_receive);
      ++receives;
      withdrawn += call.host.is_done() && call.host.withdrawn ? 1 : 0;
    }
    request.all_withdrawn_ = receives != 0 && withdrawn == receives;
  }

  static void on_done(Deferred& first, const Function<void(const MaybeError&)>& callback) {
    if (!first.guard.original()) return raise(forked_error());
    if (std::exchange(first.has_callback, true))
      return raise(invalid_argument("on_done: the request has a callback already"));
    const auto countdown = std::make_shared<Countdown>(callback);
    for (Deferred& call : CallRange{&first}) {
      const auto arrive = [countdown, unchecked = call.unchecked](const MaybeError& error) {
        if (error) mark_reported(*unchecked, *error);
        countdown->arrive(error);
      };
      ++countdown->left;
      if (call.host.is_done() || !call.executor->call_when_done(call.host, arrive))
        arrive(call.host.error);
    }
    countdown->arrive({});
  }

 private:
  /// Runs a callback when all calls have arrived, on whichever threads they do.
  struct Countdown {
    explicit Countdown(const Function<void(const MaybeError&)>& own) : callback{own} {}

    void arrive(const MaybeError& error) {
      if (error) first_error.record(*error);
      if (--left == 0) callback(first_error.recorded());
    }

    Function<void(const MaybeError&)> callback;
    /// It is sequentially consistent, since the callback must see the results of all calls.
    std::atomic<int> left{1};
    Health first_error;
  };

  /// Waits briefly for the host calls of one communicator and gives them up, all in one turn.
  /// Returns false if they need more, or are not that simple.
  static bool spin(Request& request) {
    Deferred* const first = request.calls_.get();
    HostExecutor& executor = *first->executor;
    int count = 0;
    for (const Deferred& call : CallRange{first}) {
      if (call.kind != Deferred::Kind::host || call.executor.get() != &executor) return false;
      ++count;
    }
    const HostExecutor::Turn turn{executor};
    if (executor.has_stopped() || !executor.spin(AllDone{first})) return false;
    SpareCalls& spare = first->core->spare_calls;
    if (executor.engine().has_failed_call() || !spare.has_room_for(count)) return false;
    for (Deferred* calls = request.calls_.release(); calls != nullptr;) {
      Deferred& call = *std::exchange(calls, calls->next);
      if (request.source_ < 0) request.source_ = call.host.source;
      PendingBuffers::remove(call);
      spare.take_back(call);
    }
    return true;
  }

  static void advance_once(Deferred* first) {
    const Awaiting awaiting{first};
    const HostExecutor* advanced = nullptr;
    for (const Deferred& call : CallRange{first}) {
      if (call.host.is_done() || call.executor.get() == advanced) continue;
      advanced = call.executor.get();
      call.executor->advance(false);
    }
  }

  template <class Test>
  static void withdraw_all(Deferred& first, const Test& is_receive) {
    const HostExecutor::Turn turn{*first.executor};
    for (Deferred& call : CallRange{&first}) {
      if (call.executor == first.executor && is_receive(call.host.call) && !call.host.is_done())
        call.executor->engine().withdraw(call.host);
    }
  }

  [[gnu::cold]] static bool refuse_child() {
    raise(forked_error());
    return true;
  }

  [[gnu::cold]] static void mark_reported(UncheckedFailure& unchecked, const Error& error) {
    if (error.code() != Errc::invalid_argument) unchecked.mark_reported(error);
  }

  /// Gives up the request's calls, which are done, and raises the first error.
  static void complete(Request& request) {
    const Deferred* failed = nullptr;
    for (const Deferred& call : CallRange{request.calls_.get()}) {
      if (request.source_ < 0) request.source_ = call.host.source;
      if (!call.host.error) continue;
      mark_reported(*call.unchecked, *call.host.error);
      if (failed == nullptr) failed = &call;
    }
    if (failed != nullptr) return raise_and_release(request, *failed->host.error);
    release(request.calls_.release());
  }

  [[gnu::cold]] static void raise_and_release(Request& request, const Error& failure) {
    const Error error = failure;  // NOLINT(performance-unnecessary-copy-initialization)
    release(request.calls_.release());
    raise(error);
  }

  /// Returns calls that are done to their communicators, or else destroys them.
  static void release(Deferred* calls) {
    DeferredCalls unwanted;
    for (Deferred& call : CallRange{calls}) PendingBuffers::remove(call);
    while (calls != nullptr) {
      if (!calls->is_reusable()) {
        unwanted.push(*std::exchange(calls, calls->next));
        continue;
      }
      HostExecutor& executor = *calls->executor;
      const HostExecutor::Turn turn{executor};
      while (calls != nullptr && calls->executor.get() == &executor) {
        Deferred& call = *std::exchange(calls, calls->next);
        const bool is_kept = !executor.has_stopped() && call.core->spare_calls.take_back(call);
        if (!is_kept) unwanted.push(call);
      }
    }
  }

  /// Ends a request that is destroyed before it was found done.
  static void abandon(Deferred* first) noexcept {
    if (!first->guard.original()) {
      while (first != nullptr) delete std::exchange(first, first->next);
      return;
    }
    if (std::uncaught_exceptions() > first->exceptions) abort_unfinished(*first);
    drive_calls(*first);
    release(first);
  }

  [[gnu::cold]] static void abort_unfinished(Deferred& first) {
    for (Deferred& call : CallRange{&first}) {
      // A call whose messages have all come is not worth an abort.
      while (!call.host.is_done() && call.executor->advance(false)) continue;
      if (call.host.is_done() && !call.host.error) continue;
      call.unchecked->dismiss();
      if (call.host.is_done()) continue;
      // The communicator cannot be destroyed during a turn in which it has a pending call.
      const HostExecutor::Turn turn{*call.executor};
      if (!call.host.is_done()) call.core->abort_on_exception(QueuedCall::of(call).to_string());
    }
  }
};

}  // namespace ccl::inline v1::detail
