#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../bootstrap/peer_info.hpp"
#include "../util/codec.hpp"
#include "../util/lists.hpp"
#include "control_channel.hpp"

namespace ccl::inline v1::detail {

/// Where a communicator stands in its job: the communicator that a bootstrap made, and all that
/// were split or shrunk from it.
struct Origin {
  std::string name = "the job's communicator";
  /// Each rank's number in the job. Empty for the job's first communicator.
  std::vector<int> job_ranks{};
};

/// Unlike `Encoder::error`, it keeps the culprit's rank in the job.
[[gnu::cold]] inline Encoder& encode_failure(Encoder& out, const MaybeError& failure) {
  out.value(static_cast<std::uint8_t>(failure ? 1 : 0));
  return failure ? out.error(*failure).value(failure->culprit_in_job().value_or(-1)) : out;
}

[[gnu::cold]] inline MaybeError decode_failure(Decoder& in) {
  if (in.value<std::uint8_t>() == 0) return {};
  const Error error = in.error();
  const int job_rank = in.value<int>();
  return Error{error.code(), error.what(), error.culprit(),
               job_rank < 0 ? std::nullopt : std::optional{job_rank}};
}

/// Words a communicator's errors so that they name the first cause in the whole job. Any thread.
class Attribution {
 public:
  Attribution(int rank, Origin origin, const std::vector<PeerInfo>& peer_infos)
      : rank_{rank},
        origin_{std::move(origin)},
        peer_infos_{peer_infos},
        has_related_comms_{!origin_.job_ranks.empty()} {}

  [[nodiscard]] const std::string& name() const { return origin_.name; }

  /// The same on all ranks, once they have met. The nonce itself is secret.
  [[nodiscard]] std::uint64_t id() const { return siphash(peer_infos_.front().nonce, {}); }

  [[nodiscard]] const Peer& peer(int rank) const { return item(peer_infos_, rank).peer; }

  [[nodiscard]] int job_rank(int rank) const {
    return origin_.job_ranks.empty() ? rank : item(origin_.job_ranks, rank);
  }

  /// Empty if that rank of the job is not in this communicator.
  [[nodiscard]] std::optional<int> rank_of(std::optional<int> in_job) const {
    for (int rank = 0; in_job && rank < count_of(peer_infos_); ++rank) {
      if (job_rank(rank) == *in_job) return rank;
    }
    return {};
  }

  /// A rank of another job is known here by its process, if that has only one rank.
  [[nodiscard, gnu::cold]] std::optional<int> job_rank_in(std::uint64_t process) const {
    std::optional<int> found;
    for (int rank = 0; rank < count_of(peer_infos_); ++rank) {
      if (peer(rank).process != process) continue;
      if (found) return {};
      found = job_rank(rank);
    }
    return found;
  }

  /// The origin of a communicator of these ranks. From here on errors say which one they are of.
  [[gnu::cold]] Origin derive(std::string name, std::vector<int> ranks) {
    // Relaxed: it only chooses a wording.
    has_related_comms_.store(true, std::memory_order_relaxed);
    for (int& rank : ranks) rank = job_rank(rank);
    return {std::move(name), std::move(ranks)};
  }

  /// The failure of a related communicator that `rank` is dealing with, or none.
  [[gnu::cold]] void set_cause(int rank, const MaybeError& cause) {
    const std::lock_guard lock{mutex_};
    std::erase_if(causes_, [rank](const Cause& known) { return known.rank == rank; });
    if (cause) causes_.push_back({rank, *cause});
  }

  [[nodiscard, gnu::cold]] MaybeError cause_of(int rank) const {
    const std::lock_guard lock{mutex_};
    for (const Cause& known : causes_) {
      if (known.rank == rank) return known.error;
    }
    return {};
  }

  /// Keeps the first cause for which a rank has left. Returns whether this is it.
  [[gnu::cold]] bool set_cause_of_leaving(const Error& cause) {
    const std::lock_guard lock{mutex_};
    if (cause_of_leaving_) return false;
    cause_of_leaving_ = cause;
    return true;
  }

  /// Any rank that leaves from here on has done so because of it.
  [[gnu::cold]] void set_deadlock(const Error& verdict) {
    const std::lock_guard lock{mutex_};
    deadlock_ = verdict;
  }

  /// For an error in this communicator's own numbers.
  [[nodiscard, gnu::cold]] Error explain(const Error& error) const {
    const int rank = error.culprit().value_or(-1);
    const bool blames = rank >= 0 && rank < count_of(peer_infos_);
    if (blames && (error.code() == Errc::peer_lost || error.code() == Errc::aborted)) {
      if (const MaybeError cause = likely_cause(rank)) return consequence(*cause, job_rank(rank));
    }
    return locate(error);
  }

  /// Adds the communicator, and the culprit's process and rank in the job.
  [[nodiscard, gnu::cold]] Error locate(const Error& error) const {
    if (!has_related_comms_.load(std::memory_order_relaxed)) return error;
    const int rank = error.culprit().value_or(-1);
    if (rank < 0 || rank >= count_of(peer_infos_))
      return {error.code(), text("in {}: {}", name(), error.what())};
    return {
        error.code(),
        text("{} of the job is at fault in {}{}: {}", describe_rank(peer(rank), job_rank(rank)),
             name(), origin_.job_ranks.empty() ? "" : text(", as its rank {}", rank), error.what()),
        rank, job_rank(rank)};
  }

  /// A related communicator's failure as this one's. It keeps the rank `absent` of the job, if
  /// given, from its calls here.
  [[nodiscard, gnu::cold]] Error consequence(const Error& cause, std::optional<int> absent) const {
    constexpr std::string_view sequel = "; since then, ";
    const std::string_view words = cause.what();
    std::string message{words.substr(0, words.find(sequel))};
    if (absent && absent != cause.culprit_in_job())
      message += text("{}rank {} of the job has not gone on in {}", sequel, *absent, name());
    return {cause.code(), message, rank_of(cause.culprit_in_job()), cause.culprit_in_job()};
  }

 private:
  struct Cause {
    int rank;
    Error error;
  };

  /// A rank tells only its neighbours, so the others go by the first rank that left with a cause.
  [[nodiscard]] MaybeError likely_cause(int rank) const {
    const bool has_told = rank == rank_ || has_rank(neighbours(rank_, count_of(peer_infos_)), rank);
    MaybeError told = cause_of(rank);
    const std::lock_guard lock{mutex_};
    if (deadlock_) return deadlock_;
    return has_told ? told : cause_of_leaving_;
  }

  int rank_;
  Origin origin_;
  const std::vector<PeerInfo>& peer_infos_;
  std::atomic<bool> has_related_comms_;

  mutable std::mutex mutex_;  ///< Guards what follows.
  std::vector<Cause> causes_;
  MaybeError cause_of_leaving_;
  MaybeError deadlock_;
};

}  // namespace ccl::inline v1::detail
