#pragma once

#include <memory>
#include <string>
#include <vector>

#include "../detail/transport/tcp/tcp_link.hpp"
#include "../transport_context.hpp"

namespace ccl::inline v1 {

/// Joins any two ranks over IPv4 or IPv6. Traffic is not encrypted.
class Tcp {
 public:
  static std::string name() { return "Tcp"; }

  static Result<Bytes> open(TransportContext& context) {
    if (MaybeError error = context.listen(SocketKind::network)) return *error;
    return Bytes{};
  }

  static Reach reach(TransportContext& /*context*/, int /*peer*/, ByteView /*address*/) {
    return {.reached = true, .transport = name(), .reason = "by the network"};
  }

  /// The interface that peers try first. The kernel's routing table decides from there.
  [[gnu::cold]] static std::vector<std::string> nics(TransportContext& context) {
    const detail::Routes& routes = detail::ContextAccess::own_peer_info(context).endpoints.network;
    const Result<std::vector<detail::Interface>> interfaces = detail::list_interfaces();
    if (routes.empty() || !interfaces) return {};
    for (const detail::Interface& candidate : *interfaces) {
      if (candidate.address == routes.front().with_port(0)) return {candidate.name};
    }
    return {};
  }

  static Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                               ByteView /*address*/) {
    return detail::TcpLink::connect(context, spec);
  }
};

}  // namespace ccl::inline v1
