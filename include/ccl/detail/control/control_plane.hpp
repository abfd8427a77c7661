#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "../base/codec.hpp"
#include "../base/deadline.hpp"
#include "../base/function.hpp"
#include "../base/log.hpp"
#include "../os/latch.hpp"
#include "../os/thread.hpp"
#include "health.hpp"
#include "mailbox.hpp"
#include "overlay.hpp"

namespace ccl::inline v1::detail {

/// Who, at a rank, a control message is for.
enum class Desk : std::uint8_t { agreement, inquiry, recovery, transfers };

/// `invalid_argument` promises that a communicator still works, so what breaks one is never that.
[[gnu::cold]] inline Error as_failure(const Error& cause) {
  if (cause.code() != Errc::invalid_argument) return cause;
  return {Errc::system, cause.what(), cause.culprit()};
}

/// A rank's lasting tie to the others: one sleeping thread that spreads failures and departures.
class ControlPlane {
 public:
  /// It must read the whole message, or that counts as a bad one.
  using Clerk = Function<void(int from, Decoder& message)>;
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

  /// For messages about a rank in another process.
  [[nodiscard]] std::string addresses_of(int rank) const {
    return courier_ ? courier_->addresses_of(rank) : "";
  }

  /// `courier` is null if every rank has a mailbox.
  MaybeError start(std::vector<std::shared_ptr<Mailbox>> mailboxes,
                   std::unique_ptr<Courier> courier) {
    mailboxes_ = std::move(mailboxes);
    courier_ = std::move(courier);
    mailbox_->set_reader([this](ByteView message) { receive(message); });
    auto thread = Thread::start("ccl-control", [this] {
      loop().run();
      ended_->open();
    });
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
      suspicion_ = loop().after(symptom_grace, [this, symptom] { fail(as_failure(symptom)); });
    });
  }

  /// Calls `inspect` on the control thread after any news, and at intervals. An empty one ends
  /// that; the old one is not running when this returns.
  void set_inspector(Function<void()> inspect) {
    const std::lock_guard lock{inspector_mutex_};
    inspector_ = std::move(inspect);
    if (inspector_) loop().post([this] { inspect_regularly(); });
  }

  /// Before `start`. `clerk` reads what is written to `desk`, on the control thread.
  void staff(Desk desk, Clerk clerk) { clerks_[static_cast<std::size_t>(desk)] = std::move(clerk); }

  /// Arrives if `peer` is one of the ranks ahead and nothing fails; else it may be lost. Any
  /// thread.
  void write(int peer, Desk desk, ByteView body) {
    loop().post([this, peer, message = letter(desk, body)] { send(peer, message); });
  }

  /// Writes to all neighbours, also those that connect later. On the control thread.
  void announce(Desk desk, ByteView body) { spread(letter(desk, body)); }

  /// Whether the rank has surely died or left, and is not merely out of reach. Any thread.
  [[nodiscard]] bool is_gone(int rank) const {
    const Mailbox* mailbox = mailbox_of(rank);
    return mailbox != nullptr ? mailbox->closed() : health_.is_gone(rank);
  }
  [[nodiscard]] bool has_closed(int rank) const { return is_gone(rank); }
  void note_gone(int rank) { health_.record_gone(rank); }

  /// Room for every rank's card.
  [[nodiscard]] std::size_t largest_message() const {
    return (1U << 20) + (std::size_t{8} << 10) * static_cast<std::size_t>(size_);
  }

  /// For a process that exits with its communicator alive. The latch opens once the others know.
  std::shared_ptr<Latch> announce_exit(CallCounts calls) {
    loop().post([this, calls] { say_goodbye(calls); });
    return ended_;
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
    } else if (kind == Kind::letter) {
      const auto desk = in.value<std::uint8_t>();
      const int from = in.value<int>();
      if (in.ok() && desk < clerks_.size() && clerks_[desk] && is_rank(from))
        clerks_[desk](from, in);
    } else if (kind == Kind::goodbye || kind == Kind::departure) {
      const auto news = in.value<Leaving>();
      if (in.finished() && is_rank(news.rank)) note_departure(news, kind == Kind::goodbye);
    }
    if (!in.finished()) fail({Errc::system, text("rank ", rank_, " got a bad control message")});
  }

 private:
  /// A goodbye comes from the rank that leaves; others pass it on as a departure.
  enum class Kind : std::uint8_t { failure = 1, letter, goodbye, departure };

  struct Leaving {
    int rank;
    CallCounts calls;
  };

  static constexpr std::chrono::milliseconds symptom_grace{250};
  static constexpr std::chrono::milliseconds goodbye_patience{250};
  static constexpr std::chrono::milliseconds inspection_interval{20};

  [[nodiscard]] bool is_rank(int number) const { return number >= 0 && number < size_; }

  [[nodiscard]] Bytes letter(Desk desk, ByteView body) const {
    return Encoder{}.value(Kind::letter).value(desk).value(rank_).raw(body).take();
  }

  void send(int peer, const Bytes& message) {
    if (is_gone(peer)) return;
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
    note_gone(news.rank);
    if (first_hand && courier_) courier_->dismiss(news.rank);
    if (!health_.record_departure(news.rank, news.calls)) return;
    spread_failure();
    spread(Encoder{}.value(Kind::departure).value(news).take());
    doorbell().ring();
  }

  void say_goodbye(CallCounts calls) {
    if (std::exchange(leaving_, true)) return;
    spread_failure();
    const Bytes goodbye = Encoder{}.value(Kind::goodbye).value(Leaving{rank_, calls}).take();
    send_to_local_neighbours(goodbye);
    if (!courier_) return loop().stop();
    last_moment_ = loop().after(goodbye_patience, [this] { loop().stop(); });
    courier_->close(goodbye, [this] { loop().stop(); });
  }

  bool inspect() {
    const std::lock_guard lock{inspector_mutex_};
    if (inspector_) inspector_();
    return static_cast<bool>(inspector_);
  }

  void inspect_regularly() {
    next_inspection_ = loop().every(inspection_interval, [this] {
      if (!inspect()) next_inspection_ = {};
    });
  }

  int rank_;
  int size_;
  std::shared_ptr<Mailbox> mailbox_;
  Log log_;
  Health health_;
  std::vector<std::shared_ptr<Mailbox>> mailboxes_;

  std::array<Clerk, 4> clerks_;
  std::shared_ptr<Latch> ended_ = std::make_shared<Latch>();

  std::mutex inspector_mutex_;
  Function<void()> inspector_;

  // The control thread's own.
  std::unique_ptr<Courier> courier_;
  bool failure_spread_ = false;
  bool suspicious_ = false;
  bool leaving_ = false;
  Timer suspicion_;
  Timer next_inspection_;
  Timer last_moment_;

  Thread thread_;
};

}  // namespace ccl::inline v1::detail
