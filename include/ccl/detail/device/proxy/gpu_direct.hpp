#pragma once

#include <string>
#include <vector>

#include "../../topo/routing.hpp"

namespace ccl::inline v1::detail {

/// Whether the NICs that serve a rank's proxy are near enough to read and write its GPU's memory.
/// Through a CPU that is slower than staging, where it works at all.
struct GpuDirectRoute {
  std::vector<std::string> nics{};
  /// Empty if they are.
  std::string obstacle{};

  [[gnu::cold]] static GpuDirectRoute of(const Routing& routing, int rank) {
    GpuDirectRoute route;
    for (int link_id = 0; link_id < routing.plan.rings(); ++link_id) {
      const int port = routing.port_of(rank, link_id, true);
      if (port < 0) return {.obstacle = "the topology does not say where the NIC is"};
      const std::string& name = item(routing.own_node.ports, port);
      const PathType path = routing.own_node.to_port(routing.site_of(rank), port).type;
      if (path > PathType::p2c)
        return {.obstacle =
                    text("the path to {} is {} ({})", name, name_of(path), meaning_of(path))};
      if (index_of(route.nics, name) < 0) route.nics.push_back(name);
    }
    return route;
  }
};

}  // namespace ccl::inline v1::detail
