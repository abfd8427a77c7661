#pragma once

#include <arpa/inet.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "../util/codec.hpp"
#include "../util/text.hpp"
#include "descriptor.hpp"

namespace ccl::inline v1::detail {

/// An address as system calls take and fill it.
struct NativeAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof(sockaddr_storage);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

/// An IPv4 or IPv6 address with a port, an abstract unix name, or nothing.
class SocketAddress {
 public:
  SocketAddress() = default;

  static SocketAddress ipv4(const in_addr& host) { return {AF_INET, view_of(host)}; }
  static SocketAddress ipv6(const in6_addr& host, std::uint32_t scope = 0) {
    return {AF_INET6, view_of(host), scope};
  }

  /// With an empty name, the kernel picks a free one when the address is bound.
  static SocketAddress unix_name(std::string_view name) { return {AF_UNIX, name}; }

  /// 127.0.0.1, or ::1 on a host without it.
  [[gnu::cold]] static SocketAddress loopback() {
    SocketAddress four = ipv4({htonl(INADDR_LOOPBACK)});
    NativeAddress target = four.native();
    const Descriptor probe{::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
    if (probe && ::bind(probe.get(), target.get(), target.size) == 0) return four;
    return errno == EAFNOSUPPORT || errno == EADDRNOTAVAIL ? ipv6(in6addr_loopback) : four;
  }

  /// Empty for any other family. Only a unix address needs its `size`.
  [[gnu::cold]] static SocketAddress from_native(const sockaddr* source, socklen_t size = 0) {
    if (source->sa_family == AF_INET) {
      sockaddr_in four{};
      std::memcpy(&four, source, sizeof four);
      return ipv4(four.sin_addr).with_port(ntohs(four.sin_port));
    }
    if (source->sa_family == AF_INET6) {
      sockaddr_in6 six{};
      std::memcpy(&six, source, sizeof six);
      return ipv6(six.sin6_addr, six.sin6_scope_id).with_port(ntohs(six.sin6_port));
    }
    if (source->sa_family != AF_UNIX || size <= name_offset) return {};
    return unix_name(
        std::string_view{reinterpret_cast<const char*>(source), size}.substr(name_offset));
  }

  [[nodiscard]] NativeAddress native() const {
    NativeAddress out;
    if (family_ == AF_INET) {
      sockaddr_in four{};
      four.sin_port = htons(port_);
      std::memcpy(&four.sin_addr, host_.data(), sizeof four.sin_addr);
      std::memcpy(&out.storage, &four, out.size = sizeof four);
    } else if (family_ == AF_INET6) {
      sockaddr_in6 six{};
      six.sin6_port = htons(port_);
      six.sin6_scope_id = scope_;
      std::memcpy(&six.sin6_addr, host_.data(), sizeof six.sin6_addr);
      std::memcpy(&out.storage, &six, out.size = sizeof six);
    } else {
      // The storage is larger than sockaddr_un, so the kernel refuses a name that is too long.
      const std::size_t length = host_.copy(reinterpret_cast<char*>(&out.storage) + name_offset,
                                            sizeof out.storage - name_offset);
      out.size = static_cast<socklen_t>(length == 0 ? sizeof(sa_family_t) : name_offset + length);
    }
    out.storage.ss_family = family_;
    return out;
  }

  [[nodiscard]] int family() const { return family_; }
  [[nodiscard]] std::uint16_t port() const { return port_; }
  [[nodiscard]] ByteView host_bytes() const { return bytes_of(host_); }
  [[nodiscard]] bool empty() const { return family_ == AF_UNSPEC; }
  [[nodiscard]] bool is_unix() const { return family_ == AF_UNIX; }
  [[nodiscard]] bool is_loopback() const {
    if (family_ == AF_INET) return octet(0) == 127;
    return family_ == AF_INET6 && host_ == view_of(in6addr_loopback);
  }
  [[nodiscard]] bool is_link_local() const {
    if (family_ == AF_INET) return octet(0) == 169 && octet(1) == 254;
    return family_ == AF_INET6 && octet(0) == 0xfe && (octet(1) & 0xc0U) == 0x80;
  }

  [[nodiscard]] SocketAddress with_port(std::uint16_t number) const {
    SocketAddress out = *this;
    out.port_ = number;
    return out;
  }

  /// A link-local IPv6 address is scoped by an interface number, which differs from host to host.
  [[nodiscard]] SocketAddress in_scope_of(const SocketAddress& own) const {
    SocketAddress out = *this;
    if (scope_ != 0 && own.scope_ != 0) out.scope_ = own.scope_;
    return out;
  }

  /// The same port on every interface of this IP family.
  [[nodiscard]] SocketAddress on_any_interface() const {
    return (family_ == AF_INET ? ipv4({}) : ipv6({})).with_port(port_);
  }

  /// Without the port.
  [[nodiscard, gnu::cold]] std::string host_text() const {
    if (empty()) return "(no address)";
    if (is_unix()) return text("@{}", host_);
    std::array<char, INET6_ADDRSTRLEN> digits{};
    ::inet_ntop(family_, host_.data(), digits.data(), INET6_ADDRSTRLEN);
    if (scope_ == 0) return digits.data();
    std::array<char, IF_NAMESIZE> name{};
    if (::if_indextoname(scope_, name.data()) == nullptr)
      return text("{}%{}", digits.data(), scope_);
    return text("{}%{}", digits.data(), name.data());
  }

  [[nodiscard, gnu::cold]] std::string to_string() const {
    if (family_ == AF_INET6) return text("[{}]:{}", host_text(), port_);
    return family_ == AF_INET ? text("{}:{}", host_text(), port_) : host_text();
  }

  void encode(Encoder& out) const { out.value(family_).value(port_).value(scope_).string(host_); }

  /// Bytes that are no address give an empty one, and fail the decoder.
  [[gnu::cold]] static SocketAddress decode(Decoder& in) {
    SocketAddress out;
    out.family_ = in.value<sa_family_t>();
    out.port_ = in.value<std::uint16_t>();
    out.scope_ = in.value<std::uint32_t>();
    out.host_ = in.string();
    if (in.ok() && out.well_formed()) return out;
    in.reject();
    return {};
  }

  friend bool operator==(const SocketAddress&, const SocketAddress&) = default;

 private:
  /// An abstract name follows the family and one zero byte.
  static constexpr std::size_t name_offset = sizeof(sa_family_t) + 1;
  static constexpr std::size_t longest_name = 107;

  SocketAddress(sa_family_t kind, std::string_view host, std::uint32_t scope = 0)
      : family_{kind}, scope_{scope}, host_{host} {}

  template <class T>
  static std::string_view view_of(const T& host) {
    return {reinterpret_cast<const char*>(&host), sizeof host};
  }

  [[nodiscard]] unsigned octet(std::size_t index) const {
    return static_cast<unsigned char>(host_[index]);
  }

  [[nodiscard]] bool well_formed() const {
    if (family_ == AF_INET6) return host_.size() == sizeof(in6_addr);
    if (scope_ != 0) return false;
    if (family_ == AF_INET) return host_.size() == sizeof(in_addr);
    return port_ == 0 && (is_unix() ? host_.size() <= longest_name : empty() && host_.empty());
  }

  sa_family_t family_ = AF_UNSPEC;
  std::uint16_t port_ = 0;
  std::uint32_t scope_ = 0;
  std::string host_;  ///< The IP address in network order, or the unix name.
};

}  // namespace ccl::inline v1::detail
