#pragma once

#include "../../util/lists.hpp"
#include "../call_record.hpp"

// The survivors of a failure agree on a new communicator by Paxos. The proposed value is a
// communicator that all its members have already joined, which adds two steps between the phases:
//
//   leader     member
//   prepare    promise     who takes part, whom each excludes, and what each accepted before
//   members    offer       the proposed ranks, in order; the PeerInfo of each
//   table      joined      the PeerInfos; whether the member could join
//   accept     accepted
//   decided
//
// A rank that is lost before `accept` only costs a round. One that is lost later is a member of the
// new communicator on every rank, and fails it. Any message may be lost, so requests are repeated.
//
// Ranks lead in turn, one for each term. A rank that gives up on the leader starts the next term,
// and every rank that hears of that follows, including the old leader. So a leader that was only
// slow remains a member.
//
// A grow that the failure has interrupted may have returned on some ranks. Then all have accepted
// its communicator with `grow_ballot`, so that is what they decide on, and then shrink in turn.
// A rank that returns may drop this communicator, and so no longer count towards a majority. It
// floods `committed` first, which decides the shrink of the others.
//
// Every rank runs a Recovery, which is the Paxos acceptor and learner. The leader also runs a
// RecoveryLeader, the proposer. Participants is the failure detector that both use.

namespace ccl::inline v1::detail {

/// Each reply directly follows its request.
enum class ShrinkKind : std::uint8_t {
  ping,       ///< A rank's control thread always answers this, with one of the next three.
  absent,     ///< The rank has not called `shrink`.
  present,    ///< The rank is in `shrink`.
  withdrawn,  ///< The rank's `shrink` has failed.
  committed,  ///< Some rank has committed the grow that `accepted_grow` names. It is flooded.
  prepare,
  promise,
  members,
  offer,
  table,
  joined,
  accept,
  accepted,
  decided,
  aborted,  ///< The shrink fails with the message's error.
};

/// It is below the ballot of any leader.
inline constexpr std::uint64_t grow_ballot = 1;

/// A proposed communicator.
struct Proposal {
  /// The ballot of the round that made the proposal, or 0 if there is none.
  std::uint64_t ballot = 0;
  std::vector<int> members{};
  /// Whether some rank that is left out may still be alive.
  bool may_omit_live_ranks = false;
  bool is_decided = false;  ///< It is not sent, since the kind of message says so.
};

struct ShrinkMessage {
  ShrinkKind kind = ShrinkKind::ping;
  /// The term, and below it the leader's round. A ping and its answer have only the term.
  std::uint64_t ballot = 0;
  /// In `aborted`, its only member is the leader, whom the ranks that exclude it ignore.
  Proposal proposal{};
  /// In a promise, the ballot in which the sender accepted the proposal.
  std::uint64_t accepted_ballot = 0;
  /// In a table, those of all members, or else those of the recipient's `first_peers`.
  std::vector<Bytes> peer_infos{};
  MaybeError error{};
  /// The ranks that the sender has passed to `shrink`, sorted.
  std::vector<int> excluded{};
  /// In `absent`, the other communicators that the sender is shrinking.
  std::list<PendingShrink> shrinks{};
  /// In `absent`, whether a call of the sender is waiting for another rank.
  bool is_waiting = false;
  /// If the sender has accepted a grow, its number among the communicator's grows, from 1.
  std::uint64_t accepted_grow = 0;
  /// The size of the communicator. It is not sent, and must be set before the message is read.
  int size = 0;

  static std::uint64_t first_ballot(std::uint64_t term) { return term << 32; }
  [[nodiscard]] std::uint64_t term() const { return ballot >> 32; }

  [[gnu::cold]] void serialize(Archive& archive) {
    archive(kind, ballot, proposal.ballot, proposal.may_omit_live_ranks, accepted_ballot,
            peer_infos, error, shrinks, is_waiting, accepted_grow);
    serialize_ranks(archive, proposal.members);
    serialize_ranks(archive, excluded);
    archive.require(kind <= ShrinkKind::aborted && (kind != ShrinkKind::aborted || error) &&
                    (kind != ShrinkKind::offer || peer_infos.size() == 1));
  }

  /// Every rank gets the list of members, so a sorted list travels as the bounds of its runs.
  [[gnu::cold]] void serialize_ranks(Archive& archive, std::vector<int>& ranks) const {
    std::vector<int> bounds;
    for (const int rank : ranks) {
      !bounds.empty() && bounds.back() == rank ? bounds.pop_back() : bounds.push_back(rank);
      bounds.push_back(rank + 1);
    }
    archive(bounds);
    if (!archive.is_reading()) return;
    int previous = -1;
    for (int index = 0; index < count_of(bounds); ++index) {
      const int bound = item(bounds, index);
      if (bound <= previous || bound > size) return archive.require(false);
      for (int rank = previous; index % 2 == 1 && rank < bound; ++rank) ranks.push_back(rank);
      previous = bound;
    }
  }
};

}  // namespace ccl::inline v1::detail
