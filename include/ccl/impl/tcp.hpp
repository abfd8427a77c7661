#pragma once

#include "../detail/membership/membership.hpp"
#include "../detail/transport/tcp/tcp_link.hpp"
#include "../transport/tcp.hpp"

namespace ccl::inline v1 {

CCL_IMPL Result<Bytes> Tcp::open(TransportContext& context) {
  if (MaybeError error = context.listen(SocketKind::network)) return *error;
  return Bytes{};
}

CCL_IMPL Reach Tcp::reach(TransportContext& /*context*/, int /*peer*/, ByteView /*address*/) {
  return {.reached = true, .transport = name(), .reason = "by the network"};
}

CCL_IMPL std::vector<std::string> Tcp::nics(TransportContext& context) {
  const detail::Routes& routes = context.membership().peer_info(context.rank()).endpoints.network;
  const Result<std::vector<detail::Interface>> interfaces = detail::list_interfaces();
  if (routes.empty() || !interfaces) return {};
  for (const detail::Interface& candidate : *interfaces) {
    if (candidate.address == routes.front().with_port(0)) return {candidate.name};
  }
  return {};
}

CCL_IMPL Result<std::unique_ptr<Link>> Tcp::connect(TransportContext& context, const LinkSpec& spec,
                                                    ByteView /*address*/) {
  return detail::TcpLink::connect(context, spec);
}

}  // namespace ccl::inline v1
