#pragma once

#include <memory>
#include <string>
#include <vector>

#include "../detail/membership/membership.hpp"
#include "../detail/transport/verbs/locked_memory.hpp"
#include "../detail/transport/verbs/verbs_link.hpp"
#include "host_stack.hpp"

namespace ccl::inline v1 {

/// A `Transport` over InfiniBand or RoCE. Link with `-libverbs`. Traffic is not encrypted.
class Verbs {
 public:
  static std::string name() { return "Verbs"; }
  /// Not part of the interface.
  static constexpr detail::NetworkKind network_kind = detail::NetworkKind::rdma;

  [[gnu::cold]] Result<Bytes> open(TransportContext& context) {
    std::string obstacle = context.config().ib_disable.value_or(false)
                               ? "CCL_IB_DISABLE is set"
                               : find_ports(context.config());
    if (!ports_.empty()) obstacle = reserve_locked_memory(context);
    const bool by_ethernet = !ports_.empty() && ports_.front()->is_ethernet();
    own_address_ =
        detail::Encoder{}.string(obstacle).string(by_ethernet ? "RoCE" : "InfiniBand").take();
    if (MaybeError error = ports_.empty() ? MaybeError{} : context.listen(SocketKind::network))
      return *error;
    return own_address_;
  }

  Reach reach(TransportContext& context, int peer, ByteView address) {
    if (!reserve_.warning.empty()) context.membership().log.warn_once(reserve_.warning);
    detail::Decoder own{own_address_};
    detail::Decoder other{address};
    if (std::string obstacle = own.string(); !obstacle.empty()) return Reach::no(obstacle);
    if (std::string obstacle = other.string(); !obstacle.empty()) {
      return Reach::no(detail::text("on rank {}, {}", peer, obstacle));
    }
    const std::string fabric = own.string();
    if (other.string() != fabric) return Reach::no("one rank has InfiniBand and the other RoCE");
    ++reached_;
    std::string reason = fabric + " from";
    for (const auto& port : ports_)
      reason += detail::text(" {} GID {}", port->label(), port->gid_index);
    return {.reached = true,
            .transport = name(),
            .reason = reason,
            .offloaded = true,
            .takes_device_memory = true};
  }

  /// Not part of the interface. It frees the locked memory of peers that other transports reach.
  void after_reach(TransportContext& context) { reserve_.keep(registrations(context, reached_)); }

  [[nodiscard]] std::vector<std::string> nics(TransportContext& /*context*/) const {
    std::vector<std::string> names;
    for (const auto& port : ports_) names.push_back(port->device);
    return names;
  }

  Result<std::shared_ptr<void>> register_memory(TransportContext& /*context*/,
                                                const Memory& memory) {
    if (ports_.empty()) return std::shared_ptr<void>{};
    return registry_.add(ports_named(memory.nics), memory);
  }

  Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                        ByteView /*address*/) {
    detail::VerbsPorts ports = ports_named(spec.nics);
    const std::size_t planned = ports.size();
    for (const auto& port : ports_) {
      if (detail::index_of(ports, port) < 0) ports.push_back(port);
    }
    reserve_.release(detail::min(planned, detail::max_rails));
    return detail::VerbsLink::connect(context, spec, ports, planned, registry_);
  }

 private:
  static constexpr std::size_t largest_payload = 256 << 10;

  /// Fills `ports_`, or returns why there is none. A port counts as usable if it accepts some
  /// memory and a queue pair.
  std::string find_ports(const Config& config) {
    constexpr std::size_t bytes = 4096;
    detail::PortScan scan{config, detail::queue_pair_depth, 2 * largest_payload};
    if (scan.ports.empty()) return scan.skip_reasons;
    const Result<detail::Mapping> trial = detail::Mapping::anonymous(bytes);
    if (!trial) return trial.error().what();
    for (const auto& port : scan.ports) {
      const auto region =
          port->register_memory({.bytes = {trial->data(), bytes}, .is_landing = true});
      const auto completions = detail::CompletionQueue::create(*port, 1);
      MaybeError error;
      if (!region || !completions) {
        error = region ? completions.error() : region.error();
      } else if (const auto pair = detail::QueuePair::create(*port, *completions); !pair) {
        error = pair.error();
      }
      error ? scan.skip(port->label(), error->what()) : ports_.push_back(port);
    }
    return ports_.empty() ? scan.skip_reasons : "";
  }

  static bool has_proxy(const TransportContext& context) {
    return !context.self().pci_bus_id.empty();
  }

  /// Returns how often links to that many peers may register their slots.
  [[nodiscard]] std::size_t registrations(const TransportContext& context,
                                          std::size_t peers) const {
    if (peers == 0) return 0;
    const std::size_t rails = detail::min(ports_.size(), detail::max_rails);
    // Each peer may get a link for each direction of transfers, and one for direct schedules. Each
    // rail has two trees, in which a rank has at most five neighbours, the ring's included.
    const std::size_t links = 3 * peers + (2 * rails - 1) * detail::min<std::size_t>(peers, 5);
    // A proxy has links to each peer for direct calls and for transfers, and to its neighbours on
    // each port for rings and for trees. One more stands for the queues' own memory.
    const std::size_t proxied = peers * detail::max<std::size_t>(ports_.size(), 2) +
                                2 * detail::min<std::size_t>(peers, 5) * ports_.size();
    return rails * links + (has_proxy(context) ? proxied : 0) + 1;
  }

  /// Returns why the links would not fit in `ulimit -l`, and then gives up the ports. The ranks
  /// have not met yet, so every peer counts.
  std::string reserve_locked_memory(const TransportContext& context) {
    const std::optional<int> chunk = context.config().host_chunk_size;
    const std::size_t payload =
        chunk && !has_proxy(context) ? static_cast<std::size_t>(*chunk) : largest_payload;
    const MaybeError error =
        reserve_.fill(ports_.front(), detail::VerbsLink::memory_needed(payload),
                      registrations(context, static_cast<std::size_t>(context.size() - 1)));
    if (!error) return {};
    ports_.clear();
    reserve_.warning = detail::text("RDMA is not used, since {}", error->what());
    return error->what();
  }

  /// Returns the ports in the order of their names, or all ports if none has one of these names.
  [[nodiscard]] detail::VerbsPorts ports_named(const std::vector<std::string>& names) const {
    detail::VerbsPorts named;
    for (const std::string& name : names) {
      for (const auto& port : ports_) {
        if (port->device == name && detail::index_of(named, port) < 0) named.push_back(port);
      }
    }
    return named.empty() ? ports_ : named;
  }

  detail::VerbsPorts ports_;
  detail::MemoryRegistry registry_;
  detail::LockedMemoryReserve reserve_;
  /// Counts the calls of `reach` that succeeded.
  std::size_t reached_ = 0;
  Bytes own_address_;
};

/// Like `HostStack`, but with RDMA between hosts where both ranks have it.
using RdmaStack = Stack<InProcess, Shm, Verbs, Tcp>;

}  // namespace ccl::inline v1
