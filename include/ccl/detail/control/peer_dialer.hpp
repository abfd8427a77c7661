#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <utility>
#include <vector>

#include "../../socket_kind.hpp"
#include "../bootstrap/peer_info.hpp"
#include "../socket/route_race.hpp"

namespace ccl::inline v1::detail {

/// The payload of the handshake between two ranks. The topic says what the socket is for.
struct SocketHeader {
  /// A probe only checks that the peer listens.
  static constexpr std::uint64_t probe_topic = ~std::uint64_t{0};
  // The control channel's sockets. All lower topics belong to transports.
  static constexpr std::uint64_t neighbour_topic = probe_topic - 1;
  static constexpr std::uint64_t batch_topic = probe_topic - 2;
  static constexpr std::uint64_t idle_topic = probe_topic - 3;

  int from = 0;
  int to = 0;
  std::uint64_t topic = 0;
};

/// Connects to the other ranks' listeners, and remembers which route leads to each host. Once the
/// control thread runs, only that thread may use it.
class PeerDialer {
 public:
  /// The callback may move the socket out of its argument.
  using Done = Function<void(Result<Descriptor>&)>;

  /// A connection in progress. Destroying it cancels it, and `on_done` may do so.
  struct Dial {
    int peer = -1;
    std::uint64_t topic = 0;
    Done on_done;
    std::optional<RouteRace> race;
  };

  PeerDialer(EventLoop& loop, int rank, const Key& key, const std::vector<PeerInfo>& peer_infos)
      : loop_{loop}, rank_{rank}, key_{key}, peer_infos_{peer_infos} {}

  [[gnu::cold]] void start(Dial& dial, int peer, SocketKind kind, std::uint64_t topic,
                           Done on_done) {
    dial.peer = peer;
    dial.topic = topic;
    dial.on_done.swap(on_done);
    race(dial, kind == SocketKind::local ? Routes(1, item(peer_infos_, peer).endpoints.local)
                                         : network_routes(item(peer_infos_, peer)));
  }

  /// Returns whether unix sockets reach the peer.
  [[nodiscard]] bool is_local(int peer) const {
    return share_unix_sockets(item(peer_infos_, rank_).peer, item(peer_infos_, peer).peer);
  }

  [[nodiscard]] SocketKind best_kind(int peer) const {
    return is_local(peer) ? SocketKind::local : SocketKind::network;
  }

 private:
  struct KnownRoute {
    std::uint64_t network;
    SocketAddress host;
  };

  /// The peer must get only one socket, so several routes are first raced with probes.
  [[gnu::cold]] void race(Dial& dial, Routes routes) {
    const bool probing = routes.size() > 1;
    const SocketHeader header{rank_, dial.peer, probing ? SocketHeader::probe_topic : dial.topic};
    dial.race.emplace(loop_, std::move(routes), key_, pack(header),
                      [this, &dial, probing](Result<Descriptor>& socket) {
                        if (probing && socket) return on_probed(dial);
                        const Done on_done = std::move(dial.on_done);
                        on_done(socket);
                      });
  }

  [[gnu::cold]] void on_probed(Dial& dial) noexcept {
    Routes route = dial.race->winner();
    known_.push_back({item(peer_infos_, dial.peer).peer.network, route.front().with_port(0)});
    race(dial, std::move(route));
  }

  [[nodiscard, gnu::cold]] Routes network_routes(const PeerInfo& other) const {
    const PeerInfo& self = item(peer_infos_, rank_);
    const Routes& own = self.endpoints.network;
    if (other.endpoints.network.empty() || own.empty()) return Routes(1, SocketAddress{});
    Routes usable;
    for (const SocketAddress& offered : other.endpoints.network) {
      if (other.peer.network == self.peer.network) break;
      const SocketAddress route = offered.in_scope_of(own.front());
      const SocketAddress host = route.with_port(0);
      for (const KnownRoute& known : known_) {
        if (known.network == other.peer.network && known.host == host) return Routes(1, route);
      }
      // An address that both hosts have, such as docker0's, leads back to this host.
      bool is_own = false;
      for (const SocketAddress& mine : own) is_own = is_own || mine.with_port(0) == host;
      if (!is_own) usable.push_back(route);
    }
    if (usable.empty()) usable.push_back(other.endpoints.network.front());
    return usable;
  }

  EventLoop& loop_;
  int rank_;
  Key key_;
  const std::vector<PeerInfo>& peer_infos_;
  std::list<KnownRoute> known_;
};

}  // namespace ccl::inline v1::detail
