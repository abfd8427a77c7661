#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "../os/latch.hpp"
#include "../os/thread.hpp"
#include "../util/codec.hpp"
#include "../util/deadline.hpp"
#include "../util/function.hpp"
#include "../util/lists.hpp"
#include "../util/log.hpp"
#include "attribution.hpp"
#include "control_channel.hpp"
#include "health.hpp"
#include "mailbox.hpp"

namespace ccl::inline v1::detail {

/// Who, at a rank, a control message is for.
enum class Recipient : std::uint8_t { agreement, status_query, recovery, transfers };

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
  ControlPlane(int rank, int size, std::shared_ptr<Mailbox> mailbox, Log log, Origin origin,
               const std::vector<PeerInfo>& peer_infos)
      : rank_{rank},
        size_{size},
        mailbox_{std::move(mailbox)},
        log_{std::move(log)},
        attribution_{rank, std::move(origin), peer_infos} {}
  ControlPlane(const ControlPlane&) = delete;
  ControlPlane& operator=(const ControlPlane&) = delete;
  ~ControlPlane() { leave({}); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool is_rank(int number) const { return number >= 0 && number < size_; }
  [[nodiscard]] const Health& health() const { return health_; }
  [[nodiscard]] const Attribution& attribution() const { return attribution_; }
  [[nodiscard]] Attribution& attribution() { return attribution_; }
  [[nodiscard]] EventLoop& loop() const { return mailbox_->loop(); }
  [[nodiscard]] const Doorbell& doorbell() const { return *mailbox_->doorbell(); }

  /// Null for a rank in another process.
  [[nodiscard]] Mailbox* mailbox_of(int rank) const {
    return mailboxes_[static_cast<std::size_t>(rank)].get();
  }

  /// For messages. Empty if no network lies between.
  [[nodiscard]] std::string addresses_of(int rank) const {
    return control_channel_ && mailbox_of(rank) == nullptr ? control_channel_->addresses_of(rank)
                                                           : "";
  }

  /// `control_channel` is null if every rank has a mailbox.
  MaybeError start(std::vector<std::shared_ptr<Mailbox>> mailboxes,
                   std::unique_ptr<ControlChannel> control_channel) {
    mailboxes_ = std::move(mailboxes);
    control_channel_ = std::move(control_channel);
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
  Error fail(const Error& error) { return fail_explained(attribution_.explain(error)); }

  /// Like `fail`, for an error that the attribution has worded.
  [[gnu::cold]] Error fail_explained(const Error& error) {
    if (!health_.record(error)) return *health_.recorded();
    log_.warn("{}: {}", to_string(error.code()), error.what());
    loop().post([this] { spread_failure(); });
    doorbell().ring();
    return error;
  }

  /// For a symptom, such as a broken link: the cause is given a moment to arrive. Any thread.
  void suspect(const Error& symptom, bool is_explained = false) {
    loop().post([this, symptom, is_explained] {
      if (std::exchange(suspicious_, true)) return;
      suspicion_ = loop().after(symptom_grace, [this, symptom, is_explained] {
        is_explained ? fail_explained(symptom) : fail(as_failure(symptom));
      });
    });
  }

  /// Before `start`. `observer` is called whenever the failure is read for the program.
  void on_failure_read(Function<void(const Error&)> observer) {
    health_.on_read(std::move(observer));
  }

  /// Tells the neighbours which failure of a related communicator this rank is dealing with, if
  /// any. `sending` is held until that is done. Any thread.
  [[gnu::cold]] void tell_cause(const MaybeError& cause, std::shared_ptr<void> sending) {
    if (health_.failed() || mailbox_->closed()) return;
    attribution_.set_cause(rank_, cause);
    Encoder out;
    encode_failure(out.value(Kind::cause).value(rank_), cause);
    loop().post([this, message = out.take(), sending = std::move(sending)] {
      for (const int peer : neighbours(rank_, size_)) send(peer, message);
    });
  }

  /// Calls `inspect` on the control thread after any news, and at intervals. An empty one ends
  /// that; the old one is not running when this returns.
  void set_inspector(Function<void()> inspect) {
    const std::lock_guard lock{inspector_mutex_};
    inspector_ = std::move(inspect);
    if (inspector_) loop().post([this] { inspect_regularly(); });
  }

  /// Before `start`. `clerk` reads what is written to `recipient`, on the control thread.
  void staff(Recipient recipient, Clerk clerk) {
    clerks_[static_cast<std::size_t>(recipient)] = std::move(clerk);
  }

  /// Arrives if `peer` is one of the ranks ahead and nothing fails; else it may be lost. Any
  /// thread.
  void write(int peer, Recipient recipient, ByteView body) {
    loop().post([this, peer, message = letter(recipient, body)] { send(peer, message); });
  }

  /// Writes to all neighbours, also those that connect later. On the control thread.
  void announce(Recipient recipient, ByteView body) { spread(letter(recipient, body)); }

  /// Whether the rank has surely died or left, and is not merely out of reach. Any thread.
  [[nodiscard]] bool is_gone(int rank) const {
    const Mailbox* mailbox = mailbox_of(rank);
    return mailbox != nullptr ? mailbox->closed() : health_.is_gone(rank);
  }

  /// Only on evidence that no firewall can give. On the control thread.
  void note_gone(int rank) { note_gone(std::vector{rank}); }

  /// Whether it is gone, or something has refused a connection to it. On the control thread, both.
  [[nodiscard]] bool has_closed(int rank) const {
    return is_gone(rank) || index_of(refusing_, rank) >= 0;
  }
  void note_refusal(int rank) {
    if (!has_closed(rank)) refusing_.push_back(rank);
  }

  /// Few ranks see such evidence, so from when one begins to shrink until it is decided, all pass
  /// on who is gone. On the control thread.
  [[gnu::cold]] void begin_shrinking() {
    if (std::exchange(has_shrunk_, true)) return;
    shrinking_.store(true, std::memory_order_relaxed);
    spread_gone();
  }
  void end_shrinking() {
    has_shrunk_ = true;
    shrinking_.store(false, std::memory_order_relaxed);
  }
  /// Any thread. Relaxed: nothing else is read on its word.
  [[nodiscard]] bool is_shrinking() const { return shrinking_.load(std::memory_order_relaxed); }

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
    control_channel_.reset();
    suspicion_ = {};
    next_inspection_ = {};
    last_moment_ = {};
  }

  /// On the control thread.
  void receive(ByteView message) {
    Decoder in{message};
    const auto kind = in.value<Kind>();
    if (kind == Kind::failure) {
      const MaybeError error = decode_failure(in);
      if (in.finished() && error) fail_explained(*error);
    } else if (kind == Kind::cause) {
      const int from = in.value<int>();
      const MaybeError cause = decode_failure(in);
      if (in.finished() && is_rank(from)) attribution_.set_cause(from, cause);
    } else if (kind == Kind::cause_of_leaving) {
      const MaybeError cause = decode_failure(in);
      if (in.finished()) spread_cause_of_leaving(cause);
    } else if (kind == Kind::gone) {
      note_gone(decode_ranks(in));
      begin_shrinking();
    } else if (kind == Kind::letter) {
      const auto recipient = in.value<std::uint8_t>();
      const int from = in.value<int>();
      if (in.ok() && recipient < clerks_.size() && clerks_[recipient] && is_rank(from))
        clerks_[recipient](from, in);
    } else if (kind == Kind::goodbye || kind == Kind::departure) {
      const auto news = in.value<Leaving>();
      if (in.finished() && is_rank(news.rank)) note_departure(news, kind == Kind::goodbye);
    }
    if (!in.finished()) fail({Errc::system, text("rank {} got a bad control message", rank_)});
  }

 private:
  /// A goodbye comes from the rank that leaves; others pass it on as a departure.
  enum class Kind : std::uint8_t {
    failure = 1,
    letter,
    goodbye,
    departure,
    cause,
    cause_of_leaving,
    gone
  };

  struct Leaving {
    int rank;
    CallCounts calls;
  };

  static constexpr std::chrono::milliseconds symptom_grace{250};
  static constexpr std::chrono::milliseconds goodbye_patience{250};
  static constexpr std::chrono::milliseconds inspection_interval{20};

  [[nodiscard]] Bytes letter(Recipient recipient, ByteView body) const {
    return Encoder{}.value(Kind::letter).value(recipient).value(rank_).raw(body).take();
  }

  void send(int peer, const Bytes& message) {
    if (is_gone(peer)) return;
    if (Mailbox* mailbox = mailbox_of(peer)) return mailbox->deliver(message);
    control_channel_->send(peer, message);
  }

  void send_to_local_neighbours(const Bytes& message) const {
    for (const int peer : neighbours(rank_, size_)) {
      if (Mailbox* mailbox = mailbox_of(peer)) mailbox->deliver(message);
    }
  }

  void spread(const Bytes& news) {
    send_to_local_neighbours(news);
    if (control_channel_) control_channel_->send_to_all(news);
    inspect();
  }

  /// Also before any news of a departure: that may be a consequence of the failure, and would be
  /// taken for the cause if it arrived first.
  void spread_failure() {
    const MaybeError failure = health_.recorded();
    if (!failure || std::exchange(failure_spread_, true)) return;
    spread(encode_failure(Encoder{}.value(Kind::failure), failure).take());
  }

  void spread_cause_of_leaving(const MaybeError& cause) {
    if (cause && attribution_.set_cause_of_leaving(*cause))
      spread(encode_failure(Encoder{}.value(Kind::cause_of_leaving), cause).take());
  }

  [[gnu::cold]] void note_gone(const std::vector<int>& ranks) {
    for (const int rank : ranks) {
      if (is_rank(rank) && rank != rank_ && health_.record_gone(rank)) newly_gone_.push_back(rank);
    }
    if (is_shrinking() && !newly_gone_.empty()) spread_gone();
  }

  void spread_gone() {
    spread_failure();
    spread(encode_ranks(Encoder{}.value(Kind::gone), std::exchange(newly_gone_, {})).take());
  }

  void note_departure(Leaving news, bool first_hand) {
    if (first_hand) spread_cause_of_leaving(attribution_.cause_of(news.rank));
    note_gone(news.rank);
    if (first_hand && control_channel_) control_channel_->dismiss(news.rank);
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
    if (!control_channel_) return loop().stop();
    last_moment_ = loop().after(goodbye_patience, [this] { loop().stop(); });
    control_channel_->close(goodbye, [this] { loop().stop(); });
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
  Attribution attribution_;
  std::atomic<bool> shrinking_{false};
  std::vector<std::shared_ptr<Mailbox>> mailboxes_;

  std::array<Clerk, 4> clerks_;
  std::shared_ptr<Latch> ended_ = std::make_shared<Latch>();

  std::mutex inspector_mutex_;
  Function<void()> inspector_;

  // The control thread's own.
  std::unique_ptr<ControlChannel> control_channel_;
  bool failure_spread_ = false;
  bool suspicious_ = false;
  bool leaving_ = false;
  bool has_shrunk_ = false;
  std::vector<int> newly_gone_;
  std::vector<int> refusing_;
  Timer suspicion_;
  Timer next_inspection_;
  Timer last_moment_;

  Thread thread_;
};

}  // namespace ccl::inline v1::detail
