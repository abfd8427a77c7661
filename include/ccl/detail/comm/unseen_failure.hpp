#pragma once

#include <atomic>
#include <cstdio>
#include <memory>
#include <mutex>
#include <utility>

#include "../../result.hpp"
#include "../os/exit_hook.hpp"
#include "../os/exit_status.hpp"
#include "../os/fork_guard.hpp"
#include "../util/codec.hpp"
#include "../util/siphash.hpp"
#include "../util/text.hpp"

namespace ccl::inline v1::detail {

/// Makes sure that a program learns of a call that failed. A communicator and its requests share
/// it. If the last of them goes and the program has not asked, it prints the failure and denies the
/// process a successful exit. Any thread.
class UnseenFailure {
 public:
  explicit UnseenFailure(int rank) : rank_{rank} { ExitStatus::watch(); }
  UnseenFailure(const UnseenFailure&) = delete;
  UnseenFailure& operator=(const UnseenFailure&) = delete;
  ~UnseenFailure() {
    at_exit_.reset();
    report();
  }

  /// Before any other use. `communicator` is the same on all its ranks.
  void identify(std::uint64_t communicator) { communicator_ = communicator; }

  /// For when only requests hold it, which the program may never destroy.
  [[gnu::cold]] void report_at_exit() {
    at_exit_.emplace([this] {
      report();
      return std::shared_ptr<Latch>{};
    });
  }

  /// Of a communicator that is split or shrunk from another, before any other use.
  void relate_to(const UnseenFailure& parent) { known_culprit_ = parent.known_culprit_; }

  /// A call of this rank has failed.
  [[gnu::cold]] void note(const Error& failure) {
    const std::lock_guard lock{mutex_};
    failure_ = failure;
  }

  /// The program knows that the communicator is finished.
  [[gnu::cold]] void dismiss() {
    if (!guard_.original()) return;
    const std::lock_guard lock{mutex_};
    dismissed_ = true;
  }

  /// The program is being told of the failure.
  [[gnu::cold]] void tell(const Error& failure) {
    last_told = digest_of(failure);
    if (failure.culprit_in_job()) *known_culprit_ = *failure.culprit_in_job();
    dismiss();
  }

  [[nodiscard]] bool is_known() {
    const std::lock_guard lock{mutex_};
    return dismissed_;
  }

  void report() {
    if (!guard_.original()) return;
    const std::lock_guard lock{mutex_};
    if (!failure_ || std::exchange(dismissed_, true)) return;
    if (digest_of(*failure_) == last_told || failure_->culprit_in_job() == known_culprit_->load())
      return;
    const std::string line =
        text("ccl: a call of rank {} failed, and the program never asked: {}: {}\n", rank_,
             to_string(failure_->code()), failure_->what());
    (void)std::fputs(line.c_str(), stderr);
    ExitStatus::deny_success();
  }

 private:
  [[nodiscard]] std::uint64_t digest_of(const Error& failure) const {
    return siphash({communicator_, 0}, bytes_of(failure.what()));
  }

  /// A thread that drives several ranks need hear of their failure from only one.
  static inline thread_local std::uint64_t last_told = 0;

  ForkGuard guard_;
  int rank_;
  std::uint64_t communicator_ = 0;
  std::optional<ExitHook> at_exit_;
  /// Related communicators share it, since one fault may fail several and the program need hear of
  /// it
  /// only once. Sequentially consistent: it is cold.
  std::shared_ptr<std::atomic<int>> known_culprit_ = std::make_shared<std::atomic<int>>(-1);
  std::mutex mutex_;
  MaybeError failure_;
  bool dismissed_ = false;
};

}  // namespace ccl::inline v1::detail
