#pragma once

#include <string>
#include <vector>

#include "../util/codec.hpp"
#include "ring_search.hpp"

namespace ccl::inline v1::detail {

/// The type and bandwidth of a path, without its links.
struct Hop {
  PathType type = PathType::loc;
  Bandwidth bandwidth = unlimited_bandwidth;
};

/// A GPU or a NUMA node on which at least one rank runs.
struct Site {
  std::string label{};
  std::vector<Hop> hops{};  ///< The path to each site, and then to each port.
  /// The ports with the best path. The first is the one that the fewest other sites prefer.
  std::vector<int> nearest{};
};

/// One node's part of a plan. The node's first rank computes it and sends it to all other ranks.
struct NodeRoutes {
  std::vector<int> site_of{};  ///< The site of each local rank.
  std::vector<Site> sites{};
  std::vector<std::string> ports{};
  RingSet rings{};
  /// The bandwidth that the rings would have if they closed within the node.
  Bandwidth local_bandwidth = unlimited_bandwidth;
  /// The bandwidth at which a rank can send while all send to all.
  Bandwidth direct_bandwidth = unlimited_bandwidth;
  /// True if all pairs of sites are joined in the same way: by NVLink, one PCIe switch or memory.
  bool all_direct = true;
  bool on_gpus = false;
  std::vector<std::string> warnings{};

  [[nodiscard]] const Hop& to_port(int site, int port) const {
    return item(item(sites, site).hops, count_of(sites) + port);
  }
};

/// Writes or reads NodeRoutes. One list of the fields serves both directions, so they always agree.
class RoutesCodec {
 public:
  explicit RoutesCodec(Encoder& out) : out_{&out} {}
  explicit RoutesCodec(Decoder& in) : in_{&in} {}

  void field(NodeRoutes& routes) {
    fields(routes.site_of, routes.sites, routes.ports, routes.rings.rings, routes.rings.bandwidth,
           routes.local_bandwidth, routes.direct_bandwidth, routes.all_direct, routes.on_gpus,
           routes.warnings);
  }

 private:
  void fields(auto&... values) { (field(values), ...); }
  void field(Site& site) { fields(site.label, site.hops, site.nearest); }
  void field(Hop& hop) { fields(hop.type, hop.bandwidth); }
  void field(NodeRing& ring) { fields(ring.sites, ring.entry, ring.exit); }
  void field(std::string& value) { out_ ? void(out_->string(value)) : void(value = in_->string()); }
  void field(int& value) { out_ ? void(out_->value(value)) : void(value = in_->value<int>()); }

  template <class Number>
  void field(Number& number) {
    auto value = static_cast<int>(number);
    field(value);
    number = static_cast<Number>(value);
  }

  template <class T>
  void field(std::vector<T>& list) {
    std::size_t size = list.size();
    field(size);
    if (in_ != nullptr) list = std::vector<T>(size);
    for (T& entry : list) field(entry);
  }

  Encoder* out_ = nullptr;
  Decoder* in_ = nullptr;
};

[[gnu::cold]] inline Bytes encode_routes(NodeRoutes routes) {
  Encoder out;
  RoutesCodec{out}.field(routes);
  return out.take();
}

/// The bytes are not validated, so they must come from a rank of this job.
[[gnu::cold]] inline NodeRoutes decode_routes(ByteView bytes) {
  NodeRoutes routes;
  Decoder in{bytes};
  RoutesCodec{in}.field(routes);
  return routes;
}

}  // namespace ccl::inline v1::detail
