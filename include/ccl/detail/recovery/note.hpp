#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "../../result.hpp"
#include "../base/codec.hpp"

// How the survivors of a failure agree on a new communicator. The lowest rank that takes part
// leads rounds of Paxos, whose value is a communicator that all its members have already joined:
//
//   leader          member
//   poll            promise    who takes part, and what each has accepted before
//   roster          offer      the members, in order; a card from each
//   table           joined     all cards; whether the member could join
//   accept          accepted
//   decided
//
// A rank that is lost before `accept` only costs a round. One that is lost later is a member of the
// new communicator on every rank, and fails it. Any message may be lost, so requests are repeated.
namespace ccl::inline v1::detail {

enum class NoteKind : std::uint8_t {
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

struct Note {
  Note(NoteKind of_kind = NoteKind::knock, std::uint64_t in_ballot = 0)
      : kind{of_kind}, ballot{in_ballot} {}
  Note(NoteKind of_kind, Attempt about) : kind{of_kind}, attempt{std::move(about)} {}

  NoteKind kind;
  /// The leader's rank and then its round. Ranks only ever turn to a higher leader, so it rises.
  std::uint64_t ballot = 0;
  Attempt attempt{};
  /// In a promise, the ballot in which `attempt` was accepted.
  std::uint64_t accepted_in = 0;
  std::vector<Bytes> cards{};
  MaybeError error{};

  [[nodiscard, gnu::cold]] Bytes encode() const {
    Encoder out;
    out.value(kind).value(ballot).value(accepted_in).value(attempt.ballot);
    out.value(static_cast<std::uint8_t>((attempt.has_absentees ? 1 : 0) | (error ? 2 : 0)));
    out.value(static_cast<std::uint32_t>(attempt.members.size()));
    for (const int member : attempt.members) out.value(member);
    out.value(static_cast<std::uint32_t>(cards.size()));
    for (const Bytes& card : cards) out.bytes(card);
    if (error) out.error(*error);
    return out.take();
  }

  [[gnu::cold]] static Note decode(Decoder& in, int size) {
    Note note{in.value<NoteKind>(), in.value<std::uint64_t>()};
    note.accepted_in = in.value<std::uint64_t>();
    note.attempt.ballot = in.value<std::uint64_t>();
    const auto flags = in.value<std::uint8_t>();
    note.attempt.has_absentees = (flags & 1U) != 0;
    std::vector<int>& members = note.attempt.members;
    for (auto left = in.value<std::uint32_t>(); left > 0 && in.ok(); --left) {
      const int member = in.value<int>();
      if (member >= size || member <= (members.empty() ? -1 : members.back())) in.reject();
      members.push_back(member);
    }
    for (auto left = in.value<std::uint32_t>(); left > 0 && in.ok(); --left) {
      const ByteView card = in.bytes();
      note.cards.emplace_back(card.begin(), card.end());
    }
    if ((flags & 2U) != 0) note.error = in.error();
    if (note.kind > NoteKind::refused || (note.kind == NoteKind::offer && note.cards.size() != 1) ||
        (note.kind == NoteKind::refused && !note.error)) {
      in.reject();
    }
    return note;
  }
};

}  // namespace ccl::inline v1::detail
