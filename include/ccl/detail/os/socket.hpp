#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>

#include "../../bytes.hpp"
#include "../../result.hpp"
#include "../util/text.hpp"
#include "address.hpp"
#include "descriptor.hpp"

// Every socket here is a non-blocking stream that no child inherits, and raises no SIGPIPE.

namespace ccl::inline v1::detail {

struct Listener {
  Descriptor socket;
  SocketAddress address;  ///< With the port or name that the kernel picked.
};

/// A socket, or the errno value that says why there is none.
struct SocketAttempt {
  Descriptor socket;
  int failure = 0;
};

/// How many descriptors this process may have open.
inline std::size_t descriptor_limit() {
  rlimit limit{};
  return ::getrlimit(RLIMIT_NOFILE, &limit) == 0 ? limit.rlim_cur : 1024;
}

inline SocketAttempt open_socket(const SocketAddress& address) {
  Descriptor socket = open_uninherited(
      [&] { return ::socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!socket) return {{}, errno};
  if (!address.is_unix()) {
    // Accepted sockets inherit both. Dialling ones allow reuse too, or what is left of them would
    // keep a later listener from the port that they happened to get.
    const int on = 1;
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  }
  return {std::move(socket)};
}

inline SocketAddress local_address(int socket) {
  NativeAddress own;
  if (::getsockname(socket, own.get(), &own.size) != 0) return {};
  return SocketAddress::from_native(own.get(), own.size);
}

[[gnu::cold]] inline Result<Listener> listen_on(const SocketAddress& address) {
  constexpr int backlog = 65535;  // The kernel lowers it to net.core.somaxconn.
  NativeAddress target = address.native();
  SocketAttempt opened = open_socket(address);
  const int socket = opened.socket.get();
  // On every interface of IPv6, it serves IPv4 too.
  const int off = 0;
  if (address.family() == AF_INET6)
    ::setsockopt(socket, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  if (socket < 0 || ::bind(socket, target.get(), target.size) != 0 ||
      ::listen(socket, backlog) != 0) {
    const int failure = socket < 0 ? opened.failure : errno;
    return system_error(failure, "cannot listen on {}", address.to_string());
  }
  return Listener{std::move(opened.socket), local_address(socket)};
}

inline SocketAttempt accept_from(int listener) {
  Descriptor socket = open_uninherited(
      [&] { return ::accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  const int failure = socket ? 0 : errno;
  return {std::move(socket), failure};
}

/// Starts to connect. A later failure shows in the first transfer.
[[gnu::cold]] inline SocketAttempt connect_to(const SocketAddress& address) {
  SocketAttempt opened = open_socket(address);
  if (!opened.socket) return opened;
  NativeAddress target = address.native();
  if (::connect(opened.socket.get(), target.get(), target.size) != 0 && errno != EINPROGRESS &&
      errno != EINTR) {
    return {{}, errno};
  }
  // Dialling a free local port can be given that very port, and TCP then connects to itself.
  if (local_address(opened.socket.get()) == address) return {{}, ECONNREFUSED};
  return opened;
}

/// Makes a TCP connection fail once the other host has been silent for `limit`, even while idle.
inline void keep_alive(int socket, std::chrono::seconds limit) {
  const auto set = [socket](int level, int option, std::int64_t number) {
    const auto value = static_cast<int>(number);
    ::setsockopt(socket, level, option, &value, sizeof value);
  };
  const std::int64_t interval = std::max<std::int64_t>(limit.count() / 6, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, interval);
  set(IPPROTO_TCP, TCP_KEEPINTVL, interval);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, std::chrono::milliseconds{limit}.count());
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
}

/// Whether an errno value means that packets get no answer, which says nothing of the process.
inline bool is_unreachable(int failure) {
  return failure == ETIMEDOUT || failure == EHOSTUNREACH || failure == ENETUNREACH ||
         failure == EHOSTDOWN || failure == ENETDOWN;
}

/// Ends the connection, or stops listening, even if a cloned process holds a copy of the socket.
inline void hang_up(int socket) { ::shutdown(socket, SHUT_RDWR); }

/// For unix sockets.
inline bool peer_is_same_user(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == ::geteuid();
}

/// What one transfer did. No bytes and not `ended` means that the socket is not ready.
struct SocketTransfer {
  std::size_t bytes = 0;
  bool ended = false;
  int failure = 0;  ///< The errno value; zero at an orderly end of the stream.
};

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

inline SocketTransfer receive_some(int socket, std::span<std::byte> room) {
  if (room.empty()) return {};
  return socket_transfer([&] { return ::recv(socket, room.data(), room.size(), MSG_DONTWAIT); });
}

/// One byte, with room for a descriptor beside it.
struct DescriptorMessage {
  DescriptorMessage() {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));  // No padding, which a second one could fill.
  }
  DescriptorMessage(const DescriptorMessage&) = delete;
  DescriptorMessage& operator=(const DescriptorMessage&) = delete;

  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

/// Passes a copy of `fd` over a unix socket that has room for one byte. False means not yet: the
/// user has as many descriptors on their way as a process may have open.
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

/// An empty descriptor means that none has arrived yet.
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
