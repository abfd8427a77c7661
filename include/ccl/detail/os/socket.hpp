#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <chrono>

#include "../../result.hpp"
#include "fork.hpp"
#include "socket_address.hpp"

// Every socket here is a non-blocking stream. No child process inherits it, and it never raises
// SIGPIPE.

namespace ccl::inline v1::detail {

struct Listener {
  Descriptor socket;
  SocketAddress address;  ///< It includes the port or name that the kernel picked.
  /// These listen at the same port of further addresses.
  std::vector<Descriptor> others{};
};

/// A socket, or the errno value that says why there is none.
struct SocketAttempt {
  Descriptor socket;
  int failure = 0;
};

/// Returns how many descriptors this process may have open.
inline std::size_t descriptor_limit() { return resource_limit(RLIMIT_NOFILE); }

[[gnu::noinline]] inline void set_option(int socket, int level, int option, std::int64_t number) {
  const auto value = static_cast<int>(number);
  ::setsockopt(socket, level, option, &value, sizeof value);
}

/// A host that is silent for this long is down, unless a shorter timeout is set.
inline constexpr std::chrono::seconds max_silence{60};

/// Probes an idle TCP connection every few seconds, so that firewalls remember it. The connection
/// fails if no probe is answered for `limit`, or for six probes if those take longer.
inline void keep_alive(int socket, std::chrono::seconds limit) {
  constexpr std::int64_t fewest_probes = 6;
  const std::int64_t interval = std::clamp<std::int64_t>(limit.count() / fewest_probes, 1, 3);
  const std::int64_t probes = std::max(limit.count() / interval, fewest_probes);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, interval);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, interval);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, probes);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

/// Makes a TCP connection fail once data or a probe has had no answer for `limit`. It also fails if
/// the peer leaves its buffer full for that long, so this does not suit a data link.
inline void limit_silence(int socket, std::chrono::seconds limit) {
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, std::chrono::milliseconds{limit}.count());
}

[[gnu::cold]] inline SocketAttempt open_socket(const SocketAddress& address) {
  Descriptor socket = ForkWatch::close_on_fork(
      [&] { return ::socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!socket) return {{}, errno};
  if (!address.is_unix()) {
    // Accepted sockets inherit these options. Connecting sockets need SO_REUSEADDR too, or their
    // TIME_WAIT state would keep a later listener from binding their port.
    set_option(socket.get(), IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
    keep_alive(socket.get(), max_silence);
  }
  return {std::move(socket)};
}

/// Calls `getsockname` or `getpeername`. Returns an empty address on failure.
inline SocketAddress query_address(int socket, int (*query)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  if (query(socket, address, &size) != 0) return {};
  return SocketAddress::from_native(address, size);
}

inline SocketAddress local_address(int socket) { return query_address(socket, &::getsockname); }

/// Returns an empty address unless the socket is connected.
inline SocketAddress remote_address(int socket) { return query_address(socket, &::getpeername); }

/// A listener on the IPv6 wildcard address accepts IPv4 too, unless `ipv6_only` is set.
[[gnu::cold]] inline SocketAttempt try_listen(const SocketAddress& address,
                                              bool ipv6_only = false) {
  constexpr int backlog = 65535;  // The kernel lowers it to net.core.somaxconn.
  SocketAttempt opened = open_socket(address);
  if (!opened.socket) return opened;
  const int socket = opened.socket.get();
  if (address.family() == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, ipv6_only);
  if (::bind(socket, address.native(), address.native_size()) != 0 ||
      ::listen(socket, backlog) != 0) {
    return {{}, errno};
  }
  return opened;
}

[[gnu::cold]] inline Result<Listener> listen_on(const SocketAddress& address) {
  SocketAttempt opened = try_listen(address);
  if (!opened.socket)
    return system_error(opened.failure, "cannot listen on {}", address.to_string());
  const SocketAddress bound = local_address(opened.socket.get());
  return Listener{std::move(opened.socket), bound};
}

inline SocketAttempt accept_from(int listener) {
  Descriptor socket = ForkWatch::close_on_fork(
      [&] { return ::accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  const int failure = socket ? 0 : errno;
  return {std::move(socket), failure};
}

/// Starts to connect, from `source` if that is not empty. A later failure shows in the first
/// transfer.
[[gnu::cold]] inline SocketAttempt connect_to(const SocketAddress& address,
                                              const SocketAddress& source = {}) {
  SocketAttempt opened = open_socket(address);
  if (!opened.socket) return opened;
  if (source.family() == address.family() &&
      ::bind(opened.socket.get(), source.native(), source.native_size()) != 0) {
    return {{}, errno};
  }
  if (::connect(opened.socket.get(), address.native(), address.native_size()) != 0 &&
      errno != EINPROGRESS && errno != EINTR) {
    return {{}, errno};
  }
  // A connection to a free local port can be given that same port, and then connects to itself.
  if (local_address(opened.socket.get()) == address) return {{}, ECONNREFUSED};
  return opened;
}

/// Returns whether an errno value means that packets get no answer. The process may be alive.
inline bool is_unreachable(int failure) {
  return failure == ETIMEDOUT || failure == EHOSTUNREACH || failure == ENETUNREACH ||
         failure == EHOSTDOWN || failure == ENETDOWN;
}

/// Returns whether an errno value means that the peer's kernel, or something between, sent a reset.
inline bool is_reset(int failure) {
  return failure == ECONNRESET || failure == ECONNABORTED || failure == EPIPE;
}

/// Ends the connection, or stops listening, even if a cloned process holds a copy of the socket.
inline void hang_up(int socket) { ::shutdown(socket, SHUT_RDWR); }

/// Works on unix sockets only.
inline bool peer_is_same_user(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == ::geteuid();
}

/// The result of one send or receive. If there are no bytes and the stream has not ended, the
/// socket was not ready.
struct SocketTransfer {
  std::size_t bytes = 0;
  bool ended = false;
  int failure = 0;  ///< An errno value, or zero after an orderly shutdown.
};

/// Runs a send or receive call, and retries it after EINTR.
template <class Call>
SocketTransfer socket_transfer(Call call) {
  while (true) {
    const ssize_t count = call();
    if (count >= 0) return {static_cast<std::size_t>(count), count == 0};
    if (errno == EAGAIN) return {};
    if (errno != EINTR) return {0, true, errno};
  }
}

inline SocketTransfer send_some(int socket, ByteView data) {
  if (data.empty()) return {};
  return socket_transfer(
      [&] { return ::send(socket, data.data(), data.size(), MSG_NOSIGNAL | MSG_DONTWAIT); });
}

inline SocketTransfer receive_some(int socket, std::span<std::byte> buffer) {
  if (buffer.empty()) return {};
  return socket_transfer(
      [&] { return ::recv(socket, buffer.data(), buffer.size(), MSG_DONTWAIT); });
}

/// With `has_more`, the kernel holds back a partial packet until the next call.
inline SocketTransfer send_parts(int socket, std::span<iovec> parts, bool has_more = false) {
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  return socket_transfer([&] {
    return ::sendmsg(socket, &message, MSG_NOSIGNAL | (has_more ? MSG_MORE : 0) | MSG_DONTWAIT);
  });
}

inline SocketTransfer receive_parts(int socket, std::span<iovec> parts) {
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  return socket_transfer([&] { return ::recvmsg(socket, &message, MSG_DONTWAIT); });
}

/// A `msghdr` for one byte of data and one descriptor.
struct DescriptorMessage {
  DescriptorMessage() {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));  // Padding could admit a second one.
  }
  DescriptorMessage(const DescriptorMessage&) = delete;
  DescriptorMessage& operator=(const DescriptorMessage&) = delete;

  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

/// Passes a copy of `fd` over a unix socket that has room for one byte. Returns false if the caller
/// must retry, because the user has too many descriptors in flight.
[[gnu::cold]] inline Result<bool> try_send_descriptor(int socket, int fd) {
  DescriptorMessage message;
  cmsghdr* const rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof fd);
  std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  const SocketTransfer sent = socket_transfer(
      [&] { return ::sendmsg(socket, &message.header, MSG_NOSIGNAL | MSG_DONTWAIT); });
  if (sent.bytes == 1 || sent.failure == ETOOMANYREFS) return sent.bytes == 1;
  if (sent.failure == EPIPE || sent.failure == ECONNRESET) {
    return Error{Errc::peer_lost, "the peer hung up before it was passed a descriptor"};
  }
  return system_error(sent.ended ? sent.failure : EAGAIN, "cannot pass a descriptor");
}

/// Returns an empty descriptor if none has arrived yet.
[[gnu::cold]] inline Result<Descriptor> receive_descriptor(int socket) {
  DescriptorMessage message;
  const SocketTransfer received = socket_transfer(
      [&] { return ::recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT); });
  if (received.ended) return Error{Errc::peer_lost, "the peer hung up before passing a descriptor"};
  if (received.bytes == 0) return Descriptor{};
  cmsghdr* const rights = CMSG_FIRSTHDR(&message.header);
  if (rights == nullptr || rights->cmsg_level != SOL_SOCKET || rights->cmsg_type != SCM_RIGHTS ||
      rights->cmsg_len != CMSG_LEN(sizeof(int))) {
    const bool dropped = (message.header.msg_flags & MSG_CTRUNC) != 0;
    return system_error(dropped ? EMFILE : EBADMSG, "cannot receive a descriptor");
  }
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  return Descriptor{fd};
}

}  // namespace ccl::inline v1::detail
