#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "../related_comms.hpp"
#include "leader.hpp"

namespace ccl::inline v1::detail {

/// A member's part in the protocol of note.hpp. The control thread talks, and the thread that
/// called `shrink` joins each communicator that is tried.
class Recovery {
 public:
  struct Turn {
    Attempt attempt;
    /// Otherwise it is to be joined.
    bool decided = false;
  };

  Recovery(ControlPlane& control, const RelatedComms& related_comms,
           std::chrono::milliseconds timeout)
      : control_{control}, related_comms_{related_comms}, timeout_{timeout} {
    control.staff(Recipient::recovery, [this](int from, Decoder& in) {
      ShrinkMessage note = ShrinkMessage::decode(in, control_.size());
      if (in.finished()) read(from, std::move(note));
    });
  }

  /// False if this rank has taken part before.
  [[gnu::cold]] bool begin(const std::vector<int>& excluded) {
    const std::lock_guard lock{mutex_};
    if (std::exchange(has_begun_, true)) return false;
    for (int rank = 0; rank < control_.size(); ++rank) {
      if (has_rank(excluded, rank)) excluded_.push_back(rank);
    }
    control_.loop().post([this] {
      attend();
      tick();
    });
    return true;
  }

  /// Sleeps until there is an attempt after the one with `ballot`, or an outcome.
  [[gnu::cold]] Result<Turn> turn_after(std::uint64_t ballot) {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [&] { return is_over() || roster_.ballot > ballot; });
    if (refusal_) return *refusal_;
    return decision_ ? Turn{*decision_, true} : Turn{roster_};
  }

  /// The bootstrap of an attempt.
  [[gnu::cold]] Result<std::vector<Bytes>> exchange(std::uint64_t ballot, ByteView peer_info) {
    std::unique_lock lock{mutex_};
    ShrinkMessage offer{ShrinkMessageKind::offer, ballot};
    offer.peer_infos.emplace_back(peer_info.begin(), peer_info.end());
    reply(std::move(offer));
    changed_.wait(lock, [&] { return is_past(ballot) || table_.ballot == ballot; });
    if (is_past(ballot)) return given_up();
    return std::move(table_.peer_infos);
  }

  MaybeError called_off(std::uint64_t ballot) {
    const std::lock_guard lock{mutex_};
    return is_past(ballot) ? given_up() : MaybeError{};
  }

  void report(std::uint64_t ballot, MaybeError error) {
    const std::lock_guard lock{mutex_};
    ShrinkMessage joined{ShrinkMessageKind::joined, ballot};
    joined.error = std::move(error);
    reply(std::move(joined));
  }

 private:
  static constexpr std::chrono::milliseconds tick_interval{20};
  /// How often each rank may have its turn to lead, where ranks reach only some of the others.
  static constexpr std::uint64_t max_turns = 8;

  static Error given_up() {
    return {Errc::peer_lost, "a rank was lost while the survivors joined"};
  }

  [[nodiscard]] bool is_over() const { return decision_ || refusal_; }
  [[nodiscard]] bool is_past(std::uint64_t ballot) const { return is_over() || promised_ > ballot; }

  [[nodiscard]] std::uint64_t size() const { return static_cast<std::uint64_t>(control_.size()); }
  [[nodiscard]] int leader_of(std::uint64_t term) const { return static_cast<int>(term % size()); }
  [[nodiscard]] int leader() const { return leader_of(term_); }

  void write(int rank, ShrinkMessage note) {
    if (participants_) note.excluded = excluded_;
    control_.write(rank, Recipient::recovery, note.encode());
  }

  void reply(ShrinkMessage note) {
    if (note.ballot != promised_) return;
    last_reply_ = std::move(note);
    write(leader(), last_reply_);
  }

  [[gnu::cold]] void attend() {
    const std::lock_guard lock{mutex_};
    control_.begin_shrinking();
    participants_.emplace(control_, timeout_, excluded_, [this](int rank) {
      write(rank, {ShrinkMessageKind::knock, ShrinkMessage::first_ballot(term_)});
    });
    if (mismatch_) heed(*mismatch_);
    for (const int rank : excluded_) (void)participants_->may_object(rank);
    check_exclusions();
    ticks_ = control_.loop().every(tick_interval, [this] { tick(); });
  }

  void enter(std::uint64_t term) {
    term_ = term;
    leading_.reset();
  }

  void refuse(const Error& error) {
    if (!is_over()) refusal_ = error;
    changed_.notify_all();
  }

  void tick() {
    const std::lock_guard lock{mutex_};
    if (term_ / size() >= max_turns)
      refuse({Errc::timeout, "shrink found no rank that all the others can reach"});
    if (is_over()) {
      ticks_ = {};
      return;
    }
    while (!participants_->expects(leader())) enter(term_ + 1);
    // Ranks that have vanished together are given up together.
    for (std::uint64_t term = term_; participants_->is_slow(leader_of(term)); ++term) {
      (void)participants_->expects(leader_of(term + 1));
    }
    if (leader() == control_.rank() && !leading_) leading_.emplace(control_, *participants_, term_);
    if (leading_) leading_->advance();
  }

  [[gnu::cold]] void read(int from, ShrinkMessage note) {
    const std::lock_guard lock{mutex_};
    if (note.kind == ShrinkMessageKind::decided) return decide(std::move(note));
    if (note.kind == ShrinkMessageKind::refused && note.error->code() == Errc::mismatch)
      return pass_on(note);
    if (has_rank(note.excluded, control_.rank()) && !has_rank(excluded_by_, from))
      excluded_by_.push_back(from);
    const bool counts = !participants_ || !participants_->is_excluded(from);
    if (counts && note.term() > term_) enter(note.term());
    if (note.kind == ShrinkMessageKind::knock) answer_knock(from);
    if (participants_) check_exclusions();
    if (!participants_ || is_over()) return;
    participants_->hear(from, note);
    if (counts) check_order(from, note);
    if (leading_) {
      leading_->hear(from, note);
      if (note.kind > ShrinkMessageKind::poll) leading_->advance();
    }
    if (counts && from == leader() && note.term() == term_ && note.ballot >= promised_)
      obey(std::move(note));
    changed_.notify_all();
  }

  /// Two ranks that exclude each other would each go on with a communicator of its own.
  void check_exclusions() {
    for (const int rank : excluded_by_) {
      if (!participants_->is_excluded(rank) || is_over() || accepted_in_ != 0) continue;
      ShrinkMessage mismatch{ShrinkMessageKind::refused};
      mismatch.error =
          Error{Errc::mismatch,
                text("ranks disagree: in shrink, rank {} and rank {} exclude each other", rank,
                     control_.rank()),
                std::max(rank, control_.rank())};
      pass_on(mismatch);
    }
  }

  /// A mismatch also concerns ranks that the leader has excluded.
  void pass_on(const ShrinkMessage& mismatch) {
    if (!mismatch_) control_.announce(Recipient::recovery, mismatch_.emplace(mismatch).encode());
    heed(mismatch);
  }

  /// A rank that has accepted an attempt stays, since that may have been decided on.
  void heed(const ShrinkMessage& mismatch) {
    if (!participants_ || accepted_in_ != 0) return;
    const std::vector<int>& judges = mismatch.attempt.members;
    const auto is_excluded = [this](int rank) { return participants_->is_excluded(rank); };
    if (std::none_of(judges.begin(), judges.end(), is_excluded)) refuse(*mismatch.error);
  }

  /// Two ranks that each shrink another communicator first would wait for each other.
  void check_order(int from, const ShrinkMessage& note) {
    for (const PendingShrink& shrink : note.shrinks) {
      const std::optional<std::string> name = related_comms_.goes_first(shrink);
      if (!name || shrink.on_other_thread) continue;
      refuse(
          {Errc::mismatch,
           text("ranks disagree: rank {} shrinks this communicator first, but rank {} shrinks {}",
                control_.rank(), from, *name),
           control_.rank()});
    }
  }

  void answer_knock(int from) {
    if (decision_) return write(from, {ShrinkMessageKind::decided, *decision_});
    ShrinkMessage answer{
        refusal_ ? ShrinkMessageKind::resigned
                 : (participants_ ? ShrinkMessageKind::present : ShrinkMessageKind::absent),
        ShrinkMessage::first_ballot(term_)};
    if (answer.kind == ShrinkMessageKind::absent) {
      answer.shrinks = related_comms_.shrinks();
      answer.is_waiting = !related_comms_.waits().empty();
    }
    write(from, std::move(answer));
  }

  void obey(ShrinkMessage note) {
    const bool answered = last_reply_.ballot == note.ballot && last_reply_.kind > note.kind;
    if (note.kind == ShrinkMessageKind::poll) {
      promised_ = note.ballot;
      ShrinkMessage promise{ShrinkMessageKind::promise, accepted_};
      promise.ballot = promised_;
      promise.accepted_in = accepted_in_;
      write(leader(), promise);
    } else if ((note.kind == ShrinkMessageKind::roster || note.kind == ShrinkMessageKind::table) &&
               answered) {
      write(leader(), last_reply_);
    } else if (note.kind == ShrinkMessageKind::roster && note.attempt.includes(control_.rank())) {
      roster_ = std::move(note.attempt);
    } else if (note.kind == ShrinkMessageKind::table && table_.ballot != note.ballot) {
      table_ = std::move(note);
    } else if (note.kind == ShrinkMessageKind::accept) {
      accepted_ = std::move(note.attempt);
      accepted_in_ = note.ballot;
      write(leader(), {ShrinkMessageKind::accepted, note.ballot});
    } else if (note.kind == ShrinkMessageKind::refused) {
      refusal_ = std::move(note.error);
    }
  }

  /// Passed on, so that it outlives the leader and waits in the sockets of a rank that is stopped.
  void decide(ShrinkMessage note) {
    if (decision_) return;
    control_.announce(Recipient::recovery, note.encode());
    control_.end_shrinking();
    decision_ = std::move(note.attempt);
    changed_.notify_all();
  }

  ControlPlane& control_;
  const RelatedComms& related_comms_;
  std::chrono::milliseconds timeout_;
  Timer ticks_;  ///< The control thread's own.

  std::mutex mutex_;  ///< Guards what follows.
  std::condition_variable changed_;
  bool has_begun_ = false;
  std::vector<int> excluded_;
  std::vector<int> excluded_by_;
  std::optional<Participants> participants_;
  std::uint64_t term_ = 0;
  std::optional<RecoveryLeader> leading_;
  std::uint64_t promised_ = 0;
  Attempt roster_;
  ShrinkMessage table_;
  ShrinkMessage last_reply_;
  Attempt accepted_;
  std::uint64_t accepted_in_ = 0;
  std::optional<Attempt> decision_;
  MaybeError refusal_;
  std::optional<ShrinkMessage> mismatch_;
};

}  // namespace ccl::inline v1::detail
