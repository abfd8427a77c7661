#pragma once

#include <algorithm>
#include <chrono>
#include <list>
#include <optional>
#include <utility>
#include <vector>

#include "../os/lifeline.hpp"
#include "idle_connections.hpp"
#include "message_queue.hpp"

namespace ccl::inline v1::detail {

/// The control plane's connections to its neighbours in other processes. Each rank connects to the
/// ranks ahead of it, so every rank is watched by some other. A connection that ends without a
/// leave message fails the communicator.
class SocketControlChannel final : public ControlChannel {
 public:
  [[gnu::cold]] SocketControlChannel(ControlPlane& control, Connector& connector,
                                     const std::vector<PeerInfo>& peer_infos,
                                     std::chrono::milliseconds timeout)
      : control_{control},
        dialer_{connector.dialer()},
        peer_infos_{peer_infos},
        keepalive_timeout_{keepalive_timeout(timeout)} {
    connector.set_control_handler(
        [this](int peer, std::uint64_t topic, Descriptor& socket, bool outgoing) {
          if (topic == SocketHeader::batch_topic) return message_queue_.accept(socket);
          if (topic == SocketHeader::idle_topic) return idle_.accept(peer, socket);
          outgoing ? on_connected(peer, socket) : on_accepted(peer, socket);
        });
    for (const int rank : ranks_ahead(control.rank(), control.size())) {
      if (peer_at(rank).process == peer_at(control.rank()).process) continue;
      neighbours_.emplace_back(rank, true);
      const auto connect = [&connector, rank] {
        connector.dial(rank, connector.dialer().best_kind(rank), SocketHeader::neighbour_topic);
      };
      // Joining waits for the neighbours, so this order makes it wait for the idle connections too.
      dialer_.is_local(rank) ? connect() : idle_.dial(rank, connect);
    }
  }

  [[gnu::cold]] void send(int peer, const Bytes& message) noexcept override {
    for (Neighbour& neighbour : neighbours_) {
      // A neighbour that has failed to connect would keep the message for ever.
      const bool usable = neighbour.connection || !control_.health().failed();
      if (neighbour.rank == peer && usable) return neighbour.send(message);
    }
    message_queue_.send(peer, message);
  }

  [[gnu::cold]] void broadcast(const Bytes& message) noexcept override {
    broadcasts_.push_back(message);
    for (Neighbour& neighbour : neighbours_) neighbour.send(message);
  }

  [[nodiscard]] std::string addresses_of(int peer) const noexcept override {
    if (dialer_.is_local(peer)) return {};
    return routes_text(item(peer_infos_, peer).endpoints.network);
  }

  void expect_close(int peer) noexcept override {
    for (Neighbour& neighbour : neighbours_) neighbour.has_left |= neighbour.rank == peer;
  }

  [[gnu::cold]] void close(const Bytes& last_message, Function<void()> done) noexcept override {
    on_closed_.swap(done);
    liveness_lock_.reset();
    broadcast(last_message);
    for (Neighbour& neighbour : neighbours_) {
      if (neighbour.connection) neighbour.connection->close_after_sending();
    }
    if (neighbours_.empty()) on_closed_();
  }

 private:
  static constexpr std::chrono::milliseconds liveness_interval{100};

  /// One connection. Two ranks that are each ahead of the other have two.
  struct Neighbour {
    Neighbour(int peer, bool is_outgoing) : rank{peer}, outgoing{is_outgoing} {}

    void send(const Bytes& message) {
      connection ? connection->send(message) : backlog.push_back(message);
    }

    int rank;
    bool outgoing;
    bool has_left = false;
    std::optional<Connection> connection;
    std::vector<Bytes> backlog;  ///< What was sent while connecting.
    /// On one host, the accepting side's first byte carries the descriptor of its robust mutex. The
    /// socket waits here until that has arrived.
    Descriptor pending_socket;
    Watch first_byte;
    LifelineEnd liveness;
  };
  using NeighbourIterator = std::list<Neighbour>::iterator;

  [[nodiscard]] const Peer& peer_at(int rank) const { return item(peer_infos_, rank).peer; }

  /// A host that is silent for this long is down. The host of a stopped process still answers.
  static std::chrono::seconds keepalive_timeout(std::chrono::milliseconds timeout) {
    constexpr std::chrono::seconds shortest{3};
    constexpr std::chrono::seconds longest{60};
    if (timeout.count() == 0 || timeout > longest) return longest;
    return std::max(std::chrono::ceil<std::chrono::seconds>(timeout), shortest);
  }

  [[gnu::cold]] void on_accepted(int peer, Descriptor& socket) noexcept {
    if (dialer_.is_local(peer)) {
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

  [[gnu::cold]] void on_connected(int peer, Descriptor& socket) noexcept {
    auto neighbour = neighbours_.begin();
    while (!neighbour->outgoing || neighbour->rank != peer) ++neighbour;
    if (!dialer_.is_local(peer)) return attach(neighbour, socket);
    neighbour->pending_socket = std::move(socket);
    neighbour->first_byte =
        control_.loop().watch(neighbour->pending_socket.get(), EPOLLIN,
                              [this, neighbour](std::uint32_t) { on_first_byte(neighbour); });
  }

  [[gnu::cold]] void on_first_byte(NeighbourIterator neighbour) noexcept {
    const Result<Descriptor> file = receive_descriptor(neighbour->pending_socket.get());
    if (file && !*file) return;
    if (file) neighbour->liveness = LifelineEnd{*file};
    if (!liveness_timer_) {
      liveness_timer_ = control_.loop().every(liveness_interval, [this] { check_liveness(); });
    }
    neighbour->first_byte = {};
    attach(neighbour, neighbour->pending_socket);
  }

  [[gnu::cold]] void check_liveness() noexcept {
    for (Neighbour& neighbour : neighbours_) {
      if (neighbour.has_left || !neighbour.liveness.is_cut()) continue;
      const int peer = neighbour.rank;
      neighbour.liveness = {};
      control_.mark_gone(peer);
      // The peer's last messages, which may say why it ended, can still be unread.
      control_.suspect(
          rank_error(Errc::peer_lost, peer, "{} died", describe_rank(peer_at(peer), peer)));
    }
  }

  [[gnu::cold]] void attach(NeighbourIterator neighbour, Descriptor& socket) noexcept {
    if (!dialer_.is_local(neighbour->rank)) keep_alive(socket.get(), keepalive_timeout_);
    Connection& connection = neighbour->connection.emplace(
        control_.loop(), std::move(socket), control_.max_message_size(),
        [this](ByteView message) { control_.receive(message); },
        [this, neighbour] { on_disconnected(neighbour); });
    for (const Bytes& message : neighbour->outgoing ? neighbour->backlog : broadcasts_) {
      connection.send(message);
    }
    neighbour->backlog.clear();
    if (on_closed_) connection.close_after_sending();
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

  [[gnu::cold]] void on_disconnected(NeighbourIterator neighbour) noexcept {
    if (!neighbour->has_left && !on_closed_) {
      control_.fail(connection_lost(neighbour->rank, neighbour->connection->failure()));
      if (dialer_.is_local(neighbour->rank)) control_.mark_gone(neighbour->rank);
    }
    neighbours_.erase(neighbour);
    if (on_closed_ && neighbours_.empty()) on_closed_();
  }

  ControlPlane& control_;
  PeerDialer& dialer_;
  const std::vector<PeerInfo>& peer_infos_;
  std::chrono::seconds keepalive_timeout_;
  MessageQueue message_queue_{control_, dialer_};
  IdleConnections idle_{control_, dialer_, keepalive_timeout_};
  std::optional<Lifeline> liveness_lock_;
  Timer liveness_timer_;
  std::list<Neighbour> neighbours_;
  std::vector<Bytes> broadcasts_;  ///< Replayed to each neighbour that connects later.
  Function<void()> on_closed_;     ///< Set once this rank is leaving.
};

}  // namespace ccl::inline v1::detail
