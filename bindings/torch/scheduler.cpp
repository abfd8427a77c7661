#include "scheduler.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>

#include "interrupts.hpp"

namespace ccl_torch {

struct Operation {
  Operation(Scheduler::Options own_options, Steps own_steps)
      : options{std::move(own_options)}, steps{std::move(own_steps)} {}

  [[nodiscard]] bool is_obstacle() const { return steps.exclusive || !started; }
  [[nodiscard]] bool is_receive() const { return steps.endpoint && !steps.endpoint->sends; }

  /// Returns whether this must not start yet because of an operation that was submitted before it.
  [[nodiscard]] bool is_behind(const Operation& earlier) const {
    const std::optional<Endpoint>& own = steps.endpoint;
    const std::optional<Endpoint>& other = earlier.steps.endpoint;
    // A staged collective copies its input, which an earlier one may still be writing.
    if (!own || !other) return !own && !other && (steps.exclusive || earlier.is_obstacle());
    return earlier.is_obstacle() && own->sends == other->sends && own->tag == other->tag &&
           (own->peer == other->peer || own->peer == ccl::any_source ||
            other->peer == ccl::any_source);
  }

  Scheduler::Options options;
  // Only the thread that has set `busy` changes these.
  Steps steps;
  ccl::Request* request = nullptr;
  bool is_withdrawn = false;
  Outcome outcome;

  // The scheduler's lock guards the rest.
  std::list<OperationPtr>::iterator position;
  bool busy = false;
  bool started = false;
  bool done = false;
  bool cancelled = false;
  /// Whether `submit` has returned, so that the program counts on the call being made.
  bool accepted = false;
  /// Whether the worker looks after it.
  bool detached = false;
  /// It is set once `request` will ring the doorbell, and becomes true when that has happened. It
  /// is sequentially consistent, since each use comes with a system call anyway.
  std::shared_ptr<std::atomic<bool>> has_rung;
  std::function<void(const Outcome&)> callback;
  unsigned interrupts_before_callback = 0;
  /// When the operation's own timeout is to replace the group's, and whether it has.
  Scheduler::Clock::time_point timeout_due;
  bool has_set_timeout = false;
};

namespace {

thread_local int callback_depth = 0;

void call(const std::function<void(const Outcome&)>& callback, const Outcome& outcome) noexcept {
  if (!callback) return;
  ++callback_depth;
  callback(outcome);
  --callback_depth;
}

std::optional<ccl::Errc> code_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const ccl::Error& known) {
    return known.code();
  } catch (...) {
    return {};
  }
}

ccl::Error closed_error() {
  return {ccl::Errc::invalid_argument, "the process group has been destroyed"};
}

enum class Progress { none, some, all };

/// Waits for the operation's request, and then starts the next one.
Progress advance(Operation& operation, Scheduler::Clock::duration limit, bool cancelled) {
  if (ccl::Request* const request = operation.request) {
    if (cancelled && !operation.is_withdrawn && !request->test()) {
      // A chunk that has begun to arrive goes on, and the tensor is in use until it ends.
      request->cancel();
      operation.is_withdrawn = true;
    }
    if (!request->wait_for(limit)) return Progress::none;
    operation.outcome.source = request->source();
  }
  if (operation.is_withdrawn) throw closed_error();
  operation.request = operation.steps.requests.next();
  return operation.request == nullptr ? Progress::all : Progress::some;
}

}  // namespace

/// Wakes the worker. ccl's callbacks share it, since they may run after the scheduler is gone.
class Scheduler::Doorbell {
 public:
  void ring() {
    const std::lock_guard lock{mutex_};
    ++rings_;
    rung_.notify_all();
  }

  [[nodiscard]] unsigned rings() {
    const std::lock_guard lock{mutex_};
    return rings_;
  }

  /// Returns when it has been rung since `rings` was `before`, or after a short while if `briefly`.
  void wait(unsigned before, bool briefly) {
    Lock lock{mutex_};
    const auto has_rung = [&] { return rings_ != before; };
    if (briefly) {
      rung_.wait_for(lock, Milliseconds{50}, has_rung);
    } else {
      rung_.wait(lock, has_rung);
    }
  }

 private:
  std::mutex mutex_;
  std::condition_variable rung_;
  unsigned rings_ = 0;
};

Scheduler::Scheduler(ccl::Communicator<> comm, Milliseconds timeout)
    : shared_{std::make_shared<SharedCommunicator>(std::move(comm))},
      timeout_{timeout},
      doorbell_{std::make_shared<Doorbell>()} {}

std::shared_ptr<SharedCommunicator> Scheduler::communicator() {
  const std::lock_guard lock{mutex_};
  return shared_;
}

std::shared_ptr<SharedCommunicator> Scheduler::open_communicator() {
  std::shared_ptr<SharedCommunicator> shared = communicator();
  if (!shared) throw closed_error();
  return shared;
}

OperationPtr Scheduler::enqueue(Options options, Steps steps) {
  auto operation = std::make_shared<Operation>(std::move(options), std::move(steps));
  Lock lock{mutex_};
  if (!shared_) throw closed_error();
  operation->position = pending_.insert(pending_.end(), operation);
  ++obstacles_;
  if (first_to_run(*operation) == operation) step(lock, operation, {}, false);
  operation->accepted = true;
  if (operation->done) {
    const std::exception_ptr& error = operation->outcome.error;
    if (error &&
        code_of(error).value_or(ccl::Errc::invalid_argument) == ccl::Errc::invalid_argument)
      std::rethrow_exception(error);
  } else if (const std::optional<Milliseconds> own = operation->options.timeout) {
    // The timeout is the whole communicator's, so a shorter one applies no sooner than it must.
    operation->timeout_due = Clock::now() + (*own < timeout_ ? *own : Milliseconds{0});
    hand_to_worker(*operation);
  } else if (operation->is_obstacle() && !operation->options.blocking) {
    hand_to_worker(*operation);
  }
  return operation;
}

/// Returns the operation that must move on before this one can, or else this one.
const OperationPtr& Scheduler::first_to_run(const Operation& operation) const {
  const bool is_free = operation.started || (obstacles_ == 1 && !operation.steps.exclusive);
  for (auto earlier = pending_.begin(); !is_free && earlier != operation.position; ++earlier) {
    if (operation.is_behind(**earlier)) return first_to_run(**earlier);
  }
  return *operation.position;
}

/// Returns whether the operation moved on. If it did not and `then_ring` is set, its request rings
/// the doorbell when it is done.
bool Scheduler::step(Lock& lock, const OperationPtr& operation, Clock::duration limit,
                     bool then_ring) {
  operation->busy = true;
  // After a failure a receive ends by itself, with the failure's cause.
  const bool cancelled = operation->cancelled && !shared_->comm.status();
  std::shared_ptr<std::atomic<bool>> has_rung = operation->has_rung;
  lock.unlock();
  Progress progress = Progress::all;
  std::exception_ptr error;
  try {
    progress = advance(*operation, limit, cancelled);
    if (progress == Progress::none && then_ring && !has_rung) {
      has_rung = std::make_shared<std::atomic<bool>>(false);
      operation->request->on_done([has_rung, doorbell = doorbell_](const ccl::MaybeError&) {
        *has_rung = true;
        doorbell->ring();
      });
    }
  } catch (...) {
    progress = Progress::all;
    error = std::current_exception();
  }
  if (progress == Progress::all) operation->steps.requests = {};
  lock.lock();
  operation->busy = false;
  operation->has_rung = progress == Progress::none ? std::move(has_rung) : nullptr;
  if (!std::exchange(operation->started, true) && !operation->steps.exclusive) --obstacles_;
  released_.notify_all();
  // The worker passes over an operation that is busy.
  if (operation->detached && !then_ring) doorbell_->ring();
  if (progress == Progress::all) finish(lock, *operation, error);
  return progress != Progress::none;
}

void Scheduler::finish(Lock& lock, Operation& operation, std::exception_ptr error) {
  if (error && operation.accepted && !operation.cancelled) {
    // After an error of this rank alone, its next call would be taken for the rest of this one.
    if (code_of(error) != ccl::Errc::mismatch) shared_->comm.abort();
    if (!failure_) failure_ = error;
  }
  if (operation.has_set_timeout) shared_->comm.set_timeout(timeout_);
  operation.outcome.error = std::move(error);
  operation.done = true;
  if (operation.is_obstacle()) --obstacles_;
  pending_.erase(operation.position);
  auto callback = std::exchange(operation.callback, nullptr);
  failure_is_known_ = failure_is_known_ || (callback && operation.outcome.error);
  std::shared_ptr<void> memory = std::move(operation.options.memory);
  lock.unlock();
  call(callback, operation.outcome);
  callback = nullptr;
  memory.reset();
  lock.lock();
}

std::optional<Outcome> Scheduler::wait_for(const OperationPtr& operation, Milliseconds limit,
                                           bool is_reported) {
  Lock lock{mutex_};
  Clock::time_point now = Clock::now();
  const Clock::time_point deadline = now + limit;
  while (!operation->done) {
    const OperationPtr next = first_to_run(*operation);
    if (next->busy) {
      released_.wait_until(lock, deadline);
    } else {
      step(lock, next, deadline - now, false);
    }
    if (operation->done) break;
    now = Clock::now();
    if (now >= deadline) return {};
  }
  failure_is_known_ = failure_is_known_ || (is_reported && operation->outcome.error);
  return operation->outcome;
}

void Scheduler::detach(const OperationPtr& operation,
                       std::function<void(const Outcome&)> callback) {
  Lock lock{mutex_};
  if (operation->done) {
    failure_is_known_ = failure_is_known_ || (callback && operation->outcome.error);
    lock.unlock();
    return call(callback, operation->outcome);
  }
  if (callback) {
    operation->callback = std::move(callback);
    operation->interrupts_before_callback = Interrupts::count();
  }
  hand_to_worker(*operation);
}

bool Scheduler::in_callback() { return callback_depth != 0; }

void Scheduler::hand_to_worker(Operation& operation) {
  operation.detached = true;
  if (!worker_.joinable()) worker_ = std::thread{&Scheduler::run_worker, shared_from_this()};
  doorbell_->ring();
}

void Scheduler::enforce_limits(Operation& operation) {
  if (operation.callback && operation.interrupts_before_callback != Interrupts::count())
    shared_->comm.abort();
  if (operation.options.timeout && !operation.has_set_timeout &&
      Clock::now() >= operation.timeout_due) {
    shared_->comm.set_timeout(*operation.options.timeout);
    operation.has_set_timeout = true;
  }
}

void Scheduler::run_worker() {
  ::pthread_setname_np(::pthread_self(), "ccl-torch");
  std::vector<OperationPtr> ready;
  Lock lock{mutex_};
  while (worker_.get_id() == std::this_thread::get_id()) {
    const unsigned rings = doorbell_->rings();
    bool has_work = false;
    for (const OperationPtr& operation : pending_) {
      if (!operation->detached) continue;
      has_work = true;
      enforce_limits(*operation);
      const OperationPtr& next = first_to_run(*operation);
      next->detached = true;
      const bool is_waiting = next->has_rung && !*next->has_rung;
      if (!next->busy && !is_waiting && (ready.empty() || ready.back() != next))
        ready.push_back(next);
    }
    for (const OperationPtr& operation : ready) {
      if (!operation->busy && !operation->done) step(lock, operation, {}, true);
    }
    if (ready.empty()) {
      lock.unlock();
      doorbell_->wait(rings, has_work);
      lock.lock();
    }
    ready.clear();
  }
}

ccl::MaybeError Scheduler::diagnose() {
  const std::shared_ptr<SharedCommunicator> shared = communicator();
  return shared ? shared->comm.diagnose() : std::nullopt;
}

std::optional<ccl::Errc> Scheduler::status() {
  const std::lock_guard lock{mutex_};
  return shared_ ? shared_->comm.status() : std::nullopt;
}

void Scheduler::set_timeout(Milliseconds timeout) {
  const std::lock_guard lock{mutex_};
  if (shared_) shared_->comm.set_timeout(timeout);
  timeout_ = timeout;
}

void Scheduler::abort() {
  const std::lock_guard lock{mutex_};
  failure_is_known_ = true;
  if (shared_) shared_->comm.abort();
}

void Scheduler::cancel_receives() {
  const std::lock_guard lock{mutex_};
  for (const OperationPtr& operation : pending_) operation->cancelled = operation->is_receive();
}

OperationPtr Scheduler::oldest_due() {
  const std::lock_guard lock{mutex_};
  for (const OperationPtr& operation : pending_) {
    if (!operation->is_receive() || operation->cancelled) return operation;
  }
  return nullptr;
}

bool Scheduler::keep_memory() {
  const std::lock_guard lock{mutex_};
  if (std::ranges::any_of(pending_, [](const OperationPtr& one) { return bool{one->callback}; }))
    return false;
  for (const OperationPtr& operation : pending_)
    kept_memory_.push_back(std::move(operation->options.memory));
  return true;
}

std::exception_ptr Scheduler::stop_worker() {
  Lock lock{mutex_};
  std::thread worker = std::move(worker_);
  lock.unlock();
  doorbell_->ring();
  // A callback on the worker may drop the last reference to the group.
  if (worker.get_id() == std::this_thread::get_id()) worker.detach();
  if (worker.joinable()) worker.join();
  lock.lock();
  return failure_ && !std::exchange(failure_is_known_, true) ? failure_ : nullptr;
}

bool Scheduler::close() {
  // It is declared first so that the communicator is destroyed without the lock.
  std::shared_ptr<SharedCommunicator> last;
  const std::lock_guard lock{mutex_};
  if (!pending_.empty()) return false;
  last = std::move(shared_);
  return true;
}

}  // namespace ccl_torch
