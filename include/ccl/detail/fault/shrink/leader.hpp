#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "participants.hpp"

namespace ccl::inline v1::detail {

/// The leader's part in the protocol of note.hpp.
class RecoveryLeader {
 public:
  RecoveryLeader(ControlPlane& control, Participants& participants, std::uint64_t term)
      : control_{control}, participants_{participants}, ballot_{ShrinkMessage::first_ballot(term)} {
    begin_round();
  }

  void hear(int from, ShrinkMessage note) {
    const bool is_reply = static_cast<int>(note.kind) == static_cast<int>(request_.kind) + 1;
    if (note.ballot == ballot_ && is_reply) reply_of(from) = std::move(note);
  }

  /// Goes on if every rank has replied that still might.
  [[gnu::cold]] void advance() {
    if (request_.kind >= ShrinkMessageKind::decided) return;
    std::vector<int> replied;
    std::vector<int> pending;
    for (const int rank : audience_) {
      if (!reply_of(rank)) {
        if (participants_.expects(rank)) pending.push_back(rank);
      } else if (!control_.is_gone(rank)) {
        replied.push_back(rank);
      }
    }
    const bool needs_all =
        request_.kind == ShrinkMessageKind::roster || request_.kind == ShrinkMessageKind::table;
    if (needs_all && replied.size() + pending.size() < audience_.size()) return begin_round();
    const bool unsettled = request_.kind == ShrinkMessageKind::poll && awaits_objections();
    if (!pending.empty() || unsettled) return repeat_to(pending);

    if (request_.kind == ShrinkMessageKind::poll) return on_polled(replied);
    if (request_.kind == ShrinkMessageKind::roster) return on_offered();
    if (request_.kind == ShrinkMessageKind::table) return on_joined();
    if (!is_majority(replied)) return begin_round();
    // A member that has not accepted may never hear of the decision.
    request_.attempt.has_absentees =
        request_.attempt.has_absentees || replied.size() < maybe_alive();
    send({ShrinkMessageKind::decided, request_.attempt}, audience_);
  }

 private:
  /// Rounds that fail although nobody is lost, as when a rank is out of memory.
  static constexpr int max_vain_rounds = 3;

  std::optional<ShrinkMessage>& reply_of(int rank) {
    return replies_[static_cast<std::size_t>(rank)];
  }

  void begin_round() {
    ++ballot_;
    std::vector<int> everyone(static_cast<std::size_t>(control_.size()));
    std::iota(everyone.begin(), everyone.end(), 0);
    std::erase_if(everyone, [this](int rank) { return participants_.is_excluded(rank); });
    send({ShrinkMessageKind::poll}, std::move(everyone));
  }

  [[gnu::cold]] void send(ShrinkMessage request, std::vector<int> audience) {
    request_ = std::move(request);
    request_.ballot = ballot_;
    audience_ = std::move(audience);
    replies_.assign(static_cast<std::size_t>(control_.size()), std::nullopt);
    next_repeat_ = {};
    repeat_to(audience_);
  }

  bool awaits_objections() {
    return count_ranks([this](int rank) {
             return participants_.is_excluded(rank) && participants_.may_object(rank);
           }) != 0;
  }

  void refuse(const Error& error, const std::vector<int>& members) {
    ShrinkMessage refusal{ShrinkMessageKind::refused, Attempt{.members = {control_.rank()}}};
    refusal.error = error;
    send(std::move(refusal), members);
  }

  void repeat_to(const std::vector<int>& ranks) {
    const Clock::time_point now = control_.loop().now();
    if (now < next_repeat_) return;
    // Only a poll is ignored by a rank that gets it too early.
    next_repeat_ = now + Participants::crowd_time(control_.size()) +
                   std::chrono::milliseconds{request_.kind == ShrinkMessageKind::poll ? 100 : 1000};
    const Bytes message = request_.encode();
    for (const int rank : ranks) control_.write(rank, Recipient::recovery, message);
  }

  template <class Predicate>
  [[nodiscard]] std::size_t count_ranks(const Predicate& counts) const {
    std::size_t count = 0;
    for (int rank = 0; rank < control_.size(); ++rank) count += counts(rank) ? 1U : 0U;
    return count;
  }

  [[nodiscard]] std::size_t maybe_alive() const {
    return count_ranks([this](int rank) { return !control_.is_gone(rank); });
  }

  [[nodiscard]] bool may_vote(int rank) const {
    return !control_.is_gone(rank) && !participants_.is_excluded(rank);
  }

  [[nodiscard]] std::size_t voters() const {
    return count_ranks([this](int rank) { return may_vote(rank); });
  }

  [[nodiscard]] bool is_majority(const std::vector<int>& ranks) const {
    return 2 * ranks.size() > voters();
  }

  void on_polled(const std::vector<int>& members) {
    const ShrinkMessage* latest = &*reply_of(members.front());
    for (const int rank : members) {
      if (reply_of(rank)->accepted_in > latest->accepted_in) latest = &*reply_of(rank);
    }
    if (latest->accepted_in == 0) {
      if (const MaybeError error = compare_lists(members)) return refuse(*error, members);
    }
    if (!is_majority(members)) return refuse(no_majority(members), members);
    // An earlier leader may have decided on it.
    if (latest->accepted_in != 0)
      return send({ShrinkMessageKind::accept, latest->attempt}, members);

    vain_rounds_ = members == last_members_ ? vain_rounds_ + 1 : 0;
    last_members_ = members;
    if (vain_rounds_ >= max_vain_rounds && last_error_) {
      return refuse(*last_error_, members);
    }
    send({ShrinkMessageKind::roster, Attempt{ballot_, members, members.size() < maybe_alive()}},
         members);
  }

  /// The culprit is this rank if most others contradict it.
  [[gnu::cold]] MaybeError compare_lists(const std::vector<int>& members) {
    int usual = control_.rank();
    std::vector<int> others = members;
    std::erase_if(others,
                  [&](int rank) { return reply_of(rank)->excluded == reply_of(usual)->excluded; });
    if (others.empty()) return {};
    int odd = others.front();
    if (2 * others.size() > members.size()) std::swap(odd, usual);
    const auto call_of = [this](int rank) {
      std::string list;
      for (const int one : reply_of(rank)->excluded)
        list += text("{}{}", list.empty() ? "" : ", ", one);
      return text("rank {} is in shrink({{{}}})", rank, list);
    };
    return Error{Errc::mismatch, text("ranks disagree: {}, but {}", call_of(odd), call_of(usual)),
                 odd};
  }

  void on_offered() {
    ShrinkMessage table{ShrinkMessageKind::table, request_.attempt};
    for (const int rank : audience_)
      table.peer_infos.push_back(std::move(reply_of(rank)->peer_infos.front()));
    send(std::move(table), audience_);
  }

  void on_joined() {
    for (const int rank : audience_) {
      if (!reply_of(rank)->error) continue;
      const Error& cause = *reply_of(rank)->error;
      // Its numbers are those of the new communicator.
      const auto index = static_cast<std::size_t>(cause.culprit().value_or(-1));
      last_error_ = Error{
          cause.code(), text("the survivors could not join, by their new ranks: {}", cause.what()),
          index < audience_.size() ? audience_[index] : rank};
      return begin_round();
    }
    send({ShrinkMessageKind::accept, request_.attempt}, audience_);
  }

  [[nodiscard, gnu::cold]] Error no_majority(const std::vector<int>& members) const {
    constexpr std::size_t longest_list = 80;
    std::string names;
    std::optional<int> first;
    for (int rank = 0; rank < control_.size() && names.size() < longest_list; ++rank) {
      if (!may_vote(rank) || std::binary_search(members.begin(), members.end(), rank)) continue;
      names += text("{}{}", first ? ", " : "", rank);
      first = first.value_or(rank);
    }
    return {Errc::peer_lost,
            text("shrink needs a majority of the {} ranks that may be alive, and has {}; missing "
                 "ranks: {}{}",
                 voters(), members.size(), names, names.size() < longest_list ? "" : ", ..."),
            first};
  }

  ControlPlane& control_;
  Participants& participants_;
  std::uint64_t ballot_;
  ShrinkMessage request_;
  std::vector<int> audience_;
  std::vector<std::optional<ShrinkMessage>> replies_;
  Clock::time_point next_repeat_;
  std::vector<int> last_members_;
  int vain_rounds_ = 0;
  MaybeError last_error_;
};

}  // namespace ccl::inline v1::detail
