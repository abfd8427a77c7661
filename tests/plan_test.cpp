#include <sched.h>

#include <ccl/ccl.hpp>
#include <ccl/detail/os/parallel.hpp>
#include <functional>

#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "support/catch.hpp"
#include "support/fake_sysfs.hpp"
#include "support/machines.hpp"
#include "support/skip.hpp"
#include "support/watched.hpp"
#include "support/worker_job.hpp"

namespace {

using namespace ccl::testing;
using ccl::Algorithm;
using ccl::detail::Plan;
using ccl::detail::text;
using Ints = std::span<int>;

/// Five GPUs, each with NVLinks to those `stride` away.
Server pentagon(int stride) {
  return {5, 1, 1, [stride](int a, int b) {
            return (a + stride) % 5 == b || (b + stride) % 5 == a ? 2 : 0;
          }};
}

Edges edges_of_job(const ccl::Config& config) {
  Edges all;
  const auto body = [](WatchedComm& comm, Findings& expect) {
    std::vector<int> values(20'000, comm.rank());
    comm.all_reduce(values, ccl::sum);
    expect(values == std::vector<int>(20'000, 10));
  };
  for (const Edges& edges : run_watched(5, {}, config, body))
    all.insert(edges.begin(), edges.end());
  return all;
}

}  // namespace

TEST_CASE("data follows the plan's rings") {
  const std::vector<Edges> rings{{{3, 0}, {0, 4}, {4, 1}, {1, 2}, {2, 3}},
                                 {{2, 4}, {4, 3}, {3, 1}, {1, 0}, {0, 2}}};
  const auto edges_of = [](const std::function<void(WatchedComm&, Ints, Ints)>& call) {
    return run_with_plan(shuffled_plan(), Algorithm::ring, [&](WatchedComm& comm, Findings&) {
      std::vector<int> whole(5 * 2048);
      std::vector<int> part(2048);
      call(comm, whole, part);
    });
  };
  const auto without = [&](std::pair<int, int> first, std::pair<int, int> second) {
    std::vector<Edges> chains = rings;
    chains[0].erase(first);
    chains[1].erase(second);
    return chains;
  };
  CHECK(edges_of([](auto& comm, Ints all, Ints) { comm.all_reduce(all, ccl::sum); }) == rings);
  CHECK(edges_of([](auto& comm, Ints all, Ints own) { comm.all_gather(own, all); }) == rings);
  CHECK(edges_of([](auto& comm, Ints all, Ints own) { comm.reduce_scatter(all, own, ccl::sum); }) ==
        rings);
  CHECK(edges_of([](auto& comm, Ints all, Ints) { comm.broadcast(all, 1); }) ==
        without({4, 1}, {3, 1}));
  CHECK(edges_of([](auto& comm, Ints all, Ints) { comm.reduce(all, all, ccl::sum, 1); }) ==
        without({1, 2}, {1, 0}));
}

TEST_CASE("data follows the plan's trees") {
  const Plan plan = shuffled_plan();
  std::vector<Edges> trees(4);
  for (int tree = 0; Edges & edges : trees) {
    for (int rank = 0; rank < 5; ++rank) {
      const int parent = plan.position(rank, tree).parent;
      if (parent >= 0) edges.insert({{rank, parent}, {parent, rank}});
    }
    ++tree;
  }
  REQUIRE(std::set<Edges>(trees.begin(), trees.end()).size() == trees.size());
  CHECK(run_with_plan(plan, Algorithm::tree, [](WatchedComm& comm, Findings&) {
          std::vector<int> values(8192);
          comm.all_reduce(values, ccl::sum);
        }) == trees);
}

TEST_CASE("a topology file changes the order in which data moves") {
  const TemporaryDirectory folder;
  const Algorithm algorithm = GENERATE(Algorithm::ring, Algorithm::tree);
  for (const int stride : {1, 2}) {
    const Server server = pentagon(stride);
    const Edges edges =
        edges_of_job({.topo_file = folder.write("topo.xml", server.xml()), .algo = algorithm});
    CAPTURE(algorithm, stride);
    CHECK(edges.size() == 10);
    for (const auto& [from, to] : edges) CHECK(server.nvlinks(from, to) > 0);
  }
}

TEST_CASE("ranks that are bound to NUMA nodes form a ring that enters each once") {
  cpu_set_t allowed;
  REQUIRE(::sched_getaffinity(0, sizeof allowed, &allowed) == 0);
  if (!CPU_ISSET(0, &allowed) || !CPU_ISSET(1, &allowed)) CCL_SKIP("it needs CPUs 0 and 1");
  const FakeSysfs sysfs;
  sysfs.add_node(0, "00000001");
  sysfs.add_node(1, "00000002");
  const auto bootstraps = ccl::InProcessBootstrap::create(4);
  std::vector<std::string> descriptions(4);
  REQUIRE_FALSE(ccl::detail::run_in_parallel(4, [&](int rank) {
    cpu_set_t own{};
    CPU_SET(static_cast<unsigned>(rank % 2), &own);
    ::sched_setaffinity(0, sizeof own, &own);
    const ccl::Config config{.sysfs_root = sysfs.root()};
    ccl::detail::item(descriptions, rank) =
        ccl::Communicator<>{ccl::detail::item(bootstraps, rank), config}.describe();
  }));
  CAPTURE(descriptions[2]);
  CHECK(descriptions[2].find("ring 0: 0 2 1 3\n") != std::string::npos);
  CHECK(descriptions[2].find("link 2 -> 1: SYS") != std::string::npos);
}

TEST_CASE("a dump of the topology is a topology file") {
  const FakeSysfs sysfs;
  sysfs.add_node(3, "ff");
  sysfs.add_pci("0000:00:01.0/0000:01:00.0", {{"class", "0x020700"}, {"numa_node", "3"}});
  sysfs.add_rdma("mlx5_0", "0000:00:01.0/0000:01:00.0", "4: ACTIVE");
  const TemporaryDirectory folder;
  edges_of_job({.topo_dump_file = folder.path("first.xml"), .sysfs_root = sysfs.root()});
  const ccl::detail::Machine machine = machine_of(folder.read("first.xml"));
  CHECK(machine[machine.cpu_of(machine.ports.at(0))].name == "3");
  CHECK(machine[machine.ports.at(0)].speed == 25'000);
  edges_of_job({.topo_file = folder.path("first.xml"),
                .topo_dump_file = folder.path("second.xml"),
                .sysfs_root = sysfs.root()});
  CHECK(folder.read("second.xml") == folder.read("first.xml"));
}

TEST_CASE(
    "a bad topology file fails every rank with its name, unless it is only NCCL's and absent") {
  const TemporaryDirectory folder;
  const std::string cut = folder.write("cut.xml", pentagon(1).xml().substr(0, 200));
  const std::string whole = folder.write("whole.xml", pentagon(1).xml());
  const auto check_with = [](const Environment& own, const std::string& start,
                             const std::string& words) {
    WorkerJob job;
    job.start_rank(0, 2, "host", "", own);
    job.start_rank(1, 2, "host", "");
    job.require_end();
    for (const int rank : {0, 1}) job.check_said(rank, start, words);
  };
  check_with({{"CCL_TOPO_FILE", cut}}, "", cut + ":4: ");
  check_with({{"CCL_TOPO_FILE", folder.path("none")}}, "", "cannot read the topology file");
  check_with({{"CCL_TOPO_DUMP_FILE", folder.path("none/dump.xml")}}, "", "cannot write");
  check_with({{"CCL_TOPO_FILE", whole}}, "",
             text("rank 0 has CCL_TOPO_FILE={}, but rank 1 has CCL_TOPO_FILE=(unset)", whole));
  check_with({{"NCCL_TOPO_FILE", folder.path("none")}}, "done", "");
}

TEST_CASE("a job on several hosts is told of an RDMA device that it leaves idle") {
  const FakeSysfs sysfs;
  sysfs.add_rdma("mlx5_0", "", "4: ACTIVE");
  WorkerJob job{{{"CCL_SYSFS_ROOT", sysfs.root()}}};
  for (int rank = 0; rank < 3; ++rank)
    job.start_rank(rank, 3, "host", "describe", {{"CCL_HOSTID", text("host{}", rank % 2)}});
  job.require_success(3);
  job.check_said(2, "warning: the RDMA device mlx5_0 is active but unused");
  job.check_said(2, "ring 0: 0 2 1");
  job.check_said(2, "host all_reduce: ", "not direct");
}
