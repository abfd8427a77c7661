#pragma once

#include "routing.hpp"

// These functions describe a plan to the user, for the log, `describe()` and ccl-info.

namespace ccl::inline v1::detail {

/// Returns text such as "NVL, 40 GB/s (NVLink", which the caller completes with a reason.
[[gnu::cold]] inline std::string hop_text(const Path& hop) {
  return text("{}, {} ({}{}", name_of(hop.type), bandwidth_text(hop.bandwidth),
              meaning_of(hop.type), hop.staged ? ", in host memory" : "");
}

/// Explains the path by which a ring goes from one site to another.
[[gnu::cold]] inline std::string explain_hop(const NodeRoutes& node, int from, int to) {
  const std::vector<Path>& hops = item(node.sites, from).hops;
  const Path& hop = item(hops, to);
  if (from == to) return text("LOC (both are at {})", item(node.sites, from).label);
  PathType best = hop.type;
  for (int other = 0; other < count_of(node.sites); ++other) {
    if (other != from) best = min(best, item(hops, other).type);
  }
  if (best == hop.type) return text("{}; no better kind of link leaves here)", hop_text(hop));
  return text("{}; the ring must visit every rank, and {} does not lead there)", hop_text(hop),
              name_of(best));
}

/// Explains the NIC by which a rank talks to its neighbour in a ring.
[[gnu::cold]] inline std::string explain_port(const Routing& routing, int rank, int peer,
                                              int ring) {
  const NodeRoutes& node = routing.own_node();
  const int site = routing.site_of(rank);
  const int port = routing.port_to(rank, peer, ring);
  if (port < 0) return "NET (another node)";
  const bool is_nearest = index_of(item(node.sites, site).nearest, port) >= 0;
  const char* const farther =
      node.keeps_rails ? "the nearer ones are full or on another rail" : "the nearer ones are full";
  return text("NIC {}: {}; {})", item(node.ports, port), hop_text(node.to_port(site, port)),
              is_nearest ? "none is nearer and faster" : farther);
}

/// Formats a list of ranks. Of a long list, it shows only the start and the end.
[[gnu::cold]] inline std::string rank_list_text(const std::vector<int>& ranks) {
  constexpr int shown = 48;
  std::string out;
  for (int index = 0; index < count_of(ranks); ++index) {
    if (index == shown && count_of(ranks) > 2 * shown) {
      out += " ...";
      index = count_of(ranks) - shown / 4;
    }
    out += text(" {}", item(ranks, index));
  }
  return out;
}

/// Returns a line for each link by which a ring leaves `rank`, or enters it from the network.
[[gnu::cold]] inline std::string explain_links(const Routing& routing, int rank) {
  std::vector<std::string> links;
  std::vector<std::string> rings;
  const auto add = [&](const std::string& link, int ring) {
    if (index_of(links, link) < 0) links.push_back(link), rings.push_back({});
    item(rings, index_of(links, link)) += text(" {}", ring);
  };
  for (int ring = 0; ring < routing.plan.rings() && routing.topology.size > 1; ++ring) {
    const Position position = routing.plan.position(rank, ring);
    if (index_of(routing.local_ranks, position.previous) < 0) {
      add(text("{} <- {}: {}", rank, position.previous,
               explain_port(routing, rank, position.previous, ring)),
          ring);
    }
    const std::string path = index_of(routing.local_ranks, position.next) < 0
                                 ? explain_port(routing, rank, position.next, ring)
                                 : explain_hop(routing.own_node(), routing.site_of(rank),
                                               routing.site_of(position.next));
    add(text("{} -> {}: {}", rank, position.next, path), ring);
  }
  std::string out;
  for (std::size_t i = 0; i < links.size(); ++i)
    out += text("link {}, ring{}{}\n", links[i], rings[i].rfind(' ') > 0 ? "s" : "", rings[i]);
  return out;
}

/// Describes all rings, and the trees and links of `rank`.
[[gnu::cold]] inline std::string explain(const Routing& routing, int rank) {
  const Plan& plan = routing.plan;
  std::string out;
  for (int ring = 0; ring < plan.rings(); ++ring)
    out += text("ring {}:{}\n", ring, rank_list_text(item(plan.orders, ring)));
  for (int tree = 0; tree < plan.trees(); ++tree) {
    const Position position = plan.position(rank, tree);
    out += text("tree {}: parent {}, children", tree,
                position.parent < 0 ? "none" : text("{}", position.parent));
    for (int index = 0; index < position.children.count(); ++index)
      out += text(" {}", position.children[index]);
    out += position.children.count() == 0 ? " none\n" : "\n";
  }
  out += explain_links(routing, rank);
  for (const std::string& warning : routing.own_node().warnings)
    out += text("warning: {}\n", warning);
  return out;
}

}  // namespace ccl::inline v1::detail
