#pragma once

#include <string>
#include <vector>

#include "routing.hpp"

namespace ccl::inline v1::detail {

/// Why a ring goes from one site to another by the path that it does.
[[gnu::cold]] inline std::string explain_hop(const NodeRoutes& node, int from, int to) {
  const std::vector<Hop>& hops = item(node.sites, from).hops;
  const Hop& hop = item(hops, to);
  if (from == to) return text("LOC (both are at {})", item(node.sites, from).label);
  PathType best = hop.type;
  for (int other = 0; other < count_of(node.sites); ++other) {
    if (other != from) best = min(best, item(hops, other).type);
  }
  return text(
      "{}, {} ({}{}", name_of(hop.type), bandwidth_text(hop.bandwidth), meaning_of(hop.type),
      best == hop.type
          ? "; no better kind of link leaves here)"
          : text("; the ring must visit every rank, and {} does not lead there)", name_of(best)));
}

[[gnu::cold]] inline std::string explain_port(const NodeRoutes& node, int site, int port) {
  const Hop& hop = node.to_port(site, port);
  const bool is_nearest = index_of(item(node.sites, site).nearest, port) >= 0;
  return text("NIC {}: {}, {} ({}{}", item(node.ports, port), name_of(hop.type),
              bandwidth_text(hop.bandwidth), meaning_of(hop.type),
              is_nearest ? "; none is nearer and faster)" : "; the nearer ones are full)");
}

/// The first and last few of a long list.
[[gnu::cold]] inline std::string abridge(const std::vector<int>& ranks) {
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

/// One line for each link that the rings use from `rank`, or into it from the network.
[[gnu::cold]] inline std::string explain_links(const Routing& routing, int rank) {
  const NodeRoutes& node = routing.own_node;
  const int site = routing.site_of(rank);
  std::vector<std::string> links;
  std::vector<std::vector<int>> users;
  const auto note = [&](const std::string& link, int ring) {
    if (index_of(links, link) < 0) links.push_back(link);
    users.resize(links.size());
    item(users, index_of(links, link)).push_back(ring);
  };
  for (int ring = 0; ring < routing.plan.rings() && routing.topology.size > 1; ++ring) {
    const Position place = routing.plan.place(rank, ring);
    const auto by_network = [&](bool sends) {
      const int port = routing.port_of(rank, ring, sends);
      return port < 0 ? "NET (another node)" : explain_port(node, site, port);
    };
    if (index_of(routing.neighbours, place.previous) < 0) {
      note(text("{} <- {}: {}", rank, place.previous, by_network(false)), ring);
    }
    const bool is_local = index_of(routing.neighbours, place.next) >= 0;
    note(text("{} -> {}: {}", rank, place.next,
              is_local ? explain_hop(node, site, routing.site_of(place.next)) : by_network(true)),
         ring);
  }
  std::string out;
  for (int index = 0; index < count_of(links); ++index) {
    out +=
        text("link {}{}{}\n", item(links, index),
             count_of(item(users, index)) > 1 ? ", rings" : ", ring", abridge(item(users, index)));
  }
  return out;
}

/// The rings, and the trees and links as `rank` sees them.
[[gnu::cold]] inline std::string explain(const Routing& routing, int rank) {
  const Plan& plan = routing.plan;
  std::string out;
  for (int ring = 0; ring < plan.rings(); ++ring)
    out += text("ring {}:{}\n", ring, abridge(item(plan.orders, ring)));
  for (int tree = 0; tree < plan.trees(); ++tree) {
    const Position place = plan.place(rank, tree);
    out += text("tree {}: parent {}, children", tree,
                place.parent < 0 ? "none" : text("{}", place.parent));
    for (int index = 0; index < place.children.count(); ++index)
      out += text(" {}", place.children[index]);
    out += place.children.count() == 0 ? " none\n" : "\n";
  }
  out += explain_links(routing, rank);
  for (const std::string& warning : routing.own_node.warnings)
    out += text("warning: {}\n", warning);
  return out;
}

}  // namespace ccl::inline v1::detail
