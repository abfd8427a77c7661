#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "steps.hpp"

namespace ccl_torch {

/// One call of PyTorch's, from when it is submitted. Only its `Scheduler` looks inside.
struct Operation;
using OperationPtr = std::shared_ptr<Operation>;

/// What became of an operation.
struct Outcome {
  std::exception_ptr error;
  /// The rank whose message a receive took.
  int source = -1;
};

/// Runs the operations of one process group in order. Any thread may use it.
///
/// A thread that waits for an operation runs that operation's steps, and those of the operations
/// ahead of it, so a blocking call involves no other thread. A worker thread runs the steps that
/// nobody waits for. It is started when there first are any.
///
/// Python may take the GIL when a tensor is freed or a callback runs, and may call in while it
/// holds the GIL. Neither therefore happens under the scheduler's lock.
class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  using Clock = std::chrono::steady_clock;
  using Milliseconds = std::chrono::milliseconds;

  struct Options {
    /// It keeps the tensors' memory alive, and is dropped when the operation is done.
    std::shared_ptr<void> memory;
    /// It replaces the group's timeout.
    std::optional<Milliseconds> timeout;
    /// Whether the caller will wait at once.
    bool blocking = false;
  };

  /// `timeout` is the one that `comm` was made with.
  Scheduler(ccl::Communicator<> comm, Milliseconds timeout);

  /// Starts the operation if none ahead holds it up. Throws ccl's `invalid_argument`s.
  template <class... Call>
  OperationPtr submit(Options options, Call&&... call) {
    const std::shared_ptr<SharedCommunicator> shared = open_communicator();
    return enqueue(std::move(options), steps_of(*shared, std::forward<Call>(call)...));
  }

  /// Works on the operation for about `limit`. Returns its outcome if it is done. `is_reported`
  /// says whether the program will learn of an error in it.
  std::optional<Outcome> wait_for(const OperationPtr& operation, Milliseconds limit,
                                  bool is_reported);

  /// Sees to it that the operation ends though nobody waits, and then calls `callback`, if there is
  /// one. An operation takes one callback. Ctrl-C aborts the group while that callback is due.
  void detach(const OperationPtr& operation, std::function<void(const Outcome&)> callback = {});

  /// Returns whether this thread is inside a callback.
  static bool in_callback();

  /// Returns the error that a timeout would give now, if a call has been waiting for a while.
  ccl::MaybeError diagnose();
  std::optional<ccl::Errc> status();
  void set_timeout(Milliseconds timeout);
  void abort();

  /// Makes the pending receives end with an error.
  void cancel_receives();

  /// Returns the oldest pending collective, send or cancelled receive, or null.
  OperationPtr oldest_due();

  /// Lets the pending operations end without Python, by never freeing their tensors. Returns false
  /// if one has a callback.
  bool keep_memory();

  /// Ends the worker thread. Returns a failure, if the group had one and nobody has got it.
  std::exception_ptr stop_worker();

  /// Leaves the group, unless an operation is pending. Returns whether it has left.
  bool close();

 private:
  class Doorbell;
  using Lock = std::unique_lock<std::mutex>;

  std::shared_ptr<SharedCommunicator> open_communicator();
  std::shared_ptr<SharedCommunicator> communicator();
  OperationPtr enqueue(Options options, Steps steps);

  // These need the lock. Those that take it as an argument release it for a while.
  [[nodiscard]] const OperationPtr& first_to_run(const Operation& operation) const;
  bool step(Lock& lock, const OperationPtr& operation, Clock::duration limit, bool then_ring);
  void finish(Lock& lock, Operation& operation, std::exception_ptr error);
  void hand_to_worker(Operation& operation);
  void enforce_limits(Operation& operation);
  void run_worker();

  std::mutex mutex_;
  /// It is notified when a thread stops working on an operation.
  std::condition_variable released_;
  std::shared_ptr<SharedCommunicator> shared_;
  Milliseconds timeout_;
  std::list<OperationPtr> pending_;
  /// How many pending operations are exclusive or have not started, and so can hold up others.
  std::size_t obstacles_ = 0;
  std::list<std::shared_ptr<void>> kept_memory_;
  std::exception_ptr failure_;
  bool failure_is_known_ = false;
  std::shared_ptr<Doorbell> doorbell_;
  std::thread worker_;
};

}  // namespace ccl_torch
