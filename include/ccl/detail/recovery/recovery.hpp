#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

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

  Recovery(ControlPlane& control, std::chrono::milliseconds timeout)
      : control_{control}, timeout_{timeout} {
    control.staff(Desk::recovery, [this](int from, Decoder& in) {
      Note note = Note::decode(in, control_.size());
      if (in.finished()) read(from, std::move(note));
    });
  }

  /// False if this rank has taken part before.
  [[gnu::cold]] bool begin(const std::vector<int>& excluded) {
    const std::lock_guard lock{mutex_};
    if (attendance_) return false;
    attendance_.emplace(control_, timeout_);
    for (const int rank : excluded) attendance_->exclude(rank);
    control_.loop().post([this] {
      ticks_ = control_.loop().every(tick_interval, [this] { tick(); });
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
  [[gnu::cold]] Result<std::vector<Bytes>> exchange(std::uint64_t ballot, ByteView card) {
    std::unique_lock lock{mutex_};
    Note offer{NoteKind::offer, ballot};
    offer.cards.emplace_back(card.begin(), card.end());
    reply(std::move(offer));
    changed_.wait(lock, [&] { return is_past(ballot) || table_.ballot == ballot; });
    if (is_past(ballot)) return given_up();
    return std::move(table_.cards);
  }

  MaybeError called_off(std::uint64_t ballot) {
    const std::lock_guard lock{mutex_};
    return is_past(ballot) ? given_up() : MaybeError{};
  }

  void report(std::uint64_t ballot, MaybeError error) {
    const std::lock_guard lock{mutex_};
    Note joined{NoteKind::joined, ballot};
    joined.error = std::move(error);
    reply(std::move(joined));
  }

 private:
  static constexpr std::chrono::milliseconds tick_interval{20};

  static Error given_up() {
    return {Errc::peer_lost, "a rank was lost while the survivors joined"};
  }

  [[nodiscard]] bool is_over() const { return decision_ || refusal_; }
  [[nodiscard]] bool is_past(std::uint64_t ballot) const { return is_over() || promised_ > ballot; }

  void write(int rank, const Note& note) { control_.write(rank, Desk::recovery, note.encode()); }

  void reply(Note note) {
    if (note.ballot != promised_) return;
    last_reply_ = std::move(note);
    write(leader_, last_reply_);
  }

  void tick() {
    const std::lock_guard lock{mutex_};
    if (is_over()) {
      ticks_ = {};
      return;
    }
    while (!attendance_->expects(leader_)) ++leader_;
    // Ranks that have vanished together are given up together.
    for (int rank = leader_; attendance_->is_slow(rank) && rank + 1 < control_.rank(); ++rank) {
      (void)attendance_->expects(rank + 1);
    }
    if (leader_ == control_.rank() && !leading_) leading_.emplace(control_, *attendance_);
    if (leading_) leading_->advance();
  }

  [[gnu::cold]] void read(int from, Note note) {
    const std::lock_guard lock{mutex_};
    if (note.kind == NoteKind::decided) return decide(std::move(note));
    // A leader that this rank has given up must give it up too, or would wait for its promise.
    if (from < leader_ && !is_over()) return;
    if (note.kind == NoteKind::knock) answer_knock(from);
    if (!attendance_ || is_over()) return;
    attendance_->hear(from, note.kind);
    if (leading_) {
      leading_->hear(from, note);
      if (note.kind > NoteKind::poll) leading_->advance();
    }
    if (from == leader_ && note.ballot >= promised_) obey(std::move(note));
    changed_.notify_all();
  }

  void answer_knock(int from) {
    if (decision_) return write(from, {NoteKind::decided, *decision_});
    write(from,
          {refusal_ ? NoteKind::resigned : (attendance_ ? NoteKind::present : NoteKind::absent)});
  }

  void obey(Note note) {
    const bool answered = last_reply_.ballot == note.ballot && last_reply_.kind > note.kind;
    if (note.kind == NoteKind::poll) {
      promised_ = note.ballot;
      Note promise{NoteKind::promise, accepted_};
      promise.ballot = promised_;
      promise.accepted_in = accepted_in_;
      write(leader_, promise);
    } else if ((note.kind == NoteKind::roster || note.kind == NoteKind::table) && answered) {
      write(leader_, last_reply_);
    } else if (note.kind == NoteKind::roster && note.attempt.includes(control_.rank())) {
      roster_ = std::move(note.attempt);
    } else if (note.kind == NoteKind::table && table_.ballot != note.ballot) {
      table_ = std::move(note);
    } else if (note.kind == NoteKind::accept) {
      accepted_ = std::move(note.attempt);
      accepted_in_ = note.ballot;
      write(leader_, {NoteKind::accepted, note.ballot});
    } else if (note.kind == NoteKind::refused) {
      refusal_ = std::move(note.error);
    }
  }

  /// Passed on, so that it outlives the leader and waits in the sockets of a rank that is stopped.
  void decide(Note note) {
    if (decision_) return;
    control_.announce(Desk::recovery, note.encode());
    decision_ = std::move(note.attempt);
    changed_.notify_all();
  }

  ControlPlane& control_;
  std::chrono::milliseconds timeout_;
  Timer ticks_;  ///< The control thread's own.

  std::mutex mutex_;  ///< Guards what follows.
  std::condition_variable changed_;
  std::optional<Attendance> attendance_;
  int leader_ = 0;
  std::optional<RecoveryLeader> leading_;
  std::uint64_t promised_ = 0;
  Attempt roster_;
  Note table_;
  Note last_reply_;
  Attempt accepted_;
  std::uint64_t accepted_in_ = 0;
  std::optional<Attempt> decision_;
  MaybeError refusal_;
};

}  // namespace ccl::inline v1::detail
