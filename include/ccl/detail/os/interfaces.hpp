#pragma once

#include <ifaddrs.h>

#include "../util/function.hpp"
#include "../util/strings.hpp"
#include "socket.hpp"

namespace ccl::inline v1::detail {

/// One IP address of a network interface.
struct Interface {
  std::string name;
  SocketAddress address;
  bool running = true;
};

/// Returns whether CCL_SOCKET_IFNAME is in effect. NCCL ignores a value of one character.
inline bool has_interface_filter(std::string_view setting) { return setting.size() > 1; }

/// `setting` is a comma-separated list of prefixes. A leading ^ excludes them, and = asks for exact
/// names.
inline bool interface_matches(std::string_view setting, std::string_view name) {
  const bool excluding = setting.starts_with('^');
  if (excluding) setting.remove_prefix(1);
  const bool exact = setting.starts_with('=');
  if (exact) setting.remove_prefix(1);
  while (!setting.empty()) {
    const std::string_view entry = take_until(setting, ',');
    if (!entry.empty() && (exact ? name == entry : name.starts_with(entry))) return !excluding;
  }
  return excluding;
}

inline constexpr int last_interface_order = 4;

/// Ranks an interface in NCCL's default order. Lower is better.
inline int default_interface_order(const Interface& candidate) {
  if (candidate.address.is_loopback()) return 3;
  if (candidate.name.starts_with("ib")) return 0;
  if (candidate.name.starts_with("docker")) return 2;
  return candidate.name.starts_with("virbr") ? last_interface_order : 1;
}

[[gnu::cold]] inline Error no_interface_error(std::span<const Interface> interfaces,
                                              std::string_view setting) {
  std::string list;
  for (const Interface& entry : interfaces) {
    append_listed(list, text("{} {}{}{}", entry.name, entry.address.host_text(),
                             entry.running ? "" : " (down)",
                             entry.address.is_link_local() ? " (link-local)" : ""));
  }
  if (list.empty()) list = "none with an IP address";
  if (!has_interface_filter(setting)) {
    return {Errc::system, text("no network interface is usable; this host has {}", list)};
  }
  return invalid_argument(
      "no running network interface matches CCL_SOCKET_IFNAME={}; this host has {}", setting, list);
}

/// Picks the best interface, and the first among equals. `route` is the local address that leads to
/// the root, or is empty.
[[gnu::cold]] inline Result<SocketAddress> pick_interface(std::span<const Interface> interfaces,
                                                          std::string_view setting,
                                                          const SocketAddress& route) {
  const bool filtered = has_interface_filter(setting);
  if (!filtered && !route.empty()) return route;

  const auto cost = [&](const Interface& candidate) {
    const SocketAddress& address = candidate.address;
    if (!filtered) return default_interface_order(candidate);
    // A setting such as ^docker also matches lo, which would cut this rank off from other hosts.
    return (address.is_loopback() ? 8 : 0) + (address.is_link_local() ? 4 : 0) +
           (route.empty() || address.family() == route.family() ? 0 : 2) +
           (address == route ? 0 : 1);
  };
  const Interface* best = nullptr;
  for (const Interface& candidate : interfaces) {
    const bool wanted =
        filtered ? interface_matches(setting, candidate.name) : !candidate.address.is_link_local();
    if (!wanted || !candidate.running) continue;
    if (best == nullptr || cost(candidate) < cost(*best)) best = &candidate;
  }
  if (best == nullptr) return no_interface_error(interfaces, setting);
  return best->address;
}

[[gnu::cold]] inline Result<std::vector<Interface>> list_interfaces() {
  ifaddrs* first = nullptr;
  while (::getifaddrs(&first) != 0) {
    if (errno != EINTR) return system_error(errno, "cannot list the network interfaces");
  }
  const ScopeExit free_entries{[first] { ::freeifaddrs(first); }};
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr) continue;
    const SocketAddress address = SocketAddress::from_native(entry->ifa_addr);
    if (address.empty()) continue;
    interfaces.push_back({entry->ifa_name, address, (entry->ifa_flags & IFF_RUNNING) != 0});
  }
  return interfaces;
}

/// Returns the local address that leads to `root`, or an empty one. Connecting a UDP socket
/// consults the routing table and sends nothing.
[[gnu::cold]] inline SocketAddress route_to(const SocketAddress& root) {
  if (root.empty()) return {};
  if (root.is_unix()) return SocketAddress::loopback();
  const Descriptor probe{::socket(root.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0)};
  if (!probe || ::connect(probe.get(), root.native(), root.native_size()) != 0) {
    return root.is_loopback() ? SocketAddress::loopback() : SocketAddress{};
  }
  return local_address(probe.get()).with_port(0);
}

/// Returns the address on which this rank should listen, with port 0. `root` may be empty.
[[gnu::cold]] inline Result<SocketAddress> choose_interface(std::string_view ifname_setting,
                                                            const SocketAddress& root) {
  SocketAddress route = route_to(root);
  // Listing the interfaces is slow, so it is skipped when the result cannot matter.
  if (!has_interface_filter(ifname_setting) && !route.empty()) return route;
  const Result<std::vector<Interface>> interfaces = list_interfaces();
  if (!interfaces) return interfaces.error();
  return pick_interface(*interfaces, ifname_setting, route);
}

/// The addresses of one listener, in the order in which peers should try them.
using Routes = std::vector<SocketAddress>;

inline constexpr std::size_t max_routes = 8;

inline std::string routes_text(const Routes& routes) {
  std::string list;
  for (const SocketAddress& route : routes) append_listed(list, route.to_string());
  return list;
}

struct NetworkListener {
  Listener listener;
  Routes routes;
};

/// Listens for other ranks. Only a peer can tell which of a host's addresses it reaches, so this
/// listens on all of them, unless the setting names an interface or the job is on loopback.
[[gnu::cold]] inline Result<NetworkListener> listen_for_peers(std::string_view ifname_setting,
                                                              const SocketAddress& root) {
  const Result<SocketAddress> first = choose_interface(ifname_setting, root);
  if (!first) return first.error();
  Routes routes{*first};
  const bool on_all = !has_interface_filter(ifname_setting) && !first->is_loopback();
  const auto interfaces = on_all ? list_interfaces() : std::vector<Interface>{};
  for (int order = 0; interfaces && order <= last_interface_order; ++order) {
    for (const Interface& candidate : *interfaces) {
      const SocketAddress& address = candidate.address;
      if (default_interface_order(candidate) == order && candidate.running && address != *first &&
          !address.is_loopback() && !address.is_link_local() && routes.size() < max_routes) {
        routes.push_back(address);
      }
    }
  }
  SocketAddress bind_address = routes.size() == 1 ? *first : first->on_any_interface();
  for (const SocketAddress& route : routes) {
    if (route.family() == AF_INET6 && routes.size() > 1) bind_address = route.on_any_interface();
  }
  Result<Listener> listener = listen_on(bind_address);
  if (!listener) return listener.error();
  for (SocketAddress& route : routes) route = route.with_port(listener->address.port());
  return NetworkListener{std::move(*listener), std::move(routes)};
}

}  // namespace ccl::inline v1::detail
