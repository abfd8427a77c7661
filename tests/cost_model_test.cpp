#include <ccl/detail/tuning/chooser.hpp>
#include <ccl/detail/tuning/executor_costs.hpp>
#include <ccl/detail/tuning/host_costs.hpp>
#include <numeric>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "support/machines.hpp"

namespace {

using namespace ccl::detail;
using namespace ccl::testing;

CostModel device_model(const Topology& topology, const ccl::Config& config = {},
                       int channels = 32) {
  return {topology,
          device_costs(topology, {true, true}, QueueSizes::of(topology, true, channels),
                       PeerAccess::all_pairs, true),
          config};
}

using Names = std::set<std::string>;

Names algorithms_of(const CostModel& model, Collective collective = Collective::all_reduce) {
  Names used;
  for (int power = 3; power < 34; ++power)
    used.insert(
        info_of(model.choose(collective, 1ULL << power, RequiredOrder::any).algorithm).name);
  return used;
}

/// Each rank is on a host of its own, and the network is TCP.
CostModel model_of_hosts(int size, const ccl::Config& config = {}) {
  std::vector<int> hosts(static_cast<std::size_t>(size));
  std::iota(hosts.begin(), hosts.end(), 0);
  const Topology topology = routing_of_hosts(hosts).topology;
  return {topology, host_costs(topology, {}, {}), config};
}

}  // namespace

TEST_CASE(
    "through host memory, small calls are direct, and the speed is that of the slowest link") {
  const NodeRoutes routes = routes_of({}, true);
  const Topology topology = routing_of({&routes}).topology;
  const CostModel model{
      topology,
      device_costs(topology, {}, QueueSizes::of(topology, true, 4), PeerAccess::through_host, true),
      {}};
  CHECK(info_of(model.choose(Collective::all_reduce, 64, RequiredOrder::any).algorithm).links ==
        Links::all_pairs);
  constexpr std::uint64_t bytes = 1 << 30;
  const Choice large = model.choose(Collective::all_reduce, bytes, RequiredOrder::any);
  CHECK(info_of(large.algorithm).links == Links::rings);
  CHECK(large.chunk <= 64 << 10);
  const Bandwidth bus_bandwidth = 2 * (bytes - bytes / 8) * 1000 / large.nanoseconds;
  CHECK(bus_bandwidth > 15'000);
  CHECK(bus_bandwidth <= 16'000);
}

TEST_CASE("the model picks direct only where every pair has a direct link") {
  using enum ccl::Algorithm;
  const NodeRoutes switched = routes_of({.links_to_nvswitch = 12}, true);
  const NodeRoutes meshed = routes_of({.nvlinks = cube}, true);
  const NodeRoutes joined = routes_of({.links_to_nvswitch = 12}, false);
  CHECK(algorithms_of(device_model(routing_of({&switched}).topology)) == Names{"direct"});
  for (const Topology& topology :
       {routing_of({&meshed}).topology, routing_of({2, &joined}).topology}) {
    for (const Collective collective :
         {Collective::all_reduce, Collective::broadcast, Collective::all_gather}) {
      CHECK_FALSE(algorithms_of(device_model(topology), collective).contains("direct"));
    }
    CHECK(algorithms_of(device_model(topology, {.algo = direct})) == Names{"direct"});
    CHECK(algorithms_of(device_model(topology, {.algo = tree}), Collective::all_gather) ==
          Names{"ring"});
    CHECK(algorithms_of(device_model(topology, {.algo = ring}), Collective::gather) ==
          Names{"direct"});
  }
}

TEST_CASE("the model takes more channels, the simple protocol and larger chunks as a call grows") {
  const NodeRoutes node = routes_of({.links_to_nvswitch = 12}, false);
  const Topology topology = routing_of({128, &node}).topology;
  const int channels = QueueSizes::max_channels(topology, {true, true}, true, {});
  const CostModel model = device_model(topology, {}, channels);
  const Choice small = model.choose(Collective::all_reduce, 64, RequiredOrder::any);
  const Choice medium = model.choose(Collective::all_reduce, 4 << 20, RequiredOrder::any);
  const Choice large = model.choose(Collective::all_reduce, 1ULL << 33, RequiredOrder::any);
  CHECK((small.algorithm == algorithm_id<TreeAllReduce> && small.ll && small.channels == 1));
  CHECK((medium.algorithm == algorithm_id<TreeAllReduce> && !medium.ll &&
         medium.chunk < large.chunk));
  CHECK(device_model(topology)
            .choose(Collective::all_reduce, 1ULL << 33, RequiredOrder::any)
            .channels == 32);
  const auto size = static_cast<std::uint64_t>(model.topology().size);
  const Bandwidth bus_bandwidth = 2 * (size - 1) * ((1ULL << 33) / size) * 1000 / large.nanoseconds;
  CHECK(bus_bandwidth <= 96'000);
  CHECK(bus_bandwidth > 90'000);
}

TEST_CASE("on one Hopper GPU, the model makes the choices that were measured to be fastest") {
  const auto [ranks, channels, kib, algorithm, ll] =
      GENERATE(table<int, int, std::uint64_t, AlgorithmId, bool>(
          {{2, 32, 256, algorithm_id<OneShotAllReduce>, true},
           {2, 32, 512, algorithm_id<TwoShotAllReduce>, false},
           {4, 32, 32, algorithm_id<OneShotAllReduce>, true},
           {4, 32, 256, algorithm_id<TwoShotAllReduce>, true},
           {4, 32, 1024, algorithm_id<TwoShotAllReduce>, false},
           {8, 16, 32, algorithm_id<OneShotAllReduce>, true},
           {8, 16, 256, algorithm_id<TwoShotAllReduce>, true},
           {8, 16, 1024, algorithm_id<TwoShotAllReduce>, false}}));
  const Topology topology =
      routing_of_hosts(std::vector(static_cast<std::size_t>(ranks), 0)).topology;
  const ExecutorCosts costs = device_costs(topology, {}, QueueSizes::of(topology, true, channels),
                                           PeerAccess::all_pairs, true);
  const Choice choice =
      CostModel{topology, costs, {}}.choose(Collective::all_reduce, kib << 10, RequiredOrder::any);
  CAPTURE(ranks, kib);
  CHECK(choice.algorithm == algorithm);
  CHECK(choice.ll == ll);
}

TEST_CASE("in memory, short floats and ranks that share CPUs keep to one hop") {
  const Topology topology = routing_of_hosts(std::vector(16, 0)).topology;
  const auto model_for = [&](HostCpus cpus) {
    return CostModel{topology, host_costs(topology, {.separate_processes = true}, {}, cpus), {}};
  };
  CHECK(model_for({.suffice = false})
            .choose(Collective::all_reduce, 8, RequiredOrder::any)
            .algorithm == algorithm_id<OneShotAllReduce>);
  Call call;
  call.signature.collective = Collective::all_reduce;
  call.signature.element = ElementKind::ieee_float;
  call.signature.op = OpCode::sum;
  call.signature.element_size = GENERATE(2U, 4U);
  CHECK((model_for({}).required_order(call) == RequiredOrder::single_reduction) ==
        (call.signature.element_size == 2));
}

TEST_CASE("over sockets, the model makes the choices that were measured to be fastest for GPUs") {
  const Topology topology = routing_of_hosts({0, 1, 2, 3, 4, 5, 6, 7}).topology;
  const ExecutorCosts costs =
      device_costs(topology, {}, QueueSizes::of(topology, true, 8), PeerAccess::all_pairs, true);
  const auto choose = [model = CostModel{topology, costs, {}}](std::uint64_t kib) {
    return model.choose(Collective::all_reduce, kib << 10, RequiredOrder::any);
  };
  CHECK(choose(4).ll);
  CHECK_FALSE(choose(16).ll);
  CHECK(choose(256).algorithm == algorithm_id<TwoShotAllReduce>);
  CHECK(choose(16384).algorithm == algorithm_id<RingAllReduce>);
}

TEST_CASE("in one host's memory, the model makes the choices that were measured to be fastest") {
  using enum Collective;
  const auto [ranks, processes, collective, kib, algorithm] =
      GENERATE(table<int, bool, Collective, std::uint64_t, AlgorithmId>(
          {{2, false, all_reduce, 32, algorithm_id<OneShotAllReduce>},
           {2, true, all_reduce, 32, algorithm_id<OneShotAllReduce>},
           {2, true, all_reduce, 256, algorithm_id<TwoShotAllReduce>},
           {3, true, all_reduce, 32, algorithm_id<OneShotAllReduce>},
           {3, true, all_reduce, 256, algorithm_id<TwoShotAllReduce>},
           {4, false, all_reduce, 4, algorithm_id<TwoShotAllReduce>},
           {4, true, all_reduce, 8, algorithm_id<OneShotAllReduce>},
           {4, true, all_reduce, 32, algorithm_id<TwoShotAllReduce>},
           {8, false, all_reduce, 1, algorithm_id<TwoShotAllReduce>},
           {8, true, all_reduce, 1, algorithm_id<RecursiveDoubling>},
           {16, true, all_reduce, 0, algorithm_id<RecursiveDoubling>},
           {16, true, all_reduce, 1, algorithm_id<RecursiveDoubling>},
           {16, true, all_reduce, 32, algorithm_id<TwoShotAllReduce>},
           {8, true, all_reduce, 0, algorithm_id<OneShotAllReduce>},
           {8, true, all_reduce, 16, algorithm_id<TwoShotAllReduce>},
           {8, true, broadcast, 256, algorithm_id<DirectBroadcast>},
           {8, true, reduce, 16384, algorithm_id<RingReduce>}}));
  const Topology topology =
      routing_of_hosts(std::vector(static_cast<std::size_t>(ranks), 0)).topology;
  const CostModel model{topology, host_costs(topology, {.separate_processes = processes}, {}), {}};
  CAPTURE(ranks, processes, kib);
  CHECK(model.choose(collective, kib << 10, RequiredOrder::any).algorithm == algorithm);
}

TEST_CASE("between many hosts, all but large calls take the algorithms of few hops") {
  using enum Collective;
  const auto [collective, kib, name] =
      GENERATE(table<Collective, std::uint64_t, std::string>({{barrier, 0, "recursive_doubling"},
                                                              {all_reduce, 1, "recursive_doubling"},
                                                              {all_reduce, 128, "halving_doubling"},
                                                              {all_reduce, 1 << 20, "ring"},
                                                              {all_gather, 128, "bruck"},
                                                              {all_gather, 1 << 20, "ring"},
                                                              {reduce_scatter_v, 128, "bruck"},
                                                              {reduce_scatter, 1 << 20, "ring"}}));
  CAPTURE(collective, kib);
  CHECK(info_of(model_of_hosts(32).choose(collective, kib << 10, RequiredOrder::any).algorithm)
            .name == name);
}

TEST_CASE("CCL_ALGO forces any row by its name, wherever that row can run") {
  for (const AlgorithmInfo& row : algorithm_infos) {
    // These serve only reproducible calls.
    if (row.is_pairwise) continue;
    CAPTURE(row.name, row.collective);
    const ccl::Config config{.algo = AlgorithmValue::parse(row.name)};
    REQUIRE(config.algo);
    const CostModel host = model_of_hosts(5, config);
    CHECK(algorithms_of(host, row.collective) == Names{row.name});
    CHECK(info_of(host.choose(row.collective, 1024, RequiredOrder::single_reduction).algorithm)
              .single_reduction);
    CHECK_FALSE(info_of(host.choose(row.collective, 1024, RequiredOrder::any, 1 << 20).algorithm)
                    .uses_scratch);
    if (is_scan(row.collective)) continue;  // No device call is a scan.
    const Names on_device = algorithms_of(device_model(host.topology(), config), row.collective);
    CHECK(on_device.contains(row.name) == (row.kernel != KernelFamily::none));
  }
}

TEST_CASE("a choice depends on the call alone, and not on the calls before it") {
  const NodeRoutes node = routes_of({.nvlinks = cube}, true);
  const CostModel model = device_model(routing_of({&node}).topology);
  Chooser used{model};
  std::mt19937_64 random{3};
  for (int round = 0; round < 3000; ++round) {
    const Call call{.signature = {.count = random() >> (20 + random() % 44),
                                  .element_size = 1,
                                  .collective = static_cast<Collective>(random() % 13)},
                    .single_reduction = random() % 4 == 0};
    const Choice choice = used.choose(call);
    const Choice fresh = Chooser{model}.choose(call);
    REQUIRE((choice.algorithm == fresh.algorithm && choice.ll == fresh.ll &&
             choice.channels == fresh.channels && choice.chunk == fresh.chunk));
    REQUIRE((choice.channels >= 1 && choice.channels <= 32));
    if (call.single_reduction) REQUIRE(info_of(choice.algorithm).single_reduction);
  }
}

TEST_CASE("the description credits CCL_ALGO only where it is followed") {
  const Topology topology = model_of_hosts(4).topology();
  const auto describe_with = [&](std::string_view name) {
    const auto algorithm = static_cast<ccl::Algorithm>(index_of(algorithm_words.words, name));
    return device_model(topology, {.algo = algorithm}).describe();
  };
  CHECK(describe_with("ring") == "ring, because CCL_ALGO says so");
  CHECK(describe_with("halving_doubling")
            .ends_with("CCL_ALGO is ignored, since it cannot run this call"));
}

TEST_CASE("a list in CCL_ALGO leaves the cheapest algorithm that it allows for each call") {
  const auto used = [](const char* list, Collective collective = Collective::all_reduce) {
    return algorithms_of(model_of_hosts(32, {.algo_list = list}), collective);
  };
  CHECK(used("Ring,Tree") == Names{"ring", "tree"});
  CHECK(used("^ring,recursive_doubling") == Names{"halving_doubling", "tree"});
  CHECK(used("^ring,bruck", Collective::all_gather) == Names{"direct"});
  CHECK(used("ring;allreduce:tree") == Names{"tree"});
  CHECK(used("ring;allreduce:tree", Collective::broadcast) == Names{"ring"});
  CHECK(used("allreduce:tree", Collective::all_gather) == used("auto", Collective::all_gather));
  CHECK(used("^direct", Collective::exclusive_scan) == Names{"ring"});
}
