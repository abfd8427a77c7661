#pragma once

#include "../../topo/routing.hpp"

namespace ccl::inline v1::detail {

/// Says whether the NICs that serve a rank's proxy are near enough to access its GPU's memory. A
/// path through a CPU is slower than staging, if it works at all.
struct GpuDirectRoute {
  std::vector<std::string> nics{};
  /// Says why they are not, or is empty.
  std::string unusable_reason{};

  [[gnu::cold]] static GpuDirectRoute of(const Routing& routing, int rank) {
    GpuDirectRoute route;
    for (int link_id = 0; link_id < routing.plan.rings(); ++link_id) {
      const int port = routing.port_of(rank, link_id, true);
      if (port < 0) return {.unusable_reason = "the topology does not say where the NIC is"};
      const std::string& name = item(routing.own_node.ports, port);
      const PathType path = routing.own_node.to_port(routing.site_of(rank), port).type;
      if (path > PathType::p2c)
        return {.unusable_reason =
                    text("the path to {} is {} ({})", name, name_of(path), meaning_of(path))};
      if (index_of(route.nics, name) < 0) route.nics.push_back(name);
    }
    return route;
  }
};

}  // namespace ccl::inline v1::detail
