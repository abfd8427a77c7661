#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "../../config.hpp"
#include "../bootstrap/peer_info.hpp"
#include "../control/connector.hpp"
#include "../control/control_plane.hpp"
#include "../fault/shrink/member.hpp"
#include "../fault/transfer_counts.hpp"
#include "../os/interfaces.hpp"
#include "../util/log.hpp"
#include "agreement.hpp"

namespace ccl::inline v1::detail {

/// A failure is thrown, so it is logged only on request. But a program whose stream it holds may
/// never get to ask, and so is told whatever the setting.
inline Log failure_log(const Config& config, const Log& log, int rank) {
  if (!config.hold_on_failure.value_or(false)) return config.debug >= LogLevel::warn ? log : Log{};
  if (log.enabled(LogLevel::warn)) return log;
  const Result<Log> opened = Log::open({}, rank);
  return opened ? *opened : Log{};
}

/// One rank's standing among the others: who they are, and how to tell them things.
struct Membership {
  Membership(int rank, int size, Config resolved, Log own_log, std::shared_ptr<Mailbox> own_mailbox,
             bool has_device, Origin origin = {}, const RelatedComms* parent = nullptr)
      : config{std::move(resolved)},
        log{std::move(own_log)},
        mailbox{std::move(own_mailbox)},
        control{rank, size, mailbox, failure_log(config, log, rank), std::move(origin), peer_infos},
        related_comms{control, parent},
        diagnosis{control, related_comms, log, timeout_of(config), has_device} {}
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  ~Membership() { control.leave({}); }

  [[nodiscard]] const PeerInfo& peer_info(int rank) const {
    return peer_infos[static_cast<std::size_t>(rank)];
  }

  Connector& connector() {
    if (!sockets) sockets = std::make_unique<Connector>(control);
    return static_cast<Connector&>(*sockets);
  }

  /// Before the ranks meet. Asking again changes nothing.
  MaybeError listen(SocketKind kind) {
    if (connector().listens(kind)) return {};
    if (kind == SocketKind::local) return connector().listen_locally();
    return connector().listen_on_network(config.socket_ifname.value_or(""),
                                         in_process ? SocketAddress::unix_name("") : root);
  }

  Config config;
  Log log;
  std::shared_ptr<Mailbox> mailbox;
  /// Whether the bootstrap promised that all ranks are threads of this process.
  bool in_process = false;
  /// Where the ranks met, if at a socket. It guides the choice of interface.
  SocketAddress root;
  Key key{};
  Peer self;
  /// Empty until the ranks have met.
  std::vector<PeerInfo> peer_infos;
  ControlPlane control;
  RelatedComms related_comms;
  Diagnosis diagnosis;
  Agreement agreement{control, diagnosis};
  TransferCounts transfers{control, log};
  Recovery recovery{control, related_comms, timeout_of(config)};
  std::unique_ptr<SocketService> sockets;
};

}  // namespace ccl::inline v1::detail
