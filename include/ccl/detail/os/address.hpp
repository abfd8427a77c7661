#pragma once

#include <arpa/inet.h>
#include <net/if.h>
#include <netdb.h>

#include <charconv>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "../../result.hpp"
#include "../util/text.hpp"
#include "socket_address.hpp"

namespace ccl::inline v1::detail {

/// An address as it was written. Either `numeric` or `name` is empty.
struct WrittenAddress {
  SocketAddress numeric;
  std::string name;
  std::uint16_t port = 0;
};

[[gnu::cold]] inline Error bad_address(std::string_view written, std::string_view reason) {
  return invalid_argument(
      "the address \"{}\" {}; the accepted forms are ipv4:port, [ipv6]:port and host:port",
      written.substr(0, 300), reason);
}

/// Zero unless all of `digits` is a number that fits.
inline std::uint32_t positive_number(std::string_view digits) {
  std::uint32_t number = 0;
  const char* const end = std::to_address(digits.end());
  const auto [stop, failure] = std::from_chars(std::to_address(digits.begin()), end, number);
  return failure == std::errc{} && stop == end ? number : 0;
}

/// Reads "ipv6" or "ipv6%interface". Empty if it is neither.
[[gnu::cold]] inline SocketAddress read_ipv6(std::string_view host) {
  const std::size_t percent = host.find('%');
  in6_addr six{};
  if (::inet_pton(AF_INET6, std::string{host.substr(0, percent)}.c_str(), &six) != 1) return {};
  if (percent == std::string_view::npos) return SocketAddress::ipv6(six);
  const std::string zone{host.substr(percent + 1)};
  std::uint32_t scope = ::if_nametoindex(zone.c_str());
  if (scope == 0) scope = positive_number(zone);
  return scope == 0 ? SocketAddress{} : SocketAddress::ipv6(six, scope);
}

/// Mistyped numbers such as 10.0.1 are no names: the resolver would read them as some address.
inline bool is_host_name(std::string_view host) {
  constexpr std::string_view allowed =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";
  constexpr std::size_t none = std::string_view::npos;
  return host.size() <= 254 && host.find_first_not_of(allowed) == none &&
         host.find_first_not_of("0123456789.") != none && !host.starts_with('.') &&
         host.find("..") == none;
}

/// Reads ipv4:port, [ipv6]:port, [ipv6%interface]:port or host:port, and looks up no host.
[[gnu::cold]] inline Result<WrittenAddress> read_address(std::string_view written) {
  if (const std::size_t zero = written.find('\0'); zero != std::string_view::npos) {
    return bad_address(written.substr(0, zero), "goes on with a zero byte");
  }
  const std::size_t colon = written.rfind(':');
  if (colon == std::string_view::npos || written.ends_with(']')) {
    return bad_address(written, "has no port");
  }
  const std::string host{written.substr(0, colon)};
  WrittenAddress out;
  in_addr four{};
  if (host.starts_with('[') && host.ends_with(']')) {
    out.numeric = read_ipv6(std::string_view{host}.substr(1, host.size() - 2));
    if (out.numeric.empty()) return bad_address(written, "has a wrong IPv6 address or interface");
  } else if (host.find(':') != std::string::npos) {
    return bad_address(written, "has several colons outside brackets");
  } else if (::inet_pton(AF_INET, host.c_str(), &four) == 1) {
    out.numeric = SocketAddress::ipv4(four);
  } else if (is_host_name(host)) {
    out.name = host;
  } else {
    return bad_address(written, "has neither an IPv4 address nor a host name");
  }
  const std::uint32_t port = positive_number(written.substr(colon + 1));
  if (port == 0 || port > 65535) return bad_address(written, "needs a port from 1 to 65535");
  out.port = static_cast<std::uint16_t>(port);
  return out;
}

[[gnu::cold]] inline Result<SocketAddress> resolve_address(const WrittenAddress& written) {
  if (written.name.empty()) return written.numeric.with_port(written.port);
  // RFC 6761 fixes the meaning of these two names, so no server is asked.
  if (written.name == "localhost") return SocketAddress::loopback().with_port(written.port);
  const std::string whole = text("{}:{}", written.name, written.port);
  if (written.name.ends_with(".invalid")) return bad_address(whole, "names an unknown host");

  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_ADDRCONFIG;
  addrinfo* first = nullptr;
  if (const int failure = ::getaddrinfo(written.name.c_str(), nullptr, &hints, &first)) {
    return bad_address(whole, text("names an unknown host ({})", ::gai_strerror(failure)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> answers{first, &::freeaddrinfo};

  // A fixed preference, since the resolver's own order differs from host to host.
  const auto cost = [](const SocketAddress& address) {
    return (address.is_link_local() ? 4 : 0) + (address.is_loopback() ? 2 : 0) +
           (address.family() == AF_INET ? 0 : 1);
  };
  SocketAddress best;
  for (const addrinfo* answer = first; answer != nullptr; answer = answer->ai_next) {
    SocketAddress address = SocketAddress::from_native(answer->ai_addr);
    if (best.empty() || cost(address) < cost(best)) best = std::move(address);
  }
  return best.with_port(written.port);
}

}  // namespace ccl::inline v1::detail
