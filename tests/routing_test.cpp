#include <algorithm>
#include <ccl/detail/tuning/queue_sizes.hpp>
#include <random>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "support/machines.hpp"

namespace {

using namespace ccl::detail;
using namespace ccl::testing;

/// Books the rings on the machine's wires anew, and returns the worst kind of path that they take.
PathType require_feasible(const Server& server, const NodeRoutes& routes) {
  const Machine machine = machine_of(server.xml());
  PathFinder finder{machine};
  std::vector<Bandwidth> load(machine.links.size());
  PathType worst = PathType::loc;
  REQUIRE_FALSE(routes.rings.rings.empty());
  for (const NodeRing& ring : routes.rings.rings) {
    std::vector<int> stops;
    stops.reserve(ring.sites.size() + 2);
    for (const int site : ring.sites) stops.push_back(item(machine.gpus, site));
    REQUIRE(
        std::is_permutation(stops.begin(), stops.end(), machine.gpus.begin(), machine.gpus.end()));
    stops.push_back(ring.exit < 0 ? stops.front() : item(machine.ports, ring.exit));
    if (ring.entry >= 0) stops.insert(stops.begin(), item(machine.ports, ring.entry));
    for (std::size_t hop = 1; hop < stops.size(); ++hop) {
      const Path path = finder.between(stops[hop - 1], stops[hop]);
      worst = std::max(worst, path.type);
      for (const int wire : path.links) item(load, wire) += routes.rings.bandwidth;
    }
  }
  for (std::size_t wire = 0; wire < load.size(); ++wire) {
    REQUIRE(load[wire] <= machine.links[wire].bandwidth * routes.rings.rings.size());
  }
  return worst;
}

}  // namespace

TEST_CASE("the search fills every NVLink of a cube, a hypercube and a switch") {
  for (const auto& [server, bandwidth] : std::vector<std::pair<Server, Bandwidth>>{
           {{.nvlinks = cube}, 120'000},
           {{.gpus = 16, .nvlinks = cube}, 160'000},
           {{.gpus = 4, .nvlinks = [](int, int) { return 4; }}, 240'000},
           {{.gpus = 16, .links_to_nvswitch = 12}, 240'000}}) {
    const NodeRoutes routes = routes_of(server, true);
    CAPTURE(server.gpus);
    CHECK(require_feasible(server, routes) == PathType::nvl);
    CHECK(routes.rings.bandwidth == bandwidth);
  }
}

TEST_CASE("a ring over PCIe crosses each socket once, and takes the NVLinks that there are") {
  const Server pairs{.nvlinks = [](int a, int b) { return (a ^ b) == 1 ? 4 : 0; }};
  const NodeRoutes routes = routes_of(pairs, true);
  CHECK(require_feasible(pairs, routes) == PathType::sys);
  CHECK(routes.rings.bandwidth == 16'000);
  CHECK(routes.rings.rings.at(0).sites == std::vector{0, 1, 2, 3, 4, 5, 6, 7});
}

TEST_CASE("peer access passes no CPU, except between two GPUs of an AMD host") {
  const auto is_staged = [](const std::string& xml, int to, const ccl::Config& config = {}) {
    const Machine machine = machine_of(xml);
    const NodeRoutes routes =
        NodeRouter::run(machine, machine.gpus, {}, true, RouteOptions::of(config, 1));
    return item(routes.sites[0].hops, to).staged;
  };
  const auto without = [](std::string xml, std::string_view word) {
    for (std::size_t at = 0; (at = xml.find(word)) != xml.npos;) xml.erase(at, word.size());
    return xml;
  };
  const std::string eight = Server{}.xml();
  CHECK_FALSE(is_staged(eight, 1));
  CHECK(is_staged(eight, 2));
  CHECK(is_staged(eight, 4));
  CHECK_FALSE(is_staged(Server{.links_to_nvswitch = 12}.xml(), 4));

  const std::string two = Server{2, 2}.xml();
  CHECK_FALSE(is_staged(two, 1));
  CHECK(is_staged(without(two, "Authentic"), 1));

  CHECK_FALSE(is_staged(eight, 2, {.p2p_level = ccl::PathLevel::phb}));
  CHECK(is_staged(eight, 4, {.p2p_level = ccl::PathLevel::phb}));
  CHECK(is_staged(eight, 1, {.p2p_level = ccl::PathLevel::nvl}));
  CHECK(is_staged(Server{.links_to_nvswitch = 12}.xml(), 1, {.p2p_disable = true}));
  // NVML has not described these GPUs, so they may have NVLink.
  CHECK_FALSE(is_staged(without(eight, R"(sm="80")"), 4));
}

TEST_CASE("rings over PCIe take few blocks") {
  const auto blocks = [](const Server& server) {
    const NodeRoutes routes = routes_of(server, true);
    return QueueSizes::max_channels(routing_of({&routes}).topology, {}, true, {});
  };
  CHECK(blocks({}) == 4);
  CHECK(blocks({.gpus = 4, .switches = 1}) == 4);
  CHECK(blocks({.nvlinks = [](int a, int b) { return (a ^ b) == 1 ? 4 : 0; }}) == 4);
  CHECK(blocks({.nvlinks = cube}) == 32);
}

TEST_CASE("between nodes every NIC carries a ring, entered and left by the GPUs beside it") {
  for (const Server& server :
       {Server{.switches = 8, .links_to_nvswitch = 12}, Server{.links_to_nvswitch = 12},
        Server{.gpus = 3, .switches = 3, .links_to_nvswitch = 12}}) {
    const NodeRoutes routes = routes_of(server, false);
    CAPTURE(server.gpus, server.switches);
    CHECK(require_feasible(server, routes) == PathType::pix);
    CHECK(routes.rings.bandwidth == 24'000 * static_cast<Bandwidth>(server.switches));
  }
}

TEST_CASE("the search never overbooks a random machine, and always gives the same rings") {
  std::mt19937 random{11};
  for (int round = 0; round < 24; ++round) {
    const auto salt = static_cast<int>(random() % 1000);
    const auto below = [&](unsigned limit) { return static_cast<int>(random() % limit); };
    const Server server{1 + below(7), 1 + below(4), below(3),
                        [salt](int a, int b) { return (a * b * salt + a + b) % 5 / 2; },
                        below(4) == 0 ? 6 : 0};
    const NodeRoutes routes = routes_of(server, round % 2 == 0);
    CAPTURE(round, server.xml());
    require_feasible(server, routes);
    REQUIRE(encode_routes(decode_routes(encode_routes(routes))) ==
            encode_routes(routes_of(server, round % 2 == 0)));
  }
}

TEST_CASE("rings fill all rails and keep to one between two nodes, however many there are") {
  const int nodes = GENERATE(2, 3);
  const int cross_nic = GENERATE(0, 2);
  const Server server{.switches = 8, .links_to_nvswitch = 12};
  const NodeRoutes node =
      routes_of(server, false, RouteOptions::of({.cross_nic = cross_nic}, nodes));
  const Routing routing = routing_of({static_cast<std::size_t>(nodes), &node});
  CAPTURE(nodes, cross_nic);
  CHECK(routing.topology.ring_bandwidth == 8 * 24'000);
  CHECK(routing.plan.alternates == (cross_nic == 2 && nodes == 2));
  for (int ring = 0; ring < routing.plan.rings(); ++ring) {
    for (int rank = 0; rank < 8 * nodes; ++rank) {
      const int next = routing.plan.position(rank, ring).next;
      if (next / 8 == rank / 8) continue;
      CHECK(routing.port_to(rank, next, ring) == node.ring_port(rank % 8, ring));
      CHECK(routing.port_to(next, rank, ring) == node.ring_port(next % 8, ring));
    }
  }
}

TEST_CASE("any two ranks of random nodes take the same rails, even if a node lacks a NIC") {
  std::mt19937 random{5};
  for (int round = 0; round < 6; ++round) {
    const auto below = [&](int limit) { return static_cast<int>(random() % 1000) % limit; };
    const Machine machine =
        machine_of(Server{4, 2 + below(3), 1 + below(2), {}, 6 * below(2)}.xml());
    std::vector<int> fewer = machine.ports;
    fewer.erase(fewer.begin() + below(count_of(fewer)));
    const NodeRoutes whole = NodeRouter::run(machine, machine.gpus, machine.ports, false);
    const NodeRoutes lacking = NodeRouter::run(machine, machine.gpus, fewer, false);
    const NodeRoutes on_cpus = NodeRouter::run(machine, machine.cpus, machine.ports, false);
    std::vector<Routing> views;
    views.reserve(14);
    for (int rank = 0; rank < 14; ++rank)
      views.push_back(routing_of({&whole, &lacking, &whole, &on_cpus}, rank));
    const auto nic = [&](int rank, int peer) {
      return item(views[0].node_of(rank).ports, item(views, rank).port_to(rank, peer, round));
    };
    for (int rank = 0; rank < 14; ++rank) {
      for (int peer = 0; peer < rank / 4 * 4; ++peer) {
        CAPTURE(round, rank, peer);
        REQUIRE(nic(rank, peer) == nic(peer, rank));
        REQUIRE_FALSE(item(views, rank).nics_to(peer).empty());
        REQUIRE(item(views, rank).nics_to(peer) == item(views, peer).nics_to(rank));
      }
    }
  }
}

TEST_CASE("an all-to-all loads the rails equally, and CCL_CROSS_NIC=1 takes the nearest NICs") {
  const Server server{.switches = 8, .links_to_nvswitch = 12};
  const NodeRoutes kept = routes_of(server, false);
  const NodeRoutes crossed = routes_of(server, false, RouteOptions::of({.cross_nic = 1}, 2));
  const Routing by_rails = routing_of({2, &kept});
  const Routing by_nearest = routing_of({2, &crossed});
  std::vector<int> load(8);
  for (int pair = 0; pair < 64; ++pair) {
    ++item(load, by_rails.port_to(pair / 8, 8 + pair % 8, 0));
    CHECK(by_nearest.port_to(pair / 8, 8 + pair % 8, 0) == pair / 8);
  }
  CHECK(load == std::vector(8, 8));
}

TEST_CASE("unequal nodes join into rings and trees that enter each node once") {
  const NodeRoutes large = routes_of({.nvlinks = cube}, false);
  const NodeRoutes small = routes_of({.gpus = 3, .switches = 3, .links_to_nvswitch = 12}, false);
  const NodeRoutes single = routes_of({.gpus = 1, .switches = 1, .nics = 0}, false);
  CHECK(routing_of({&large, &small}).topology.ring_bandwidth == 72'000);
  const Plan plan = routing_of({&large, &small, &single, &large, &small}).plan;
  const auto crosses = [&](int one, int other) {
    return other >= 0 && item(plan.node_of, one) != item(plan.node_of, other);
  };
  for (int channel = 0; channel < plan.trees(); ++channel) {
    int ring_crossings = 0;
    int tree_crossings = 0;
    for (int rank = 0; rank < plan.size(); ++rank) {
      const Position place = plan.position(rank, channel);
      ring_crossings += crosses(rank, place.next) ? 1 : 0;
      tree_crossings += crosses(rank, place.parent) ? 1 : 0;
      CHECK((place.parent < 0 ? rank == place.top
                              : plan.position(place.parent, channel).children.index_of(rank) >= 0));
    }
    CHECK(ring_crossings == 5);
    CHECK(tree_crossings == 4);
  }
}

TEST_CASE("trees keep to NVLink where not all pairs have it") {
  const NodeRoutes node = routes_of({.nvlinks = cube}, true);
  const Plan plan = routing_of({&node}).plan;
  for (int tree = 0; tree < plan.trees(); ++tree) {
    for (int rank = 0; rank < 8; ++rank) {
      const int parent = plan.position(rank, tree).parent;
      CHECK((parent < 0 || cube(rank, parent) > 0));
    }
  }
}
