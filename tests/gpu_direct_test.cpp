#include <algorithm>
#include <ccl/detail/device/peer_map.hpp>
#include <ccl/detail/device/proxy/gdrcopy.hpp>
#include <ccl/detail/device/proxy/gpu_direct.hpp>
#include <ccl/detail/device/proxy/layout.hpp>
#include <ccl/detail/device/proxy/poll_schedule.hpp>
#include <cerrno>
#include <cstring>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "support/machines.hpp"

namespace {

using namespace ccl::detail;
using namespace ccl::testing;

/// "Maps" memory at its own address, or at one that leads nowhere.
struct FakeGdrcopy {
  static inline int held = 0;
  static inline std::string fault;
  static inline std::uint64_t nowhere = 0;

  static GdrcopyApi api() {
    using Pin = GdrcopyApi::Pin;
    return {[]() -> void* { return fault == "open" ? nullptr : (++held, &held); },
            [](void*) { return --held, 0; },
            [](void*, unsigned long address, std::size_t, std::uint64_t, std::uint32_t, Pin* pin) {
              return fault == "pin" ? EINVAL : (++held, pin->handle = address, 0);
            },
            [](void*, Pin) { return --held, 0; },
            [](void*, Pin pin, void** address, std::size_t) {
              *address = fault == "lost" ? &nowhere : reinterpret_cast<void*>(pin.handle);
              return ++held, 0;
            },
            [](void*, Pin, void*, std::size_t) { return --held, 0; }};
  }
};

}  // namespace

TEST_CASE("GPUDirect RDMA is tried only as far as CCL_NET_GDR_LEVEL allows") {
  const Machine machine = machine_of(Server{}.xml());
  const NodeRoutes one_nic = NodeRouter::run(machine, machine.gpus, {machine.ports[0]}, false);
  const Routing routing = routing_of({2, &one_nic});
  const auto route = [&](int rank, std::optional<PathType> level = {}) {
    return GpuDirectRoute::of(routing, {.net_gdr_level = level}, rank, 8 + rank, 0);
  };
  CHECK((route(1).holder == 1 && route(1).nic == "ib0"));
  CHECK(route(2).unusable_reason == "the path to ib0 is PHB (PCIe through a CPU)");
  CHECK(route(7).unusable_reason == "the path to ib0 is SYS (across NUMA nodes)");
  CHECK(route(2, PathType::phb).holder == 2);
  CHECK(route(7, PathType::phb).holder == -1);
  CHECK(route(7, PathType::sys).holder == 7);
  CHECK(route(1, PathType::loc).unusable_reason.ends_with("beyond CCL_NET_GDR_LEVEL"));

  const NodeRoutes no_nic = routes_of({.nics = 0}, false);
  CHECK(GpuDirectRoute::of(routing_of({2, &no_nic}), {}, 0, 8, 0).unusable_reason ==
        "the topology does not say where the NIC is");
}

TEST_CASE("with NVLink, the payloads of every link lie on the GPU beside its NIC") {
  const NodeRoutes node = routes_of({.switches = 8, .links_to_nvswitch = 12}, false);
  const Routing routing = routing_of({2, &node});
  for (int pair = 0; pair < 64; ++pair) {
    const GpuDirectRoute route = GpuDirectRoute::of(routing, {}, pair / 8, 8 + pair % 8, pair % 5);
    CHECK(route.nic == text("ib{}", route.holder));
  }
}

TEST_CASE("GDRCopy is used only if its test passes, and leaves nothing behind") {
  const auto [fault, outcome] = GENERATE(table<std::string, std::string>(
      {{"", "mapped"},
       {"open", "the driver gdrdrv is not loaded"},
       {"pin", "it cannot map device memory: Invalid argument"},
       {"lost", "what the CPU writes through it does not arrive"}}));
  FakeGdrcopy::fault = fault;
  std::uint64_t device = 0;
  const auto read_back = [](void* to, const void* from, std::size_t bytes) {
    return std::memcpy(to, from, bytes), ccl::MaybeError{};
  };
  {
    const auto mapping = GdrcopyMapping::create(
        FakeGdrcopy::api(), reinterpret_cast<std::byte*>(&device), sizeof device, read_back);
    CHECK((mapping ? "mapped" : mapping.error().what()) == outcome);
  }
  CHECK(device == 0);
  CHECK(FakeGdrcopy::held == 0);
}

TEST_CASE("both ends of a proxy's link have the same queues") {
  const NodeRoutes large = routes_of({.switches = 8, .links_to_nvswitch = 12}, false);
  const NodeRoutes small = routes_of({.gpus = 3}, false);
  const Routing routing = routing_of({&large, &large, &small, &large});
  const Plan& plan = routing.plan;
  const QueueSizes sizes = QueueSizes::of(routing.topology, true, 32);
  std::vector<ProxyLayout> layouts;
  layouts.reserve(static_cast<std::size_t>(plan.size()));
  for (int rank = 0; rank < plan.size(); ++rank) layouts.emplace_back(routing, rank, sizes, true);
  for (int rank = 0; rank < plan.size(); ++rank) {
    for (int peer = 0; peer < rank; ++peer) {
      for (int channel = 0; channel < sizes.channels + sizes.transfer_channels; ++channel) {
        const int link = item(layouts, rank).link_of(channel, peer);
        REQUIRE(item(layouts, peer).link_of(channel, rank) == link);
        if (link < 0) continue;
        const ProxyGroup own = item(layouts, rank).group(peer, link);
        const ProxyGroup other = item(layouts, peer).group(rank, link);
        REQUIRE((own.channels == other.channels && own.flag_bytes() == other.flag_bytes() &&
                 own.payload_bytes() == other.payload_bytes()));
      }
    }
  }
}

TEST_CASE("a rank knows its own routes, and the ranks agree on the worst") {
  const PeerMap peers{.rank = 101, .size = 1000, .by_device = {100}, .by_host = {102, 103}};
  CHECK(peers.is_mapped(100));
  CHECK(peers.is_mapped(101));
  CHECK(peers.route_to(103) == PeerRoute::host);
  CHECK(peers.route_to(36) == PeerRoute::proxy);
  CHECK(peers.proxied_peers().size() == 996);

  const std::vector<int> four{0, 1, 2, 3};
  const Plan square{{four}};
  const Plan crossed{{{0, 2, 1, 3}}};
  const auto access = [](const PeerMap& first, const Plan& plan, const std::vector<int>& local) {
    return PeerMap::common_access(first.allowed_access(plan, local) &
                                  PeerMap{1, 4, {0, 2, 3}}.allowed_access(plan, local));
  };
  CHECK(access({0, 4, {1, 2, 3}}, square, four) == PeerAccess::all_pairs);
  CHECK(access({0, 4, {1, 3}}, square, four) == PeerAccess::along_rings);
  CHECK(access({0, 4, {1, 3}, {2}}, crossed, four) == PeerAccess::through_host);
  CHECK(access({0, 4, {1, 3}}, crossed, four) == PeerAccess::none);
  CHECK(access({0, 4, {1}}, crossed, {0, 1}) == PeerAccess::all_pairs);
}

TEST_CASE("among many connections, a proxy polls the busy ones always and the others in turn") {
  PollSchedule schedule;
  std::vector<std::size_t> polls(1000);
  const auto run = [&](std::size_t passes, bool polls_all) {
    polls.assign(polls.size(), 0);
    while (passes-- != 0)
      schedule.pass(polls.size(), polls_all, [&](std::size_t at) { return ++polls[at], at == 7; });
  };
  run(300, false);
  run(PollSchedule::max_period, false);
  CHECK(polls[7] == PollSchedule::max_period);
  CHECK(std::ranges::count(polls, 1U) == 999);
  run(2, true);
  CHECK(std::ranges::count(polls, 2U) == 1000);
}
