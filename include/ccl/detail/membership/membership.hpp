#pragma once

#include "../control/connector.hpp"
#include "../fault/shrink/member.hpp"
#include "../fault/transfer_counts.hpp"
#include "../status/clock_sync.hpp"
#include "../topo/plugin_nic.hpp"
#include "agreement.hpp"
#include "family.hpp"

namespace ccl::inline v1::detail {

/// Returns the log for a communicator's failure. Failures are thrown, so they are logged only on
/// request. But with `hold_on_failure` the program may hang in its stream and never see the error.
[[gnu::cold]] inline Log failure_log(const Config& config, const Log& log, int rank) {
  if (!config.hold_on_failure.value_or(false)) return config.debug >= LogLevel::warn ? log : Log{};
  if (log.enabled(LogLevel::warn)) return log;
  const Result<Log> opened = Log::open({}, rank);
  return opened ? *opened : Log{};
}

/// Everything that ties one rank to the others, apart from the data path: the table of peers, the
/// control plane, and the services that run on it. Joining fills it in, and the executors and the
/// transports share it.
struct Membership {
  [[gnu::cold]] Membership(int rank, int size, const Config& resolved, const Log& own_log,
                           std::shared_ptr<Family> own_family, bool has_device, Origin origin = {},
                           const RelatedComms* parent = nullptr)
      : config{resolved},
        log{own_log},
        family{std::move(own_family)},
        control{rank,      size, *mailbox, failure_log(config, log, rank), std::move(origin),
                peer_infos},
        related_comms{control, parent},
        diagnosis{control, related_comms, log, timeout_of(config), has_device} {}
  /// The control plane must stop before the services that it calls are destroyed.
  [[gnu::cold]] ~Membership() { control.leave({}); }

  [[nodiscard]] const PeerInfo& peer_info(int rank) const { return item(peer_infos, rank); }

  Connector& connector() {
    if (!sockets) make_connector();
    return *sockets;
  }

  /// Call this before the bootstrap's exchange. A second call for the same kind does nothing.
  [[gnu::cold]] MaybeError listen(SocketKind kind) {
    return connector().listen(kind, config, in_process ? SocketAddress::unix_name("") : root);
  }

  Config config;
  Log log;
  std::shared_ptr<Family> family;
  std::shared_ptr<Mailbox> mailbox = std::make_shared<Mailbox>(family->thread.loop());
  /// Whether the bootstrap promised that all ranks are threads of this process.
  bool in_process = false;
  /// The address of the bootstrap's root, if it has one. It guides the choice of interface.
  SocketAddress root;
  Peer self;
  /// Whether the host links through shared memory close their sockets once they are connected. It
  /// is the same on all ranks.
  bool saves_descriptors = false;
  std::shared_ptr<void> socket_allowance;
  /// Those that the peers have agreed to use for this communicator.
  SpareLinks spare_links;
  /// Makes the rank's GPU current on the calling thread. It is empty if the stack has no GPU.
  Function<void()> bind_thread;
  /// The devices of the stack's network plugin, for the topology.
  std::vector<PluginNic> plugin_nics;
  /// Empty until the bootstrap's exchange has finished.
  std::vector<PeerInfo> peer_infos;
  ControlPlane control;
  RelatedComms related_comms;
  Diagnosis diagnosis;
  Agreement agreement{control, diagnosis};
  TransferCounts transfers{control, log};
  Recovery recovery{control, related_comms, timeout_of(config)};
  Monitor monitor{control, family->wait_totals};
  /// An embedded build has neither of these.
  std::shared_ptr<ClockSync> clock_sync;
  std::shared_ptr<void> status_service;
  /// A shared_ptr erases the destructor, so a program that asks for no socket has no socket code.
  std::shared_ptr<Connector> sockets;

 private:
  [[gnu::cold]] void make_connector() {
    control.loop().run_now([this] {
      if (!family->listeners)
        family->listeners = std::make_shared<Listeners>(family->thread.loop(), family->key);
    });
    sockets =
        std::make_shared<Connector>(control, *family->listeners, family->key, config, peer_infos);
  }
};

}  // namespace ccl::inline v1::detail
