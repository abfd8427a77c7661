#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "../os/fork_guard.hpp"
#include "rank_state.hpp"

namespace ccl::inline v1::detail {

/// A communicator's view of the same rank's other communicators: those of its job, and for
/// following waits also any that the same thread calls. Any thread.
class RelatedComms {
 public:
  /// Longer, and a wait is worth a question.
  static constexpr std::chrono::milliseconds stall_threshold{100};

  /// `parent` is null for a job's first communicator.
  RelatedComms(ControlPlane& control, const RelatedComms* parent)
      : control_{control},
        registry_{parent != nullptr ? parent->registry_ : Registry::get()},
        job_{parent != nullptr ? parent->job_ : std::make_shared<Job>()} {
    control.on_failure_read([this](const Error& failure) { await_neighbours(failure); });
  }
  RelatedComms(const RelatedComms&) = delete;
  RelatedComms& operator=(const RelatedComms&) = delete;
  ~RelatedComms() {
    const std::lock_guard lock{registry_.mutex};
    std::erase(registry_.members, this);
    if (job_->source != this) return;
    job_->source = nullptr;
    job_->reader = caller_;
    rearm();
  }

  /// Once the ranks have met. From here on its waits can be followed.
  [[gnu::cold]] void enrol() {
    const std::lock_guard lock{registry_.mutex};
    if (job_->id == 0) job_->id = id();
    registry_.members.push_back(this);
  }

  /// Once the program is sure to get the communicator. From here on its failure concerns the
  /// others.
  [[gnu::cold]] void activate() {
    const std::lock_guard lock{registry_.mutex};
    is_active_ = true;
  }

  /// For each call that is admitted. Relaxed: it only says whether to take the lock.
  void note_call() {
    if (usual_caller_.load(std::memory_order_relaxed) != ::pthread_self()) note_unusual_call();
  }

  /// This communicator's failure has ended a call. Until the thread that learns so makes a call
  /// that is admitted, the failure is why this rank is missing from the job's other communicators.
  [[gnu::cold]] void note_failure(const Error& failure) {
    const std::lock_guard lock{registry_.mutex};
    if (!is_active_) return;
    if (!job_->cause || caller_ == ::pthread_self()) job_->reader = ::pthread_self();
    if (!job_->cause) set_cause(failure);
    const std::optional<int> culprit = failure.culprit_in_job();
    for (RelatedComms* other : of_job()) {
      if (!culprit || other->control_.attribution().rank_of(culprit)) other->concern_ = failure;
    }
    rearm();
  }

  /// The failure that this rank is dealing with, or that is about to end a host call's wait.
  [[nodiscard, gnu::cold]] MaybeError cause() const {
    const std::lock_guard lock{registry_.mutex};
    if (job_->cause) return job_->cause;
    for (const RelatedComms* other : of_job()) {
      for (const RankWait& wait : other->waits_) {
        if (wait.in.activity == Activity::host && other->control_.health().failed())
          return other->control_.health().recorded();
      }
    }
    return {};
  }

  /// The latest failure in the job that a rank of this communicator has caused.
  [[nodiscard]] MaybeError concern() const {
    const std::lock_guard lock{registry_.mutex};
    return concern_;
  }

  [[nodiscard, gnu::cold]] bool any_has_failed() const {
    const std::lock_guard lock{registry_.mutex};
    for (const RelatedComms* other : of_job()) {
      if (other->control_.health().failed()) return true;
    }
    return false;
  }

  /// A timeout that this rank of the job has caused in another communicator.
  [[nodiscard, gnu::cold]] MaybeError timeout_by(int job_rank, bool only_if_shrinking) const {
    const std::lock_guard lock{registry_.mutex};
    for (const RelatedComms* other : of_job()) {
      MaybeError failure = other->control_.health().recorded();
      if (failure && failure->code() == Errc::timeout && failure->culprit_in_job() == job_rank &&
          (!only_if_shrinking || other->control_.is_shrinking()))
        return failure;
    }
    return {};
  }

  /// On the control thread.
  [[gnu::cold]] RankWait describe(const Wait& wait) const {
    const std::lock_guard lock{registry_.mutex};
    return RankWait::of(wait, control_, job_->id);
  }

  void set_waits(std::vector<RankWait> waits) {
    const std::lock_guard lock{registry_.mutex};
    waits_ = std::move(waits);
  }

  /// This communicator's come first.
  [[nodiscard, gnu::cold]] std::vector<RankWait> waits() const {
    constexpr std::size_t max_waits = 32;
    const std::lock_guard lock{registry_.mutex};
    std::vector<RankWait> all = waits_;
    for (const RelatedComms* other : registry_.members) {
      const bool same_rank =
          other->job_ == job_ || (other->job_->id != job_->id && other->caller_ == caller_);
      if (other == this || !same_rank || other->control_.health().failed()) continue;
      for (const RankWait& wait : other->waits_) {
        if (all.size() == max_waits) return all;
        all.emplace_back(wait).awaited_is_gone = other->control_.is_gone(wait.awaited);
      }
    }
    return all;
  }

  /// Writes to `peer` as the rank `rank` of another communicator, if that is still there.
  [[gnu::cold]] void forward(std::uint64_t communicator, int rank, int peer, ByteView body) const {
    const std::lock_guard lock{registry_.mutex};
    for (const RelatedComms* other : registry_.members) {
      ControlPlane& control = other->control_;
      if (other->id() == communicator && control.rank() == rank && control.is_rank(peer))
        return control.write(peer, Recipient::status_query, body);
    }
  }

  [[gnu::cold]] void begin_shrink(const std::vector<int>& excluded) {
    const std::lock_guard lock{registry_.mutex};
    shrink_ = {excluded, ::pthread_self(), Clock::now()};
  }

  /// `heir` is of the new communicator, and null if there is none.
  [[gnu::cold]] void end_shrink(const ControlPlane* heir) {
    const std::lock_guard lock{registry_.mutex};
    shrink_->has_ended = true;
    if (heir == nullptr) return;
    is_active_ = false;
    for (int rank = 0, kept = 0; rank < control_.size(); ++rank) {
      const int job_rank = control_.attribution().job_rank(rank);
      if (kept < heir->size() && heir->attribution().job_rank(kept) == job_rank) {
        ++kept;
        continue;
      }
      for (RelatedComms* other : of_job()) {
        if (other->control_.attribution().rank_of(job_rank)) other->has_lost_rank_ = true;
      }
    }
    if (job_->cause) set_cause({});
  }

  /// Those of other communicators that have lasted a while.
  [[nodiscard, gnu::cold]] std::vector<PendingShrink> shrinks() const {
    const std::lock_guard lock{registry_.mutex};
    std::vector<PendingShrink> pending;
    for (const RelatedComms* other : of_job()) {
      const std::optional<Shrinking>& shrink = other->shrink_;
      if (!shrink || shrink->has_ended || Clock::now() - shrink->since < stall_threshold) continue;
      // In a group, `shrink` has a thread of its own.
      pending.push_back({other->id(), shrink->excluded,
                         has_called_ && caller_ != shrink->thread && caller_ != other->caller_});
    }
    return pending;
  }

  /// If another rank's `shrink` waits for this rank, the failure that it is to mend. With
  /// `also_if_begun`, that holds until this rank's own call of it has ended.
  [[nodiscard, gnu::cold]] MaybeError awaited_in(const PendingShrink& shrink,
                                                 bool also_if_begun) const {
    const std::lock_guard lock{registry_.mutex};
    const RelatedComms* const other = awaiting(shrink);
    if (other == nullptr || (other->shrink_ && (!also_if_begun || other->shrink_->has_ended)))
      return {};
    return other->control_.health().recorded();
  }

  /// The name of that communicator, if its `shrink` waits for this rank and goes before this one's.
  [[nodiscard, gnu::cold]] std::optional<std::string> goes_first(
      const PendingShrink& shrink) const {
    const std::lock_guard lock{registry_.mutex};
    const RelatedComms* const other = awaiting(shrink);
    if (other == nullptr || other->shrink_ ||
        std::pair{other->control_.size(), other->id()} < std::pair{control_.size(), id()})
      return {};
    return other->control_.attribution().name();
  }

 private:
  /// Each shared library may have its own, so a job keeps to its first communicator's.
  struct Registry {
    /// Never destroyed, since a communicator may outlive any static. A forked child starts anew.
    static Registry& get() {
      static Registry* current = nullptr;
      const auto no_fork = ForkWatch::get().hold();
      if (current == nullptr || !current->guard.original()) current = new Registry{current};
      return *current;
    }

    /// Only keeps it reachable for leak checkers.
    Registry* of_parent_process = nullptr;
    ForkGuard guard{};
    /// Also guards each member and its job.
    std::mutex mutex{};
    std::vector<RelatedComms*> members{};
  };

  /// What one rank's communicators of a job share.
  struct Job {
    std::uint64_t id = 0;
    MaybeError cause;
    const RelatedComms* source = nullptr;
    /// The thread that has learnt of the cause.
    pthread_t reader{};
    /// Expires when the neighbours in all communicators have been sent the cause.
    std::weak_ptr<void> sending;
    Clock::time_point sent_by;
  };

  struct Shrinking {
    std::vector<int> excluded;
    pthread_t thread;
    Clock::time_point since;
    bool has_ended = false;
  };

  static constexpr std::chrono::milliseconds longest_sending{250};

  [[nodiscard]] std::uint64_t id() const { return control_.attribution().id(); }

  /// The others that have not been replaced by a shrink.
  [[nodiscard, gnu::noinline]] std::vector<RelatedComms*> of_job() const {
    std::vector<RelatedComms*> others;
    for (RelatedComms* other : registry_.members) {
      if (other != this && other->job_ == job_ && other->is_active_) others.push_back(other);
    }
    return others;
  }

  [[nodiscard]] const RelatedComms* awaiting(const PendingShrink& shrink) const {
    for (const RelatedComms* other : of_job()) {
      if (other->id() == shrink.communicator && !has_rank(shrink.excluded, other->control_.rank()))
        return other;
    }
    return nullptr;
  }

  void rearm() const {
    for (RelatedComms* other : of_job()) other->usual_caller_.store({}, std::memory_order_relaxed);
  }

  [[gnu::cold, gnu::noinline]] void note_unusual_call() {
    const std::lock_guard lock{registry_.mutex};
    caller_ = ::pthread_self();
    has_called_ = true;
    usual_caller_.store(caller_, std::memory_order_relaxed);
    if (job_->cause && job_->reader == caller_) set_cause({});
  }

  void set_cause(const MaybeError& cause) {
    const std::shared_ptr<void> sending = std::make_shared<char>();
    job_->cause = cause;
    job_->source = cause ? this : nullptr;
    job_->sending = sending;
    job_->sent_by = Clock::now() + longest_sending;
    control_.tell_cause(cause, sending);
    for (RelatedComms* other : of_job()) {
      if (!other->has_lost_rank_) other->control_.tell_cause(cause, sending);
    }
  }

  /// The error may end the process as soon as the program has it, and the ranks that then miss this
  /// one must know why.
  [[gnu::cold]] void await_neighbours(const Error& failure) {
    note_failure(failure);
    std::unique_lock lock{registry_.mutex};
    const std::weak_ptr<void> sending = job_->sending;
    const Clock::time_point deadline = job_->sent_by;
    lock.unlock();
    while (!sending.expired() && Clock::now() < deadline)
      std::this_thread::sleep_for(std::chrono::microseconds{100});
  }

  /// The last caller, unless its next call has something to settle.
  std::atomic<pthread_t> usual_caller_{};
  ControlPlane& control_;
  Registry& registry_;
  std::shared_ptr<Job> job_;
  pthread_t caller_ = ::pthread_self();
  bool has_called_ = false;
  bool is_active_ = false;
  /// A shrink has left out one of its ranks, so the cause that it was told stands for good.
  bool has_lost_rank_ = false;
  MaybeError concern_;
  std::vector<RankWait> waits_;
  std::optional<Shrinking> shrink_;
};

}  // namespace ccl::inline v1::detail
