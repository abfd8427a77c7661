#pragma once

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>

#include "../../result.hpp"
#include "descriptor.hpp"
#include "socket.hpp"

namespace ccl::inline v1::detail {

enum class PeerUser { unknown, same, other, closed };

/// Who owns the other end of a TCP connection. The kernel knows the sockets of this network
/// namespace only, and none if it was built without sock_diag(7).
[[gnu::cold]] inline Result<PeerUser> peer_user(int socket) {
  const SocketAddress own = local_address(socket);
  NativeAddress native;
  if (own.empty() || own.is_unix()) return PeerUser::unknown;
  if (::getpeername(socket, native.get(), &native.size) != 0) return PeerUser::closed;
  const SocketAddress peer = SocketAddress::from_native(native.get());

  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{};
  request.header.nlmsg_len = sizeof request;
  request.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  request.header.nlmsg_flags = NLM_F_REQUEST;
  request.body.sdiag_family = static_cast<std::uint8_t>(own.family());
  request.body.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = request.body.id;
  id.idiag_sport = htons(peer.port());
  id.idiag_dport = htons(own.port());
  std::memcpy(id.idiag_src, peer.host_bytes().data(), peer.host_bytes().size());
  std::memcpy(id.idiag_dst, own.host_bytes().data(), own.host_bytes().size());
  if (peer.family() == AF_INET6) {
    sockaddr_in6 six{};
    std::memcpy(&six, &native.storage, sizeof six);
    id.idiag_if = six.sin6_scope_id;
  }
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;

  const Descriptor kernel{::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG)};
  if (!kernel && (errno == EMFILE || errno == ENFILE)) {
    return system_error(errno, "cannot ask who owns a connection");
  }
  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  const bool found = kernel && ::send(kernel.get(), &request, sizeof request, 0) > 0 &&
                     ::recv(kernel.get(), &reply, sizeof reply, MSG_DONTWAIT) > 0 &&
                     reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
  // With no such connection here, the kernel answers with a listener at that port. An end that is
  // closed has no inode, and no owner either.
  if (!found || reply.body.idiag_state == TCP_LISTEN) return PeerUser::unknown;
  if (reply.body.idiag_inode == 0) return PeerUser::closed;
  return reply.body.idiag_uid == ::geteuid() ? PeerUser::same : PeerUser::other;
}

}  // namespace ccl::inline v1::detail
