#pragma once

#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>

#include "../../config.hpp"
#include "../util/function.hpp"
#include "../util/search.hpp"
#include "../util/strings.hpp"
#include "socket.hpp"

namespace ccl::inline v1::detail {

/// One IP address of a network interface.
struct Interface {
  std::string name;
  SocketAddress address;
  bool running = true;
  SocketAddress netmask{};
  int speed = 0;  ///< In Mb/s, or 0 if it is not known.

  /// Returns the name without an alias's label, as in eth0:1.
  [[nodiscard]] std::string_view device() const {
    return std::string_view{name}.substr(0, name.find(':'));
  }

  [[nodiscard]] bool shares_subnet(const SocketAddress& other) const {
    if (other.family() != address.family() || netmask.family() != address.family()) return false;
    const ByteView mask = netmask.host_bytes();
    for (std::size_t i = 0; i < mask.size(); ++i) {
      if (((address.host_bytes()[i] ^ other.host_bytes()[i]) & mask[i]) != std::byte{})
        return false;
    }
    return true;
  }
};

/// Returns whether CCL_SOCKET_FAMILY allows an IP address.
inline bool allows_family(const Config& config, const SocketAddress& address) {
  return !config.socket_family ||
         (*config.socket_family == SocketFamily::ipv4) == (address.family() == AF_INET);
}

inline std::string_view ifname_setting(const Config& config) {
  return config.socket_ifname ? std::string_view{*config.socket_ifname} : "";
}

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
    const std::string_view entry = trimmed(take_until(setting, ','));
    if (!entry.empty() && (exact ? name == entry : name.starts_with(entry))) return !excluding;
  }
  return excluding;
}

/// Ranks an interface in NCCL's default order. Lower is better.
inline int default_interface_order(const Interface& candidate) {
  if (candidate.address.is_loopback()) return 3;
  if (candidate.name.starts_with("ib")) return 0;
  if (candidate.name.starts_with("docker")) return 2;
  return candidate.name.starts_with("virbr") ? 4 : 1;
}

/// Returns whether the name is one that container runtimes, hypervisors and VPNs give. Such an
/// interface stays within the host, or is a tunnel through another one.
inline bool is_virtual(const Interface& candidate) {
  return interface_matches(
      "docker,br-,virbr,lxcbr,lxdbr,podman,cni,flannel,cali,cilium,vxlan.,tun,tailscale,wg,zt",
      candidate.name);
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
    if (entry->ifa_netmask != nullptr)
      interfaces.back().netmask = SocketAddress::from_native(entry->ifa_netmask);
  }
  return interfaces;
}

/// Returns the speed that the driver reports, in Mb/s, or 0. Unlike sysfs, this always answers for
/// the caller's network namespace.
[[gnu::cold]] inline int interface_speed(std::string_view name) {
  ethtool_cmd settings{};
  settings.cmd = ETHTOOL_GSET;
  ifreq request{};
  name.copy(request.ifr_name, sizeof request.ifr_name - 1);
  request.ifr_data = reinterpret_cast<char*>(&settings);
  const Descriptor probe{::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
  if (::ioctl(probe.get(), SIOCETHTOOL, &request) != 0) return 0;
  return std::max(static_cast<int>(ethtool_cmd_speed(&settings)), 0);
}

/// Returns the addresses by which the settings let this host talk to others.
[[gnu::cold]] inline std::vector<Interface> usable_interfaces(const Config& config) {
  const std::string_view setting = ifname_setting(config);
  const Result<std::vector<Interface>> all = list_interfaces();
  std::vector<Interface> usable;
  if (!all) return usable;
  for (const Interface& candidate : *all) {
    const SocketAddress& address = candidate.address;
    if (candidate.running && !address.is_loopback() && !address.is_link_local() &&
        allows_family(config, address) &&
        (!has_interface_filter(setting) || interface_matches(setting, candidate.name))) {
      usable.push_back(candidate);
    }
  }
  // A driver can take milliseconds to answer, so it is asked only if there is a choice.
  for (Interface& candidate : usable) {
    if (usable.size() > 1 && !is_virtual(candidate))
      candidate.speed = interface_speed(candidate.device());
  }
  return usable;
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
[[gnu::cold]] inline Result<SocketAddress> choose_interface(const Config& config,
                                                            const SocketAddress& root) {
  const std::string_view setting = ifname_setting(config);
  SocketAddress route = route_to(root);
  // CCL_SOCKET_FAMILY is about the network, and a container may have only one loopback address.
  if (route.is_loopback() && !has_interface_filter(setting)) return route;
  if (!allows_family(config, route)) route = {};
  // Listing the interfaces is slow, so it is skipped when the result cannot matter.
  if (!has_interface_filter(setting) && !route.empty()) return route;
  const Result<std::vector<Interface>> all = list_interfaces();
  if (!all) return all.error();
  std::vector<Interface> allowed;
  for (const Interface& candidate : *all) {
    if (allows_family(config, candidate.address)) allowed.push_back(candidate);
  }
  Result<SocketAddress> picked = pick_interface(allowed, setting, route);
  if (picked || allowed.size() == all->size()) return picked;
  return invalid_argument("{}, apart from the addresses that CCL_SOCKET_FAMILY excludes",
                          picked.error().what());
}

/// The addresses of one listener, in the order in which peers should try them.
using Routes = std::vector<SocketAddress>;

inline constexpr std::size_t max_routes = 64;

inline std::string routes_text(const Routes& routes) {
  std::string list;
  for (const SocketAddress& route : routes) append_listed(list, route.to_string());
  return list;
}

}  // namespace ccl::inline v1::detail
