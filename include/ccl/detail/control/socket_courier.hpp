#pragma once

#include <functional>
#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "connection.hpp"
#include "overlay.hpp"
#include "switchboard.hpp"

namespace ccl::inline v1::detail {

/// The control plane's edges to other processes. Each rank dials those ahead of it, so every rank
/// is dialled by someone, who notices if it has died. An edge that ends without a goodbye is a
/// loss.
class SocketCourier final : public Courier {
 public:
  SocketCourier(ControlPlane& control, Switchboard& switchboard, const std::vector<Card>& cards)
      : control_{control}, cards_{cards} {
    switchboard.set_control_handler([this](int peer, Descriptor socket, bool dialled) {
      attach(peer, std::move(socket), dialled);
    });
    const Peer& self = peer_at(control.rank());
    for (const int rank : ranks_ahead(control.rank(), control.size())) {
      const Peer& peer = peer_at(rank);
      if (peer.process == self.process) continue;
      edges_.push_back({rank, true});
      const bool near = peer.host == self.host && peer.network == self.network;
      switchboard.dial(rank, near ? SocketKind::local : SocketKind::network,
                       Switchboard::control_topic);
    }
  }

  void send(int peer, ByteView message) override {
    for (Edge& edge : edges_) {
      if (edge.peer == peer && edge.dialled) return edge.send(message);
    }
  }

  void send_to_all(ByteView message) override {
    news_.emplace_back(message.begin(), message.end());
    for (Edge& edge : edges_) edge.send(message);
  }

  void dismiss(int peer) override {
    for (Edge& edge : edges_) edge.dismissed = edge.dismissed || edge.peer == peer;
  }

  void close(ByteView farewell, std::function<void()> done) override {
    on_closed_ = std::move(done);
    send_to_all(farewell);
    for (Edge& edge : edges_) {
      if (edge.connection) edge.connection->close_after_sending();
    }
    if (edges_.empty()) on_closed_();
  }

 private:
  static constexpr std::size_t largest_message = 1 << 20;

  struct Edge {
    int peer = 0;
    bool dialled = false;
    bool dismissed = false;
    std::unique_ptr<Connection> connection{};
    /// What was sent while it was connecting.
    std::vector<Bytes> backlog{};

    void send(ByteView message) {
      if (connection) return connection->send(message);
      backlog.emplace_back(message.begin(), message.end());
    }
  };
  using EdgePlace = std::list<Edge>::iterator;

  [[nodiscard]] const Peer& peer_at(int rank) const {
    return cards_[static_cast<std::size_t>(rank)].peer;
  }

  void attach(int peer, Descriptor socket, bool dialled) {
    auto edge = edges_.begin();
    while (edge != edges_.end() && !(dialled && edge->dialled && edge->peer == peer)) ++edge;
    if (edge == edges_.end()) edge = edges_.insert(edge, {.peer = peer, .backlog = news_});
    edge->connection = std::make_unique<Connection>(
        control_.loop(), std::move(socket), largest_message,
        [this](ByteView message) { control_.receive(message); }, [this, edge] { ended(edge); });
    for (const Bytes& message : std::exchange(edge->backlog, {})) edge->send(message);
    if (on_closed_) edge->connection->close_after_sending();
  }

  void ended(EdgePlace edge) {
    if (!edge->dismissed && !on_closed_) {
      const Peer& peer = peer_at(edge->peer);
      control_.fail({Errc::peer_lost,
                     text("rank ", edge->peer, " (process ", peer.pid, " on ", peer.host_name,
                          ") died or lost its connection to rank ", control_.rank()),
                     edge->peer});
    }
    edges_.erase(edge);
    if (on_closed_ && edges_.empty()) on_closed_();
  }

  ControlPlane& control_;
  const std::vector<Card>& cards_;
  std::list<Edge> edges_;
  /// All that was sent to all, for a rank that dials only afterwards.
  std::vector<Bytes> news_;
  std::function<void()> on_closed_;
};

}  // namespace ccl::inline v1::detail
