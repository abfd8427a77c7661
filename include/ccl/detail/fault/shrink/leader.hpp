#pragma once

#include "participants.hpp"

namespace ccl::inline v1::detail {

/// The proposer of the protocol in messages.hpp, for one term. It runs on the control thread.
class RecoveryLeader {
 public:
  RecoveryLeader(ControlPlane& control, Participants& participants, std::uint64_t term) noexcept
      : control_{control},
        participants_{participants},
        request_{.ballot = ShrinkMessage::first_ballot(term) + grow_ballot},
        replies_(static_cast<std::size_t>(control.size())) {
    begin_round();
  }

  /// Moves from `message` if it is a reply to the current request.
  void on_message(int from, ShrinkMessage& message) noexcept {
    if (has_finished()) return;
    if (message.kind == ShrinkKind::ping || message.kind == ShrinkKind::present) resend(from);
    if (is_reply(message)) item(replies_, from) = std::move(message);
  }

  /// Goes on to the next step, once every rank that is still expected has replied.
  [[gnu::cold]] void advance() noexcept {
    if (has_finished()) return;
    const ShrinkKind step = request_.kind;
    std::vector<int> replied;
    std::size_t pending = 0;
    for (const int rank : recipients_) {
      if (!is_reply(item(replies_, rank))) {
        if (participants_.expects(rank)) ++pending;
      } else if (!control_.is_gone(rank)) {
        replied.push_back(rank);
      }
    }
    const bool needs_all = step == ShrinkKind::members || step == ShrinkKind::table;
    if (needs_all && replied.size() + pending < recipients_.size()) return begin_round();
    const bool may_hear_objection = step == ShrinkKind::prepare && awaits_objections();
    if (pending > 0 || may_hear_objection) return;

    if (step == ShrinkKind::prepare) return on_promises(replied);
    if (step == ShrinkKind::members) return send(ShrinkKind::table);
    if (step == ShrinkKind::table) return on_joined();
    if (!is_quorum(replied)) return begin_round();
    // A member that has not accepted may never hear of the decision.
    if (replied.size() < count_maybe_alive()) request_.proposal.may_omit_live_ranks = true;
    send(ShrinkKind::decided);
  }

 private:
  /// Limits the rounds that fail although no rank is lost, as when a rank is out of memory.
  static constexpr int max_failed_rounds = 3;

  [[nodiscard]] bool has_finished() const { return request_.kind >= ShrinkKind::decided; }

  /// A step is sent once for each ballot, so a reply to an earlier request never matches.
  [[nodiscard]] bool is_reply(const ShrinkMessage& message) const {
    return message.ballot == request_.ballot &&
           static_cast<int>(message.kind) == static_cast<int>(request_.kind) + 1;
  }

  [[gnu::cold]] void begin_round() noexcept {
    ++request_.ballot;
    request_.proposal = {};
    recipients_ =
        ranks_where(control_.size(), [&](int rank) { return !participants_.is_excluded(rank); });
    send(ShrinkKind::prepare);
  }

  /// Starts a step, by sending `request_` to `recipients_`.
  [[gnu::cold]] void send(ShrinkKind step) noexcept {
    request_.kind = step;
    sent_at_ = control_.loop().now();
    if (step == ShrinkKind::table) {
      offers_.clear();
      for (const int rank : recipients_) offers_.push_back(item(replies_, rank).peer_infos.front());
      sends_whole_table_ = needs_whole_table();
      for (int member = 0; member < count_of(recipients_); ++member) send_table(member);
      return;
    }
    const Bytes message = pack(request_);
    for (const int rank : recipients_) control_.send(rank, MessageKind::recovery, message);
  }

  /// The members of a large communicator all-gather most of the table themselves, as when they
  /// first joined. But all must hear if one cannot join, and threads have no way to a rank whose
  /// entry they lack.
  [[nodiscard, gnu::cold]] bool needs_whole_table() const noexcept {
    bool are_threads = true;
    for (const int rank : recipients_) {
      if (!decode_peer_info(item(replies_, rank).peer_infos.front(), rank)) return true;
      are_threads = are_threads && control_.mailbox_of(rank) != nullptr;
    }
    return are_threads || count_of(recipients_) <= max_ranks_for_whole_table;
  }

  [[gnu::cold]] void send_table(int member) noexcept {
    const int members = count_of(recipients_);
    ShrinkMessage table{ShrinkKind::table, request_.ballot};
    for (const int other : sends_whole_table_ ? ranks_where(members, [](int) { return true; })
                                              : first_peers(member, members)) {
      table.peer_infos.push_back(item(offers_, other));
    }
    control_.send(item(recipients_, member), MessageKind::recovery, pack(table));
  }

  /// A request is repeated only to a rank that has just shown that it listens, so repeats cannot
  /// pile up. Only `prepare` is ignored by a rank that gets it too early, and is repeated at once.
  [[gnu::cold]] void resend(int rank) noexcept {
    const int member = index_of(recipients_, rank);
    if (member < 0 || is_reply(item(replies_, rank))) return;
    const auto delay = std::chrono::seconds{1} + Participants::fan_in_time(control_.size());
    if (request_.kind != ShrinkKind::prepare && control_.loop().now() - sent_at_ < delay) return;
    if (request_.kind == ShrinkKind::table) return send_table(member);
    control_.send(rank, MessageKind::recovery, pack(request_));
  }

  [[gnu::cold]] void send_abort(const Error& error) noexcept {
    request_.proposal.members.push_back(control_.rank());
    request_.error = error;
    send(ShrinkKind::aborted);
  }

  /// Every excluded rank is asked, since asking pings it.
  bool awaits_objections() noexcept {
    const auto may_object = [&](int rank) {
      return participants_.is_excluded(rank) && participants_.may_object(rank);
    };
    return !ranks_where(control_.size(), may_object).empty();
  }

  [[nodiscard, gnu::cold]] std::size_t count_maybe_alive() const noexcept {
    return ranks_where(control_.size(), [&](int rank) { return !control_.is_gone(rank); }).size();
  }

  [[nodiscard, gnu::cold]] std::vector<int> voters() const noexcept {
    return ranks_where(control_.size(), [&](int rank) {
      return !control_.is_gone(rank) && !participants_.is_excluded(rank);
    });
  }

  [[nodiscard]] bool is_quorum(const std::vector<int>& ranks) const {
    return 2 * ranks.size() > voters().size();
  }

  /// The rest of the round involves only the ranks that have promised.
  [[gnu::cold]] void on_promises(std::vector<int>& promised) noexcept {
    recipients_.swap(promised);
    const ShrinkMessage* latest = &item(replies_, recipients_.front());
    for (const int rank : recipients_) {
      const ShrinkMessage& promise = item(replies_, rank);
      if (promise.accepted_ballot > latest->accepted_ballot) latest = &promise;
    }
    if (latest->accepted_ballot == 0) {
      if (const MaybeError error = compare_exclusions()) return send_abort(*error);
    }
    if (!is_quorum(recipients_)) return send_abort(no_quorum_error());
    if (latest->accepted_ballot != 0) {
      // An earlier leader may have decided on this proposal, so no other may be made.
      request_.proposal = latest->proposal;
      return send(ShrinkKind::accept);
    }

    failed_rounds_ = recipients_ == last_members_ ? failed_rounds_ + 1 : 0;
    last_members_ = recipients_;
    if (failed_rounds_ >= max_failed_rounds && last_error_) return send_abort(*last_error_);
    request_.proposal = {request_.ballot, recipients_, recipients_.size() < count_maybe_alive()};
    send(ShrinkKind::members);
  }

  /// All ranks must exclude the same ranks. This rank is the culprit if most others contradict it.
  MaybeError compare_exclusions() noexcept {
    int right = control_.rank();
    int wrong = -1;
    std::size_t different = 0;
    for (const int rank : recipients_) {
      if (item(replies_, rank).excluded != item(replies_, right).excluded && different++ == 0) {
        wrong = rank;
      }
    }
    if (different == 0) return {};
    if (2 * different > recipients_.size()) std::swap(wrong, right);
    return rank_error(Errc::mismatch, wrong,
                      "ranks disagree: rank {} is in shrink({}), but rank {} is in shrink({})",
                      wrong, exclusions_of(wrong), right, exclusions_of(right));
  }

  [[nodiscard, gnu::cold]] std::string exclusions_of(int rank) const noexcept {
    std::string list;
    for (const int excluded : item(replies_, rank).excluded) append_rank(list, excluded);
    return text("{}{}{}", '{', list, '}');
  }

  [[gnu::cold]] void on_joined() noexcept {
    for (const int rank : recipients_) {
      const MaybeError& cause = item(replies_, rank).error;
      if (!cause) continue;
      // The error's ranks are those of the new communicator.
      const auto index = static_cast<std::size_t>(cause->culprit().value_or(-1));
      last_error_ =
          rank_error(cause->code(), index < recipients_.size() ? recipients_[index] : rank,
                     "the survivors could not join, by their new ranks: {}", cause->what());
      return begin_round();
    }
    send(ShrinkKind::accept);
  }

  [[nodiscard]] Error no_quorum_error() const noexcept {
    constexpr std::size_t max_length = 80;
    std::string missing;
    int first = -1;
    for (const int rank : voters()) {
      if (missing.size() >= max_length || index_of(recipients_, rank) >= 0) continue;
      if (first < 0) first = rank;
      append_rank(missing, rank);
    }
    return rank_error(Errc::peer_lost, first,
                      "shrink needs a majority of the {} ranks that may be alive, and has {}; "
                      "missing ranks: {}{}",
                      voters().size(), recipients_.size(), missing,
                      missing.size() < max_length ? "" : ", ...");
  }

  ControlPlane& control_;
  Participants& participants_;
  ShrinkMessage request_;
  std::vector<int> recipients_;         ///< Sorted.
  std::vector<ShrinkMessage> replies_;  ///< Each rank's latest reply, perhaps to an earlier step.
  std::vector<Bytes> offers_;           ///< The PeerInfo of each member.
  bool sends_whole_table_ = false;
  Clock::time_point sent_at_;
  std::vector<int> last_members_;
  int failed_rounds_ = 0;
  MaybeError last_error_;
};

}  // namespace ccl::inline v1::detail
