#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include <c10/util/Exception.h>

#include "scheduler.hpp"

namespace ccl_torch {

/// Releases the GIL for as long as it lives, if this thread holds it.
class WithoutGil {
 public:
  WithoutGil() {
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released_.emplace();
  }

 private:
  std::optional<pybind11::gil_scoped_release> released_;
};

/// The part of a process group that its back end and its works share: how to wait in a Python
/// program, and what to tell it.
class Group {
 public:
  using Milliseconds = std::chrono::milliseconds;

  /// `global_ranks` is empty for the default group.
  Group(ccl::Communicator<> comm, Milliseconds timeout, std::vector<std::uint64_t> global_ranks)
      : scheduler_{std::make_shared<Scheduler>(std::move(comm), timeout)},
        global_ranks_{std::move(global_ranks)} {}

  /// Throws in a forked child.
  [[nodiscard]] Scheduler& scheduler() const {
    TORCH_CHECK(!is_inherited(), "ccl: a forked child cannot use its parent's process group");
    return *scheduler_;
  }

  /// A forked child has none of the group's threads, and must leave the group alone.
  [[nodiscard]] bool is_inherited() const { return ::getpid() != process_; }

  /// Returns the outcome, or nothing once `timeout` has passed. If a signal handler raises an
  /// exception, as Ctrl-C does, this aborts the group and throws that exception.
  std::optional<Outcome> wait(const OperationPtr& operation,
                              Milliseconds timeout = Milliseconds::max(),
                              bool is_reported = true) const {
    const WithoutGil released;
    const auto start = Scheduler::Clock::now();
    std::optional<Outcome> outcome =
        scheduler().wait_for(operation, std::min(timeout, slice), is_reported);
    while (!outcome) {
      check_signals(operation);
      const auto left = timeout - std::chrono::floor<Milliseconds>(Scheduler::Clock::now() - start);
      if (left.count() <= 0) break;
      outcome = scheduler_->wait_for(operation, std::min(left, slice), is_reported);
    }
    // A daemon thread that asked for the GIL while Python shuts down would abort the process.
    while (Py_IsInitialized() == 0 && !is_main_thread() && !Scheduler::in_callback()) ::pause();
    return outcome;
  }

  /// Returns when only receives are pending, and the worker thread has ended.
  void drain() const {
    if (is_inherited()) return;
    const WithoutGil released;
    while (const OperationPtr oldest = scheduler_->oldest_due())
      wait(oldest, Milliseconds::max(), false);
    if (const std::exception_ptr failure = scheduler_->stop_worker()) {
      const std::string message = explain("a call that the program never waited for", failure);
      (void)std::fprintf(stderr, "%s\n", message.c_str());
    }
  }

  /// Waits briefly for the pending calls, as Python shuts down. Returns true if some are left, and
  /// can wait for a `drain` after Python has gone. The group must then never be destroyed.
  bool postpone_drain() {
    const auto deadline = Scheduler::Clock::now() + std::chrono::seconds{1};
    while (const OperationPtr oldest = scheduler_->oldest_due()) {
      if (Scheduler::Clock::now() >= deadline) return is_postponed_ = scheduler_->keep_memory();
      wait(oldest, slice, false);
    }
    return false;
  }

  /// Cancels the pending receives, waits for the other calls, and leaves the group.
  void close() const {
    if (is_inherited() || (is_postponed_ && scheduler_->keep_memory())) return;
    const WithoutGil released;
    do {
      scheduler_->cancel_receives();
      drain();
    } while (!scheduler_->close());
  }

  /// Returns the message for a call that failed with `error`.
  [[nodiscard]] std::string explain(const std::string& call,
                                    const std::exception_ptr& error) const {
    try {
      std::rethrow_exception(error);
    } catch (const ccl::Error& known) {
      return c10::str("ccl: ", call, " failed (", ccl::to_string(known.code()),
                      "): ", describe(known));
    } catch (const std::exception& other) {
      return c10::str("ccl: ", call, " failed: ", other.what());
    }
  }

  /// ccl numbers the ranks of each group from 0, so this adds the culprit's global rank.
  [[nodiscard]] std::string describe(const ccl::Error& error) const {
    const auto rank = static_cast<std::size_t>(error.culprit().value_or(-1));
    if (rank >= global_ranks_.size() || global_ranks_[rank] == rank) return error.what();
    return c10::str(error.what(), " (rank ", rank, " of this group is global rank ",
                    global_ranks_[rank], ")");
  }

 private:
  /// How often a wait looks for signals.
  static constexpr Milliseconds slice{50};

  static bool is_main_thread() { return ::gettid() == ::getpid(); }

  void check_signals(const OperationPtr& operation) const {
    // Python runs signal handlers only on the main thread.
    if (!is_main_thread() || Py_IsInitialized() == 0) return;
    const pybind11::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() == 0) return;
    const pybind11::error_already_set raised;
    // The other ranks must learn that this one gave up, and the tensors must be left alone.
    const WithoutGil released;
    scheduler_->abort();
    while (!scheduler_->wait_for(operation, slice, true)) {
    }
    throw raised;  // NOLINT(misc-throw-by-value-catch-by-reference)
  }

  std::shared_ptr<Scheduler> scheduler_;
  std::vector<std::uint64_t> global_ranks_;
  /// This is sequentially consistent, since it is rarely used.
  std::atomic<bool> is_postponed_{false};
  pid_t process_ = ::getpid();
};

}  // namespace ccl_torch
