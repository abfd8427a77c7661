#pragma once

#include "interfaces.hpp"

// These functions choose the addresses and the port at which a process listens.

namespace ccl::inline v1::detail {

/// Puts the fastest interfaces first, and the address `chosen` first among equals, or first of all
/// if it may be a VPN's. Further addresses of an interface and the other virtual interfaces come
/// last, so they are what a long list loses.
[[gnu::cold]] inline Routes order_routes(std::span<const Interface> usable,
                                         const SocketAddress& chosen) {
  constexpr int assumed_speed = 10'000;
  constexpr int above_any_speed = 1 << 24;
  Routes routes;
  std::vector<int> costs;
  bool has_chosen = false;
  for (const Interface& candidate : usable) {
    const bool is_chosen = candidate.address == chosen;
    const bool is_further = &candidate != find_in(usable, [&](const Interface& other) {
      return other.device() == candidate.device() &&
             other.address.family() == candidate.address.family();
    });
    const int virtual_group = is_chosen ? -1 : 2;
    const int group =
        (is_virtual(candidate) ? virtual_group : 0) + (is_further && !is_chosen ? 1 : 0);
    const int speed = candidate.speed != 0 ? candidate.speed : assumed_speed;
    const int cost = group * above_any_speed - speed - (is_chosen ? 1 : 0);
    auto place = costs.begin();
    while (place != costs.end() && *place <= cost) ++place;
    routes.insert(routes.begin() + (place - costs.begin()), candidate.address);
    costs.insert(place, cost);
    has_chosen = has_chosen || is_chosen;
  }
  if (!has_chosen) routes.insert(routes.begin(), chosen);
  while (routes.size() > max_routes) {
    if (routes.back() == chosen) routes[routes.size() - 2] = chosen;
    routes.pop_back();
  }
  return routes;
}

/// Listens at one port of all `hosts`: at `port`, or if that is 0, at the lowest free one of
/// CCL_PORT_RANGE or one that the kernel picks. It never picks the port `reserved`.
[[gnu::cold]] inline Result<Listener> listen_at(const Routes& hosts, int port, const Config& config,
                                                int reserved = 0) {
  // A port that the kernel picks for the first address may be taken on another.
  constexpr int kernel_picks = 16;
  const bool in_range = port == 0 && config.port_range;
  const PortRange range =
      in_range ? *config.port_range : PortRange{1, port == 0 ? kernel_picks : 1};
  SocketAddress address;
  SocketAttempt opened{{}, EADDRINUSE};
  for (int number = range.first; number <= range.last && opened.failure == EADDRINUSE; ++number) {
    if (in_range && number == reserved) continue;
    Listener listener;
    auto shared_port = static_cast<std::uint16_t>(in_range ? number : port);
    for (const SocketAddress& host : hosts) {
      address = host.with_port(shared_port);
      opened = try_listen(address, config.socket_family == SocketFamily::ipv6);
      // A new IPv6 address cannot be bound until the kernel has checked that it is unique.
      if (listener.socket && opened.failure == EADDRNOTAVAIL) opened.failure = 0;
      if (opened.failure != 0) break;
      if (!listener.socket) {
        listener.address = local_address(opened.socket.get());
        listener.socket = std::move(opened.socket);
        shared_port = listener.address.port();
      } else if (opened.socket) {
        listener.others.push_back(std::move(opened.socket));
      }
    }
    if (opened.failure == 0) return listener;
  }
  if (!in_range || opened.failure != EADDRINUSE)
    return system_error(opened.failure, "cannot listen on {}", address.to_string());
  const bool has_root = reserved >= range.first && reserved <= range.last;
  return Error{Errc::system, text("no port of CCL_PORT_RANGE={}-{} is free; each rank of a host "
                                  "needs one for each of its communicators{}",
                                  range.first, range.last,
                                  has_root ? text(", and {} is kept for the root", reserved) : "")};
}

/// Like `listen_at`, on every address of the families that this host has and the settings allow.
[[gnu::cold]] inline Result<Listener> listen_on_all(int port, const Config& config,
                                                    int reserved = 0) {
  const SocketAddress both = SocketAddress::ipv6(in6addr_any);
  const bool has_ipv6 = allows_family(config, both) && open_socket(both).failure != EAFNOSUPPORT;
  return listen_at(Routes(1, has_ipv6 ? both : SocketAddress::ipv4({})), port, config, reserved);
}

struct NetworkListener {
  Listener listener;
  Routes routes;
};

/// Listens for other ranks. Only a peer can tell which of a host's addresses it reaches, so this
/// listens on all that the settings allow, unless the job is on loopback.
[[gnu::cold]] inline Result<NetworkListener> listen_for_peers(const Config& config,
                                                              const SocketAddress& root) {
  const bool is_wildcard = root == root.on_any_interface();
  const Result<SocketAddress> chosen =
      choose_interface(config, is_wildcard ? SocketAddress{} : root);
  if (!chosen) return chosen.error();
  const bool is_alone = chosen->is_loopback();
  Routes routes = is_alone ? Routes(1, *chosen) : order_routes(usable_interfaces(config), *chosen);
  // The root may not be listening yet, so its port is left free.
  Result<Listener> listener = is_alone || has_interface_filter(ifname_setting(config))
                                  ? listen_at(routes, 0, config, root.port())
                                  : listen_on_all(0, config, root.port());
  if (!listener) return listener.error();
  for (SocketAddress& route : routes) route = route.with_port(listener->address.port());
  return NetworkListener{std::move(*listener), std::move(routes)};
}

}  // namespace ccl::inline v1::detail
