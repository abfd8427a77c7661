#pragma once

#include <cstdio>

#include "../../result.hpp"
#include "../os/exit_hook.hpp"
#include "../os/exit_status.hpp"
#include "../util/codec.hpp"
#include "../util/text.hpp"

namespace ccl::inline v1::detail {

/// Makes sure that a program learns of a call that failed in the background. A communicator and its
/// requests share this. If the program has not seen the failure when the last of them is destroyed,
/// it is printed and the process's exit status becomes 1. Any thread may use it.
class UncheckedFailure {
 public:
  explicit UncheckedFailure(int rank) : rank_{rank} { ExitStatus::watch(); }
  UncheckedFailure(const UncheckedFailure&) = delete;
  UncheckedFailure& operator=(const UncheckedFailure&) = delete;
  ~UncheckedFailure() {
    at_exit_.reset();
    print_if_unchecked();
  }

  /// Call this first. `communicator` is a number that is the same on all its ranks.
  void identify(std::uint64_t communicator) { communicator_ = communicator; }

  /// Call this when only requests still own it, since the program may never destroy them.
  [[gnu::cold]] void check_at_exit() {
    at_exit_.emplace([this] {
      print_if_unchecked();
      return std::shared_ptr<Latch>{};
    });
  }

  /// Call this first on a communicator that is split or shrunk from another.
  void relate_to(const UncheckedFailure& parent) { known_culprit_ = parent.known_culprit_; }

  /// Records that a call of this rank has failed.
  [[gnu::cold]] void record(const Error& failure) {
    const std::lock_guard lock{mutex_};
    failure_ = failure;
  }

  /// Records that the program knows the communicator to be unusable.
  [[gnu::cold]] void dismiss() {
    if (!guard_.original()) return;
    const std::lock_guard lock{mutex_};
    dismissed_ = true;
  }

  /// Records that the program is being given this error.
  [[gnu::cold]] void mark_reported(const Error& failure) {
    last_reported = digest_of(failure);
    if (failure.culprit_in_job()) *known_culprit_ = *failure.culprit_in_job();
    dismiss();
  }

  [[nodiscard]] bool is_known() {
    const std::lock_guard lock{mutex_};
    return dismissed_;
  }

  void print_if_unchecked() {
    if (!guard_.original()) return;
    const std::lock_guard lock{mutex_};
    if (!failure_ || std::exchange(dismissed_, true)) return;
    if (digest_of(*failure_) == last_reported ||
        failure_->culprit_in_job() == known_culprit_->load())
      return;
    const std::string line =
        text("ccl: a call of rank {} failed, and the program never asked: {}: {}\n", rank_,
             to_string(failure_->code()), failure_->what());
    (void)std::fputs(line.c_str(), stderr);
    ExitStatus::force_failure();
  }

 private:
  [[nodiscard]] std::uint64_t digest_of(const Error& failure) const {
    return siphash({communicator_, 0}, bytes_of(failure.what()));
  }

  /// A thread that drives several ranks needs to hear of their failure from only one of them.
  static inline thread_local std::uint64_t last_reported = 0;

  ForkGuard guard_;
  int rank_;
  std::uint64_t communicator_ = 0;
  std::optional<ExitHook> at_exit_;
  /// Related communicators share this, since one fault may fail several and the program needs to
  /// hear of it only once. It is sequentially consistent, since it is rarely used.
  std::shared_ptr<std::atomic<int>> known_culprit_ = std::make_shared<std::atomic<int>>(-1);
  std::mutex mutex_;
  MaybeError failure_;
  bool dismissed_ = false;
};

}  // namespace ccl::inline v1::detail
