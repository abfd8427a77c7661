#pragma once

#include "../../topo/routing.hpp"

namespace ccl::inline v1::detail {

/// Says in which GPU's memory the NIC of a proxy's link may access the payloads. That is the rank's
/// own GPU if it is near the NIC. Otherwise it may be one that the rank reaches by NVLink (PXN).
struct GpuDirectRoute {
  /// A rank that has that GPU, or -1 if the payloads must be staged.
  int holder = -1;
  std::string nic{};
  /// Says why they must, or is empty.
  std::string unusable_reason{};

  [[gnu::cold]] static GpuDirectRoute of(const Routing& routing, const Config& config, int rank,
                                         int peer, int link_id) {
    const int port = routing.port_to(rank, peer, link_id);
    if (port < 0) return {.unusable_reason = "the topology does not say where the NIC is"};
    const NodeRoutes& node = routing.node_of(rank);
    const std::string& nic = item(node.ports, port);
    const int via = node.to_port(routing.site_of(rank), port).via;
    const int holder = via < 0 ? rank : item(routing.local_ranks, index_of(node.site_of, via));
    const PathType path = node.to_port(routing.site_of(holder), port).type;
    if (path <= gdr_level_of(config)) return {holder, nic};
    return {.unusable_reason =
                text("the path to {} is {} ({}){}", nic, name_of(path), meaning_of(path),
                     config.net_gdr_level ? ", which is beyond CCL_NET_GDR_LEVEL" : "")};
  }
};

}  // namespace ccl::inline v1::detail
