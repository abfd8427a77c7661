#include <ccl/detail/cuda/deferred_free.hpp>
#include <string>

#include "../support/catch.hpp"
#include "../support/environment.hpp"
#include "../support/machines.hpp"
#include "../support/own_ranks.hpp"
#include "../support/own_resources.hpp"
#include "../support/skip.hpp"
#include "floats.cuh"
#include "sequence.cuh"

using namespace ccl::testing;

namespace {

void expect_described(const GpuCommunicator& comm, const std::string& part, bool present = true) {
  const std::string words = comm.describe();
  expect((words.find(part) != words.npos) == present,
         (present ? "'" : "no '") + part + "' in\n" + words);
}

}  // namespace

TEST_CASE("threads without peer access share queues in host memory, and need no proxy") {
  CCL_NEEDS_GPU();
  const auto [ranks, virtual_memory] =
      GENERATE(table<int, bool>({{2, true}, {3, false}, {4, true}, {8, true}}));
  const SequenceShape shape{
      .seed = 500 + static_cast<std::uint64_t>(ranks), .batches = 12, .max_bytes = 6 << 20};
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    expect_described(comm, "device queues in host memory: for ranks");
    expect_described(comm, "device proxy", false);
    run_gpu_sequence(comm, bench, shape);
  };
  CAPTURE(ranks, virtual_memory);
  REQUIRE_NOTHROW(run_on_gpus(ranks, shape.memory(), body,
                              {.p2p_disable = true, .cumem_enable = virtual_memory}));
}

TEST_CASE("processes get the same results through host memory, and without virtual memory") {
  CCL_NEEDS_GPU();
  const auto [without_p2p, virtual_memory] =
      GENERATE(table<std::string, std::string>({{"1", "1"}, {"1", "0"}, {"0", "0"}}));
  for (Process& rank : start_ranks("[sequence_rank]", 2,
                                   {{"CCL_P2P_DISABLE", without_p2p},
                                    {"CCL_CUMEM_ENABLE", virtual_memory},
                                    {"CCL_DEBUG", "INFO"}})) {
    const auto status = rank.wait();
    CAPTURE(without_p2p, virtual_memory, rank.output());
    CHECK(status == 0);
    CHECK(rank.printed("device queues in host memory") == (without_p2p == "1"));
    CHECK_FALSE(rank.printed("device proxy"));
  }
}

TEST_CASE("a rank of the test of repeated splits", "[.][splitting_rank]") {
  select_gpu();
  const Workbench bench{room};
  auto comm = GpuCommunicator::from_environment();
  const auto split_and_sum = [&] {
    GpuCommunicator child = comm.split(0, comm.rank());
    const std::span<float> data = filled(bench, medium, 1);
    child.all_reduce(data, ccl::sum, bench.stream());
    expect_all(bench, data, 2);
  };
  split_and_sum();
  const int mappings = Resources::now().shared_mappings;
  for (int round = 0; round < 3; ++round) split_and_sum();
  CHECK(Resources::now().shared_mappings <= mappings);
  CHECK_FALSE(ccl::detail::DeferredFree::is_pending());
}

TEST_CASE("processes free the pinned memory of a split while its parent lives") {
  CCL_NEEDS_GPU();
  for (Process& rank :
       start_ranks("[splitting_rank]", 2,
                   {{"CCL_P2P_DISABLE", "1"}, {"CCL_CUMEM_ENABLE", GENERATE("0", "1")}})) {
    const auto status = rank.wait();
    CAPTURE(rank.output());
    CHECK(status == 0);
  }
}

TEST_CASE("peer access stops at the CPU, unless CCL_P2P_LEVEL lets it pass") {
  CCL_NEEDS_GPU();
  const TemporaryDirectory folder;
  const bool passes = GENERATE(false, true);
  ccl::Config config{.topo_file = folder.write("topo.xml", Server{4, 2}.xml())};
  if (passes) config.p2p_level = ccl::PathLevel::sys;
  const SequenceShape shape{.seed = 520, .batches = 12, .max_bytes = 6 << 20};
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::string far = comm.rank() < 2 ? "2 3" : "0 1";
    expect_described(comm, "in host memory: for ranks " + far + ";", !passes);
    run_gpu_sequence(comm, bench, shape);
  };
  REQUIRE_NOTHROW(run_on_gpus(4, shape.memory(), body, config));
}

TEST_CASE("beside a proxy, a short send through host memory does not wait for its receiver") {
  CCL_NEEDS_GPU();
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    const int neighbour = comm.rank() ^ 2;
    expect_described(comm, ccl::detail::text("in host memory: for ranks {};", neighbour));
    const std::span<float> data = filled(bench, small, comm.rank());
    comm.send(data, neighbour, bench.stream());
    comm.recv(data, neighbour, bench.stream());
    expect_all(bench, data, neighbour);
    comm.all_reduce(data, ccl::sum, bench.stream());
    expect_all(bench, data, 6);
    comm.barrier();
  };
  REQUIRE_NOTHROW(run_on_gpus(4, room, body, {.p2p_disable = true}, 2));
}

TEST_CASE("without virtual memory, a communicator's end waits for no kernel, and leaks nothing") {
  CCL_NEEDS_GPU();
  const bool without_p2p = GENERATE(false, true);
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    GpuCommunicator child = comm.split(0, comm.rank());
    const std::span<float> data = filled(bench, small, comm.rank());
    if (comm.rank() == 0) comm.recv(data, 1, bench.stream());
    comm.barrier();
    child = {};
    comm.barrier();
    if (comm.rank() == 1) comm.send(data, 0, bench.stream());
    expect_all(bench, data, 1);
    comm.barrier();
  };
  REQUIRE_NOTHROW(run_on_gpus(2, room, body, {.p2p_disable = without_p2p, .cumem_enable = false}));
  CHECK_FALSE(ccl::detail::DeferredFree::is_pending());
  CHECK(Resources::now().shared_mappings == 0);
}
