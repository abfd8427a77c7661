#pragma once

#include <algorithm>
#include <chrono>
#include <list>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "../os/lifeline.hpp"
#include "../util/function.hpp"
#include "control_channel.hpp"
#include "idle_connections.hpp"
#include "message_queue.hpp"

namespace ccl::inline v1::detail {

/// The control plane's edges to other processes. Each rank dials those ahead of it, so every rank
/// is dialled by someone, who notices if it has died. An edge that ends without a goodbye is a
/// loss.
class SocketControlChannel final : public ControlChannel {
 public:
  SocketControlChannel(ControlPlane& control, Connector& connector,
                       const std::vector<PeerInfo>& peer_infos, std::chrono::milliseconds timeout)
      : control_{control},
        peer_infos_{peer_infos},
        message_queue_{control, connector.dialer()},
        silence_limit_{silence_limit(timeout)},
        idle_{control, connector.dialer(), silence_limit_} {
    connector.set_control_handler(
        [this](int peer, std::uint64_t topic, Descriptor socket, bool dialed) {
          if (topic == Connector::letter_topic) return message_queue_.accept(std::move(socket));
          if (topic == Connector::idle_topic) return idle_.accept(peer, std::move(socket));
          dialed ? on_answered(peer, std::move(socket)) : on_called(peer, std::move(socket));
        });
    for (const int rank : ranks_ahead(control.rank(), control.size())) {
      if (peer_at(rank).process == peer_at(control.rank()).process) continue;
      edges_.push_back({rank, true});
      const auto dial_edge = [&connector, rank] {
        connector.dial(rank, connector.dialer().nearest_kind(rank), Connector::edge_topic);
      };
      // Joining waits for the edges, and so for the idle connections too.
      is_near(rank) ? dial_edge() : idle_.dial(rank, dial_edge);
    }
  }

  void send(int peer, ByteView message) override {
    for (Edge& edge : edges_) {
      // The edge of a rank that has failed to connect would keep the message for ever.
      const bool usable = edge.connection || !control_.health().failed();
      if (edge.peer == peer && usable) return edge.send(message);
    }
    message_queue_.send(peer, message);
  }

  void send_to_all(ByteView message) override {
    news_.emplace_back(message.begin(), message.end());
    for (Edge& edge : edges_) edge.send(message);
  }

  [[nodiscard]] std::string addresses_of(int peer) const override {
    if (is_near(peer)) return {};
    return routes_text(peer_infos_[static_cast<std::size_t>(peer)].endpoints.network);
  }

  void dismiss(int peer) override {
    for (Edge& edge : edges_) edge.dismissed = edge.dismissed || edge.peer == peer;
  }

  void close(ByteView farewell, Function<void()> done) override {
    on_closed_ = std::move(done);
    lifeline_.reset();
    send_to_all(farewell);
    for (Edge& edge : edges_) {
      if (edge.connection) edge.connection->close_after_sending();
    }
    if (edges_.empty()) on_closed_();
  }

 private:
  static constexpr std::chrono::milliseconds lifeline_interval{100};

  struct Edge {
    int peer = 0;
    bool dialed = false;
    bool dismissed = false;
    std::unique_ptr<Connection> connection{};
    /// What was sent while it was connecting.
    std::vector<Bytes> backlog{};
    /// On one host, the first byte to a dialler brings the peer's lifeline.
    Descriptor opening{};
    Watch first_byte{};
    LifelineEnd lifeline{};

    void send(ByteView message) {
      if (connection) return connection->send(message);
      backlog.emplace_back(message.begin(), message.end());
    }
  };
  using EdgePlace = std::list<Edge>::iterator;

  [[nodiscard]] const Peer& peer_at(int rank) const {
    return peer_infos_[static_cast<std::size_t>(rank)].peer;
  }

  [[nodiscard]] bool is_near(int rank) const {
    return are_near(peer_at(control_.rank()), peer_at(rank));
  }

  /// A host that is silent for this long has vanished. That of a stopped process still answers.
  static std::chrono::seconds silence_limit(std::chrono::milliseconds timeout) {
    constexpr std::chrono::seconds shortest{3};
    constexpr std::chrono::seconds longest{60};
    if (timeout.count() == 0 || timeout > longest) return longest;
    return std::max(std::chrono::ceil<std::chrono::seconds>(timeout), shortest);
  }

  [[gnu::cold]] void on_called(int peer, Descriptor socket) {
    if (is_near(peer)) {
      if (!lifeline_ && !on_closed_) lifeline_.emplace();
      const Result<bool> sent = lifeline_ && lifeline_->file()
                                    ? try_send_descriptor(socket.get(), lifeline_->file().get())
                                    : false;
      const std::byte nothing{};
      if (!sent || !*sent) (void)send_some(socket.get(), {&nothing, 1});
    }
    attach(edges_.insert(edges_.end(), {.peer = peer, .backlog = news_}), std::move(socket));
  }

  [[gnu::cold]] void on_answered(int peer, Descriptor socket) {
    auto edge = edges_.begin();
    while (!edge->dialed || edge->peer != peer) ++edge;
    if (!is_near(peer)) return attach(edge, std::move(socket));
    edge->opening = std::move(socket);
    edge->first_byte = control_.loop().watch(edge->opening.get(), EPOLLIN,
                                             [this, edge](std::uint32_t) { take_lifeline(edge); });
  }

  [[gnu::cold]] void take_lifeline(EdgePlace edge) {
    const Result<Descriptor> file = receive_descriptor(edge->opening.get());
    if (file && !*file) return;
    if (file) edge->lifeline = LifelineEnd{*file};
    if (!lifeline_checks_) {
      lifeline_checks_ = control_.loop().every(lifeline_interval, [this] { check_lifelines(); });
    }
    edge->first_byte = {};
    attach(edge, std::move(edge->opening));
  }

  void check_lifelines() {
    for (Edge& edge : edges_) {
      if (edge.dismissed || !edge.lifeline.is_cut()) continue;
      edge.lifeline = {};
      control_.note_gone(edge.peer);
      // What it said last, such as why it is ending, may still be unread.
      control_.suspect({Errc::peer_lost, text("{} died", name_of(edge)), edge.peer});
    }
  }

  [[nodiscard]] std::string name_of(const Edge& edge) const {
    return describe_rank(peer_at(edge.peer), edge.peer);
  }

  [[gnu::cold]] void attach(EdgePlace edge, Descriptor socket) {
    if (!is_near(edge->peer)) keep_alive(socket.get(), silence_limit_);
    edge->connection = std::make_unique<Connection>(
        control_.loop(), std::move(socket), control_.largest_message(),
        [this](ByteView message) { control_.receive(message); }, [this, edge] { ended(edge); });
    for (const Bytes& message : std::exchange(edge->backlog, {})) edge->send(message);
    if (on_closed_) edge->connection->close_after_sending();
  }

  [[nodiscard, gnu::cold]] Error loss_of(const Edge& edge) const {
    // A connection that times out gives the last ICMP error, such as a firewall's rejection.
    const int failure = edge.connection->failure();
    if (is_unreachable(failure) || failure == ECONNREFUSED) {
      return {Errc::timeout,
              text("the host of {} has not answered rank {} for {}: it is down, or the network is",
                   name_of(edge), control_.rank(), duration_text(silence_limit_)),
              edge.peer};
    }
    return {Errc::peer_lost,
            text("{} died or lost its connection to rank {}", name_of(edge), control_.rank()),
            edge.peer};
  }

  void ended(EdgePlace edge) {
    if (!edge->dismissed && !on_closed_) {
      control_.fail(loss_of(*edge));
      if (is_near(edge->peer)) control_.note_gone(edge->peer);
    }
    edges_.erase(edge);
    if (on_closed_ && edges_.empty()) on_closed_();
  }

  ControlPlane& control_;
  const std::vector<PeerInfo>& peer_infos_;
  MessageQueue message_queue_;
  std::chrono::seconds silence_limit_;
  IdleConnections idle_;
  std::optional<Lifeline> lifeline_;
  Timer lifeline_checks_;
  std::list<Edge> edges_;
  /// All that was sent to all, for a rank that dials only afterwards.
  std::vector<Bytes> news_;
  Function<void()> on_closed_;
};

}  // namespace ccl::inline v1::detail
