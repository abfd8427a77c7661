#pragma once

#include "../os/log.hpp"
#include "attribution.hpp"
#include "control_thread.hpp"
#include "health.hpp"
#include "mailbox.hpp"

// The control plane keeps the ranks of a communicator in touch for as long as it exists. Each rank
// has one control thread, which sleeps in an event loop and works whatever the program is doing. A
// communicator shares it with its splits. The thread reaches the ranks of its own process through
// their Mailbox, and the others through a ControlChannel, whose sockets the Connector makes.
// Failures and departures are flooded from neighbour to neighbour and recorded in Health, which the
// data path polls. The services in fault/ and membership/ send their own messages over the same
// connections.
//
// Functions that run only on the control thread are noexcept, here and in fault/. An exception
// would end the process there in any case, and their unwinding code would be in every program.

namespace ccl::inline v1::detail {

/// Every control message starts with its kind and its sender's rank.
enum class MessageKind : std::uint8_t {
  // The services in fault/, status/ and membership/ handle these, and the Relay the last.
  agreement,
  status_query,
  recovery,
  transfers,
  survey,
  clock,
  relay,
  // The control plane handles the others itself.
  failure,
  leave,      ///< Sent by the rank that leaves, to its neighbours.
  departure,  ///< The same news, forwarded by other ranks.
  cause,
  departure_cause,
  gone,
  wake,  ///< Rings the doorbell, for a link that has no socket.
};

/// `invalid_argument` promises that a communicator still works, so a failure never has that code.
[[gnu::cold]] inline Error as_failure(const Error& cause) {
  if (cause.code() != Errc::invalid_argument) return cause;
  return {Errc::system, cause.what(), cause.culprit()};
}

/// One rank's part in the protocol that spreads a communicator's failures and departures.
class ControlPlane {
 public:
  /// A handler must read the whole message, or the message counts as malformed.
  using Handler = Function<void(int from, Decoder& message)>;

  /// How long the news of a cause may take to arrive after its symptom.
  static constexpr std::chrono::milliseconds symptom_grace{250};

  [[gnu::cold]] ControlPlane(int rank, int size, Mailbox& mailbox, Log log, Origin&& origin,
                             const std::vector<PeerInfo>& peer_infos)
      : rank_{rank},
        size_{size},
        mailbox_{mailbox},
        log_{std::move(log)},
        attribution_{rank, std::move(origin), peer_infos} {}
  ~ControlPlane() { leave({}); }

  // Any thread may call the functions of this group.

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool is_rank(int number) const { return number >= 0 && number < size_; }
  [[nodiscard]] const Health& health() const { return health_; }
  [[nodiscard]] Health& health() { return health_; }
  [[nodiscard]] const Attribution& attribution() const { return attribution_; }
  [[nodiscard]] Attribution& attribution() { return attribution_; }
  [[nodiscard]] EventLoop& loop() const { return mailbox_.loop(); }
  [[nodiscard]] LazyDoorbell& doorbell() const { return mailbox_.doorbell(); }

  /// Returns null for a rank in another process.
  [[nodiscard]] Mailbox* mailbox_of(int rank) const { return item(mailboxes_, rank).get(); }

  /// The largest message holds the PeerInfo of every rank.
  [[nodiscard]] std::size_t max_message_size() const {
    return (1U << 20) + (std::size_t{8} << 10) * static_cast<std::size_t>(size_);
  }

  /// Returns whether the rank has certainly died or left, and is not merely unreachable.
  [[nodiscard]] bool is_gone(int rank) const {
    const Mailbox* mailbox = mailbox_of(rank);
    return mailbox != nullptr ? mailbox->closed() : health_.is_gone(rank);
  }

  /// Relaxed: no other data depends on it.
  [[nodiscard]] bool is_shrinking() const { return shrinking_.load(std::memory_order_relaxed); }

  /// Fails the communicator on every rank, unless it has failed already. Returns its first failure.
  [[gnu::cold]] Error fail(const Error& error) {
    return fail_explained(attribution_.explain(error));
  }

  /// Like `fail`, for an error that has been through the Attribution.
  [[gnu::cold]] Error fail_explained(const Error& error) {
    if (!health_.record(error)) return *health_.recorded();
    log_.warn("{}: {}", to_string(error.code()), error.what());
    loop().post([this] { flood_failure(); });
    doorbell().ring();
    return error;
  }

  /// Reports a symptom, such as a broken link. It fails the communicator only after a grace period,
  /// in which news of the real cause may arrive.
  [[gnu::cold]] void suspect(const Error& symptom, bool is_explained = false) {
    loop().post([this, symptom, is_explained]() noexcept {
      if (symptom_timer_) return;
      symptom_timer_ = loop().after(symptom_grace, [this, symptom, is_explained]() noexcept {
        is_explained ? fail_explained(symptom) : fail(as_failure(symptom));
      });
    });
  }

  /// Tells the neighbours which failure of a related communicator this rank is handling, if any.
  /// `in_flight` is held until the messages have been sent.
  [[gnu::cold]] void send_cause(const MaybeError& cause, const std::shared_ptr<void>& in_flight) {
    if (health_.failed() || mailbox_.closed()) return;
    attribution_.set_cause(rank_, cause);
    loop().post([this, message = wrap(MessageKind::cause, pack(cause)), in_flight]() noexcept {
      for (const int peer : neighbours(rank_, size_)) transmit(peer, message);
    });
  }

  /// The message may be lost, unless `peer` is one of the ranks ahead and nothing fails.
  [[gnu::cold]] void send(int peer, MessageKind kind, ByteView body) {
    loop().post([this, peer, message = wrap(kind, body)] { transmit(peer, message); });
  }

  /// Has the control thread call `hook` after any news, and at intervals. An empty hook stops that.
  /// The old hook is no longer running when this returns.
  void set_poll_hook(Function<void()> hook) {
    const std::lock_guard lock{hook_mutex_};
    hook_ = std::move(hook);
    if (!hook_) return;
    loop().post([this] {
      hook_timer_ = loop().every(hook_interval, [this] {
        if (!run_hook()) hook_timer_ = {};
      });
    });
  }

  /// Leaves on behalf of a process that exits with its communicator alive. The latch opens once the
  /// other ranks know.
  std::shared_ptr<Latch> announce_exit(CallCounts calls) {
    loop().post([this, calls] { send_leave(calls); });
    return stopped_;
  }

  // The communicator's owner calls the functions of this group, `set_handler` before `start`.

  void set_handler(MessageKind kind, Handler handler) {
    handlers_[static_cast<std::size_t>(kind)] = std::move(handler);
  }

  /// `make_channel` runs like a callback, and returns null if every rank has a mailbox.
  [[gnu::cold]] void start(ControlThread& thread, std::vector<std::shared_ptr<Mailbox>> mailboxes,
                           const Function<std::unique_ptr<ControlChannel>()>& make_channel) {
    mailboxes_.swap(mailboxes);
    mailbox_.set_receiver([this](ByteView message) { receive(message); });
    loop().run_now([&] {
      channel_ = make_channel();
      thread_ = &thread;
      thread.add_user();
      loop().begin();
    });
  }

  /// Tells the other ranks that this one is done. None of its callbacks runs afterwards.
  [[gnu::cold]] void leave(CallCounts calls) {
    if (thread_ == nullptr || mailbox_.closed()) return;
    mailbox_.close();
    loop().run_now([this, calls] { send_leave(calls); });
    stopped_->wait();
  }

  // Only the control thread may call the remaining functions.

  /// Returns the rank's network addresses as text, or nothing if no network lies between.
  [[nodiscard]] std::string addresses_of(int rank) const noexcept {
    return channel_ && mailbox_of(rank) == nullptr ? channel_->addresses_of(rank) : std::string{};
  }

  /// Returns whether a message to the rank needs no new connection.
  [[nodiscard]] bool is_connected(int rank) const noexcept {
    return !is_gone(rank) && (mailbox_of(rank) != nullptr || channel_->is_connected(rank));
  }

  /// Returns whether a split could reach the rank with no connection of its own.
  [[nodiscard]] bool shares_connection(int rank) const noexcept {
    return is_connected(rank) && (mailbox_of(rank) != nullptr || channel_->is_shared(rank));
  }

  /// Replaces the mailboxes that `start` was given, once the whole table of peers is known.
  void set_mailboxes(std::vector<std::shared_ptr<Mailbox>>& all) noexcept { mailboxes_.swap(all); }

  /// Sends to all neighbours, including those that connect later.
  [[gnu::cold]] void broadcast(MessageKind kind, ByteView body) noexcept {
    const Bytes message = wrap(kind, body);
    send_to_local_neighbours(message);
    if (channel_) channel_->broadcast(message);
    run_hook();
  }

  /// Call this only on evidence that a firewall cannot produce.
  void mark_gone(int rank) noexcept { record_gone({&rank, 1}); }

  /// Records that a connection to the rank was refused, perhaps by a firewall.
  void mark_refused(int rank) noexcept {
    if (!is_gone_or_refused(rank)) refused_.push_back(rank);
  }
  [[nodiscard]] bool is_gone_or_refused(int rank) const noexcept {
    return is_gone(rank) || index_of(refused_, rank) >= 0;
  }

  /// Few ranks see evidence that a rank is gone. So from the start of a shrink until its decision,
  /// every rank floods what it knows.
  [[gnu::cold]] void begin_shrinking() noexcept {
    if (std::exchange(shrink_seen_, true)) return;
    shrinking_.store(true, std::memory_order_relaxed);
    flood_gone();
  }
  void end_shrinking() noexcept {
    shrink_seen_ = true;
    shrinking_.store(false, std::memory_order_relaxed);
  }

  [[gnu::cold]] void receive(ByteView message) noexcept {
    Decoder in{message};
    const auto kind = in.value<MessageKind>();
    const int from = in.value<int>();
    if (!is_rank(from)) in.reject();
    MaybeError error;
    if (kind == MessageKind::failure) {
      if (unpack(in, error) && error) fail_explained(*error);
    } else if (kind == MessageKind::wake) {
      doorbell().ring();
    } else if (kind == MessageKind::cause) {
      if (unpack(in, error)) attribution_.set_cause(from, error);
    } else if (kind == MessageKind::departure_cause) {
      if (unpack(in, error)) flood_departure_cause(error);
    } else if (std::vector<int> ranks; kind == MessageKind::gone && unpack(in, ranks)) {
      record_gone(ranks);
      begin_shrinking();
    } else if (kind == MessageKind::leave || kind == MessageKind::departure) {
      const int leaver = kind == MessageKind::leave ? from : in.value<int>();
      const auto calls = in.value<CallCounts>();
      if (in.finished() && is_rank(leaver)) on_departure(leaver, calls, kind == MessageKind::leave);
    } else if (kind <= MessageKind::relay && in.ok() && handlers_[static_cast<std::size_t>(kind)]) {
      handlers_[static_cast<std::size_t>(kind)](from, in);
    } else if (kind == MessageKind::survey || kind == MessageKind::clock) {
      (void)in.rest();  // An embedded build may be in a job with others.
    }
    if (!in.finished()) {
      fail(rank_error(Errc::system, -1, "rank {} got a bad control message", rank_));
    }
  }

 private:
  static constexpr std::chrono::milliseconds leave_timeout{250};
  static constexpr std::chrono::milliseconds hook_interval{20};

  [[nodiscard, gnu::cold]] Bytes wrap(MessageKind kind, ByteView body) const {
    return Encoder{}.value(kind).value(rank_).raw(body).take();
  }

  [[gnu::cold]] void transmit(int peer, const Bytes& message) noexcept {
    if (is_gone(peer)) return;
    if (Mailbox* mailbox = mailbox_of(peer)) return mailbox->deliver(message);
    channel_->send(peer, message);
  }

  [[gnu::cold]] void send_to_local_neighbours(const Bytes& message) const noexcept {
    for (const int peer : neighbours(rank_, size_)) {
      if (Mailbox* mailbox = mailbox_of(peer)) mailbox->deliver(message);
    }
  }

  /// This also precedes any news of a departure. The departure may be a result of the failure, and
  /// would be taken for its cause if it arrived first.
  [[gnu::cold]] void flood_failure() noexcept {
    const MaybeError failure = health_.recorded();
    if (failure && !std::exchange(failure_flooded_, true))
      broadcast(MessageKind::failure, pack(failure));
  }

  [[gnu::cold]] void flood_departure_cause(const MaybeError& cause) noexcept {
    if (cause && attribution_.set_departure_cause(*cause))
      broadcast(MessageKind::departure_cause, pack(cause));
  }

  [[gnu::cold]] void record_gone(std::span<const int> ranks) noexcept {
    for (const int rank : ranks) {
      if (is_rank(rank) && rank != rank_ && health_.record_gone(rank)) newly_gone_.push_back(rank);
    }
    if (is_shrinking() && !newly_gone_.empty()) flood_gone();
  }

  [[gnu::cold]] void flood_gone() noexcept {
    flood_failure();
    broadcast(MessageKind::gone, pack(std::exchange(newly_gone_, {})));
  }

  void on_departure(int leaver, CallCounts calls, bool first_hand) noexcept {
    if (first_hand) flood_departure_cause(attribution_.cause_of(leaver));
    mark_gone(leaver);
    if (first_hand && channel_) channel_->expect_close(leaver);
    if (!health_.record_departure(leaver, calls)) return;
    flood_failure();
    broadcast(MessageKind::departure, pack(leaver, calls));
    doorbell().ring();
  }

  [[gnu::cold]] void send_leave(CallCounts calls) noexcept {
    if (std::exchange(leaving_, true)) return;
    flood_failure();
    const Bytes message = wrap(MessageKind::leave, pack(calls));
    send_to_local_neighbours(message);
    const auto stop_soon = [this] { loop().post([this]() noexcept { stop(); }); };
    if (!channel_ || channel_->close(message, stop_soon)) return stop_soon();
    leave_timer_ = loop().after(leave_timeout, stop_soon);
  }

  /// The owner may destroy this object as soon as the latch opens.
  [[gnu::cold]] void stop() noexcept {
    channel_.reset();
    loop().end();
    thread_->remove_user(std::shared_ptr{stopped_});
  }

  /// Returns false if there is no hook.
  bool run_hook() noexcept {
    const std::lock_guard lock{hook_mutex_};
    if (hook_) hook_();
    return static_cast<bool>(hook_);
  }

  int rank_;
  int size_;
  Mailbox& mailbox_;
  Log log_;
  Health health_;
  Attribution attribution_;
  std::atomic<bool> shrinking_{false};
  std::vector<std::shared_ptr<Mailbox>> mailboxes_;
  std::array<Handler, static_cast<std::size_t>(MessageKind::relay) + 1> handlers_;
  std::shared_ptr<Latch> stopped_ = std::make_shared<Latch>();

  std::mutex hook_mutex_;
  Function<void()> hook_;

  // Only the control thread uses these.
  std::unique_ptr<ControlChannel> channel_;
  bool failure_flooded_ = false;
  bool leaving_ = false;
  bool shrink_seen_ = false;
  std::vector<int> newly_gone_;
  std::vector<int> refused_;
  Timer symptom_timer_;  ///< It stays set, so only the first symptom counts.
  Timer hook_timer_;
  Timer leave_timer_;

  ControlThread* thread_ = nullptr;  ///< Set from `start` on.
};

}  // namespace ccl::inline v1::detail
