#pragma once

#include "../topo/explain.hpp"
#include "core.hpp"

namespace ccl::inline v1::detail {

/// The text of `Communicator::describe`, which is also logged at the level INFO.
inline std::string describe(Core& core) {
  std::string out = text("{} of {} over {}\n", describe_rank(core.membership.self, core.rank()),
                         core.size(), core.transport->name());
  for (int peer = 0; peer < core.size(); ++peer) {
    if (peer == core.rank()) continue;
    const PeerInfo& peer_info = core.membership.peer_info(peer);
    const Reach reach = core.reach(peer);
    out += text("to {}: {} ({})\n", describe_rank(peer_info.peer, peer), reach.transport,
                reach.reason);
  }
  out += explain(core.routing, core.rank());
  out += text("host all_reduce: {}\n", core.host->engine().model().describe());
  return core.device ? out + core.device->describe() : out;
}

}  // namespace ccl::inline v1::detail
