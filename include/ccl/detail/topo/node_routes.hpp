#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "../util/codec.hpp"
#include "ring_search.hpp"

namespace ccl::inline v1::detail {

/// A path, less its wires.
struct Hop {
  PathType type = PathType::loc;
  Bandwidth bandwidth = unlimited_bandwidth;
};

/// Where one or more ranks are: a GPU, or a NUMA node.
struct Site {
  std::string label{};
  /// To each site, and then to each port.
  std::vector<Hop> hops{};
  /// The ports with the best path, the one that fewest other sites prefer first.
  std::vector<int> nearest{};
};

/// What one node contributes to a plan. Its first rank works it out and tells all others.
struct NodeRoutes {
  /// For each of the node's ranks, in their order.
  std::vector<int> site_of{};
  std::vector<Site> sites{};
  std::vector<std::string> ports{};
  RingSet rings{};
  /// What the rings would have if they closed within the node.
  Bandwidth local_bandwidth = unlimited_bandwidth;
  /// What a rank can send while all send to all.
  Bandwidth direct_bandwidth = unlimited_bandwidth;
  /// All pairs of sites are joined by NVLink, all by one PCIe switch, or all by memory.
  bool all_direct = true;
  bool on_gpus = false;
  std::vector<std::string> warnings{};

  [[nodiscard]] const Hop& to_port(int site, int port) const {
    return item(item(sites, site).hops, count_of(sites) + port);
  }
};

/// Visits every field, to write or to read it.
template <class Wire>
void transcribe(Wire& wire, NodeRoutes& routes) {
  const auto each = [&wire](auto& list, const auto& visit) {
    list.resize(wire.length(list.size()));
    for (auto& entry : list) visit(entry);
  };
  const auto field = [&wire](auto& value) { wire.field(value); };
  each(routes.site_of, field);
  each(routes.sites, [&](Site& site) {
    field(site.label);
    each(site.hops, [&](Hop& hop) { field(hop.type), field(hop.bandwidth); });
    each(site.nearest, field);
  });
  each(routes.ports, field);
  each(routes.rings.rings, [&](NodeRing& ring) {
    each(ring.sites, field);
    field(ring.entry), field(ring.exit);
  });
  field(routes.rings.bandwidth), field(routes.local_bandwidth), field(routes.direct_bandwidth);
  field(routes.all_direct), field(routes.on_gpus);
  each(routes.warnings, field);
}

struct RoutesWriter {
  Encoder out;

  std::size_t length(std::size_t size) { return out.value(static_cast<std::uint32_t>(size)), size; }
  void field(const std::string& words) { out.string(words); }
  void field(const auto& number) { out.value(static_cast<std::int32_t>(number)); }
};

struct RoutesReader {
  Decoder in;

  std::size_t length(std::size_t /*size*/) { return in.value<std::uint32_t>(); }
  void field(std::string& words) { words = in.string(); }
  template <class Number>
  void field(Number& number) {
    number = static_cast<Number>(in.value<std::int32_t>());
  }
};

[[gnu::cold]] inline Bytes encode_routes(NodeRoutes routes) {
  RoutesWriter writer;
  transcribe(writer, routes);
  return writer.out.take();
}

/// For what a rank of this job encoded.
[[gnu::cold]] inline NodeRoutes decode_routes(ByteView bytes) {
  NodeRoutes routes;
  RoutesReader reader{Decoder{bytes}};
  transcribe(reader, routes);
  return routes;
}

}  // namespace ccl::inline v1::detail
