#pragma once

#include <condition_variable>

#include "../related_comms.hpp"
#include "leader.hpp"

namespace ccl::inline v1::detail {

/// A rank's part in the protocol of messages.hpp. The control thread exchanges the messages. The
/// thread that called `shrink` uses the public functions, and joins each proposed communicator.
class Recovery {
 public:
  Recovery(ControlPlane& control, const RelatedComms& related_comms,
           std::chrono::milliseconds timeout)
      : control_{control}, related_comms_{related_comms}, timeout_{timeout} {
    control.set_handler(MessageKind::recovery, [this](int from, Decoder& in) noexcept {
      ShrinkMessage message{.size = control_.size()};
      if (!unpack(in, message)) return in.reject();
      receive(from, message);
    });
  }

  /// Returns false if this rank has taken part before.
  [[gnu::cold]] bool begin(const std::vector<int>& excluded) {
    const std::lock_guard lock{mutex_};
    if (std::exchange(has_begun_, true)) return false;
    excluded_ =
        ranks_where(control_.size(), [&](int rank) { return index_of(excluded, rank) >= 0; });
    control_.loop().post([this] {
      start();
      tick();
    });
    return true;
  }

  /// Sleeps until there is a proposal with a ballot above `ballot`, a decision or an error. This
  /// rank must join a proposal that is not decided.
  [[gnu::cold]] Result<Proposal> next_update(std::uint64_t ballot) {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [&] { return is_over() || proposed_.ballot > ballot; });
    if (error_) return *error_;
    return proposed_;
  }

  /// Serves as the bootstrap of a proposed communicator.
  [[gnu::cold]] Result<std::vector<Bytes>> exchange(std::uint64_t ballot, ByteView peer_info) {
    std::unique_lock lock{mutex_};
    // GCC 12 gives a false warning if the list is part of the initialiser.
    ShrinkMessage offer{.kind = ShrinkKind::offer, .ballot = ballot};
    offer.peer_infos.push_back(copy_bytes(peer_info));
    reply(std::move(offer));
    changed_.wait(lock, [&] { return is_obsolete(ballot) || table_ballot_ == ballot; });
    if (is_obsolete(ballot)) return obsolete_error();
    const int members = count_of(proposed_.members);
    const std::vector<int> sent =
        first_peers(index_of(proposed_.members, control_.rank()), members);
    if (table_.size() != sent.size()) return std::move(table_);
    std::vector<Bytes> table(proposed_.members.size());
    for (int index = 0; index < count_of(sent); ++index)
      item(table, item(sent, index)).swap(item(table_, index));
    return table;
  }

  /// Returns an error if joining the proposal with this ballot is no longer of use.
  MaybeError check_cancelled(std::uint64_t ballot) {
    const std::lock_guard lock{mutex_};
    return is_obsolete(ballot) ? obsolete_error() : MaybeError{};
  }

  /// Tells the leader whether this rank could join the proposal.
  void report(std::uint64_t ballot, MaybeError error) {
    const std::lock_guard lock{mutex_};
    reply({.kind = ShrinkKind::joined, .ballot = ballot, .error = std::move(error)});
  }

  /// Call this when every rank is known to have joined a grown communicator.
  void accept_grow() {
    const std::lock_guard lock{mutex_};
    accepted_.ballot = accepted_ballot_ = grow_ballot;
  }

  /// Call this when every rank is known to have accepted it. A later failure has no part in it.
  void commit_grow() {
    const std::lock_guard lock{mutex_};
    accepted_.ballot = accepted_ballot_ = 0;
    control_.loop().post([this, grow = ++committed_grows_]() noexcept {
      const std::lock_guard again{mutex_};
      on_committed(grow);
    });
  }

  /// Returns whether another rank has committed a grow that this one has only accepted.
  [[nodiscard]] bool is_behind_a_grow() {
    const std::lock_guard lock{mutex_};
    return known_grows_ > committed_grows_;
  }

 private:
  /// How often each rank may lead. It matters where ranks can reach only some of the others.
  static constexpr std::uint64_t max_terms_per_rank = 8;

  static Error obsolete_error() {
    return {Errc::peer_lost, "a rank was lost while the survivors joined"};
  }

  [[nodiscard]] bool is_over() const { return proposed_.is_decided || error_; }
  [[nodiscard]] bool is_obsolete(std::uint64_t ballot) const {
    return is_over() || promised_ballot_ > ballot;
  }

  [[nodiscard]] std::uint64_t size() const { return static_cast<std::uint64_t>(control_.size()); }
  [[nodiscard]] int leader_of(std::uint64_t term) const { return static_cast<int>(term % size()); }
  [[nodiscard]] int leader() const { return leader_of(term_); }

  [[gnu::cold]] void send(int rank, ShrinkMessage& message) {
    if (participants_) message.excluded = excluded_;
    if (accepted_.ballot == grow_ballot) message.accepted_grow = committed_grows_ + 1;
    control_.send(rank, MessageKind::recovery, pack(message));
  }
  void send(int rank, ShrinkMessage&& message) { send(rank, message); }

  /// Sends a reply of the joining thread, and keeps it in case the leader repeats its request.
  void reply(ShrinkMessage message) {
    if (message.ballot != promised_ballot_) return;
    last_reply_ = std::move(message);
    send(leader(), last_reply_);
  }

  [[gnu::cold]] void start() noexcept {
    const std::lock_guard lock{mutex_};
    control_.begin_shrinking();
    participants_.emplace(control_, timeout_, excluded_, [this](int rank) {
      send(rank, {ShrinkKind::ping, ShrinkMessage::first_ballot(term_)});
    });
    participate_ = &Recovery::participate;
    if (mismatch_.error) apply_mismatch(mismatch_);
    for (const int rank : excluded_) (void)participants_->may_object(rank);
    check_cross_exclusion();
    const auto interval =
        std::chrono::milliseconds{20} + Participants::fan_in_time(control_.size()) / 2;
    tick_timer_ = control_.loop().every(interval, [this] { tick(); });
  }

  [[gnu::cold]] void enter_term(std::uint64_t term) noexcept {
    // A leader that began a round and still lives may only have needed more time.
    const bool had_begun = promised_ballot_ > ShrinkMessage::first_ballot(term_);
    if (had_begun && !control_.is_gone(leader())) participants_->double_silence_limit();
    term_ = term;
    proposer_.reset();
  }

  [[gnu::cold]] void fail(const Error& error) noexcept {
    if (!is_over()) error_ = error;
    changed_.notify_all();
  }

  [[gnu::cold]] void on_committed(std::uint64_t grow) noexcept {
    if (grow <= known_grows_) return;
    known_grows_ = grow;
    control_.broadcast(MessageKind::recovery,
                       pack(ShrinkMessage{.kind = ShrinkKind::committed, .accepted_grow = grow}));
  }

  [[gnu::cold]] void tick() noexcept {
    const std::lock_guard lock{mutex_};
    if (term_ / size() >= max_terms_per_rank) {
      fail({Errc::timeout, "shrink found no rank that all the others can reach"});
    }
    if (!is_over() && known_grows_ > committed_grows_) {
      ShrinkMessage decision{ShrinkKind::decided, 0, {grow_ballot}};
      on_decided(decision);
    }
    if (is_over()) {
      tick_timer_ = {};
      return;
    }
    while (!participants_->expects(leader())) enter_term(term_ + 1);
    // Pinging the next leaders early lets ranks that were lost together time out together.
    for (std::uint64_t slow = 0; participants_->is_slow(leader_of(term_ + slow)); ++slow) {
      (void)participants_->expects(leader_of(term_ + 2 * slow + 1));
      (void)participants_->expects(leader_of(term_ + 2 * slow + 2));
    }
    if (leader() == control_.rank() && !proposer_)
      proposer_.emplace(control_, *participants_, term_);
    if (proposer_) proposer_->advance();
  }

  [[gnu::cold]] void receive(int from, ShrinkMessage& message) noexcept {
    const std::lock_guard lock{mutex_};
    const ShrinkKind kind = message.kind;
    if (kind == ShrinkKind::decided) return on_decided(message);
    if (kind == ShrinkKind::committed) return on_committed(message.accepted_grow);
    if (message.accepted_grow != 0 && message.accepted_grow <= committed_grows_)
      return send(from, {ShrinkKind::decided, 0, {grow_ballot}});
    if (kind == ShrinkKind::aborted && message.error->code() == Errc::mismatch) {
      return on_mismatch(message);
    }
    if (index_of(message.excluded, control_.rank()) >= 0 && index_of(excluded_by_, from) < 0) {
      excluded_by_.push_back(from);
    }
    const bool trusted = !participants_ || !participants_->is_excluded(from);
    if (trusted && message.term() > term_) enter_term(message.term());
    if (kind == ShrinkKind::ping) answer_ping(from);
    if (participate_ != nullptr) (this->*participate_)(from, message, trusted);
  }

  /// Handles a message once this rank has called `shrink`.
  [[gnu::cold]] void participate(int from, ShrinkMessage& message, bool trusted) noexcept {
    const ShrinkKind kind = message.kind;
    check_cross_exclusion();
    if (is_over()) return;
    participants_->on_message(from, message);
    if (trusted) check_shrink_order(from, message);
    const bool from_leader = trusted && from == leader() && message.term() == term_ &&
                             message.ballot >= promised_ballot_;
    // The proposer takes only replies, and `on_request` takes only requests.
    if (proposer_) proposer_->on_message(from, message);
    if (proposer_ && kind > ShrinkKind::prepare) proposer_->advance();
    if (from_leader) on_request(message);
    changed_.notify_all();
  }

  /// Two ranks that exclude each other would each go on with a communicator of its own.
  [[gnu::cold]] void check_cross_exclusion() noexcept {
    for (const int rank : excluded_by_) {
      if (!participants_->is_excluded(rank) || is_over() || accepted_ballot_ != 0) continue;
      ShrinkMessage mismatch{ShrinkKind::aborted};
      mismatch.error =
          rank_error(Errc::mismatch, std::max(rank, control_.rank()),
                     "ranks disagree: in shrink, rank {} and rank {} exclude each other", rank,
                     control_.rank());
      on_mismatch(mismatch);
    }
  }

  /// A mismatch is flooded, because it also concerns the ranks that the leader has excluded.
  [[gnu::cold]] void on_mismatch(ShrinkMessage& message) noexcept {
    apply_mismatch(message);
    if (mismatch_.error) return;
    mismatch_ = std::move(message);
    control_.broadcast(MessageKind::recovery, pack(mismatch_));
  }

  /// A rank that has accepted a proposal stays in the protocol, since that may have been decided.
  [[gnu::cold]] void apply_mismatch(const ShrinkMessage& message) noexcept {
    if (!participants_ || accepted_ballot_ != 0) return;
    for (const int reporter : message.proposal.members) {
      if (participants_->is_excluded(reporter)) return;
    }
    fail(*message.error);
  }

  /// Two ranks that each shrink a different communicator first would wait for each other.
  void check_shrink_order(int from, const ShrinkMessage& message) noexcept {
    for (const PendingShrink& shrink : message.shrinks) {
      const std::string other = related_comms_.sibling_to_shrink_first(shrink);
      if (other.empty() || shrink.on_other_thread) continue;
      fail(rank_error(
          Errc::mismatch, control_.rank(),
          "ranks disagree: rank {} shrinks this communicator first, but rank {} shrinks {}",
          control_.rank(), from, other));
    }
  }

  void answer_ping(int from) noexcept {
    if (proposed_.is_decided) return send(from, {ShrinkKind::decided, 0, proposed_});
    const std::uint64_t ballot = ShrinkMessage::first_ballot(term_);
    if (error_) return send(from, {ShrinkKind::withdrawn, ballot});
    if (participants_) return send(from, {ShrinkKind::present, ballot});
    send(from, {.kind = ShrinkKind::absent,
                .ballot = ballot,
                .shrinks = related_comms_.shrinks(),
                .is_waiting = !related_comms_.waits().empty()});
  }

  /// Handles a request of the current leader, whose ballot is at least the promised one.
  [[gnu::cold]] void on_request(ShrinkMessage& request) noexcept {
    const ShrinkKind kind = request.kind;
    const bool answered = last_reply_.ballot == request.ballot && last_reply_.kind > kind;
    if (kind == ShrinkKind::prepare) {
      promised_ballot_ = request.ballot;
      send(leader(), {ShrinkKind::promise, promised_ballot_, accepted_, accepted_ballot_});
    } else if ((kind == ShrinkKind::members || kind == ShrinkKind::table) && answered) {
      send(leader(), last_reply_);
    } else if (kind == ShrinkKind::members) {
      if (index_of(request.proposal.members, control_.rank()) >= 0) proposed_ = request.proposal;
    } else if (kind == ShrinkKind::table && table_ballot_ != request.ballot) {
      table_ballot_ = request.ballot;
      table_.swap(request.peer_infos);
    } else if (kind == ShrinkKind::accept) {
      accepted_ = request.proposal;
      accepted_ballot_ = request.ballot;
      send(leader(), {ShrinkKind::accepted, request.ballot});
    } else if (kind == ShrinkKind::aborted) {
      error_ = request.error;
    }
  }

  /// The decision is flooded, so that it outlives the leader and reaches a stopped rank's sockets.
  void on_decided(ShrinkMessage& message) noexcept {
    if (proposed_.is_decided) return;
    control_.broadcast(MessageKind::recovery, pack(message));
    control_.end_shrinking();
    proposed_ = std::move(message.proposal);
    proposed_.is_decided = true;
    changed_.notify_all();
  }

  ControlPlane& control_;
  const RelatedComms& related_comms_;
  std::chrono::milliseconds timeout_;
  Timer tick_timer_;  ///< Only the control thread uses it.

  std::mutex mutex_;  ///< Guards what follows.
  std::condition_variable changed_;
  bool has_begun_ = false;
  std::vector<int> excluded_;
  std::vector<int> excluded_by_;
  std::optional<Participants> participants_;  ///< Set once this rank takes part.
  /// The call is indirect so that a program that never calls `shrink` contains none of that code.
  void (Recovery::*participate_)(int, ShrinkMessage&, bool) = nullptr;
  std::uint64_t term_ = 0;
  std::optional<RecoveryLeader> proposer_;  ///< Set while this rank leads.
  std::uint64_t promised_ballot_ = 0;
  Proposal proposed_;  ///< The latest proposal that includes this rank, or else the decision.
  std::uint64_t table_ballot_ = 0;
  std::vector<Bytes> table_;
  ShrinkMessage last_reply_;
  Proposal accepted_;
  std::uint64_t accepted_ballot_ = 0;
  std::uint64_t committed_grows_ = 0;
  std::uint64_t known_grows_ = 0;  ///< How many any rank is known to have committed.
  MaybeError error_;
  ShrinkMessage mismatch_;  ///< The first mismatch that was heard of, if it has an error.
};

}  // namespace ccl::inline v1::detail
