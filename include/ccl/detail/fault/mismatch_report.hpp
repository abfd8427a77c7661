#pragma once

#include <cstdlib>

#include "status_query.hpp"

namespace ccl::inline v1::detail {

/// Turns two calls that differ into an error. The peer says where it made its call, and a few other
/// ranks vote on which of the two calls is the wrong one.
class MismatchReport {
 public:
  /// With this limit the error comes within a second, even if ranks are late or stopped.
  static constexpr std::chrono::milliseconds time_limit{500};

  MismatchReport(const ControlPlane& control, const CallRecord& own, int peer,
                 const CallRecord& other) noexcept
      : control_{control}, peer_{peer}, own_{own}, other_{other} {}

  /// Sends the queries that are due. Returns nothing while answers are outstanding.
  [[gnu::cold]] MaybeError poll(StatusQuery& status_query) noexcept {
    const int rank = control_.rank();
    const bool located = locate_other_call(status_query);
    bool someone_left = control_.is_gone(peer_);
    int margin = 0;  // The votes for this rank's call, less those for the peer's.
    int unanswered = 0;
    int voters = 0;
    for (int step = 1; own_.numbered && step < control_.size() && voters < max_voters; ++step) {
      const int voter = (rank + step) % control_.size();
      if (voter == peer_) continue;
      ++voters;
      if (const CallRecord* vote =
              status_query.ask(voter, {own_}, interval).state.find_call(own_)) {
        margin += (is_same_call(vote->call, own_.call) ? 1 : 0) -
                  (is_same_call(vote->call, other_.call) ? 1 : 0);
      } else {
        ++unanswered;
        someone_left = someone_left || control_.is_gone(voter);
      }
    }
    // A rank that has left may have sent an error of its own, which needs only a moment to arrive.
    const Clock::time_point now = control_.loop().now();
    if (someone_left) deadline_ = std::min(deadline_, now + 15 * interval);
    const bool decisive = unanswered == 0 || std::abs(margin) > unanswered;
    if (!(located && decisive) && now < deadline_) return {};
    // In gather_v and scatter_v, the root's counts say how large a part must be.
    if (margin == 0 && own_.call.root >= 0 && is_same_call(own_.call, other_.call))
      margin = own_.call.root == peer_ ? -1 : 1;
    if (margin == 0 && !own_.is_transfer()) margin = peer_ - rank;
    return margin >= 0 ? blame(peer_, other_, rank, own_) : blame(rank, own_, peer_, other_);
  }

 private:
  static constexpr std::chrono::milliseconds interval{10};
  static constexpr int max_voters = 3;

  /// Returns whether the peer has said where it made its call.
  bool locate_other_call(StatusQuery& status_query) noexcept {
    if (!other_.place.empty()) return true;
    const RankState& state = status_query.ask(peer_, {other_, own_}, interval).state;
    // A message of a later call shows that the peer did something else in this call.
    const CallRecord* earlier = state.find_call(own_);
    if (earlier != nullptr && !own_.same_sequence(other_) &&
        !is_same_call(earlier->call, own_.call)) {
      other_ = *earlier;
      return true;
    }
    if (!state.located || !is_same_call(state.located->call, other_.call) ||
        state.located->call.sequence != other_.call.sequence) {
      return false;
    }
    other_.place = state.located->place;
    return true;
  }

  [[gnu::cold]] static Error blame(int culprit, const CallRecord& wrong, int rank,
                                   const CallRecord& right) noexcept {
    return rank_error(Errc::mismatch, culprit,
                      "ranks disagree: rank {} is in {}, but rank {} is in {}", culprit,
                      wrong.to_string(), rank, right.to_string());
  }

  const ControlPlane& control_;
  int peer_;
  CallRecord own_;
  CallRecord other_;
  Clock::time_point deadline_ = control_.loop().now() + time_limit;
};

}  // namespace ccl::inline v1::detail
