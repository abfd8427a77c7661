#pragma once

#include <string>

#include "../topo/explain.hpp"
#include "core.hpp"

namespace ccl::inline v1::detail {

inline std::string describe(Core& core) {
  std::string out = text(describe_rank(core.membership.self, core.rank()), " of ", core.size(),
                         " over ", core.transport->name(), "\n");
  for (int peer = 0; peer < core.size(); ++peer) {
    if (peer == core.rank()) continue;
    const Card& card = core.membership.card(peer);
    const Reach reach = core.reach(peer);
    out += text("to ", describe_rank(card.peer, peer), ": ", reach.transport, " (", reach.reason,
                ")\n");
  }
  out += explain(core.routing, core.rank());
  out += text("host all_reduce: ", core.host->engine().model().describe(), "\n");
  return core.device ? out + core.device->describe() : out;
}

}  // namespace ccl::inline v1::detail
