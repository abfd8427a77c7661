#pragma once

#include <utility>
#include <vector>

#include "node_routes.hpp"
#include "slow_links.hpp"

namespace ccl::inline v1::detail {

/// Works out the routes of one node.
class NodeRouter {
 public:
  /// `places` has a GPU for each rank, or a NUMA node for each. `ports` are those that may be used.
  /// A node that is `alone` uses none.
  [[gnu::cold]] static NodeRoutes run(const Machine& machine, const std::vector<int>& places,
                                      const std::vector<int>& ports, bool alone) {
    NodeRoutes routes{.on_gpus = machine[places.front()].kind == DeviceKind::gpu};
    std::vector<int> seats;
    for (const int device : routes.on_gpus ? machine.gpus : machine.cpus) {
      if (index_of(places, device) >= 0) seats.push_back(device);
    }
    for (const int place : places) routes.seat_of.push_back(index_of(seats, place));
    const std::vector<int> used = alone ? std::vector<int>{} : ports;
    for (const int port : used) routes.ports.push_back(machine[port].name);
    const PathTable paths{machine, seats, used};
    for (const int seat : seats) routes.seats.push_back({machine.label(seat)});
    NodeRouter router{machine, paths, routes};
    router.note_paths();
    if (routes.on_gpus) {
      routes.rings = RingSearch::run(machine, paths);
      routes.local_bandwidth = used.empty()
                                   ? routes.rings.bandwidth
                                   : RingSearch::run(machine, {machine, seats, {}}).bandwidth;
      router.rate_direct_exchange();
    } else {
      router.order_numa_nodes(used);
    }
    if (!alone && used.empty()) {
      routes.rings.bandwidth = smaller(routes.rings.bandwidth, assumed_port_bandwidth);
    }
    routes.warnings = SlowLinks::find(machine, paths, seats, used);
    return routes;
  }

 private:
  NodeRouter(const Machine& machine, const PathTable& paths, NodeRoutes& routes)
      : machine_{machine}, paths_{paths}, routes_{routes} {}

  void note_paths() {
    const int seats = paths_.seats();
    std::vector<int> takers(routes_.ports.size());
    for (int from = 0; from < seats; ++from) {
      Seat& seat = item(routes_.seats, from);
      for (int to = 0; to < seats + paths_.ports(); ++to) {
        seat.hops.push_back({paths_(from, to).type, paths_(from, to).bandwidth});
      }
      for (int port = 0; port < paths_.ports(); ++port) {
        const auto beats = [&](int one, int other) {
          return is_better(routes_.to_port(from, one), routes_.to_port(from, other));
        };
        if (!seat.nearest.empty() && beats(seat.nearest.front(), port)) continue;
        if (!seat.nearest.empty() && beats(port, seat.nearest.front())) seat.nearest.clear();
        const bool is_freer =
            !seat.nearest.empty() && item(takers, port) < item(takers, seat.nearest.front());
        seat.nearest.insert(is_freer ? seat.nearest.begin() : seat.nearest.end(), port);
      }
      if (!seat.nearest.empty()) ++item(takers, seat.nearest.front());
    }
  }

  /// The nearer, unless the other is over twice as fast.
  static bool is_better(const Hop& one, const Hop& other) {
    if (one.type == other.type) return one.bandwidth > other.bandwidth;
    return one.type < other.type ? 2 * one.bandwidth >= other.bandwidth
                                 : one.bandwidth > 2 * other.bandwidth;
  }

  void rate_direct_exchange() {
    const int seats = paths_.seats();
    std::vector<Bandwidth> load(machine_.wires.size());
    for (int pair = 0; pair < seats * seats; ++pair) {
      const Path& path = paths_(pair / seats, pair % seats);
      // Where only some pairs have NVLink, the others' PCIe would hold everyone up.
      routes_.all_direct = routes_.all_direct && path.type <= PathType::pix &&
                           (path.wires.empty() || path.type == paths_(0, 1).type);
      for (const int wire : path.wires) {
        const Bandwidth share =
            item(machine_.wires, wire).bandwidth * static_cast<Bandwidth>(seats - 1);
        routes_.direct_bandwidth = smaller(routes_.direct_bandwidth, share / ++item(load, wire));
      }
    }
    routes_.direct_bandwidth = larger<Bandwidth>(routes_.direct_bandwidth, 1);
  }

  /// Memory has no links to book: one ring that enters each NUMA node once is as good as any.
  void order_numa_nodes(const std::vector<int>& ports) {
    NodeRing ring;
    for (int seat = 0; seat < paths_.seats(); ++seat) ring.seats.push_back(seat);
    Bandwidth total = 0;
    for (const int port : ports) total += machine_[port].speed;
    routes_.rings = {{ring},
                     ports.empty() ? unlimited_bandwidth : smaller(total, unlimited_bandwidth)};
  }

  const Machine& machine_;
  const PathTable& paths_;
  NodeRoutes& routes_;
};

}  // namespace ccl::inline v1::detail
