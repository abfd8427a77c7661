#pragma once

#include <bit>
#include <exception>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "../../bootstrap.hpp"
#include "../../version.hpp"
#include "../os/identity.hpp"
#include "../os/random.hpp"
#include "../settings/settings.hpp"
#include "../util/function.hpp"
#include "describe.hpp"

namespace ccl::inline v1::detail {

/// A bootstrap with its type erased.
struct AnyBootstrap {
  int rank = 0;
  int size = 1;
  Function<Result<std::vector<Bytes>>(ByteView, const Config&)> exchange{};
  /// Empty if the bootstrap has none.
  Function<void(const Error&, const Config&)> withdraw{};
  /// Known to the ranks already, and so never sent.
  Key token{};
  SocketAddress root{};
  ControlSockets sockets{};
  /// If set, it can end the waits that follow the exchange.
  Function<MaybeError()> called_off{};
  /// Of a communicator that is split or shrunk from another. Its maker activates it.
  const RelatedComms* parent = nullptr;
  Origin origin{};
  /// If set, it hears of a failure after the exchange, and returns the error to give for it.
  Function<Error(RelatedComms&, const Error&)> on_failure{};
};

/// Takes a rank from a bootstrap to a working communicator: prepare, meet, start the control
/// plane, plan.
class Joining {
 public:
  /// `plan` replaces the usual one if it has channels.
  static Result<CoreSlot> run(const AnyBootstrap& bootstrap, const Config& given,
                              std::unique_ptr<AnyTransport> transport, Plan plan = {}) {
    const ProfilerRange range{"ccl join"};
    Joining joining{bootstrap, given};
    if (const MaybeError error = catching([&] { return joining.prepare(std::move(transport)); })) {
      return joining.withdraw(*error);
    }
    if (const MaybeError error = catching([&] { return joining.meet(); })) {
      if (error->code() != Errc::system ||
          error->culprit().value_or(bootstrap.rank) != bootstrap.rank) {
        return *error;
      }
      // A rank that lacked the means to reach a root may have them once it has let go of the rest.
      if (!bootstrap.root.empty() && joining.core_->membership.peer_infos.empty()) {
        return joining.withdraw(*error);
      }
      return joining.as_own(*error);
    }
    if (const MaybeError error = catching([&] { return joining.settle(std::move(plan)); })) {
      const Error failure = joining.core_->control().fail(
          error->culprit() ? *error : could_not_join(bootstrap.rank, *error, error->code()));
      return bootstrap.on_failure
                 ? bootstrap.on_failure(joining.core_->membership.related_comms, failure)
                 : failure;
    }
    if (bootstrap.parent == nullptr) joining.core_->membership.related_comms.activate();
    return std::move(joining.core_);
  }

 private:
  /// Flags that all ranks must have.
  static constexpr std::uint64_t is_ready = 1;
  static constexpr std::uint64_t has_memory_links = 2;
  static constexpr std::uint64_t has_fast_network = 4;
  static constexpr std::uint64_t has_own_process = 8;

  Joining(const AnyBootstrap& bootstrap, Config given)
      : bootstrap_{bootstrap}, config_{std::move(given)} {}

  MaybeError prepare(std::unique_ptr<AnyTransport> transport) {
    const int rank = bootstrap_.rank;
    const int size = bootstrap_.size;
    if (size < 1) return invalid_argument("the size is {}; it must be at least 1", size);
    if (MaybeError error = check_rank(rank, size)) return error;
    Result<Config> config = resolve_settings(config_);
    if (!config) return config.error();
    config_ = std::move(*config);
    const Result<Log> log = Log::open(config_, rank);
    if (!log) return log.error();
    if (rank == 0) log->version("ccl {}", version);
    const auto mailbox = Mailbox::create();
    if (!mailbox) return mailbox.error();
    const Result<Key> nonce = random_key();
    if (!nonce) return nonce.error();

    core_ = CoreSlot{new Core{std::make_shared<Membership>(rank, size, config_, *log, *mailbox,
                                                           transport->has_device(),
                                                           bootstrap_.origin, bootstrap_.parent)}};
    Membership& membership = core_->membership;
    membership.self = identify_self(config_.hostid);
    membership.in_process = bootstrap_.sockets.listen == nullptr || size == 1;
    membership.root = bootstrap_.root;
    membership.agreement.called_off = bootstrap_.called_off;
    core_->control_sockets = bootstrap_.sockets;
    if (!membership.in_process) {
      if (MaybeError error = bootstrap_.sockets.listen(membership)) return error;
    }
    core_->transport = std::move(transport);
    Result<Bytes> address = core_->transport->open(core_->context);
    if (!address) return address.error();

    beacon_ = std::make_unique<Beacon>(*mailbox);
    PeerInfo peer_info{.peer = membership.self,
                       .terms = terms(),
                       .nonce = *nonce,
                       .beacon = beacon_->number(),
                       .cpus = allowed_cpus(),
                       .transport_address = std::move(*address)};
    // Not in the initialiser above, where nvcc 13.0 crashes on a conditional.
    if (membership.sockets) peer_info.endpoints = membership.sockets->endpoints();
    if (MaybeError error = planning_.read_file(config_, peer_info)) return error;
    offer_ = encode_peer_info(peer_info);
    return {};
  }

  /// Returns this rank's error. Telling the others takes descriptors and memory, so it frees its
  /// own.
  Error withdraw(const Error& cause) {
    beacon_.reset();
    core_.reset();
    if (bootstrap_.withdraw) {
      bootstrap_.withdraw(cause, config_);
    } else {
      (void)bootstrap_.exchange(encode_peer_info(cause), config_);
    }
    return as_own(cause);
  }

  [[nodiscard]] Error as_own(const Error& cause) const {
    if (cause.code() != Errc::system || cause.culprit()) return cause;
    return could_not_join(bootstrap_.rank, cause, Errc::system);
  }

  /// Whatever changes the messages that a rank sends or expects.
  [[nodiscard]] std::string terms() const {
    const auto number = [](std::optional<int> value) {
      return value ? text("{}", *value) : "(unset)";
    };
    const auto flag = [](std::optional<bool> value, bool otherwise) {
      return value.value_or(otherwise) ? "1" : "0";
    };
    return text(
        "the stack "
        "{}\nCCL_ALGO={}\nCCL_REPRODUCIBLE={}\nCCL_ZERO_COPY={}\nCCL_P2P_DISABLE={}\nCCL_MAX_CTAS={"
        "}\nCCL_HOST_CHUNK_SIZE={}\nCCL_DEVICE_CHUNK_SIZE={}{}",
        core_->transport->name(), AlgorithmValue::show(config_.algo.value_or(Algorithm::automatic)),
        flag(config_.reproducible, false), flag(config_.zero_copy, true),
        flag(config_.p2p_disable, false), number(config_.max_ctas), number(config_.host_chunk_size),
        number(config_.device_chunk_size),  // Threads without it leave their stack's other
                                            // transports unopened.
        core_->membership.in_process && config_.hostid ? "\na CCL_HOSTID" : "\nno CCL_HOSTID");
  }

  /// Every rank sees the same cards, so every rank comes to the same error.
  MaybeError meet() {
    const Result<std::vector<Bytes>> offers = bootstrap_.exchange(offer_, config_);
    if (!offers) return offers.error();
    if (offers->size() != static_cast<std::size_t>(core_->size())) {
      return Error{Errc::system, text("the bootstrap returned {} offers for {} ranks",
                                      offers->size(), core_->size())};
    }
    Membership& membership = core_->membership;
    std::vector<std::shared_ptr<Mailbox>> mailboxes;
    for (const Bytes& offer : *offers) {
      const int rank = static_cast<int>(mailboxes.size());
      Result<PeerInfo> peer_info = decode_peer_info(offer, rank);
      if (!peer_info) return peer_info.error();
      const bool local = peer_info->peer.process == membership.self.process;
      mailboxes.push_back(local ? Beacon::follow(peer_info->beacon) : nullptr);
      membership.peer_infos.push_back(std::move(*peer_info));
    }
    if (MaybeError error = compare_terms(membership.peer_infos)) return error;
    if (MaybeError error = planning_.find_nodes(membership.peer_infos)) return error;
    for (int rank = 0; rank < core_->size(); ++rank) {
      const bool local = membership.peer_info(rank).peer.process == membership.self.process;
      if ((local || membership.in_process) && !mailboxes[static_cast<std::size_t>(rank)]) {
        return Error{Errc::peer_lost, text("rank {} gave up while joining", rank), rank};
      }
    }

    membership.key =
        derive_key(bootstrap_.token, Encoder{}.value(membership.peer_info(0).nonce).take());
    membership.related_comms.enrol();
    if (membership.sockets) membership.sockets->open(membership.key, membership.peer_infos);
    return membership.control.start(
        std::move(mailboxes),
        membership.in_process ? nullptr : bootstrap_.sockets.make_control_channel(membership));
  }

  MaybeError settle(Plan plan) {
    Core& core = *core_;
    LinkKinds link_kinds{true, true, true};
    Agreement::News news(static_cast<std::size_t>(core.size()));
    // A rank that left at once, on an exception too, could be gone before a peer had met it.
    MaybeError obstacle = catching([&]() -> MaybeError {
      if (MaybeError error = reach_everyone(link_kinds)) return error;
      if (!planning_.is_leader(core.rank())) return {};
      return route_node(item(news, core.rank()));
    });
    // From here on every rank listens to the control plane, and so hears of any failure.
    const auto agreed = core.membership.agreement.agree(
        (obstacle ? 0 : is_ready) | (link_kinds.memory_within_nodes ? has_memory_links : 0) |
            (link_kinds.fast_network ? has_fast_network : 0) |
            (link_kinds.separate_processes ? has_own_process : 0),
        &news);
    if (!agreed) return agreed.error();
    beacon_->take_down();
    if (obstacle) return obstacle;
    // The rank that met the obstacle fails the communicator with it.
    if ((*agreed & is_ready) == 0) return await_failure();
    link_kinds = {(*agreed & has_memory_links) != 0, (*agreed & has_fast_network) != 0,
                  (*agreed & has_own_process) != 0};

    core.routing = planning_.join(news, core.rank());
    if (!plan.orders.empty()) {
      core.routing.topology.rings = plan.rings();
      core.routing.plan = std::move(plan);
    }
    core.host =
        std::make_unique<HostExecutor>(core.membership, core.routing, link_kinds, crowded(), core);
    auto device = core.transport->start_device(
        {core.membership, core.context, core, core.routing, link_kinds});
    if (!device) return device.error();
    core.device = std::move(*device);

    // A rank may be through already, and die or abort. The rest then get the communicator too, so
    // that they can shrink it.
    const auto done = core.membership.agreement.agree(Core::module_flags());
    if (!done && !can_follow_joining(done.error().code())) return done.error();
    core.membership.agreement.called_off = {};
    core.begin_service(done && *done == Core::module_flags());
    core.exit_hook.emplace([&core] {
      if (core.device) core.device->stop_sending();
      return core.control().announce_exit({core.host->engine().completed_calls()});
    });
    if (core.membership.log.enabled(LogLevel::info)) log_lines(describe(core));
    return {};
  }

  MaybeError route_node(Bytes& news) {
    std::vector<std::string> nics;
    if (planning_.has_several_nodes()) nics = core_->transport->nics(core_->context);
    Result<NodeRoutes> routes =
        planning_.route_node(core_->membership, nics, core_->transport->gpu_reader());
    if (!routes) return routes.error();
    if (!planning_.idle_rdma_device().empty())
      routes->warnings.push_back(why_no_rdma(planning_.idle_rdma_device()));
    for (const std::string& warning : routes->warnings) core_->membership.log.warn_once(warning);
    news = encode_routes(std::move(*routes));
    return {};
  }

  [[nodiscard]] std::string why_no_rdma(const std::string& device) const {
    int peer = 0;
    while (core_->context.peer(peer).host == core_->membership.self.host) ++peer;

    return text("the RDMA device {} is active but unused{}", device,
                core_->transport->has_rdma()
                    ? text(" ({})", core_->reach(peer).reason)
                    : "; it takes a stack with Verbs, such as ccl::RdmaStack");
  }

  /// No barrier completes without the rank that has given up.
  [[nodiscard]] MaybeError await_failure() const {
    return core_->membership.agreement.agree(0).error();
  }

  static bool can_follow_joining(Errc code) {
    return code == Errc::peer_lost || code == Errc::aborted || code == Errc::mismatch;
  }

  /// A user's transport may throw, and so may any allocation. The others must hear of it.
  template <class Step>
  static MaybeError catching(const Step& step) {
#if defined(__cpp_exceptions)
    try {
      return step();
    } catch (const Error& error) {
      return error;
    } catch (const std::bad_alloc& error) {
      return Error{Errc::system, error.what() + limits_behind(ENOMEM)};
    } catch (const std::exception& error) {
      return Error{Errc::system, error.what()};
    }
#else
    return step();
#endif
  }

  MaybeError reach_everyone(LinkKinds& link_kinds) const {
    for (int peer = 0; peer < core_->size(); ++peer) {
      if (peer == core_->rank()) continue;
      const Reach reach = core_->reach(peer);
      if (!reach.reached) {
        return Error{Errc::invalid_argument,
                     text("{} cannot join {} and {}: {}", core_->transport->name(),
                          describe_rank(core_->membership.self, core_->rank()),
                          describe_rank(core_->context.peer(peer), peer), reach.reason),
                     peer};
      }
      const bool same_host = core_->context.peer(peer).host == core_->membership.self.host;
      if (core_->context.peer(peer).process == core_->membership.self.process)
        link_kinds.separate_processes = false;
      if (reach.in_memory) continue;
      link_kinds.fast_network = link_kinds.fast_network && reach.offloaded;
      if (same_host && std::exchange(link_kinds.memory_within_nodes, false) &&
          !config_.shm_disable.value_or(false)) {
        core_->membership.log.warn_once(
            text("ranks on this host use {}, which is slower than shared memory ({})",
                 reach.transport, reach.reason));
      }
    }
    return {};
  }

  /// Whether this machine's ranks outnumber the CPUs that they may use between them.
  [[nodiscard]] bool crowded() const {
    Bytes cpus;
    int spare = 0;
    for (const PeerInfo& peer_info : core_->membership.peer_infos) {
      if (peer_info.peer.host_name != core_->membership.self.host_name) continue;
      --spare;
      cpus.resize(max(cpus.size(), peer_info.cpus.size()));
      for (std::size_t i = 0; i < peer_info.cpus.size(); ++i) cpus[i] |= peer_info.cpus[i];
    }
    for (const std::byte mask : cpus) spare += std::popcount(std::to_integer<unsigned>(mask));
    return spare < 0;
  }

  void log_lines(std::string_view lines) const {
    for (std::size_t end = lines.find('\n'); end != lines.npos; end = lines.find('\n')) {
      core_->membership.log.info("{}", lines.substr(0, end));
      lines.remove_prefix(end + 1);
    }
  }

  const AnyBootstrap& bootstrap_;
  Config config_;
  CoreSlot core_;
  std::unique_ptr<Beacon> beacon_;
  Bytes offer_;
  Planning planning_;
};

}  // namespace ccl::inline v1::detail
