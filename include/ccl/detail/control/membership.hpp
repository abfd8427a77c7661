#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "../../config.hpp"
#include "../base/log.hpp"
#include "../diagnosis/transfer_ledger.hpp"
#include "../os/interfaces.hpp"
#include "../recovery/recovery.hpp"
#include "agreement.hpp"
#include "card.hpp"
#include "control_plane.hpp"
#include "switchboard.hpp"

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
             bool has_device, Origin origin = {}, const Relatives* parent = nullptr)
      : config{std::move(resolved)},
        log{std::move(own_log)},
        mailbox{std::move(own_mailbox)},
        control{rank, size, mailbox, failure_log(config, log, rank), std::move(origin), cards},
        relatives{control, parent},
        diagnosis{control, relatives, log, timeout_of(config), has_device} {}
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  ~Membership() { control.leave({}); }

  [[nodiscard]] const Card& card(int rank) const { return cards[static_cast<std::size_t>(rank)]; }

  Switchboard& switchboard() {
    if (!sockets) sockets = std::make_unique<Switchboard>(control);
    return static_cast<Switchboard&>(*sockets);
  }

  /// Before the ranks meet. Asking again changes nothing.
  MaybeError listen(SocketKind kind) {
    if (switchboard().listens(kind)) return {};
    if (kind == SocketKind::local) return switchboard().listen_locally();
    return switchboard().listen_on_network(config.socket_ifname.value_or(""),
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
  std::vector<Card> cards;
  ControlPlane control;
  Relatives relatives;
  Diagnosis diagnosis;
  Agreement agreement{control, diagnosis};
  TransferLedger transfers{control, log};
  Recovery recovery{control, relatives, timeout_of(config)};
  std::unique_ptr<SocketService> sockets;
};

}  // namespace ccl::inline v1::detail
