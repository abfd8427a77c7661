#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <list>
#include <optional>
#include <utility>
#include <vector>

#include "../socket/connection.hpp"
#include "connector.hpp"

namespace ccl::inline v1::detail {

/// Control messages for ranks to which there is no edge, each batch over a connection of its own.
/// They may be lost, so whoever needs an answer asks again.
class MessageQueue {
 public:
  MessageQueue(ControlPlane& control, PeerDialer& dialer) : control_{control}, dialer_{dialer} {}

  void send(int peer, ByteView message) {
    auto trip = std::find_if(trips_.begin(), trips_.end(), [peer](const Trip& one) {
      return one.peer == peer && !one.connection;
    });
    if (trip == trips_.end()) {
      if (trips_.size() >= max_trips_) return;
      trip = set_out(peer);
    }
    Bytes letter(message.begin(), message.end());
    if (std::find(trip->bag.begin(), trip->bag.end(), letter) == trip->bag.end()) {
      trip->bag.push_back(std::move(letter));
    }
  }

  void accept(Descriptor socket) {
    const auto trip = trips_.emplace(trips_.end());
    attach(trip, std::move(socket));
  }

 private:
  struct Trip {
    int peer = -1;
    std::vector<Bytes> bag;
    PeerDialer::Call call;
    std::optional<Connection> connection;
    Timer deadline;
  };
  using Position = std::list<Trip>::iterator;

  /// Starting afresh finds a network that has come back sooner than TCP's own retries do.
  static constexpr std::chrono::seconds patience{8};

  [[nodiscard]] bool is_near(int peer) const {
    return dialer_.nearest_kind(peer) == SocketKind::local;
  }

  [[gnu::cold]] Position set_out(int peer) {
    const auto trip = trips_.emplace(trips_.end());
    trip->peer = peer;
    trip->deadline = control_.loop().after(patience, [this, trip] { trips_.erase(trip); });
    trip->call = dialer_.call(peer, dialer_.nearest_kind(peer), Connector::letter_topic,
                              [this, trip](Result<Descriptor> socket, bool refused) {
                                if (socket) return deliver(trip, std::move(*socket));
                                // Over a network, a firewall may be what refuses.
                                if (refused && is_near(trip->peer)) control_.note_gone(trip->peer);
                                if (refused) control_.note_refusal(trip->peer);
                                trips_.erase(trip);
                              });
    return trip;
  }

  void deliver(Position trip, Descriptor socket) {
    attach(trip, std::move(socket));
    for (const Bytes& letter : std::exchange(trip->bag, {})) trip->connection->send(letter);
    trip->connection->close_after_sending();
  }

  void attach(Position trip, Descriptor socket) {
    trip->connection.emplace(
        control_.loop(), std::move(socket), control_.largest_message(),
        [this](ByteView message) { control_.receive(message); },
        [this, trip] { trips_.erase(trip); });
  }

  ControlPlane& control_;
  PeerDialer& dialer_;
  std::size_t max_trips_ = std::max<std::size_t>(descriptor_limit() / 4, 4);
  std::list<Trip> trips_;
};

}  // namespace ccl::inline v1::detail
