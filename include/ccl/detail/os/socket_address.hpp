#pragma once

#include <arpa/inet.h>
#include <net/if.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>

#include "../util/codec.hpp"
#include "../util/text.hpp"
#include "descriptor.hpp"

namespace ccl::inline v1::detail {

/// A `sockaddr` as a value: an IPv4 or IPv6 address with a port, an abstract unix name, or nothing.
class SocketAddress {
 public:
  SocketAddress() = default;

  static SocketAddress ipv4(const in_addr& host) { return {AF_INET, chars_of(host)}; }
  static SocketAddress ipv6(const in6_addr& host, std::uint32_t scope = 0) {
    return {AF_INET6, chars_of(host), 0, scope};
  }

  /// If the name is empty, the kernel picks a free one when the address is bound.
  static SocketAddress unix_name(std::string_view name) { return {AF_UNIX, name}; }

  /// Returns 127.0.0.1, or ::1 on a host without IPv4.
  [[gnu::cold]] static SocketAddress loopback() {
    const SocketAddress v4 = ipv4({htonl(INADDR_LOOPBACK)});
    const Descriptor probe{::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
    if (probe && ::bind(probe.get(), v4.native(), v4.native_size()) == 0) return v4;
    return errno == EAFNOSUPPORT || errno == EADDRNOTAVAIL ? ipv6(in6addr_loopback) : v4;
  }

  /// Returns an empty address for any other family. Only a unix address needs its `size`.
  [[gnu::cold]] static SocketAddress from_native(const sockaddr* source, socklen_t size = 0) {
    SocketAddress out;
    const int family = source->sa_family;
    if (family == AF_INET) size = sizeof(sockaddr_in);
    if (family == AF_INET6) size = sizeof(sockaddr_in6);
    if (family == AF_INET || family == AF_INET6 || (family == AF_UNIX && size > name_offset)) {
      out.size_ = size;
      std::memcpy(&out.native_, source, size);
    }
    return out;
  }

  [[nodiscard]] const sockaddr* native() const { return &native_.any; }
  [[nodiscard]] socklen_t native_size() const { return size_; }

  [[nodiscard]] int family() const { return native_.any.sa_family; }
  /// Both IP families keep the port in the same place.
  [[nodiscard]] std::uint16_t port() const { return is_ip() ? ntohs(native_.v4.sin_port) : 0; }
  [[nodiscard]] std::uint32_t scope() const { return is_ipv6() ? native_.v6.sin6_scope_id : 0; }
  [[nodiscard]] ByteView host_bytes() const { return bytes_of(host()); }
  [[nodiscard]] bool empty() const { return family() == AF_UNSPEC; }
  [[nodiscard]] bool is_unix() const { return family() == AF_UNIX; }
  [[nodiscard]] bool is_loopback() const {
    return is_ipv6() ? host() == chars_of(in6addr_loopback) : is_ip() && host()[0] == 127;
  }
  [[nodiscard]] bool is_link_local() const {
    if (is_ipv6()) return IN6_IS_ADDR_LINKLOCAL(&native_.v6.sin6_addr);
    return is_ip() && host().starts_with("\xA9\xFE");  // 169.254
  }

  [[nodiscard]] SocketAddress with_port(std::uint16_t number) const {
    return {family(), host(), number, scope()};
  }

  /// The scope of a link-local IPv6 address is an interface index, which differs from host to host.
  /// This replaces a peer's index with that of the local address `own`.
  [[nodiscard]] SocketAddress in_scope_of(const SocketAddress& own) const {
    return {family(), host(), port(), scope() != 0 && own.scope() != 0 ? own.scope() : scope()};
  }

  /// Returns the wildcard address of this IP family, with the same port.
  [[nodiscard]] SocketAddress on_any_interface() const {
    return {family() == AF_INET ? AF_INET : AF_INET6, {}, port()};
  }

  /// A listener for both families shows an IPv4 address as an IPv6 one. This converts it back.
  [[nodiscard]] SocketAddress unmapped() const {
    if (!is_ipv6() || !IN6_IS_ADDR_V4MAPPED(&native_.v6.sin6_addr)) return *this;
    return {AF_INET, host().substr(sizeof(in6_addr) - sizeof(in_addr)), port()};
  }

  /// Formats the address without its port.
  [[nodiscard, gnu::cold]] std::string host_text() const {
    if (!is_ip()) return empty() ? "(no address)" : text("@{}", host());
    std::array<char, INET6_ADDRSTRLEN> ip{};
    ::inet_ntop(family(), host().data(), ip.data(), INET6_ADDRSTRLEN);
    if (scope() == 0) return ip.data();
    std::array<char, IF_NAMESIZE> name{};
    if (::if_indextoname(scope(), name.data()) == nullptr) return text("{}%{}", ip.data(), scope());
    return text("{}%{}", ip.data(), name.data());
  }

  [[nodiscard, gnu::cold]] std::string to_string() const {
    if (!is_ip()) return host_text();
    return is_ipv6() ? text("[{}]:{}", host_text(), port()) : text("{}:{}", host_text(), port());
  }

  void encode(Encoder& out) const {
    out.value(native_.any.sa_family).value(port()).value(scope()).string(host());
  }

  /// If the bytes are no valid address, this fails the decoder and returns an empty address.
  [[gnu::cold]] static SocketAddress decode(Decoder& in) {
    const auto kind = in.value<sa_family_t>();
    const auto number = in.value<std::uint16_t>();
    const auto zone = in.value<std::uint32_t>();
    const std::string name = in.string();
    const SocketAddress out{kind, name, number, zone};
    // The constructor drops whatever the family cannot hold.
    if (in.ok() && out.family() == kind && out.port() == number && out.scope() == zone &&
        out.host() == name && out.size_ <= sizeof(sockaddr_un)) {
      return out;
    }
    in.reject();
    return {};
  }

  friend bool operator==(const SocketAddress& a, const SocketAddress& b) {
    return a.family() == b.family() && a.host() == b.host() && a.port() == b.port() &&
           a.scope() == b.scope();
  }

 private:
  /// An abstract name follows the family and one zero byte.
  static constexpr std::size_t name_offset = sizeof(sa_family_t) + 1;

  SocketAddress(int kind, std::string_view name, std::uint16_t number = 0, std::uint32_t zone = 0) {
    if (kind == AF_INET) {
      native_.v4 = {AF_INET, htons(number), {}, {}};
      name.copy(reinterpret_cast<char*>(&native_.v4.sin_addr), sizeof(in_addr));
      size_ = sizeof(sockaddr_in);
    } else if (kind == AF_INET6) {
      native_.v6 = {AF_INET6, htons(number), 0, {}, zone};
      name.copy(reinterpret_cast<char*>(&native_.v6.sin6_addr), sizeof(in6_addr));
      size_ = sizeof(sockaddr_in6);
    } else if (kind == AF_UNIX) {
      native_.any.sa_family = AF_UNIX;
      const auto length = name.copy(native_.chars + name_offset, sizeof native_ - name_offset);
      size_ = static_cast<socklen_t>(length == 0 ? sizeof(sa_family_t) : name_offset + length);
    }
  }

  template <class T>
  static std::string_view chars_of(const T& ip) {
    return {reinterpret_cast<const char*>(&ip), sizeof ip};
  }

  [[nodiscard]] bool is_ipv6() const { return family() == AF_INET6; }
  [[nodiscard]] bool is_ip() const { return family() == AF_INET || is_ipv6(); }

  /// Returns the IP address in network order, or the unix name.
  [[nodiscard]] std::string_view host() const {
    if (is_ip()) return is_ipv6() ? chars_of(native_.v6.sin6_addr) : chars_of(native_.v4.sin_addr);
    return {native_.chars + name_offset, size_ > name_offset ? size_ - name_offset : 0};
  }

  union {
    /// This is larger than `sockaddr_un`, so that the kernel rejects a name that is too long.
    char chars[sizeof(sockaddr_un) + 2];
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
  } native_{};
  socklen_t size_ = 0;
};

}  // namespace ccl::inline v1::detail
