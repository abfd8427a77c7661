#pragma once

#include "../../../tag.hpp"
#include "receive_queue.hpp"
#include "send_queue.hpp"

namespace ccl::inline v1::detail {

/// An engine's sends and receives. It has a pair of queues for each peer that it has met, and
/// visits only those with work.
class Transfers final : public AnyTransfers {
 public:
  explicit Transfers(HostEngine& engine)
      : state_{engine},
        records_calls_{engine.records_calls()},
        by_rank_(static_cast<std::size_t>(state_.membership.control.size())) {}

  void enqueue(HostCall& task) override {
    if (records_calls_) trace(task);
    if (health().failed()) return refuse(task);
    if (task.call.sends) {
      Pair& pair = pair_of(task.call.peer);
      if (!pair.sends.send_at_once(task)) pair.sends.enqueue(task);
      if (pair.sends.busy()) activate(pair);
      return;
    }
    state_.record(task.call);
    task.number = ++receives_;
    if (task.call.peer == any_source) return enqueue_from_any(task);
    Pair& pair = pair_of(task.call.peer);
    pair.receives.enqueue(task);
    activate(pair);
  }

  bool advance() override {
    if (!state_.from_any.empty() && known_senders_ != state_.signals().senders()) meet_senders();
    bool moved = false;
    IntrusiveQueue<Pair> visited = std::exchange(active_, {});
    while (!visited.empty()) {
      Pair& pair = visited.pop();
      if (pair.sends.busy()) moved = pair.sends.advance() || moved;
      if (is_receiving(pair)) moved = pair.receives.advance() || moved;
      pair.is_active = pair.sends.busy() || is_receiving(pair);
      if (pair.is_active) active_.push(pair);
    }
    // The senders take turns at being first, so that none can starve another.
    if (!state_.from_any.empty() && !active_.empty()) active_.push(active_.pop());
    if (!state_.from_any.empty() && !moved && state_.signals().thrower() >= 0) report_thrower();
    busy = !active_.empty() || !state_.from_any.empty();
    if (!busy || !health().failed()) return moved;
    fail();
    return true;
  }

  void list_blockers(std::vector<Blocker>& out) const override {
    for (const Pair& pair : active_) {
      if (pair.sends.busy()) pair.sends.list_blockers(out);
      if (is_receiving(pair)) pair.receives.list_blockers(out);
    }
  }

  [[nodiscard]] int awaited() const override {
    for (const Pair& pair : active_) {
      if (pair.sends.busy() || pair.receives.busy()) return pair.peer;
    }
    return -1;
  }

  void inspect(Clock::time_point now) override {
    Stall longest{nullptr, nullptr, nullptr};
    const auto consider = [&](const Stall& stall) {
      const Clock::time_point since = stall.timer->update(now);
      if (longest.timer == nullptr || since < longest.timer->since) longest = stall;
    };
    for (Pair& pair : active_) {
      if (pair.sends.busy()) consider({&pair.sends.timer(), &pair.sends.oldest(), &pair});
      if (pair.receives.busy()) consider({&pair.receives.timer(), &pair.receives.oldest(), &pair});
      if (is_receiving(pair)) pair.receives.check_departure();
    }
    if (!state_.from_any.empty()) {
      consider({&state_.from_any_timer, &state_.from_any.front().call, nullptr});
      check_senders();
    }
    if (longest.timer != nullptr && now - longest.timer->since >= Diagnosis::stall_threshold)
      report(longest);
  }

  [[gnu::cold]] void withdraw(HostCall& task) override {
    if (task.call.peer == any_source) {
      if (!state_.from_any.take_if([&](const HostCall& one) { return &one == &task; })) return;
      state_.stalls.note_progress(state_.from_any_timer);
    } else if (!pair_of(task.call.peer).receives.withdraw(task)) {
      return;
    }
    task.withdrawn = true;
    state_.tracker.finish(task);
  }

 private:
  struct Pair {
    Pair(TransferState& state, int own) : peer{own}, sends{state, own}, receives{state, own} {}

    int peer;
    bool is_active = false;
    Pair* next = nullptr;
    SendQueue sends;
    ReceiveQueue receives;
  };

  /// The pair is null for a receive from any source.
  struct Stall {
    StallTimer* timer;
    const Call* call;
    const Pair* pair;
  };

  [[nodiscard]] const Health& health() const { return state_.membership.control.health(); }

  [[nodiscard]] bool is_receiving(const Pair& pair) const {
    return pair.receives.busy() || (!state_.from_any.empty() && pair.receives.is_connected());
  }

  Pair& pair_of(int peer) {
    Pair* const known = item(by_rank_, peer).get();
    return known != nullptr ? *known : add_pair(peer);
  }

  [[gnu::cold, gnu::noinline]] Pair& add_pair(int peer) {
    peers_.push_back(peer);
    return *(item(by_rank_, peer) = std::make_unique<Pair>(state_, peer));
  }

  void activate(Pair& pair) {
    busy = true;
    if (!std::exchange(pair.is_active, true)) active_.push(pair);
  }

  [[gnu::noinline]] void enqueue_from_any(HostCall& task) {
    busy = true;
    const std::size_t first = ++receives_from_any_;
    for (std::size_t i = 0; i < peers_.size(); ++i) {
      Pair& pair = pair_of(peers_[(first + i) % peers_.size()]);
      activate(pair);
      if (pair.receives.take_unexpected(task)) return;
    }
    if (state_.from_any.empty()) state_.from_any_timer.moved = true;
    state_.from_any.push(task);
  }

  /// Connects to the ranks that send to this one. A link to any other rank would be wasted, and
  /// could not be made once that rank has left.
  [[gnu::cold]] void meet_senders() {
    known_senders_ = state_.signals().senders();
    for (int peer = 0; peer < count_of(by_rank_); ++peer) {
      if (!state_.signals().is_sender(peer)) continue;
      Pair& pair = pair_of(peer);
      if (!pair.receives.is_connected()) pair.receives.connect();
      activate(pair);
    }
  }

  /// Fails the communicator if no message can come for a receive from any source. Until a thread
  /// waits for it, the program may still mean to cancel it.
  [[gnu::cold]] void check_senders() {
    const HostCall* const awaited =
        find_in(state_.from_any, [](const HostCall& task) { return task.is_awaited(); });
    if (awaited == nullptr) return;
    const ControlPlane& control = state_.membership.control;
    const bool is_alone = state_.membership.diagnosis.is_alone();
    for (int peer = 0; peer < control.size(); ++peer) {
      const Pair* const pair = item(by_rank_, peer).get();
      if (peer == control.rank()) {
        if (control.size() == 1 || (pair != nullptr && pair->sends.busy())) return;
        continue;
      }
      if (!is_alone && !state_.signals().is_leaving(peer) && !control.is_gone(peer)) return;
      if (state_.signals().is_sender(peer) && (pair == nullptr || !pair->receives.is_broken()))
        return;
    }
    report_loss(*awaited, control.size() == 2 ? 1 - control.rank() : -1,
                "every other rank has left");
  }

  /// A rank that has thrown has not finished, so it may be the one whose message is missing.
  [[gnu::cold, gnu::noinline]] void report_thrower() {
    const HostCall* const needed = has_reported_loss_ ? nullptr : first_needed(state_.from_any);
    if (needed == nullptr) return;
    const int rank = state_.signals().thrower();
    const std::string name = describe_rank(state_.membership.peer_info(rank).peer, rank);
    report_loss(*needed, rank, text("{} threw an exception and left", name).c_str());
  }

  [[gnu::cold]] void report_loss(const HostCall& receive, int culprit, const char* loss) {
    if (std::exchange(has_reported_loss_, true)) return;
    CallRecord call = record_of(receive.call);
    for (const Pair& pair : active_) pair.receives.add_unexpected_to(call);
    state_.membership.control.suspect(rank_error(Errc::peer_lost, culprit,
                                                 "{}, but rank {} waits in {}", loss, state_.rank(),
                                                 call.to_string()));
  }

  [[gnu::cold]] void report(const Stall& stall) {
    const Call& call = *stall.call;
    CallRecord record{Activity::host, call.signature, false, call.peer, call.sends};
    for (const Pair& pair : active_) {
      if (!call.sends && (stall.pair == nullptr || stall.pair == &pair))
        pair.receives.add_unexpected_to(record);
    }
    // For any source, the diagnosis looks for the likeliest sender from this rank on.
    const int next = (state_.rank() + 1) % count_of(by_rank_);
    state_.stalls.report(*stall.timer, record, stall.pair != nullptr ? stall.pair->peer : next,
                         call.where);
  }

  [[gnu::cold]] void fail() {
    while (!active_.empty()) {
      Pair& pair = active_.pop();
      pair.sends.fail();
      pair.receives.fail();
    }
    state_.fail_all(state_.from_any);
    state_.stalls.note_progress(state_.from_any_timer);
    busy = false;
  }

  [[gnu::cold, gnu::noinline]] void refuse(HostCall& task) {
    state_.tracker.fail(task, health().failure());
  }

  [[gnu::cold, gnu::noinline]] void trace(HostCall& task) const {
    const Call& call = task.call;
    if (has_status && state_.tracker.traced != nullptr)
      task.slice = state_.membership.monitor.timeline()->begin_call(call, {});
    if (!state_.membership.log.enabled(LogLevel::trace)) return;
    state_.membership.log.trace(
        "host {}",
        CallRecord{Activity::host, call.signature, false, call.peer, call.sends}.to_string());
  }

  TransferState state_;
  bool records_calls_;
  std::vector<std::unique_ptr<Pair>> by_rank_;
  /// The ranks that have a pair.
  std::vector<int> peers_;
  IntrusiveQueue<Pair> active_;
  std::uint64_t receives_ = 0;
  std::size_t receives_from_any_ = 0;
  int known_senders_ = 0;
  bool has_reported_loss_ = false;
};

}  // namespace ccl::inline v1::detail
