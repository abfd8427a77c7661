#pragma once

#include "../control/control_plane.hpp"
#include "call_record.hpp"

namespace ccl::inline v1::detail {

/// A communicator's view of the same rank's other communicators. Those of the same job, its
/// siblings, share failures with it. To follow waits, it also sees other jobs' communicators that
/// the same thread calls. Any thread may use it.
class RelatedComms {
 public:
  /// A wait that lasts this long is reported to the control thread.
  static constexpr std::chrono::milliseconds stall_threshold{100};

  using Waits = std::array<std::optional<RankWait>, wait_kinds>;

  /// `parent` is null for a job's first communicator.
  [[gnu::cold]] RelatedComms(ControlPlane& control, const RelatedComms* parent)
      : control_{control},
        registry_{parent != nullptr ? parent->registry_ : instance_of_process<Registry>()},
        job_{parent != nullptr ? parent->job_ : std::make_shared<Job>()} {
    control.health().on_read = [this](const Error& failure) { on_failure_read(failure); };
  }
  [[gnu::cold]] ~RelatedComms() {
    const std::lock_guard lock{registry_.mutex};
    for (std::list<RelatedComms*>* comms : {&registry_.comms, &job_->comms})
      erase_where(*comms, [this](const RelatedComms* one) { return one == this; });
    if (job_->source != this) return;
    job_->source = nullptr;
    job_->reader = caller_;
    force_slow_path();
  }

  /// Call this after the bootstrap. From then on, this communicator's waits can be followed.
  [[gnu::cold]] void register_comm() {
    control_.attribution().assign_id();
    const std::lock_guard lock{registry_.mutex};
    if (job_->id == 0) job_->id = id();
    registry_.comms.push_back(this);
    job_->comms.push_back(this);
  }

  /// Call this when init can no longer fail. Its failure then affects siblings.
  [[gnu::cold]] void activate() {
    const std::lock_guard lock{registry_.mutex};
    is_active_ = true;
  }

  /// Returns whether the communicator has been joined, and not replaced since.
  [[nodiscard]] bool is_active() const {
    const std::lock_guard lock{registry_.mutex};
    return is_active_;
  }

  /// Call this for each accepted call. Relaxed: the load only decides whether to take the lock.
  void on_call() {
    if (fast_caller_.load(std::memory_order_relaxed) != ::pthread_self()) on_call_slow();
  }

  /// Records that this communicator's failure has ended a call. Until the thread that saw it makes
  /// another accepted call, the failure is the reason why this rank is missing from its siblings.
  [[gnu::cold]] void record_failure(const Error& failure) {
    const std::lock_guard lock{registry_.mutex};
    if (!is_active_) return;
    if (!job_->cause || caller_ == ::pthread_self()) job_->reader = ::pthread_self();
    if (!job_->cause) set_cause(failure);
    const std::optional<int> culprit = failure.culprit_in_job();
    for (RelatedComms* other : job_->comms) {
      if (is_sibling(other) && (!culprit || other->contains(*culprit)))
        other->sibling_failure_ = failure;
    }
    force_slow_path();
  }

  /// Returns the failure that this rank is handling, or that is about to end a host call's wait.
  [[nodiscard, gnu::cold]] MaybeError cause() const noexcept {
    const std::lock_guard lock{registry_.mutex};
    // A rank that a shrink has not yet given this communicator is merely late in it.
    if (!is_active_) return {};
    if (job_->cause) return job_->cause;
    for (RelatedComms* other : job_->comms) {
      if (!is_sibling(other) || !other->failed()) continue;
      for (const std::optional<RankWait>& wait : other->waits_) {
        if (wait && wait->in.activity == Activity::host) return other->failure();
      }
    }
    return {};
  }

  /// Returns the latest failure of a sibling that a rank of this communicator has caused.
  [[nodiscard]] MaybeError sibling_failure() const {
    const std::lock_guard lock{registry_.mutex};
    return sibling_failure_;
  }

  [[nodiscard, gnu::cold]] bool any_has_failed() const noexcept {
    const std::lock_guard lock{registry_.mutex};
    for (RelatedComms* other : job_->comms) {
      if (is_sibling(other) && other->failed()) return true;
    }
    return false;
  }

  /// Returns a timeout that the given job rank has caused in a sibling.
  [[nodiscard, gnu::cold]] MaybeError timeout_by(int job_rank,
                                                 bool only_if_shrinking) const noexcept {
    const std::lock_guard lock{registry_.mutex};
    for (RelatedComms* other : job_->comms) {
      if (!is_sibling(other) || (only_if_shrinking && !other->control_.is_shrinking())) continue;
      MaybeError error = other->failure();
      if (error && error->code() == Errc::timeout && error->culprit_in_job() == job_rank)
        return error;
    }
    return {};
  }

  /// Only the control thread may call this and `own_waits`. It is the only writer, so it needs no
  /// lock to read.
  [[gnu::cold]] void set_wait(std::size_t kind, const std::optional<Wait>& wait) noexcept {
    const std::lock_guard lock{registry_.mutex};
    waits_[kind].reset();
    if (!wait) return;
    const Attribution& names = control_.attribution();
    const Peer& awaited = names.peer(wait->awaited);
    const int awaited_job_rank = names.job_rank(wait->awaited);
    waits_[kind].emplace(RankWait{*wait, job_->id, id(), names.name(), control_.rank(),
                                  names.job_rank(control_.rank()), awaited_job_rank,
                                  awaited.process, describe_rank(awaited, awaited_job_rank),
                                  control_.addresses_of(wait->awaited)});
  }

  [[nodiscard]] const Waits& own_waits() const { return waits_; }

  /// Returns this rank's waits in all its communicators, starting with this one.
  [[nodiscard, gnu::cold]] std::list<RankWait> waits() const noexcept {
    constexpr std::size_t max_waits = 32;
    const std::lock_guard lock{registry_.mutex};
    std::list<RankWait> all;
    for (const std::optional<RankWait>& wait : waits_) {
      if (wait) all.push_back(*wait);
    }
    for (const RelatedComms* other : registry_.comms) {
      const bool same_rank =
          other->job_ == job_ || (other->job_->id != job_->id && other->caller_ == caller_);
      if (other == this || !same_rank || other->failed()) continue;
      for (const std::optional<RankWait>& wait : other->waits_) {
        if (!wait || all.size() == max_waits) continue;
        all.emplace_back(*wait).awaited_is_gone = other->control_.is_gone(wait->awaited);
      }
    }
    return all;
  }

  /// Sends a status message from `rank` to `peer` in another communicator, if that still exists.
  void forward(std::uint64_t communicator, int rank, int peer, ByteView body) const noexcept {
    const std::lock_guard lock{registry_.mutex};
    for (const RelatedComms* other : registry_.comms) {
      ControlPlane& control = other->control_;
      if (other->id() == communicator && control.rank() == rank && control.is_rank(peer)) {
        return control.send(peer, MessageKind::status_query, body);
      }
    }
  }

  [[gnu::cold]] void begin_shrink(const std::vector<int>& excluded) {
    const std::lock_guard lock{registry_.mutex};
    shrink_ = {excluded, ::pthread_self(), Clock::now()};
  }

  /// `successor` belongs to the new communicator. It is null if the shrink failed.
  [[gnu::cold]] void end_shrink(const ControlPlane* successor) {
    const std::lock_guard lock{registry_.mutex};
    shrink_->has_ended = true;
    if (successor == nullptr) return;
    is_active_ = false;
    for (int rank = 0, kept = 0; rank < control_.size(); ++rank) {
      const int job_rank = control_.attribution().job_rank(rank);
      if (kept < successor->size() && successor->attribution().job_rank(kept) == job_rank) {
        ++kept;
        continue;
      }
      for (RelatedComms* other : job_->comms) {
        if (is_sibling(other) && other->contains(job_rank)) other->has_lost_rank_ = true;
      }
    }
    if (job_->cause) set_cause({});
  }

  /// If this rank is in its call of `shrink`, returns the ranks that it excludes.
  [[nodiscard]] std::optional<std::vector<int>> excluded_in_shrink() const {
    const std::lock_guard lock{registry_.mutex};
    if (!shrink_ || shrink_->has_ended) return std::nullopt;
    return shrink_->excluded;
  }

  /// Returns the siblings' calls of `shrink` that have stalled.
  [[nodiscard, gnu::cold]] std::list<PendingShrink> shrinks() const noexcept {
    const std::lock_guard lock{registry_.mutex};
    std::list<PendingShrink> pending;
    for (RelatedComms* other : job_->comms) {
      const std::optional<ShrinkCall>& shrink = other->shrink_;
      if (!is_sibling(other) || !shrink || shrink->has_ended) continue;
      if (Clock::now() - shrink->since < stall_threshold) continue;
      // In a group, `shrink` runs on a thread of its own.
      pending.push_back({other->id(), shrink->excluded,
                         has_called_ && caller_ != shrink->thread && caller_ != other->caller_});
    }
    return pending;
  }

  /// If another rank's `shrink` waits for this rank to call it too, returns the failure that led to
  /// it. With `also_if_begun`, the shrink counts as waiting until this rank's call has ended.
  [[nodiscard, gnu::cold]] MaybeError failure_behind(const PendingShrink& shrink,
                                                     bool also_if_begun) const noexcept {
    const std::lock_guard lock{registry_.mutex};
    const RelatedComms* const other = sibling_needed_by(shrink);
    if (other == nullptr || (other->shrink_ && (!also_if_begun || other->shrink_->has_ended))) {
      return {};
    }
    return other->failure();
  }

  /// If another rank's `shrink` waits for this rank and has priority over this communicator's,
  /// returns the name of its communicator. Otherwise the name is empty.
  [[nodiscard, gnu::cold]] std::string sibling_to_shrink_first(
      const PendingShrink& shrink) const noexcept {
    const std::lock_guard lock{registry_.mutex};
    const RelatedComms* const other = sibling_needed_by(shrink);
    if (other == nullptr || other->shrink_ ||
        std::pair{other->control_.size(), other->id()} < std::pair{control_.size(), id()}) {
      return {};
    }
    return other->control_.attribution().name();
  }

 private:
  /// Lists the communicators of the process. Each shared library may have its own registry, so a
  /// job uses that of its first communicator.
  struct Registry {
    std::mutex mutex{};                ///< Also guards each communicator's members and its job.
    std::list<RelatedComms*> comms{};  ///< Oldest first.
  };

  /// The state that one rank's communicators of a job share.
  struct Job {
    std::uint64_t id = 0;
    /// Oldest first. A stalled rank looks at them often, and the process may have many other ranks.
    std::list<RelatedComms*> comms;
    MaybeError cause;                      ///< The failure that the rank is handling.
    const RelatedComms* source = nullptr;  ///< The communicator that had it.
    pthread_t reader{};                    ///< The thread that has seen it.
    /// Expires when the cause has been sent to the neighbours in all communicators.
    std::weak_ptr<void> in_flight;
    Clock::time_point send_deadline;
  };

  struct ShrinkCall {
    std::vector<int> excluded;
    pthread_t thread;
    Clock::time_point since;
    bool has_ended = false;
  };

  static constexpr std::chrono::milliseconds send_timeout{250};

  [[nodiscard]] std::uint64_t id() const { return control_.attribution().id(); }
  [[nodiscard]] bool failed() const { return control_.health().failed(); }
  [[nodiscard]] MaybeError failure() const { return control_.health().recorded(); }
  [[nodiscard]] bool contains(int job_rank) const {
    return control_.attribution().rank_of(job_rank).has_value();
  }

  /// `other` is one of the job's. A communicator that a shrink has replaced is no sibling.
  [[nodiscard]] bool is_sibling(const RelatedComms* other) const {
    return other != this && other->is_active_;
  }

  /// Returns this rank's handle of the communicator that is being shrunk, unless it is excluded.
  [[nodiscard]] const RelatedComms* sibling_needed_by(const PendingShrink& shrink) const {
    for (RelatedComms* other : job_->comms) {
      if (!is_sibling(other) || other->id() != shrink.communicator) continue;
      if (index_of(shrink.excluded, other->control_.rank()) < 0) return other;
    }
    return nullptr;
  }

  /// Makes the next call on each sibling check whether it ends the handling of the cause.
  void force_slow_path() const {
    for (RelatedComms* other : job_->comms) {
      if (is_sibling(other)) other->fast_caller_.store({}, std::memory_order_relaxed);
    }
  }

  [[gnu::cold, gnu::noinline]] void on_call_slow() {
    const std::lock_guard lock{registry_.mutex};
    caller_ = ::pthread_self();
    has_called_ = true;
    fast_caller_.store(caller_, std::memory_order_relaxed);
    if (job_->cause && job_->reader == caller_) set_cause({});
  }

  [[gnu::cold]] void set_cause(const MaybeError& cause) {
    const std::shared_ptr<void> in_flight = std::make_shared<char>();
    job_->cause = cause;
    job_->source = cause ? this : nullptr;
    job_->in_flight = in_flight;
    job_->send_deadline = Clock::now() + send_timeout;
    control_.send_cause(cause, in_flight);
    for (RelatedComms* other : job_->comms) {
      if (is_sibling(other) && !other->has_lost_rank_) other->control_.send_cause(cause, in_flight);
    }
  }

  /// Waits until the neighbours have been sent the cause. The error may end the process as soon as
  /// the program has it, and the ranks that then miss this one must know why.
  [[gnu::cold]] void on_failure_read(const Error& failure) {
    record_failure(failure);
    std::unique_lock lock{registry_.mutex};
    const std::weak_ptr<void> in_flight = job_->in_flight;
    const Clock::time_point deadline = job_->send_deadline;
    lock.unlock();
    while (!in_flight.expired() && Clock::now() < deadline) ::usleep(100);
  }

  /// Equals `caller_`, unless the next call must take the slow path.
  std::atomic<pthread_t> fast_caller_{};
  ControlPlane& control_;
  Registry& registry_;
  std::shared_ptr<Job> job_;
  pthread_t caller_ = ::pthread_self();  ///< The thread that made the latest call.
  bool has_called_ = false;
  bool is_active_ = false;
  /// A shrink has dropped one of this communicator's ranks, so its cause is never withdrawn.
  bool has_lost_rank_ = false;
  MaybeError sibling_failure_;
  Waits waits_;
  std::optional<ShrinkCall> shrink_;
};

}  // namespace ccl::inline v1::detail
