#pragma once

#include "../os/liveness_lock.hpp"
#include "../socket/connection.hpp"
#include "connector.hpp"

namespace ccl::inline v1::detail {

/// The control plane's connections to its neighbours in other processes. Each rank requests one to
/// the ranks ahead of it, so every rank is watched by some other. A connection that ends without a
/// leave message fails the communicator.
///
/// A neighbour on another host also gets an idle connection, whose end proves that a rank is gone.
/// A firewall can refuse or reset a connection, but only the peer's kernel closes one in order. The
/// kernel resets a connection with unread data too, so nothing is ever sent on these.
///
/// Messages to other ranks go in batches, each over a short-lived connection of its own. They may
/// be lost, so a sender that needs an answer must ask again.
class SocketControlChannel final : public ControlChannel {
 public:
  [[gnu::cold]] SocketControlChannel(ControlPlane& control, Connector& connector,
                                     const Config& config)
      : control_{control}, connector_{connector}, silence_limit_{silence_limit(config)} {
    connector.on_control_socket = [this](Descriptor& socket, SocketHeader header) {
      if (header.topic == batch_topic)
        return attach_batch(batches_.emplace(batches_.end(), header.from), socket);
      if (header.topic == neighbour_topic) return on_accepted(header.from, socket);
      watch_idle(header.from, socket);
      const auto is_from_peer = [&](const Entry& neighbour) {
        return neighbour.rank == header.from && !neighbour.outgoing;
      };
      if (find_in(neighbours_, is_from_peer) == nullptr)
        connector_.dialer().offer(header.from, neighbour_topic);
    };
    const auto is_in_process = [&](int rank) {
      return peer_at(rank).process == peer_at(control.rank()).process;
    };
    for (const int rank : ranks_ahead(control.rank(), control.size())) {
      if (is_in_process(rank)) continue;
      const auto neighbour = neighbours_.emplace(neighbours_.end(), rank, true);
      if (connector.is_local(rank)) {
        connect(neighbour);
        continue;
      }
      // Joining waits for the neighbours, so this order makes it wait for the idle connections too.
      connector.dialer().request(rank, SocketKind::network, idle_topic,
                                 [this, neighbour](Dialed& outcome) {
                                   if (!check_reached(outcome)) return;
                                   watch_idle(neighbour->rank, *outcome.socket);
                                   connect(neighbour);
                                 });
    }
    // No relay works before the neighbours are connected.
    for (const int rank : ranks_ahead(control.rank(), control.size(), -1)) {
      if (!is_in_process(rank)) connector.dialer().offer(rank, idle_topic);
    }
  }

  [[nodiscard]] bool is_connected(int peer) const noexcept override {
    return find_in(neighbours_, [peer](const Entry& neighbour) {
             return neighbour.rank == peer && neighbour.connection;
           }) != nullptr;
  }

  [[gnu::cold]] void send(int peer, const Bytes& message) noexcept override {
    for (Entry& neighbour : neighbours_) {
      // A neighbour that has failed to connect would keep the message for ever.
      const bool usable = neighbour.connection || !control_.health().failed();
      if (neighbour.rank == peer && usable) return neighbour.send(message);
    }
    send_in_batch(peer, message);
  }

  [[gnu::cold]] void broadcast(const Bytes& message) noexcept override {
    broadcasts_.push_back(message);
    for (Entry& neighbour : neighbours_) neighbour.send(message);
  }

  [[nodiscard]] std::string addresses_of(int peer) const noexcept override {
    if (connector_.is_local(peer)) return {};
    return routes_text(connector_.info(peer).endpoints.network);
  }

  void expect_close(int peer) noexcept override {
    for (Entry& neighbour : neighbours_) neighbour.has_left |= neighbour.rank == peer;
  }

  [[gnu::cold]] void close(const Bytes& last_message, Function<void()> done) noexcept override {
    on_closed_.swap(done);
    liveness_lock_.reset();
    broadcast(last_message);
    for (Entry& neighbour : neighbours_) {
      if (neighbour.connection) neighbour.connection->close_after_sending();
    }
    if (neighbours_.empty()) on_closed_();
  }

 private:
  static constexpr std::chrono::milliseconds liveness_interval{100};
  /// A new connection notices that the network is back sooner than TCP's own retries do.
  static constexpr std::chrono::seconds batch_timeout{8};
  /// How long a batch's connection stays open for answers, which a peer may be unable to dial with.
  static constexpr std::chrono::seconds answer_time{1};

  /// A neighbour's, an idle or a batch's connection. Two ranks that are each ahead of the other are
  /// neighbours twice.
  struct Entry {
    explicit Entry(int peer = -1, bool is_outgoing = false) : rank{peer}, outgoing{is_outgoing} {}

    void send(const Bytes& message) {
      connection ? connection->send(message) : backlog.push_back(message);
    }

    int rank;
    bool outgoing;
    bool has_left = false;
    /// An idle socket stays here. A neighbour's on this host waits here for its first byte, which
    /// carries the descriptor of the accepting side's robust mutex.
    Descriptor socket;
    Watch watch;
    LivenessProbe liveness;
    std::optional<Connection> connection;
    std::vector<Bytes> backlog;  ///< What was sent while connecting.
    Timer timeout;               ///< Only a batch has one.
  };
  using EntryIterator = std::list<Entry>::iterator;

  [[nodiscard]] const Peer& peer_at(int rank) const { return connector_.info(rank).peer; }

  /// Returns whether the peer was reached. If it was not, the communicator will fail.
  bool check_reached(const Dialed& outcome) noexcept {
    if (!outcome.socket) control_.suspect(outcome.socket.error());
    return static_cast<bool>(outcome.socket);
  }

  [[gnu::cold]] void on_accepted(int peer, Descriptor& socket) noexcept {
    if (connector_.is_local(peer)) {
      if (!liveness_lock_ && !on_closed_) liveness_lock_.emplace();
      const Result<bool> sent =
          liveness_lock_ && liveness_lock_->file()
              ? try_send_descriptor(socket.get(), liveness_lock_->file().get())
              : false;
      const std::byte nothing{};
      if (!sent || !*sent) (void)send_some(socket.get(), {&nothing, 1});
    }
    attach(neighbours_.emplace(neighbours_.end(), peer, false), socket);
  }

  /// The socket stays open for as long as this rank exists, even after an error.
  [[gnu::cold]] void watch_idle(int peer, Descriptor& socket) noexcept {
    limit_silence(socket.get(), silence_limit_);
    Entry& idle = idle_.emplace_back();
    idle.socket = std::move(socket);
    idle.watch =
        control_.loop().watch(idle.socket.get(), EPOLLIN, [this, &idle, peer](std::uint32_t) {
          std::byte unused{};
          const SocketTransfer received = receive_some(idle.socket.get(), {&unused, 1});
          idle.watch = {};
          if (!received.ended || received.failure != 0) return;
          control_.mark_gone(peer);
          if (index_of(reset_, peer) >= 0) control_.fail(connection_lost(peer, 0));
        });
  }

  [[gnu::cold]] void connect(EntryIterator neighbour) {
    const int peer = neighbour->rank;
    const auto on_dialed = [this, neighbour, peer](Dialed& outcome) noexcept {
      if (!check_reached(outcome)) return;
      if (!connector_.is_local(peer)) return attach(neighbour, *outcome.socket);
      neighbour->socket = std::move(*outcome.socket);
      neighbour->watch =
          control_.loop().watch(neighbour->socket.get(), EPOLLIN,
                                [this, neighbour](std::uint32_t) { on_first_byte(neighbour); });
    };
    connector_.dialer().request(peer, connector_.best_kind(peer), neighbour_topic, on_dialed);
  }

  [[gnu::cold]] void on_first_byte(EntryIterator neighbour) noexcept {
    const Result<Descriptor> file = receive_descriptor(neighbour->socket.get());
    if (file && !*file) return;
    if (file) neighbour->liveness = LivenessProbe{*file};
    if (!liveness_timer_) {
      liveness_timer_ = control_.loop().every(liveness_interval, [this] { check_liveness(); });
    }
    neighbour->watch = {};
    attach(neighbour, neighbour->socket);
  }

  [[gnu::cold]] void check_liveness() noexcept {
    for (Entry& neighbour : neighbours_) {
      if (neighbour.has_left || !neighbour.liveness.owner_died()) continue;
      const int peer = neighbour.rank;
      neighbour.liveness = {};
      control_.mark_gone(peer);
      // The peer's last messages, which may say why it ended, can still be unread.
      control_.suspect(
          rank_error(Errc::peer_lost, peer, "{} died", describe_rank(peer_at(peer), peer)));
    }
  }

  [[gnu::cold]] void attach(EntryIterator neighbour, Descriptor& socket) noexcept {
    if (!connector_.is_local(neighbour->rank)) limit_silence(socket.get(), silence_limit_);
    if (!neighbour->outgoing) neighbour->backlog = broadcasts_;
    open(*neighbour, socket, [this, neighbour] { on_disconnected(neighbour); });
    if (on_closed_) neighbour->connection->close_after_sending();
  }

  [[nodiscard]] Error connection_lost(int peer, int failure) const noexcept {
    const std::string name = describe_rank(peer_at(peer), peer);
    // A connection that times out reports the last ICMP error, such as a firewall's rejection.
    if (is_unreachable(failure) || failure == ECONNREFUSED) {
      return rank_error(
          Errc::timeout, peer,
          "the host of {} has not answered rank {} for {}: it is down, or the network is", name,
          control_.rank(), duration_text(silence_limit_));
    }
    return rank_error(Errc::peer_lost, peer, "{} died or lost its connection to rank {}", name,
                      control_.rank());
  }

  [[gnu::cold]] void report_loss(int peer, int failure) noexcept {
    if (is_reset(failure) && !connector_.is_local(peer) && !control_.is_gone(peer)) {
      // If the peer has died, the end of the idle connection will show that in a moment.
      reset_.push_back(peer);
      return control_.suspect(rank_error(
          Errc::peer_lost, peer,
          "the control connection between rank {} and {}, which listens at {}, was reset, most "
          "likely by a firewall or a proxy",
          control_.rank(), describe_rank(peer_at(peer), peer), addresses_of(peer)));
    }
    control_.fail(connection_lost(peer, failure));
    if (connector_.is_local(peer)) control_.mark_gone(peer);
  }

  [[gnu::cold]] void on_disconnected(EntryIterator neighbour) noexcept {
    if (!neighbour->has_left && !on_closed_)
      report_loss(neighbour->rank, neighbour->connection->failure());
    neighbours_.erase(neighbour);
    if (on_closed_ && neighbours_.empty()) on_closed_();
  }

  [[gnu::cold]] void send_in_batch(int peer, const Bytes& message) noexcept {
    for (Entry& batch : batches_) {
      if (batch.rank == peer && batch.connection) return batch.send(message);
    }
    for (Entry& batch : batches_) {
      if (batch.rank != peer) continue;
      if (index_of(batch.backlog, message) < 0) batch.send(message);
      return;
    }
    if (batches_.size() >= max_batches_) return;
    const auto batch = batches_.emplace(batches_.end(), peer);
    batch->send(message);
    batch->timeout = control_.loop().after(batch_timeout, [this, batch] {
      connector_.dialer().cancel(batch->rank, batch_topic);
      batches_.erase(batch);
    });
    connector_.dialer().request(
        peer, connector_.best_kind(peer), batch_topic,
        [this, batch](Dialed& outcome) { on_batch_dialed(batch, outcome); });
  }

  [[gnu::cold]] void on_batch_dialed(EntryIterator batch, Dialed& outcome) noexcept {
    if (outcome.socket) return attach_batch(batch, *outcome.socket);
    if (const int peer = batch->rank; outcome.refused) {
      // Over a network, the refusal may come from a firewall.
      connector_.is_local(peer) ? control_.mark_gone(peer) : control_.mark_refused(peer);
    }
    batches_.erase(batch);
  }

  [[gnu::cold]] void attach_batch(EntryIterator batch, Descriptor& socket) noexcept {
    open(*batch, socket, [this, batch] { batches_.erase(batch); });
    if (connector_.routes().shares_namespace(batch->rank) || batches_.size() > max_batches_ / 2)
      return end_batch(batch);
    batch->timeout = control_.loop().after(answer_time, [this, batch] { end_batch(batch); });
  }

  [[gnu::cold]] void end_batch(EntryIterator batch) noexcept {
    batch->rank = -1;
    batch->connection->close_after_sending();
    batch->timeout = control_.loop().after(batch_timeout, [this, batch] { batches_.erase(batch); });
  }

  [[gnu::cold]] void open(Entry& entry, Descriptor& socket,
                          const Function<void()>& on_closed) noexcept {
    entry.connection.emplace(
        control_.loop(), std::move(socket), control_.max_message_size(),
        [this](ByteView message) { control_.receive(message); }, on_closed);
    for (const Bytes& message : std::exchange(entry.backlog, {})) entry.send(message);
  }

  ControlPlane& control_;
  Connector& connector_;
  std::size_t max_batches_ = std::max<std::size_t>(descriptor_limit() / 4, 4);
  std::chrono::seconds silence_limit_;
  std::optional<LivenessLock> liveness_lock_;
  Timer liveness_timer_;
  std::list<Entry> neighbours_;
  std::list<Entry> idle_;
  std::list<Entry> batches_;
  std::vector<int> reset_;         ///< The neighbours whose connection was reset.
  std::vector<Bytes> broadcasts_;  ///< Replayed to each neighbour that connects later.
  Function<void()> on_closed_;     ///< Set once this rank is leaving.
};

}  // namespace ccl::inline v1::detail
