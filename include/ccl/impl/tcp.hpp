#pragma once

#include "../detail/transport/tcp/tcp_link.hpp"
#include "../transport/tcp.hpp"

namespace ccl::inline v1 {

CCL_IMPL Result<Bytes> Tcp::open(TransportContext& context) {
  if (MaybeError error = context.listen(SocketKind::network)) return *error;
  return Bytes{};
}

CCL_IMPL Reach Tcp::reach(TransportContext& context, int peer, ByteView /*address*/) {
  const std::string names = context.membership().connector().interfaces_to(peer);
  return {.reached = true,
          .transport = name(),
          .reason = detail::text("by the network{}{}", names.empty() ? "" : ", over ", names)};
}

CCL_IMPL std::vector<std::string> Tcp::nics(TransportContext& context) {
  detail::PeerRoutes& routes = context.membership().connector().routes();
  if (routes.info(context.rank()).endpoints.network.front().is_loopback()) return {"lo"};
  std::vector<std::string> names;
  for (const detail::Interface& candidate : routes.interfaces()) {
    if (is_virtual(candidate) || detail::index_of(names, candidate.device()) >= 0) continue;
    if (!names.empty()) return {};
    names.emplace_back(candidate.device());
  }
  return names;
}

CCL_IMPL Result<std::unique_ptr<Link>> Tcp::connect(TransportContext& context, const LinkSpec& spec,
                                                    ByteView /*address*/) {
  return detail::TcpLink::connect(context, spec);
}

}  // namespace ccl::inline v1
