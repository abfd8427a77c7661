#pragma once

#include "../os/liveness_lock.hpp"
#include "../socket/connection.hpp"
#include "connector.hpp"

namespace ccl::inline v1::detail {

/// The control plane's connections to its neighbours in other processes. Each rank connects to the
/// ranks ahead of it, so every rank is watched by some other. A connection that ends without a
/// leave message fails the communicator.
///
/// A neighbour on another host also gets an idle connection, whose end proves that a rank is gone.
/// A firewall can refuse or reset a connection, but only the peer's kernel closes one in order. The
/// kernel resets a connection with unread data too, so nothing is ever sent on these.
///
/// Messages to other ranks go in batches, each over a connection of its own. They may be lost, so a
/// sender that needs an answer must ask again.
class SocketControlChannel final : public ControlChannel {
 public:
  [[gnu::cold]] SocketControlChannel(ControlPlane& control, Connector& connector,
                                     std::chrono::milliseconds timeout)
      : control_{control}, connector_{connector}, keepalive_timeout_{keepalive_timeout(timeout)} {
    connector.on_control_socket = [this](Descriptor& socket, SocketHeader header) {
      if (header.topic == batch_topic)
        return attach_batch(batches_.emplace(batches_.end()), socket);
      header.topic == idle_topic ? watch_idle(header.from, socket)
                                 : on_accepted(header.from, socket);
    };
    for (const int rank : ranks_ahead(control.rank(), control.size())) {
      if (peer_at(rank).process == peer_at(control.rank()).process) continue;
      const auto neighbour = neighbours_.emplace(neighbours_.end(), rank, true);
      if (connector.is_local(rank)) {
        connect(neighbour);
        continue;
      }
      // Joining waits for the neighbours, so this order makes it wait for the idle connections too.
      connector.connect(rank, SocketKind::network, idle_topic, [this, neighbour](Dialed& outcome) {
        if (outcome.socket) watch_idle(neighbour->rank, *outcome.socket);
        connect(neighbour);
      });
    }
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
    Connector::Dial dial;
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

  /// A host that is silent for this long is down. The host of a stopped process still answers.
  static std::chrono::seconds keepalive_timeout(std::chrono::milliseconds timeout) {
    constexpr std::chrono::seconds shortest{3};
    constexpr std::chrono::seconds longest{60};
    if (timeout.count() == 0 || timeout > longest) return longest;
    return std::max(std::chrono::ceil<std::chrono::seconds>(timeout), shortest);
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
    keep_alive(socket.get(), keepalive_timeout_);
    limit_silence(socket.get(), keepalive_timeout_);
    Entry& idle = idle_.emplace_back();
    idle.socket = std::move(socket);
    idle.watch =
        control_.loop().watch(idle.socket.get(), EPOLLIN, [this, &idle, peer](std::uint32_t) {
          std::byte unused{};
          const SocketTransfer received = receive_some(idle.socket.get(), {&unused, 1});
          idle.watch = {};
          if (received.ended && received.failure == 0) control_.mark_gone(peer);
        });
  }

  [[gnu::cold]] void connect(EntryIterator neighbour) {
    const int peer = neighbour->rank;
    const auto on_dialed = [this, neighbour, peer](Dialed& outcome) noexcept {
      if (!connector_.check_reached(peer, outcome)) return;
      if (!connector_.is_local(peer)) return attach(neighbour, *outcome.socket);
      neighbour->socket = std::move(*outcome.socket);
      neighbour->watch =
          control_.loop().watch(neighbour->socket.get(), EPOLLIN,
                                [this, neighbour](std::uint32_t) { on_first_byte(neighbour); });
    };
    connector_.connect(peer, connector_.best_kind(peer), neighbour_topic, on_dialed);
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
    if (!connector_.is_local(neighbour->rank)) {
      keep_alive(socket.get(), keepalive_timeout_);
      limit_silence(socket.get(), keepalive_timeout_);
    }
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
          control_.rank(), duration_text(keepalive_timeout_));
    }
    return rank_error(Errc::peer_lost, peer, "{} died or lost its connection to rank {}", name,
                      control_.rank());
  }

  [[gnu::cold]] void on_disconnected(EntryIterator neighbour) noexcept {
    if (!neighbour->has_left && !on_closed_) {
      control_.fail(connection_lost(neighbour->rank, neighbour->connection->failure()));
      if (connector_.is_local(neighbour->rank)) control_.mark_gone(neighbour->rank);
    }
    neighbours_.erase(neighbour);
    if (on_closed_ && neighbours_.empty()) on_closed_();
  }

  [[gnu::cold]] void send_in_batch(int peer, const Bytes& message) noexcept {
    for (Entry& batch : batches_) {
      if (batch.rank != peer || batch.connection) continue;
      if (index_of(batch.backlog, message) < 0) batch.send(message);
      return;
    }
    if (batches_.size() >= max_batches_) return;
    const auto batch = batches_.emplace(batches_.end(), peer);
    batch->send(message);
    batch->timeout = control_.loop().after(batch_timeout, [this, batch] { batches_.erase(batch); });
    connector_.connect(batch->dial, peer, connector_.best_kind(peer), batch_topic,
                       [this, batch](Dialed& outcome) { on_batch_dialed(batch, outcome); });
  }

  [[gnu::cold]] void on_batch_dialed(EntryIterator batch, Dialed& outcome) noexcept {
    if (outcome.socket) {
      attach_batch(batch, *outcome.socket);
      return batch->connection->close_after_sending();
    }
    if (const int peer = batch->rank; outcome.refused) {
      // Over a network, the refusal may come from a firewall.
      connector_.is_local(peer) ? control_.mark_gone(peer) : control_.mark_refused(peer);
    }
    batches_.erase(batch);
  }

  void attach_batch(EntryIterator batch, Descriptor& socket) noexcept {
    open(*batch, socket, [this, batch] { batches_.erase(batch); });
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
  std::chrono::seconds keepalive_timeout_;
  std::optional<LivenessLock> liveness_lock_;
  Timer liveness_timer_;
  std::list<Entry> neighbours_;
  std::list<Entry> idle_;
  std::list<Entry> batches_;
  std::vector<Bytes> broadcasts_;  ///< Replayed to each neighbour that connects later.
  Function<void()> on_closed_;     ///< Set once this rank is leaving.
};

}  // namespace ccl::inline v1::detail
