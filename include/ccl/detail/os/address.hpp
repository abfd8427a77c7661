#pragma once

#include <netdb.h>

#include "../../result.hpp"
#include "../util/function.hpp"
#include "../util/strings.hpp"
#include "socket_address.hpp"

namespace ccl::inline v1::detail {

/// A parsed `host:port` whose host has not been resolved. Either `numeric` or `name` is empty.
struct HostPort {
  SocketAddress numeric;
  std::string name;
  std::uint16_t port = 0;
};

[[gnu::cold]] inline Error bad_address(std::string_view input, std::string_view reason) {
  return invalid_argument(
      "the address \"{}\" {}; the accepted forms are ipv4:port, [ipv6]:port and host:port",
      input.substr(0, 300), reason);
}

/// Parses "ipv6" or "ipv6%interface". Returns an empty address for other text.
[[gnu::cold]] inline SocketAddress parse_ipv6(std::string_view host) {
  const std::size_t percent = host.find('%');
  in6_addr v6{};
  if (::inet_pton(AF_INET6, std::string{host.substr(0, percent)}.c_str(), &v6) != 1) return {};
  if (percent == std::string_view::npos) return SocketAddress::ipv6(v6);
  const std::string zone{host.substr(percent + 1)};
  std::int64_t scope = ::if_nametoindex(zone.c_str());
  if (scope == 0) scope = parse_digits(zone).value_or(0);
  if (scope == 0 || scope > UINT32_MAX) return {};
  return SocketAddress::ipv6(v6, static_cast<std::uint32_t>(scope));
}

/// Rejects mistyped numbers such as 10.0.1, which the resolver would accept as some address.
inline bool is_host_name(std::string_view host) {
  constexpr std::string_view allowed =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";
  constexpr std::size_t npos = std::string_view::npos;
  return host.size() <= 254 && host.find_first_not_of(allowed) == npos &&
         host.find_first_not_of("0123456789.") != npos && !host.starts_with('.') &&
         host.find("..") == npos;
}

/// Parses ipv4:port, [ipv6]:port, [ipv6%interface]:port or host:port. It makes no DNS query.
[[gnu::cold]] inline Result<HostPort> parse_host_port(std::string_view input) {
  if (const std::size_t zero = input.find('\0'); zero != std::string_view::npos) {
    return bad_address(input.substr(0, zero), "goes on with a zero byte");
  }
  const std::size_t colon = input.rfind(':');
  if (colon == std::string_view::npos || input.ends_with(']')) {
    return bad_address(input, "has no port");
  }
  const std::string host{input.substr(0, colon)};
  HostPort out;
  in_addr v4{};
  if (host.starts_with('[') && host.ends_with(']')) {
    out.numeric = parse_ipv6(std::string_view{host}.substr(1, host.size() - 2));
    if (out.numeric.empty()) return bad_address(input, "has a wrong IPv6 address or interface");
  } else if (host.find(':') != std::string::npos) {
    return bad_address(input, "has several colons outside brackets");
  } else if (::inet_pton(AF_INET, host.c_str(), &v4) == 1) {
    out.numeric = SocketAddress::ipv4(v4);
  } else if (is_host_name(host)) {
    out.name = host;
  } else {
    return bad_address(input, "has neither an IPv4 address nor a host name");
  }
  const std::int64_t port = parse_digits(input.substr(colon + 1)).value_or(0);
  if (port == 0 || port > 65535) return bad_address(input, "needs a port from 1 to 65535");
  out.port = static_cast<std::uint16_t>(port);
  return out;
}

/// RFC 6761 says that such a name never resolves, so no server is asked.
inline bool is_invalid_name(std::string_view name) { return name.ends_with(".invalid"); }

/// Returns at least one address, and the best first.
[[gnu::cold]] inline Result<std::vector<SocketAddress>> resolve_addresses(const HostPort& input) {
  using Addresses = std::vector<SocketAddress>;
  if (input.name.empty()) return Addresses(1, input.numeric.with_port(input.port));
  // RFC 6761 fixes the meaning of this name too.
  if (input.name == "localhost")
    return Addresses(1, SocketAddress::loopback().with_port(input.port));
  if (is_invalid_name(input.name)) {
    return bad_address(text("{}:{}", input.name, input.port), "names an unknown host");
  }

  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_ADDRCONFIG;
  addrinfo* first = nullptr;
  if (const int failure = ::getaddrinfo(input.name.c_str(), nullptr, &hints, &first)) {
    return invalid_argument("the name {} does not resolve ({})", input.name,
                            ::gai_strerror(failure));
  }
  const ScopeExit free_answers{[first] { ::freeaddrinfo(first); }};

  // The preference is fixed here, since the resolver's own order differs from host to host.
  const auto cost_of = [](const SocketAddress& address) {
    return (address.is_link_local() ? 4 : 0) + (address.is_loopback() ? 2 : 0) +
           (address.family() == AF_INET ? 0 : 1);
  };
  Addresses addresses;
  for (int cost = 0; cost < 8; ++cost) {
    for (const addrinfo* answer = first; answer != nullptr; answer = answer->ai_next) {
      const SocketAddress address = SocketAddress::from_native(answer->ai_addr);
      if (cost_of(address) == cost) addresses.push_back(address.with_port(input.port));
    }
  }
  return addresses;
}

[[gnu::cold]] inline Result<SocketAddress> resolve_address(const HostPort& input) {
  const Result<std::vector<SocketAddress>> addresses = resolve_addresses(input);
  if (!addresses) return addresses.error();
  return addresses->front();
}

inline bool is_wildcard(const SocketAddress& address) {
  return address == address.on_any_interface();
}

}  // namespace ccl::inline v1::detail
