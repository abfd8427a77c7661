#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "../../socket_kind.hpp"
#include "../bootstrap/peer_info.hpp"
#include "../socket/route_race.hpp"
#include "../util/function.hpp"

namespace ccl::inline v1::detail {

/// Dials the other ranks' listeners, and remembers which route leads to each host. It is used on
/// the control thread only.
class PeerDialer {
 public:
  /// A call that only asks whether the peer listens.
  static constexpr std::uint64_t probe_topic = ~std::uint64_t{0};

  /// `refused` means that the peer's address answered that it is not there.
  using Done = Function<void(Result<Descriptor>, bool refused)>;
  /// Cancels the call when destroyed, which `Done` may do.
  using Call = std::unique_ptr<std::optional<RouteRace>>;

  PeerDialer(EventLoop& loop, int rank, const Key& key, const std::vector<PeerInfo>& peer_infos)
      : loop_{loop}, rank_{rank}, key_{key}, peer_infos_{peer_infos} {}

  [[nodiscard]] Call call(int peer, SocketKind kind, std::uint64_t topic, Done then) {
    Call made = std::make_unique<Call::element_type>();
    start(*made, peer,
          kind == SocketKind::local ? Routes{peer_info(peer).endpoints.local} : routes(peer), topic,
          std::move(then));
    return made;
  }

  [[nodiscard]] SocketKind nearest_kind(int peer) const {
    return are_near(peer_info(rank_).peer, peer_info(peer).peer) ? SocketKind::local
                                                                 : SocketKind::network;
  }

 private:
  struct KnownRoute {
    std::uint64_t network;
    SocketAddress host;
  };

  [[nodiscard]] const PeerInfo& peer_info(int rank) const {
    return peer_infos_[static_cast<std::size_t>(rank)];
  }

  /// The peer must get one socket only, so several routes are first raced with probes.
  [[gnu::cold]] void start(std::optional<RouteRace>& race, int peer, Routes routes,
                           std::uint64_t topic, Done then) {
    const bool probing = routes.size() > 1;
    race.emplace(loop_, std::move(routes), key_,
                 Encoder{}.value(rank_).value(peer).value(probing ? probe_topic : topic).take(),
                 [this, &race, peer, topic, probing, then = std::move(then)](
                     Result<Descriptor> socket, SocketAddress route) {
                   if (!probing || !socket) return then(std::move(socket), race->refused());
                   known_.push_back({peer_info(peer).peer.network, route.with_port(0)});
                   start(race, peer, {std::move(route)}, topic, then);
                 });
  }

  [[nodiscard, gnu::cold]] Routes routes(int peer) const {
    const PeerInfo& other = peer_info(peer);
    const Routes& own = peer_info(rank_).endpoints.network;
    if (other.endpoints.network.empty() || own.empty()) return {SocketAddress{}};
    const SocketAddress& first = other.endpoints.network.front();
    if (other.peer.network == peer_info(rank_).peer.network) return {first};
    Routes open;
    for (const SocketAddress& offered : other.endpoints.network) {
      const SocketAddress route = offered.in_scope_of(own.front());
      for (const KnownRoute& known : known_) {
        if (known.network == other.peer.network && known.host == route.with_port(0)) return {route};
      }
      // An address that both hosts have, such as docker0's, leads back here.
      const auto same = [&](const SocketAddress& mine) {
        return mine.with_port(route.port()) == route;
      };
      if (std::none_of(own.begin(), own.end(), same)) open.push_back(route);
    }
    return open.empty() ? Routes{first} : open;
  }

  EventLoop& loop_;
  int rank_;
  Key key_;
  const std::vector<PeerInfo>& peer_infos_;
  std::vector<KnownRoute> known_;
};

}  // namespace ccl::inline v1::detail
