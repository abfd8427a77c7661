#pragma once

#include <memory>
#include <string>
#include <vector>

#include "../detail/transport/verbs/verbs_link.hpp"
#include "host_stack.hpp"

namespace ccl::inline v1 {

/// A `Transport` over InfiniBand or RoCE. Link with `-libverbs`. Traffic is not encrypted.
class Verbs {
 public:
  static std::string name() { return "Verbs"; }

  [[gnu::cold]] Result<Bytes> open(TransportContext& context) {
    const std::string obstacle = context.config().ib_disable.value_or(false)
                                     ? "CCL_IB_DISABLE is set"
                                     : find_ports(context.config());
    const bool by_ethernet = !ports_.empty() && ports_.front()->is_ethernet();
    own_address_ =
        detail::Encoder{}.string(obstacle).string(by_ethernet ? "RoCE" : "InfiniBand").take();
    if (MaybeError error = ports_.empty() ? MaybeError{} : context.listen(SocketKind::network))
      return *error;
    return own_address_;
  }

  Reach reach(TransportContext& /*context*/, int peer, ByteView address) const {
    detail::Decoder own{own_address_};
    detail::Decoder other{address};
    if (std::string obstacle = own.string(); !obstacle.empty()) return Reach::no(obstacle);
    if (std::string obstacle = other.string(); !obstacle.empty()) {
      return Reach::no(detail::text("on rank {}, {}", peer, obstacle));
    }
    const std::string fabric = own.string();
    if (other.string() != fabric) return Reach::no("one rank has InfiniBand and the other RoCE");
    std::string reason = fabric + " from";
    for (const auto& port : ports_)
      reason += detail::text(" {} GID {}", port->label(), port->gid_index);
    return {.reached = true,
            .transport = name(),
            .reason = reason,
            .offloaded = true,
            .takes_device_memory = true};
  }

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
    return detail::VerbsLink::connect(context, spec, ports_named(spec.nics), registry_);
  }

 private:
  /// Fills `ports_`, or returns why there is none. A port counts as usable if it accepts the memory
  /// and the queue pair of one link.
  std::string find_ports(const Config& config) {
    constexpr std::size_t largest_payload = 256 << 10;
    const std::size_t bytes = detail::VerbsLink::memory_needed(largest_payload);
    detail::PortScan scan{config, detail::QueuePair::depth, 2 * largest_payload};
    if (scan.ports.empty()) return scan.skip_reasons;
    const Result<detail::Mapping> trial = detail::Mapping::anonymous(bytes);
    if (!trial) return trial.error().what();
    for (const auto& port : scan.ports) {
      const auto region =
          port->register_memory({.bytes = {trial->data(), bytes}, .is_landing = true});
      const auto pair = detail::QueuePair::create(port);
      if (region && pair) {
        ports_.push_back(port);
      } else {
        scan.skip(port->label(), (region ? pair.error() : region.error()).what());
      }
    }
    return ports_.empty() ? scan.skip_reasons : "";
  }

  /// Returns all ports if none has one of these names.
  [[nodiscard]] detail::VerbsPorts ports_named(const std::vector<std::string>& names) const {
    detail::VerbsPorts named;
    for (const auto& port : ports_) {
      if (detail::index_of(names, port->device) >= 0) named.push_back(port);
    }
    return named.empty() ? ports_ : named;
  }

  detail::VerbsPorts ports_;
  detail::MemoryRegistry registry_;
  Bytes own_address_;
};

using RdmaStack = Stack<InProcess, Shm, Verbs, Tcp>;

}  // namespace ccl::inline v1
