#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>
#include <vector>

#include "status_query.hpp"

namespace ccl::inline v1::detail {

/// Turns two calls that differ into an error. The peer says where it made its call, and a few
/// other ranks say which of the two is the odd one.
class MismatchReport {
 public:
  /// So that the error comes within a second, whoever is late or stopped.
  static constexpr std::chrono::milliseconds patience{500};

  MismatchReport(int rank, int size, CallRecord own, int peer, CallRecord other,
                 Clock::time_point now)
      : rank_{rank},
        peer_{peer},
        own_{std::move(own)},
        other_{std::move(other)},
        deadline_{now + patience} {
    constexpr std::size_t max_witnesses = 3;
    if (!own_.numbered) return;
    for (int step = 1; step < size && witnesses_.size() < max_witnesses; ++step) {
      if ((rank + step) % size != peer) witnesses_.push_back((rank + step) % size);
    }
  }

  /// Empty while answers are awaited.
  [[gnu::cold]] MaybeError settle(StatusQuery& status_query, const ControlPlane& control) {
    const bool located = hear_peer(status_query);
    bool someone_left = control.is_gone(peer_);
    int lead = 0;
    int unheard = 0;
    for (const int witness : witnesses_) {
      const CallRecord* call =
          status_query.ask(witness, {own_}, interval).answer.counterpart_of(own_);
      if (call == nullptr) {
        ++unheard;
        someone_left = someone_left || control.is_gone(witness);
      } else {
        lead += (is_same_call(call->call, own_.call) ? 1 : 0) -
                (is_same_call(call->call, other_.call) ? 1 : 0);
      }
    }
    // A rank that has left may have come to a verdict, which is then on its way.
    const Clock::time_point now = control.loop().now();
    if (someone_left) deadline_ = std::min(deadline_, now + 15 * interval);
    const bool clear = unheard == 0 || std::max(lead, -lead) > unheard;
    if (!(located && clear) && now < deadline_) return {};
    if (lead == 0 && !own_.is_transfer()) lead = peer_ - rank_;
    return lead >= 0 ? verdict(peer_, other_, rank_, own_) : verdict(rank_, own_, peer_, other_);
  }

 private:
  static constexpr std::chrono::milliseconds interval{10};

  /// Whether the peer has said where it made its call.
  bool hear_peer(StatusQuery& status_query) {
    if (!other_.place.empty()) return true;
    const Answer& answer = status_query.ask(peer_, {other_, own_}, interval).answer;
    // A message of a later call shows that the peer did something else in this one.
    const CallRecord* earlier = answer.counterpart_of(own_);
    if (earlier != nullptr && !own_.has_number_of(other_) &&
        !is_same_call(earlier->call, own_.call)) {
      other_ = *earlier;
      return true;
    }
    for (const CallRecord& seen : answer.lookalike) {
      if (!is_same_call(seen.call, other_.call) || seen.call.sequence != other_.call.sequence)
        continue;
      other_.place = seen.place;
      return true;
    }
    return false;
  }

  static Error verdict(int culprit, const CallRecord& odd, int rank, const CallRecord& usual) {
    return {Errc::mismatch,
            text("ranks disagree: rank {} is in {}, but rank {} is in {}", culprit, odd.to_string(),
                 rank, usual.to_string()),
            culprit};
  }

  int rank_;
  int peer_;
  CallRecord own_;
  CallRecord other_;
  std::vector<int> witnesses_;
  Clock::time_point deadline_;
};

}  // namespace ccl::inline v1::detail
