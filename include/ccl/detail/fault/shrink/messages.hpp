#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "../../../result.hpp"
#include "../../util/codec.hpp"
#include "../rank_state.hpp"

// How the survivors of a failure agree on a new communicator. A leader runs rounds of Paxos, whose
// value is a communicator that all its members have already joined:
//
//   leader          member
//   poll            promise    who takes part, whom each excludes, and what it has accepted before
//   roster          offer      the members, in order; a card from each
//   table           joined     all cards; whether the member could join
//   accept          accepted
//   decided
//
// A rank that is lost before `accept` only costs a round. One that is lost later is a member of the
// new communicator on every rank, and fails it. Any message may be lost, so requests are repeated.
//
// Ranks lead in turn, one for each term. A rank that gives up on the leader begins the next term,
// and all who hear of that follow, the old leader too. So a leader that was only slow stays a
// member.
namespace ccl::inline v1::detail {

enum class ShrinkMessageKind : std::uint8_t {
  /// Any rank's control thread answers a knock with one of the next three.
  knock,
  absent,
  present,
  resigned,
  poll,
  promise,
  roster,
  offer,
  table,
  joined,
  accept,
  accepted,
  decided,
  refused,
};

/// A communicator that was tried.
struct Attempt {
  /// Of the round that made it; 0 for none.
  std::uint64_t ballot = 0;
  std::vector<int> members{};
  /// Whether some rank that is left out may still be alive.
  bool has_absentees = false;

  [[nodiscard]] bool includes(int rank) const {
    return std::binary_search(members.begin(), members.end(), rank);
  }
};

struct ShrinkMessage {
  ShrinkMessage(ShrinkMessageKind of_kind = ShrinkMessageKind::knock, std::uint64_t in_ballot = 0)
      : kind{of_kind}, ballot{in_ballot} {}
  ShrinkMessage(ShrinkMessageKind of_kind, Attempt about)
      : kind{of_kind}, attempt{std::move(about)} {}

  ShrinkMessageKind kind;
  /// The term and then the leader's round in it. A knock and its answer have only the term.
  std::uint64_t ballot = 0;
  /// In `refused`, it has only the leader, whose word does not count for ranks that exclude it.
  Attempt attempt{};
  /// In a promise, the ballot in which `attempt` was accepted.
  std::uint64_t accepted_in = 0;
  std::vector<Bytes> peer_infos{};
  MaybeError error{};
  /// What the sender has passed to `shrink`, in order.
  std::vector<int> excluded{};
  /// In `absent`, the other communicators that the sender is shrinking.
  std::vector<PendingShrink> shrinks{};
  /// In `absent`, whether a call of the sender waits for another rank.
  bool is_waiting = false;

  static std::uint64_t first_ballot(std::uint64_t term) { return term << 32; }
  [[nodiscard]] std::uint64_t term() const { return ballot >> 32; }

  [[nodiscard, gnu::cold]] Bytes encode() const {
    Encoder out;
    out.value(kind).value(ballot).value(accepted_in).value(attempt.ballot);
    out.value(static_cast<std::uint8_t>((attempt.has_absentees ? 1 : 0) | (error ? 2 : 0) |
                                        (is_waiting ? 4 : 0)));
    encode_ranks(encode_ranks(out, attempt.members), excluded);
    encode_list(out, shrinks);
    out.value(static_cast<std::uint32_t>(peer_infos.size()));
    for (const Bytes& peer_info : peer_infos) out.bytes(peer_info);
    if (error) out.error(*error);
    return out.take();
  }

  [[gnu::cold]] static ShrinkMessage decode(Decoder& in, int size) {
    ShrinkMessage note{in.value<ShrinkMessageKind>(), in.value<std::uint64_t>()};
    note.accepted_in = in.value<std::uint64_t>();
    note.attempt.ballot = in.value<std::uint64_t>();
    const auto flags = in.value<std::uint8_t>();
    note.attempt.has_absentees = (flags & 1U) != 0;
    note.is_waiting = (flags & 4U) != 0;
    for (std::vector<int>* ranks : {&note.attempt.members, &note.excluded}) {
      *ranks = decode_ranks(in);
      int before = -1;
      for (const int rank : *ranks) {
        if (rank >= size || rank <= std::exchange(before, rank)) in.reject();
      }
    }
    note.shrinks = decode_list<PendingShrink>(in);
    for (auto left = in.value<std::uint32_t>(); left > 0 && in.ok(); --left) {
      const ByteView peer_info = in.bytes();
      note.peer_infos.emplace_back(peer_info.begin(), peer_info.end());
    }
    if ((flags & 2U) != 0) note.error = in.error();
    if (note.kind > ShrinkMessageKind::refused ||
        (note.kind == ShrinkMessageKind::offer && note.peer_infos.size() != 1) ||
        (note.kind == ShrinkMessageKind::refused && !note.error)) {
      in.reject();
    }
    return note;
  }
};

}  // namespace ccl::inline v1::detail
