#pragma once

#include "../util/deadline.hpp"
#include "rank_errors.hpp"
#include "rendezvous_wire.hpp"

namespace ccl::inline v1::detail {

/// The root's state for one communicator: which ranks have joined, the outcome, and which ranks
/// have been sent it. It does no I/O and reads no clock.
///
/// A colocated rank is one in the root's own process. Such ranks get the outcome last, because they
/// may then exit and take the root with them.
class RootSession {
 public:
  /// `reusable` means that another session of the same name may follow.
  RootSession(const JoinRequest& first, bool reusable, Clock::time_point now)
      : name{first.name},
        reusable_{reusable},
        first_rank_{first.rank},
        size_{first.size},
        last_progress_{now} {}

  std::string name;
  /// Where the root listens, for messages. It is empty for a job on one host.
  std::string addresses;

  /// Returns false if the request is for a later session. It may move from `request`.
  [[gnu::cold]] bool add(JoinRequest& request, bool colocated, Clock::time_point now) {
    const int known = index_of_rank(request.rank);
    if (known >= 0) {
      const JoinRequest& earlier = item(members_, known).request;
      if (earlier.nonce == request.nonce) return true;
      if (failure_ && reusable_ && earlier.thread == request.thread) return false;
    }
    if (decided() && !failure_) return false;

    // Late arrivals must not delay the news of a death.
    if (failure_ != Errc::peer_lost) last_progress_ = now;
    if (request.timeout.count() > 0) timeout_ = std::min(timeout_, request.timeout);
    if (colocated && colocated_rank_ < 0) colocated_rank_ = request.rank;
    ++arrivals_;
    while (count_of(by_rank_) < request.size) by_rank_.push_back(-1);
    if (const MaybeError error = validate(request)) fail(*error, now);
    if (known >= 0) return true;

    bool new_site = call_sites_.size() < max_call_sites;
    for (const int other : call_sites_)
      new_site &= item(members_, other).request.site != request.site;
    if (new_site) call_sites_.push_back(count_of(members_));
    item(by_rank_, request.rank) = count_of(members_);
    all_want_part_ = all_want_part_ && !request.wanted.empty();
    members_.push_back({std::move(request), colocated});
    ++(colocated ? unanswered_colocated_ : unanswered_remote_);
    if (!decided() && all_joined()) complete();
    return true;
  }

  /// Records that `rank` has been sent the outcome, or has disconnected.
  [[gnu::cold]] void remove(int rank, Clock::time_point now) {
    if (!decided()) {
      fail(rank_error(Errc::peer_lost, rank, "rank {} was lost while the ranks were joining", rank),
           now);
    }
    Member& removed = item(members_, index_of_rank(rank));
    if (std::exchange(removed.answered, true)) return;
    --(removed.colocated ? unanswered_colocated_ : unanswered_remote_);
    if (!failure_) last_progress_ = now;
  }

  [[gnu::cold]] void check_timeout(Clock::time_point now) {
    if (decided() || now < deadline_after(timeout_, last_progress_)) return;
    fail(missing_ranks_error(timeout_), now);
  }

  /// Does nothing if the session has an outcome already.
  [[gnu::cold]] void fail(const Error& error, Clock::time_point now) {
    if (decided()) return;
    outcome_ = pack(RootReply::failure, MaybeError{error});
    failure_ = error.code();
    last_progress_ = now;
  }

  /// Returns a text that names the late ranks, once, when a warning is due. Otherwise it is empty.
  [[gnu::cold]] std::string take_warning(Clock::time_point now) {
    const auto delay = warning_delay(timeout_);
    if (decided() || now < last_progress_ + delay || std::exchange(warned_, true)) return {};
    return missing_ranks_error(delay).what();
  }

  [[nodiscard]] bool decided() const { return is_complete_ || failure_; }

  /// Returns the frame that a member gets: its table or a failure. It lasts until the next call.
  [[nodiscard, gnu::cold]] ByteView outcome_for(int rank) {
    if (is_complete_ && all_want_part_)
      build_table(item(members_, index_of_rank(rank)).request.wanted);
    return outcome_;
  }

  /// Returns -1 if no colocated rank has joined.
  [[nodiscard]] int colocated_rank() const { return colocated_rank_; }

  /// Returns the shortest timeout that any rank asked for.
  [[nodiscard]] std::chrono::milliseconds timeout() const { return timeout_; }

  [[nodiscard]] bool may_answer_colocated(Clock::time_point now) const {
    return decided() &&
           ((unanswered_remote_ == 0 && !expects_more()) || now >= last_progress_ + grace_time());
  }

  /// Returns whether every rank that has joined, or is still expected to, has the outcome.
  [[nodiscard]] bool all_answered() const {
    return unanswered_remote_ + unanswered_colocated_ == 0 &&
           (reusable_ ? !expects_more() : all_joined());
  }

  /// Returns whether the remaining ranks have had long enough to fetch the outcome.
  [[nodiscard]] bool expired(Clock::time_point now) const {
    return decided() && now >= last_progress_ + retention_time();
  }

  /// Returns when the session must next be looked at, even if nothing arrives.
  [[nodiscard]] Clock::time_point next_deadline(Clock::time_point now) const {
    if (decided()) {
      return last_progress_ +
             (now < last_progress_ + grace_time() ? grace_time() : retention_time());
    }
    return warned_ ? deadline_after(timeout_, last_progress_)
                   : last_progress_ + warning_delay(timeout_);
  }

 private:
  struct Member {
    JoinRequest request;
    bool colocated = false;
    bool answered = false;
  };

  static constexpr std::size_t max_call_sites = 64;

  /// Returns the rank's index in `members_`, or -1 if it has not joined.
  [[nodiscard]] int index_of_rank(int rank) const {
    return rank < count_of(by_rank_) ? item(by_rank_, rank) : -1;
  }

  [[nodiscard]] bool all_joined() const { return members_.size() == by_rank_.size(); }

  /// Ranks that are still connecting should hear of a failure, unless it is that they never came.
  [[nodiscard]] bool expects_more() const { return !all_joined() && failure_ != Errc::timeout; }

  /// How long colocated ranks wait for the others. It exceeds a rank's pause between retries.
  [[nodiscard]] std::chrono::milliseconds grace_time() const {
    return std::chrono::milliseconds{(failure_ ? 500 : 2000) + (size_ / 8)};
  }

  /// How long the outcome is kept. A failure must not linger where a new attempt would meet it.
  [[nodiscard]] std::chrono::milliseconds retention_time() const {
    if (failure_ && (reusable_ || arrivals_ >= by_rank_.size())) return grace_time();
    return grace_time() + std::min(timeout_, std::chrono::milliseconds{30'000});
  }

  [[nodiscard, gnu::cold]] MaybeError validate(const JoinRequest& request) const {
    if (request.withdrawal) return could_not_join(request.rank, *request.withdrawal);
    if (request.size != size_) {
      return rank_error(
          Errc::mismatch, std::max(first_rank_, request.rank),
          "the ranks disagree on their number: rank {} has size {} and rank {} has size {}",
          first_rank_, size_, request.rank, request.size);
    }
    for (const int other : call_sites_) {
      const JoinRequest& earlier = item(members_, other).request;
      if (!earlier.site.conflicts_with(request.site)) continue;
      return rank_error(Errc::mismatch, std::max(earlier.rank, request.rank),
                        "the ranks seem to make different communicators: rank {} at {}:{} and rank "
                        "{} at {}:{}; give each communicator a Config::name, and make them in the "
                        "same order on every rank",
                        earlier.rank, earlier.site.unit, earlier.site.line, request.rank,
                        request.site.unit, request.site.line);
    }
    if (index_of_rank(request.rank) < 0) return std::nullopt;
    const std::string_view first = item(members_, index_of_rank(request.rank)).request.origin;
    const std::string_view second = request.origin;
    return rank_error(
        Errc::mismatch, request.rank, "rank {} is claimed twice: by {} and by {}{}", request.rank,
        first.substr(0, 100), second.substr(0, 100),
        first == second ? "; communicators that are made at once need a Config::name each" : "");
  }

  [[nodiscard, gnu::cold]] Error missing_ranks_error(std::chrono::milliseconds waited) const {
    constexpr std::size_t max_named = 16;
    const auto missing =
        ranks_where(count_of(by_rank_), [&](int rank) { return index_of_rank(rank) < 0; });
    std::string names;
    for (std::size_t i = 0; i < std::min(missing.size(), max_named); ++i)
      append_rank(names, missing[i]);
    if (missing.size() > max_named) names += text(" and {} more", missing.size() - max_named);
    return rank_error(Errc::timeout, missing.front(),
                      "rank{} {} did not join within {}; {} of {} did{}{}",
                      missing.size() == 1 ? "" : "s", names, duration_text(waited), members_.size(),
                      size_, addresses.empty() ? "" : "; the root listens at ", addresses);
  }

  [[gnu::cold]] void complete() {
    is_complete_ = true;
    if (!all_want_part_) build_table(ranks_where(size_, [](int) { return true; }));
  }

  [[gnu::cold]] void build_table(const std::vector<int>& ranks) {
    Encoder out;
    out.value(RootReply::table);
    for (const int rank : ranks)
      out.value(rank).bytes(item(members_, index_of_rank(rank)).request.offer);
    outcome_ = out.take();
  }

  bool reusable_;
  int first_rank_;
  int size_;
  std::vector<Member> members_;
  // These two hold indices into `members_`.
  std::vector<int> by_rank_;     ///< As long as the largest size that any rank claimed.
  std::vector<int> call_sites_;  ///< The first rank that came from each call site.
  bool all_want_part_ = true;
  bool is_complete_ = false;
  bool warned_ = false;
  Clock::time_point last_progress_;
  std::chrono::milliseconds timeout_ = std::chrono::milliseconds::max();
  int colocated_rank_ = -1;
  std::size_t arrivals_ = 0;  ///< Includes processes that claim a rank that is taken.
  std::size_t unanswered_colocated_ = 0;
  std::size_t unanswered_remote_ = 0;
  Bytes outcome_;
  std::optional<Errc> failure_;
};

}  // namespace ccl::inline v1::detail
