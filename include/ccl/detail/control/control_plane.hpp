#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "../base/codec.hpp"
#include "../base/deadline.hpp"
#include "../base/log.hpp"
#include "../os/thread.hpp"
#include "health.hpp"
#include "mailbox.hpp"
#include "overlay.hpp"

namespace ccl::inline v1::detail {

/// A rank's lasting tie to the others: one sleeping thread that spreads failures and departures.
class ControlPlane {
 public:
  ControlPlane(int rank, int size, std::shared_ptr<Mailbox> mailbox, Log log)
      : rank_{rank}, size_{size}, mailbox_{std::move(mailbox)}, log_{std::move(log)} {}
  ControlPlane(const ControlPlane&) = delete;
  ControlPlane& operator=(const ControlPlane&) = delete;
  ~ControlPlane() { leave({}); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const Health& health() const { return health_; }
  [[nodiscard]] EventLoop& loop() const { return mailbox_->loop(); }
  [[nodiscard]] const Doorbell& doorbell() const { return *mailbox_->doorbell(); }

  /// Null for a rank in another process.
  [[nodiscard]] Mailbox* mailbox_of(int rank) const {
    return mailboxes_[static_cast<std::size_t>(rank)].get();
  }

  /// `courier` is null if every rank has a mailbox.
  MaybeError start(std::vector<std::shared_ptr<Mailbox>> mailboxes,
                   std::unique_ptr<Courier> courier) {
    mailboxes_ = std::move(mailboxes);
    courier_ = std::move(courier);
    mailbox_->set_reader([this](ByteView message) { receive(message); });
    auto thread = Thread::start("ccl-control", [this] { loop().run(); });
    if (!thread) return thread.error();
    thread_ = std::move(*thread);
    return {};
  }

  /// Fails the communicator on every rank, unless it has failed already. Returns the failure that
  /// stands. Any thread.
  Error fail(const Error& error) {
    if (!health_.record(error)) return *health_.failure();
    log_.warn("{}: {}", to_string(error.code()), error.what());
    loop().post([this] { spread_failure(); });
    doorbell().ring();
    return error;
  }

  /// For a symptom, such as a broken link: the cause is given a moment to arrive. Any thread.
  void suspect(const Error& symptom) {
    loop().post([this, symptom] {
      if (std::exchange(suspicious_, true)) return;
      suspicion_ = loop().after(symptom_grace, [this, symptom] { fail(symptom); });
    });
  }

  /// Calls `inspect` on the control thread after any news, and at intervals. An empty one ends
  /// that; the old one is not running when this returns.
  void set_inspector(std::function<void()> inspect) {
    const std::lock_guard lock{inspector_mutex_};
    inspector_ = std::move(inspect);
    if (inspector_) loop().post([this] { inspect_regularly(); });
  }

  /// A barrier that also returns the bits that are set in every rank's `flags`.
  Result<std::uint64_t> agree(std::uint64_t flags, std::chrono::milliseconds timeout) {
    const std::vector<int> ahead = ranks_ahead(rank_, size_);
    const std::vector<int> behind = ranks_behind(rank_, size_);
    for (std::size_t round = 0; round < ahead.size(); ++round) {
      const Vote own{++ballot_, flags};
      loop().post([this, own, peer = ahead[round]] {
        send(peer, Encoder{}.value(Kind::vote).value(own).take());
      });
      const auto heard = [&] { return take_vote(own.ballot, flags); };
      if (MaybeError error = await(behind[round], timeout, heard)) return *error;
    }
    return flags;
  }

  /// Sleeps until `ready`, for something that `peer` owes this rank while they join.
  MaybeError await(int peer, std::chrono::milliseconds timeout, const std::function<bool()>& ready,
                   std::chrono::milliseconds interval = std::chrono::seconds{1}) {
    const auto deadline = deadline_after(timeout);
    while (!ready()) {
      if (health_.failed()) return health_.failure();
      const auto now = Clock::now();
      if (now >= deadline) {
        return fail({Errc::timeout,
                     text("rank ", rank_, " waited ", duration_text(timeout), " for rank ", peer,
                          " to finish joining"),
                     peer});
      }
      doorbell().sleep(std::min<Clock::duration>(deadline - now, interval));
    }
    return {};
  }

  /// Tells the others that this rank is done, and ends the thread.
  void leave(CallCounts calls) {
    if (!thread_) return;
    mailbox_->close();
    loop().post([this, calls] { say_goodbye(calls); });
    thread_ = {};
    courier_.reset();
    suspicion_ = {};
    next_inspection_ = {};
    last_moment_ = {};
  }

  /// On the control thread.
  void receive(ByteView message) {
    Decoder in{message};
    const auto kind = in.value<Kind>();
    if (kind == Kind::failure) {
      const Error error = in.error();
      if (in.finished()) fail(error);
    } else if (kind == Kind::vote) {
      const auto vote = in.value<Vote>();
      if (in.finished()) keep(vote);
    } else if (kind == Kind::goodbye || kind == Kind::departure) {
      const auto news = in.value<Leaving>();
      if (in.finished()) note_departure(news, kind == Kind::goodbye);
    }
    if (!in.finished()) fail({Errc::system, text("rank ", rank_, " got a bad control message")});
  }

 private:
  /// A goodbye comes from the rank that leaves; others pass it on as a departure.
  enum class Kind : std::uint8_t { failure = 1, vote, goodbye, departure };

  struct Vote {
    std::uint64_t ballot;
    std::uint64_t flags;
  };

  struct Leaving {
    int rank;
    CallCounts calls;
  };

  static constexpr std::chrono::milliseconds symptom_grace{250};
  static constexpr std::chrono::milliseconds goodbye_patience{250};
  static constexpr std::chrono::milliseconds inspection_interval{20};

  void send(int peer, const Bytes& message) {
    if (Mailbox* mailbox = mailbox_of(peer)) return mailbox->deliver(message);
    courier_->send(peer, message);
  }

  void send_to_local_neighbours(const Bytes& message) const {
    for (const auto& side : {ranks_ahead(rank_, size_), ranks_behind(rank_, size_)}) {
      for (const int peer : side) {
        if (Mailbox* mailbox = mailbox_of(peer)) mailbox->deliver(message);
      }
    }
  }

  void spread(const Bytes& news) {
    send_to_local_neighbours(news);
    if (courier_) courier_->send_to_all(news);
    inspect();
  }

  /// Also before any news of a departure: that may be a consequence of the failure, and would be
  /// taken for the cause if it arrived first.
  void spread_failure() {
    const MaybeError failure = health_.failure();
    if (!failure || std::exchange(failure_spread_, true)) return;
    spread(Encoder{}.value(Kind::failure).error(*failure).take());
  }

  void note_departure(Leaving news, bool first_hand) {
    if (first_hand && courier_) courier_->dismiss(news.rank);
    if (!health_.record_departure(news.rank, news.calls)) return;
    spread_failure();
    spread(Encoder{}.value(Kind::departure).value(news).take());
    doorbell().ring();
  }

  void say_goodbye(CallCounts calls) {
    spread_failure();
    const Bytes goodbye = Encoder{}.value(Kind::goodbye).value(Leaving{rank_, calls}).take();
    send_to_local_neighbours(goodbye);
    if (!courier_) return loop().stop();
    last_moment_ = loop().after(goodbye_patience, [this] { loop().stop(); });
    courier_->close(goodbye, [this] { loop().stop(); });
  }

  void keep(Vote vote) {
    const std::lock_guard lock{votes_mutex_};
    votes_.push_back(vote);
    doorbell().ring();
  }

  bool take_vote(std::uint64_t ballot, std::uint64_t& flags) {
    const std::lock_guard lock{votes_mutex_};
    const auto found = std::find_if(votes_.begin(), votes_.end(),
                                    [&](const Vote& vote) { return vote.ballot == ballot; });
    if (found == votes_.end()) return false;
    flags &= found->flags;
    votes_.erase(found);
    return true;
  }

  bool inspect() {
    const std::lock_guard lock{inspector_mutex_};
    if (inspector_) inspector_();
    return static_cast<bool>(inspector_);
  }

  void inspect_regularly() {
    if (!inspect()) return;
    next_inspection_ = loop().after(inspection_interval, [this] { inspect_regularly(); });
  }

  int rank_;
  int size_;
  std::shared_ptr<Mailbox> mailbox_;
  Log log_;
  Health health_;
  std::vector<std::shared_ptr<Mailbox>> mailboxes_;

  std::uint64_t ballot_ = 0;
  std::mutex votes_mutex_;
  std::vector<Vote> votes_;

  std::mutex inspector_mutex_;
  std::function<void()> inspector_;

  // The control thread's own.
  std::unique_ptr<Courier> courier_;
  bool failure_spread_ = false;
  bool suspicious_ = false;
  Timer suspicion_;
  Timer next_inspection_;
  Timer last_moment_;

  Thread thread_;
};

}  // namespace ccl::inline v1::detail
