#pragma once

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>

#include "socket.hpp"

namespace ccl::inline v1::detail {

enum class PeerUser { unknown, same, other, closed };

/// Asks the kernel which user owns the other end of a TCP connection. The kernel knows only the
/// sockets of this network namespace, and none if it was built without sock_diag(7).
[[gnu::cold]] inline Result<PeerUser> peer_user(int socket) {
  const SocketAddress own = local_address(socket);
  if (own.empty() || own.is_unix()) return PeerUser::unknown;
  const SocketAddress peer = query_address(socket, &::getpeername);
  if (peer.empty()) return PeerUser::closed;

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
  id.idiag_if = peer.scope();
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;

  const Descriptor netlink{::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG)};
  if (!netlink && (errno == EMFILE || errno == ENFILE)) {
    return system_error(errno, "cannot ask who owns a connection");
  }
  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  const bool found = netlink && ::send(netlink.get(), &request, sizeof request, 0) > 0 &&
                     ::recv(netlink.get(), &reply, sizeof reply, MSG_DONTWAIT) > 0 &&
                     reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
  // If the connection is not local, the kernel answers with any listener on that port. A closed end
  // has neither an inode nor an owner.
  if (!found || reply.body.idiag_state == TCP_LISTEN) return PeerUser::unknown;
  if (reply.body.idiag_inode == 0) return PeerUser::closed;
  return reply.body.idiag_uid == ::geteuid() ? PeerUser::same : PeerUser::other;
}

}  // namespace ccl::inline v1::detail
