#pragma once

#include <mutex>

#include "../bootstrap/peer_info.hpp"
#include "../util/lists.hpp"

namespace ccl::inline v1::detail {

/// Some addresses of a peer, and the local address from which to dial them, if that matters.
struct NetworkPath {
  Routes routes{};
  SocketAddress source{};
};

/// Returns the `index`th of the devices that lead to any of `routes`, with those routes. A device
/// leads to the addresses in its subnet, and to those for which `source_for` gives its own.
[[gnu::cold]] inline NetworkPath find_path(std::span<const Interface> own, const Routes& routes,
                                           int index,
                                           SocketAddress (*source_for)(const SocketAddress&)) {
  Routes sources;
  for (const SocketAddress& route : routes) sources.push_back(source_for(route));
  std::string seen = "=";
  for (const Interface& local : own) {
    if (is_virtual(local) || interface_matches(seen, local.device())) continue;
    NetworkPath path{.source = local.address};
    for (std::size_t i = 0; i < routes.size(); ++i) {
      if (local.shares_subnet(routes[i]) || sources[i] == local.address)
        path.routes.push_back(routes[i]);
    }
    if (path.routes.empty()) continue;
    seen += text("{},", local.device());
    if (index-- > 0) continue;
    // Devices that share a subnet each start with another address of the peer.
    std::size_t turns = 0;
    for (const Interface* other = own.data(); other != &local; ++other)
      turns += other->shares_subnet(local.address) ? 1U : 0U;
    const auto first = static_cast<std::ptrdiff_t>(turns % path.routes.size());
    std::rotate(path.routes.begin(), path.routes.begin() + first, path.routes.end());
    return path;
  }
  return {};
}

/// Chooses the addresses at which to dial each peer, and remembers what has worked.
class PeerRoutes {
 public:
  /// `peer_infos` is first read after the bootstrap.
  PeerRoutes(int rank, const Config& config, const std::vector<PeerInfo>& peer_infos)
      : rank_{rank}, config_{config}, peer_infos_{peer_infos} {}

  // Any thread may call the functions of this group.

  [[nodiscard]] const PeerInfo& info(int rank) const { return item(peer_infos_, rank); }

  /// Returns whether no network lies between this rank and the peer.
  [[nodiscard]] bool shares_namespace(int peer) const {
    return info(rank_).peer.network == info(peer).peer.network;
  }

  /// Returns the interfaces that the settings allow. Listing them is slow, so it waits until now.
  [[gnu::cold]] const std::vector<Interface>& interfaces() {
    const std::lock_guard lock{mutex_};
    if (!std::exchange(listed_, true)) interfaces_ = usable_interfaces(config_);
    return interfaces_;
  }

  /// Returns the interface that has a connection's local address.
  [[gnu::cold]] Interface interface_of(int socket) {
    const SocketAddress address = local_address(socket).unmapped().with_port(0);
    if (address.is_loopback()) return {"lo", address};
    const Interface* found =
        find_in(interfaces(), [&](const Interface& own) { return own.address == address; });
    return found != nullptr ? *found : Interface{address.host_text(), address};
  }

  // Only the control thread may call the remaining functions.

  /// Returns the peer's addresses that are worth trying, best first.
  [[nodiscard, gnu::cold]] Routes all(int peer) const {
    const Routes& own = info(rank_).endpoints.network;
    const Routes& offered = info(peer).endpoints.network;
    if (shares_namespace(peer)) return Routes(1, offered.empty() ? SocketAddress{} : offered[0]);
    Routes usable;
    Routes shared;
    for (const SocketAddress& address : offered) {
      if (own.empty() || !allows_family(config_, address)) continue;
      const SocketAddress route = address.in_scope_of(own.front());
      const auto is_same = [&](const SocketAddress& mine) {
        return mine.with_port(route.port()) == route;
      };
      // An address that both ranks have, such as docker0's, leads back to this host. That is right
      // only for ranks that differ in their user or their host name alone.
      if (find_in(own, is_same) != nullptr) {
        shared.push_back(route);
      } else if (!route.is_loopback() || own.front().is_loopback()) {
        usable.push_back(route);
      }
    }
    return usable.empty() ? shared : usable;
  }

  /// Returns only the address by which the peer's host has been reached before, if there is one.
  [[nodiscard, gnu::cold]] Routes likeliest(int peer) const {
    Routes routes = all(peer);
    for (const SocketAddress& route : routes) {
      if (routes.size() > 1 && index_of(known_, key_of(peer, route)) >= 0) return Routes(1, route);
    }
    return routes;
  }

  [[gnu::cold]] NetworkPath path(int peer, int index) {
    return find_path(interfaces(), all(peer), index, &route_to);
  }

  [[gnu::cold]] void remember(int peer, const SocketAddress& route) {
    if (Bytes key = key_of(peer, route); index_of(known_, key) < 0)
      known_.push_back(std::move(key));
  }

 private:
  [[nodiscard]] Bytes key_of(int peer, const SocketAddress& route) const {
    return pack(info(peer).peer.network, route.with_port(0));
  }

  int rank_;
  const Config& config_;
  const std::vector<PeerInfo>& peer_infos_;
  std::vector<Bytes> known_;  ///< Each network namespace that was reached, and by which address.

  std::mutex mutex_;  ///< Guards the listing. The list does not change afterwards.
  bool listed_ = false;
  std::vector<Interface> interfaces_;
};

}  // namespace ccl::inline v1::detail
