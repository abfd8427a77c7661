#pragma once

#include <exception>

#include "../../version.hpp"
#include "../membership/tracing.hpp"
#include "../settings/settings.hpp"
#include "../util/raise.hpp"
#include "describe.hpp"

namespace ccl::inline v1::detail {

/// Does what `Agreement::agree` does.
using Agree =
    Function<Result<std::uint64_t>(std::uint64_t flags, Agreement::PerRankBytes& gathered)>;

/// What a rank may know before the bootstrap exchange, from an ID or from a parent communicator.
struct InitOptions {
  /// A secret that the ranks already share, and never send.
  Key token{};
  SocketAddress root{};
  /// If set, it can end the waits that follow the exchange.
  Function<MaybeError()> check_cancelled{};
  /// Set in a split or a shrink, which must then activate the result.
  const RelatedComms* parent = nullptr;
  /// Set in a split, to the communicator whose family it joins.
  const Core* split_of = nullptr;
  /// If set, it is called once the exchange has succeeded, and before the ranks next meet. It may
  /// return a faster way for them to meet, which is called once and replaces both agreements.
  Function<Agree(Membership&)> on_exchanged{};
  Origin origin{};
  /// If set, it is called with a failure after the exchange, and returns the error to give for it.
  Function<Error(RelatedComms&, const Error&)> on_failure{};
  /// Tests set this to replace the plan that the topology gives.
  Plan plan{};
};

/// Takes a rank from a bootstrap to a working communicator, like NCCL's `ncclCommInitRank`. It
/// opens the transport, exchanges peer information, starts the control plane, agrees on a plan and
/// starts the executors.
class Init {
 public:
  static Result<CoreSlot> run(const AnyBootstrap& bootstrap, const InitOptions& options,
                              const Config& given, TransportFactory transport) {
    const ProfilerRange range{"ccl join"};
    Init init{bootstrap, options, given};
    if (const MaybeError error = catching([&] { return init.prepare(transport); })) {
      return init.withdraw(*error);
    }
    if (const MaybeError error = catching([&] { return init.exchange(); })) {
      if (error->code() != Errc::system ||
          error->culprit().value_or(bootstrap.rank) != bootstrap.rank) {
        return *error;
      }
      // A rank that ran out of descriptors or memory may reach the root once it has freed its own.
      if (!options.root.empty() && init.core_->membership.peer_infos.empty()) {
        return init.withdraw(*error);
      }
      return init.as_own(*error);
    }
    if (const MaybeError error = catching([&] { return init.connect_and_plan(); })) {
      const Error failure = init.core_->control().fail(
          error->culprit() ? *error : could_not_join(bootstrap.rank, *error, error->code()));
      return options.on_failure ? options.on_failure(init.core_->membership.related_comms, failure)
                                : failure;
    }
    if (options.parent == nullptr) init.core_->membership.related_comms.activate();
    return std::move(init.core_);
  }

 private:
  using Mailboxes = std::vector<std::shared_ptr<Mailbox>>;

  /// Flags that all ranks must have.
  static constexpr std::uint64_t is_ready = 1;
  static constexpr std::uint64_t has_memory_links = 2;
  static constexpr std::uint64_t has_fast_network = 4;
  static constexpr std::uint64_t has_own_process = 8;

  Init(const AnyBootstrap& bootstrap, const InitOptions& options, Config given)
      : bootstrap_{bootstrap}, options_{options}, config_{std::move(given)} {}

  MaybeError prepare(TransportFactory transport) {
    const int rank = bootstrap_.rank;
    const int size = bootstrap_.size;
    if (MaybeError error = check_size(size)) return error;
    if (MaybeError error = check_rank(rank, size)) return error;
    const Membership* const parent = options_.split_of ? &options_.split_of->membership : nullptr;
    const bool inherits = parent != nullptr && !options_.split_of->child_config;
    if (!inherits) {
      Result<Config> config = resolve_settings(config_);
      if (!config) return config.error();
      config_ = std::move(*config);
    }
    const Result<Log> log = inherits ? parent->log.for_rank(rank) : Log::open(config_, rank);
    if (!log) return log.error();
    if (rank == 0) log->version("ccl {}", version);
    const Result<std::shared_ptr<Family>> family = parent ? parent->family : Family::create();
    if (!family) return family.error();
    const Result<Key> nonce = random_key();
    if (!nonce) return nonce.error();

    core_ = CoreSlot{new Core{std::make_shared<Membership>(rank, size, config_, *log, *family,
                                                           transport.device_backend != nullptr,
                                                           options_.origin, options_.parent)}};
    Membership& membership = core_->membership;
    membership.self = parent ? parent->self : identify_self(config_.hostid);
    // There may be more splits than the process has descriptors.
    if (!parent) membership.control.doorbell().open();
    membership.in_process = bootstrap_.sockets == nullptr || size == 1;
    membership.root = options_.root;
    membership.agreement.check_cancelled = options_.check_cancelled;
    core_->sockets = bootstrap_.sockets;
    core_->admission.may_use_comm_id = options_.parent == nullptr;
    core_->route_cache = inherits ? options_.split_of->route_cache : std::make_shared<RouteCache>();
    if (!membership.in_process) {
      if (MaybeError error = bootstrap_.sockets->listen(membership)) return error;
    }
    core_->factory = transport;
    core_->transport = transport.make();
    Result<Bytes> address = core_->transport->open(core_->context);
    if (!address) return address.error();
    // A plugin may have added settings.
    config_ = membership.config;

    mailbox_handle_.emplace(membership.mailbox);
    PeerInfo peer_info{.peer = membership.self,
                       .shared_settings = shared_settings(),
                       .nonce = *nonce,
                       .mailbox_handle = mailbox_handle_->number(),
                       .cpus = allowed_cpus(),
                       .transport_address = std::move(*address)};
    // Not in the initialiser above, where nvcc 13.0 crashes on a conditional.
    if (membership.sockets) peer_info.endpoints = membership.sockets->endpoints;
    if (MaybeError error = planner_.read_file(config_, peer_info)) return error;
    offer_ = encode_peer_info(peer_info);
    return {};
  }

  /// Tells the other ranks why this one cannot join, and returns its own error. That takes
  /// descriptors and memory, so it frees what it holds first.
  Error withdraw(const Error& cause) {
    mailbox_handle_.reset();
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

  /// The settings that must agree, because they change what a rank sends or expects.
  [[nodiscard]] std::string shared_settings() const {
    // Threads that have no CCL_HOSTID leave their stack's other transports unopened.
    const bool has_hostid = core_->membership.in_process && config_.hostid;
    return text("the stack {}\n{}{} CCL_HOSTID", core_->transport->name(),
                settings_that_must_agree(config_), has_hostid ? "a" : "no");
  }

  /// Exchanges peer information and starts the control plane. A root may send only the entries of
  /// `first_peers`. Otherwise every rank sees the same table here, and so gets the same error.
  MaybeError exchange() {
    const Result<std::vector<Bytes>> offers = bootstrap_.exchange(offer_, config_);
    if (!offers) return offers.error();
    if (offers->size() != static_cast<std::size_t>(core_->size())) {
      return Error{Errc::system, text("the bootstrap returned {} offers for {} ranks",
                                      offers->size(), core_->size())};
    }
    Membership& membership = core_->membership;
    std::vector<int> ranks = first_peers(core_->rank(), core_->size());
    has_whole_table_ = ranks.empty() || index_of(*offers, Bytes{}) < 0;
    if (has_whole_table_) ranks = all_ranks();
    Mailboxes mailboxes;
    if (MaybeError error = read_offers(*offers, ranks, membership.peer_infos, mailboxes))
      return error;

    Family& family = *membership.family;
    if (options_.split_of == nullptr) {
      family.key =
          derive_key(options_.token, Encoder{}.value(membership.peer_info(0).nonce).take());
      if (MaybeError error = family.thread.start()) return error;
    }
    membership.related_comms.register_comm();
    if (has_status && options_.split_of == nullptr)
      membership.clock_sync = std::make_shared<ClockSync>(membership.control);
    if (core_->factory.start_status != nullptr) core_->factory.start_status(membership);
    membership.control.start(family.thread, std::move(mailboxes), [&] {
      return membership.in_process ? nullptr : bootstrap_.sockets->make_control_channel(membership);
    });
    return {};
  }

  [[nodiscard]] std::vector<int> all_ranks() const {
    return ranks_where(core_->size(), [](int) { return true; });
  }

  /// Decodes the offers of `ranks` into lists with an entry for each rank, and checks them.
  MaybeError read_offers(const std::vector<Bytes>& offers, const std::vector<int>& ranks,
                         std::vector<PeerInfo>& peer_infos, Mailboxes& mailboxes) {
    const Membership& membership = core_->membership;
    peer_infos = std::vector<PeerInfo>(offers.size());
    mailboxes = Mailboxes(offers.size());
    int gave_up = -1;
    for (const int rank : ranks) {
      Result<PeerInfo> peer_info = decode_peer_info(item(offers, rank), rank);
      if (!peer_info) return peer_info.error();
      const bool local = peer_info->peer.process == membership.self.process;
      if (local) item(mailboxes, rank) = MailboxHandle::resolve(peer_info->mailbox_handle);
      if (gave_up < 0 && (local || membership.in_process) && !item(mailboxes, rank)) gave_up = rank;
      item(peer_infos, rank) = std::move(*peer_info);
    }
    if (has_whole_table_) {
      if (MaybeError error = compare_shared_settings(peer_infos)) return error;
      if (MaybeError error = planner_.find_nodes(peer_infos)) return error;
    }
    if (gave_up < 0) return {};
    return Error{Errc::peer_lost, text("rank {} gave up while joining", gave_up), gave_up};
  }

  /// All-gathers the table over the control plane, which names a rank that is lost meanwhile.
  MaybeError complete_table() {
    Membership& membership = core_->membership;
    membership.agreement.announces_waits = true;
    Agreement::PerRankBytes offers(static_cast<std::size_t>(core_->size()));
    item(offers, core_->rank()) = offer_;
    if (const auto done = membership.agreement.agree(0, &offers); !done) return done.error();
    has_whole_table_ = true;
    std::vector<PeerInfo> peer_infos;
    Mailboxes mailboxes;
    if (MaybeError error = read_offers(offers, all_ranks(), peer_infos, mailboxes)) return error;
    // The control thread reads the table, and may keep references to the entries that it has.
    Latch installed;
    membership.control.loop().post([&] {
      for (int rank = 0; rank < core_->size(); ++rank) {
        PeerInfo& entry = item(membership.peer_infos, rank);
        if (entry.peer.process == 0) entry = std::move(item(peer_infos, rank));
      }
      membership.control.set_mailboxes(mailboxes);
      installed.open();
    });
    installed.wait();
    return {};
  }

  MaybeError connect_and_plan() {
    Core& core = *core_;
    if (MaybeError error = has_whole_table_ ? std::nullopt : complete_table()) return error;
    const Agree shortcut = options_.on_exchanged ? options_.on_exchanged(core.membership) : Agree{};
    LinkKinds link_kinds{true, true, true};
    Agreement::PerRankBytes node_routes(static_cast<std::size_t>(core.size()));
    // An error waits for the barrier, or this rank could be gone before a peer had connected to it.
    MaybeError own_error = catching([&]() -> MaybeError {
      if (MaybeError error = check_reachability(link_kinds)) return error;
      core.transport->after_reach(core.context);
      if constexpr (has_status) {
        const Membership* const parent =
            options_.split_of ? &options_.split_of->membership : nullptr;
        if (MaybeError error = start_trace(core.membership, parent)) return error;
      }
      if (!planner_.is_leader(core.rank())) return {};
      return route_node(item(node_routes, core.rank()));
    });
    // From here on every rank listens to the control plane, and so hears of any failure.
    const std::uint64_t flags = (own_error ? 0 : is_ready) |
                                (link_kinds.memory_within_nodes ? has_memory_links : 0) |
                                (link_kinds.fast_network ? has_fast_network : 0) |
                                (link_kinds.separate_processes ? has_own_process : 0);
    const auto agreed = shortcut ? shortcut(flags, node_routes)
                                 : core.membership.agreement.agree(flags, &node_routes);
    if (!agreed) return agreed.error();
    core.membership.agreement.announces_waits = false;
    mailbox_handle_->free_slot();
    if (own_error) return own_error;
    // The rank that had the error fails the communicator with it, which ends this barrier.
    if ((*agreed & is_ready) == 0) return core.membership.agreement.agree(0).error();
    link_kinds = {(*agreed & has_memory_links) != 0, (*agreed & has_fast_network) != 0,
                  (*agreed & has_own_process) != 0};
    if (has_status && options_.split_of == nullptr) set_trace_clock(core.membership);

    core.routing = planner_.join(node_routes, core.rank());
    if (!options_.plan.orders.empty()) {
      core.routing.topology.rings = options_.plan.rings();
      core.routing.plan = options_.plan;
    }
    core.host = std::make_unique<HostExecutor>(core.membership, core.routing, link_kinds,
                                               oversubscribed(), core);
    if (const DeviceBackend* const backend = core.factory.device_backend) {
      auto device = backend->start({core.membership, core.context, core, core.routing, link_kinds});
      if (!device) return device.error();
      core.device = std::move(*device);
    }

    // A rank may have finished already, and then die or abort. The others still get the
    // communicator, so that they can shrink it.
    const std::uint64_t module = shortcut ? 0 : core.module_flags();
    const auto done =
        shortcut ? Result<std::uint64_t>{module} : core.membership.agreement.agree(module);
    if (!done && !can_happen_after_init(done.error().code())) return done.error();
    core.membership.agreement.check_cancelled = {};
    core.finish_init(done && *done == module);
    if (core.membership.log.enabled(LogLevel::info)) log_lines(describe(core));
    return {};
  }

  MaybeError route_node(Bytes& node_routes) {
    std::vector<std::string> nics;
    if (planner_.has_several_nodes()) nics = core_->transport->nics(core_->context);
    const Bytes inputs = planner_.inputs(core_->membership, nics);
    if (!config_.topo_dump_file) node_routes = core_->route_cache->find(inputs);
    if (!node_routes.empty()) return {};
    const DeviceBackend* const backend = core_->factory.device_backend;
    std::string idle_rdma_device;
    Result<NodeRoutes> routes = planner_.route_node(
        core_->membership, nics, backend ? backend->read_gpus : nullptr, idle_rdma_device);
    if (!routes) return routes.error();
    if (!idle_rdma_device.empty() && !config_.net)
      routes->warnings.push_back(why_no_rdma(idle_rdma_device));
    for (const std::string& warning : routes->warnings) core_->membership.log.warn_once(warning);
    node_routes = encode_routes(*routes);
    core_->route_cache->add(inputs, node_routes);
    return {};
  }

  [[nodiscard]] std::string why_no_rdma(const std::string& device) const {
    int peer = 0;
    while (core_->context.peer(peer).host == core_->membership.self.host) ++peer;

    return text("the RDMA device {} is active but unused{}", device,
                core_->transport->has_network(NetworkKind::rdma)
                    ? text(" ({})", core_->reach(peer).reason)
                    : "; it takes a stack with Verbs, such as ccl::RdmaStack");
  }

  static bool can_happen_after_init(Errc code) {
    return code == Errc::peer_lost || code == Errc::aborted || code == Errc::mismatch;
  }

  /// A user's transport may throw, and so may any allocation. The other ranks must hear of it.
  static MaybeError catching(const Function<MaybeError()>& step) {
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

  MaybeError check_reachability(LinkKinds& link_kinds) const {
    const Peer& self = core_->membership.self;
    for (int peer = 0; peer < core_->size(); ++peer) {
      if (peer == core_->rank()) continue;
      const Peer& other = core_->context.peer(peer);
      const Reach reach = core_->reach(peer);
      if (!reach.reached) {
        return Error{
            Errc::invalid_argument,
            text("{} cannot join {} and {}: {}", core_->transport->name(),
                 describe_rank(self, core_->rank()), describe_rank(other, peer), reach.reason),
            peer};
      }
      if (other.process == self.process) link_kinds.separate_processes = false;
      if (reach.in_memory) continue;
      link_kinds.fast_network = link_kinds.fast_network && reach.offloaded;
      if (other.host == self.host && std::exchange(link_kinds.memory_within_nodes, false) &&
          !config_.shm_disable.value_or(false)) {
        core_->membership.log.warn_once(
            text("ranks on this host use {}, which is slower than shared memory ({})",
                 reach.transport, reach.reason));
      }
    }
    return {};
  }

  /// Returns whether this machine's ranks outnumber the CPUs that they may use between them.
  [[nodiscard]] bool oversubscribed() const {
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
    while (!lines.empty()) core_->membership.log.info("{}", take_until(lines, '\n'));
  }

  const AnyBootstrap& bootstrap_;
  const InitOptions& options_;
  Config config_;
  CoreSlot core_;
  std::optional<MailboxHandle> mailbox_handle_;
  Bytes offer_;
  bool has_whole_table_ = false;
  RoutePlanner planner_;
};

/// Joins a communicator that is split or shrunk from `parent`. `members` are the parent's ranks in
/// their new order.
inline Result<CoreSlot> join_child(Core& parent, const std::vector<int>& members,
                                   decltype(AnyBootstrap::exchange) exchange, InitOptions options) {
  const AnyBootstrap bootstrap{.rank = index_of(members, parent.rank()),
                               .size = count_of(members),
                               .exchange = std::move(exchange),
                               .sockets = parent.sockets};
  options.token = parent.membership.family->key;
  options.root = parent.membership.root;
  options.parent = &parent.membership.related_comms;
  return Init::run(bootstrap, options,
                   parent.child_config ? *parent.child_config : parent.membership.config,
                   parent.factory);
}

/// Returns the communicator that `Init::run` made, or raises its error.
inline AnyCommunicator adopt(Result<CoreSlot> core, const std::source_location& where) {
  if (!core) raise(located(core.error(), where));
  return {core ? std::make_shared<CoreSlot>(std::move(*core)) : nullptr};
}

}  // namespace ccl::inline v1::detail
