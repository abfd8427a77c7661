#pragma once

#include "../bootstrap/peer_info.hpp"
#include "control_channel.hpp"

namespace ccl::inline v1::detail {

/// A communicator's position in its job. A job is a communicator that a bootstrap made, together
/// with all that were split or shrunk from it. A job rank is a rank in that first communicator.
struct Origin {
  static constexpr const char* first_name = "the job's communicator";

  std::string name = first_name;
  /// The job rank of each rank. It is empty for the job's first communicator.
  std::vector<int> job_ranks{};
  /// Tells a split from the communicators whose sockets it shares, like MPI's context ID. It is the
  /// same on all its ranks, and 0 unless the communicator is a split.
  std::uint64_t context = 0;
};

/// Rewrites a communicator's errors so that they name the root cause in the whole job. Any thread
/// may use it.
class Attribution {
 public:
  Attribution(int rank, Origin&& origin, const std::vector<PeerInfo>& peer_infos) noexcept
      : rank_{rank},
        origin_{std::move(origin)},
        peer_infos_{peer_infos},
        has_related_comms_{!origin_.job_ranks.empty()} {}

  [[nodiscard]] const std::string& name() const { return origin_.name; }

  [[nodiscard]] std::uint64_t context() const { return origin_.context; }

  /// Call this after the bootstrap, before other threads read `id`. The nonce itself is secret.
  void assign_id() { id_ = siphash(peer_infos_.front().nonce, {}); }

  /// Returns a number that identifies the communicator, and is equal on all its ranks.
  [[nodiscard]] std::uint64_t id() const { return id_; }

  [[nodiscard]] const Peer& peer(int rank) const { return item(peer_infos_, rank).peer; }

  [[nodiscard]] int job_rank(int rank) const {
    return origin_.job_ranks.empty() ? rank : item(origin_.job_ranks, rank);
  }

  /// Returns nothing if that job rank is not in this communicator.
  [[nodiscard, gnu::cold]] std::optional<int> rank_of(std::optional<int> in_job) const {
    for (int rank = 0; in_job && rank < size(); ++rank) {
      if (job_rank(rank) == *in_job) return rank;
    }
    return {};
  }

  /// Identifies a rank of another job by its process, provided that the process has only one rank.
  [[nodiscard, gnu::cold]] std::optional<int> job_rank_of_process(std::uint64_t process) const {
    const auto ranks = ranks_where(size(), [&](int rank) { return peer(rank).process == process; });
    return ranks.size() == 1 ? std::optional{job_rank(ranks.front())} : std::nullopt;
  }

  /// Returns the origin of a new communicator of these ranks. After that, this communicator's
  /// errors say which communicator they belong to.
  [[gnu::cold]] Origin derive(std::string name, std::vector<int> ranks) {
    // Relaxed: it only chooses a wording.
    has_related_comms_.store(true, std::memory_order_relaxed);
    for (int& rank : ranks) rank = job_rank(rank);
    return {std::move(name), std::move(ranks)};
  }

  /// Records which failure of a related communicator `rank` is handling, or that it handles none.
  [[gnu::cold]] void set_cause(int rank, const MaybeError& cause) {
    const std::lock_guard lock{mutex_};
    causes_.resize(peer_infos_.size());
    item(causes_, rank) = cause;
  }

  [[nodiscard, gnu::cold]] MaybeError cause_of(int rank) const {
    const std::lock_guard lock{mutex_};
    return causes_.empty() ? std::nullopt : item(causes_, rank);
  }

  /// Keeps the first failure because of which any rank has left. Returns whether this is the first.
  bool set_departure_cause(const Error& cause) {
    const std::lock_guard lock{mutex_};
    if (departure_cause_) return false;
    departure_cause_ = cause;
    return true;
  }

  /// Any rank that leaves after this call is taken to have left because of the deadlock.
  void set_deadlock(const Error& deadlock) {
    const std::lock_guard lock{mutex_};
    deadlock_ = deadlock;
  }

  [[nodiscard]] bool has_deadlock() const {
    const std::lock_guard lock{mutex_};
    return deadlock_.has_value();
  }

  /// Takes an error whose ranks are this communicator's. If it blames a rank that left because of
  /// another failure, returns that failure instead.
  [[nodiscard, gnu::cold]] Error explain(const Error& error) const {
    const int rank = culprit_of(error);
    if (rank >= 0 && (error.code() == Errc::peer_lost || error.code() == Errc::aborted)) {
      if (const MaybeError cause = likely_cause(rank)) return consequence(*cause, job_rank(rank));
    }
    return locate(error);
  }

  /// Adds the communicator's name, and the culprit's process and job rank.
  [[nodiscard, gnu::cold]] Error locate(const Error& error) const {
    if (!has_related_comms_.load(std::memory_order_relaxed)) return error;
    const int rank = culprit_of(error);
    if (rank < 0) return rank_error(error.code(), -1, "in {}: {}", name(), error.what());
    return {
        error.code(),
        text("{} of the job is at fault in {}{}: {}", describe_rank(peer(rank), job_rank(rank)),
             name(), origin_.job_ranks.empty() ? "" : text(", as its rank {}", rank), error.what()),
        rank, job_rank(rank)};
  }

  /// Restates a related communicator's failure as this one's. `absent` is the job rank, if any,
  /// that the failure keeps from making its calls here.
  [[nodiscard, gnu::cold]] Error consequence(const Error& cause, std::optional<int> absent) const {
    constexpr std::string_view separator = "; since then, ";
    const std::string_view original = cause.what();
    std::string message{original.substr(0, original.find(separator))};
    if (absent && absent != cause.culprit_in_job()) {
      message += text("{}rank {} of the job has not gone on in {}", separator, *absent, name());
    }
    return {cause.code(), message, rank_of(cause.culprit_in_job()), cause.culprit_in_job()};
  }

 private:
  [[nodiscard]] int size() const { return count_of(peer_infos_); }

  /// Returns a negative number unless the error blames a rank of this communicator.
  [[nodiscard]] int culprit_of(const Error& error) const {
    const int rank = error.culprit().value_or(-1);
    return rank < size() ? rank : -1;
  }

  /// A rank sends its cause only to its neighbours. The others assume the first departure's cause.
  [[nodiscard]] MaybeError likely_cause(int rank) const {
    const bool is_neighbour = rank == rank_ || index_of(neighbours(rank_, size()), rank) >= 0;
    const MaybeError sent = cause_of(rank);
    const std::lock_guard lock{mutex_};
    if (deadlock_) return deadlock_;
    return is_neighbour ? sent : departure_cause_;
  }

  int rank_;
  Origin origin_;
  const std::vector<PeerInfo>& peer_infos_;
  std::uint64_t id_ = 0;
  std::atomic<bool> has_related_comms_;

  mutable std::mutex mutex_;        ///< Guards what follows.
  std::vector<MaybeError> causes_;  ///< By rank. It stays empty until some rank has a cause.
  MaybeError departure_cause_;
  MaybeError deadlock_;
};

}  // namespace ccl::inline v1::detail
