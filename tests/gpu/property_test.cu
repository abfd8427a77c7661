#include <algorithm>
#include <ccl/detail/device/peer_map.hpp>
#include <cstdlib>
#include <numeric>

#include "../support/catch.hpp"
#include "../support/chaos_rank.hpp"
#include "../support/own_ranks.hpp"
#include "../support/skip.hpp"
#include "sequence.cuh"

using namespace ccl::testing;

namespace {

using ccl::detail::PeerRoute;

/// Returns `automatic` and each value of CCL_ALGO that has a kernel, so a new row is tested too.
std::vector<ccl::Algorithm> device_algorithms() {
  using namespace ccl::detail;
  std::vector<ccl::Algorithm> values{ccl::Algorithm::automatic};
  for (std::size_t value = 1; value < algorithm_words.size(); ++value) {
    const auto has_kernel = [&](const AlgorithmInfo& row) {
      return row.name == algorithm_words[value] && row.kernel != KernelFamily::none;
    };
    if (std::ranges::any_of(algorithm_infos, has_kernel))
      values.push_back(static_cast<ccl::Algorithm>(value));
  }
  return values;
}

ccl::Config gpu_config(std::uint64_t seed) {
  ccl::Config config = config_for_seed(seed);
  const std::vector<ccl::Algorithm> algorithms = device_algorithms();
  config.algo = algorithms[seed % algorithms.size()];
  config.timeout.reset();
  config.zero_copy = seed / 4 % 2 == 0;
  if (seed % 5 == 0) config.max_ctas = 1 + static_cast<int>(seed % 3);
  return patient(config);
}

ccl::detail::Plan shuffled_plan(int ranks, std::uint64_t seed) {
  std::mt19937_64 random{seed};
  ccl::detail::Plan plan;
  std::vector<int> order(static_cast<std::size_t>(ranks));
  std::iota(order.begin(), order.end(), 0);
  for (int channel = 0; channel < 2; ++channel) {
    std::shuffle(order.begin(), order.end(), random);
    plan.orders.push_back(order);
  }
  return plan;
}

void run_with_plan(const ccl::detail::Plan& plan, std::uint64_t seed,
                   PeerRoute route = PeerRoute::device) {
  const int ranks = static_cast<int>(plan.orders[0].size());
  const SequenceShape shape{.seed = seed, .batches = 12, .max_bytes = 4 << 20};
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    run_gpu_sequence(comm, bench, shape);
  };
  ccl::Config config = gpu_config(seed);
  config.p2p_disable = route != PeerRoute::device;
  config.shm_disable = route == PeerRoute::proxy;
  REQUIRE_NOTHROW(run_on_gpus(ranks, shape.memory(), body, config, 1, plan));
}

}  // namespace

TEST_CASE("on the GPU, random sequences of operations match a serial reference") {
  CCL_NEEDS_GPU();
  // Every rank count meets every algorithm, with and without zero copy.
  for (std::uint64_t seed = 0; seed < (is_emulated ? 32 : 64); ++seed) {
    const int ranks = 1 + static_cast<int>(seed / 8);
    const SequenceShape shape{.seed = seed, .batches = 12, .max_bytes = 6 << 20};
    CAPTURE(seed, ranks);
    const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
      run_gpu_sequence(comm, bench, shape);
    };
    REQUIRE_NOTHROW(run_on_gpus(ranks, shape.memory(), body, gpu_config(seed)));
  }
}

TEST_CASE("on the GPU, calls that fit the small-message kernels match a serial reference") {
  CCL_NEEDS_GPU();
  const int ranks = GENERATE(2, 3, 7, 8);
  const auto algorithm = GENERATE(ccl::Algorithm::direct, ccl::Algorithm::ring);
  const SequenceShape shape{
      .seed = 400 + static_cast<std::uint64_t>(ranks), .batches = 60, .max_bytes = 300 << 10};
  CAPTURE(ranks, algorithm);
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    run_gpu_sequence(comm, bench, shape);
  };
  REQUIRE_NOTHROW(
      run_on_gpus(ranks, shape.memory(), body, {.algo = algorithm}, 1, shuffled_plan(ranks, 1)));
}

TEST_CASE("through the proxy, random sequences of operations match a serial reference") {
  CCL_NEEDS_GPU();
  // Two nodes of two, unequal nodes, a node a rank, and one node without shared memory.
  const auto [ranks, hosts] =
      GENERATE(table<int, int>({{4, 2}, {5, 2}, {7, 3}, {2, 2}, {4, 4}, {2, 1}, {3, 1}}));
  for (std::uint64_t seed = 300; seed < 304; ++seed) {
    const SequenceShape shape{
        .seed = seed + 4 * static_cast<std::uint64_t>(ranks), .batches = 10, .max_bytes = 6 << 20};
    ccl::Config config = gpu_config(shape.seed);
    config.p2p_disable = config.shm_disable = hosts == 1;
    CAPTURE(seed, ranks, hosts);
    const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
      run_gpu_sequence(comm, bench, shape);
    };
    REQUIRE_NOTHROW(run_on_gpus(ranks, shape.memory(), body, config, hosts));
  }
}

TEST_CASE("on the GPU, a shuffled plan of two channels gives the same results") {
  CCL_NEEDS_GPU();
  for (const std::uint64_t seed : {101U, 102U, 105U, 106U}) {
    CAPTURE(seed);
    run_with_plan(shuffled_plan(4 + static_cast<int>(seed % 4), seed), seed);
  }
}

TEST_CASE("on the GPU, the counters may wrap") {
  CCL_NEEDS_GPU();
  std::uint64_t seed = 200;
  // Flags repeat at 2^31, and the counters at 2^32.
  for (const std::uint32_t wrap : {1U << 31, 0U}) {
    for (int algorithm = 0; algorithm < 3; ++algorithm) {
      ccl::detail::Plan plan = shuffled_plan(3, ++seed);
      plan.first_count = wrap - 12;
      CAPTURE(seed, wrap);
      for (const PeerRoute route : {PeerRoute::device, PeerRoute::host, PeerRoute::proxy})
        run_with_plan(plan, seed, route);
    }
  }
}

TEST_CASE("a rank of the test of processes", "[.][sequence_rank]") {
  const SequenceShape shape{.seed = 7, .batches = 16, .max_bytes = 6 << 20};
  select_gpu();
  const Workbench bench{shape.memory()};
  auto comm = GpuCommunicator::from_environment();
  run_gpu_sequence(comm, bench, shape);
  const ccl::Registration registration = comm.register_buffer(bench.bytes());
  comm.all_reduce(bench.span<float>(is_emulated ? 1 << 17 : 1 << 20), ccl::sum, bench.stream());
  run_gpu_sequence(comm, bench, shape);
  REQUIRE_FALSE(comm.status());
}

TEST_CASE("a rank of the chaos test on the GPU", "[.][chaos_rank]") {
  const SequenceShape largest{.max_bytes = 1 << 20};
  select_gpu();
  const Workbench bench{largest.memory()};
  const auto run = [&](GpuCommunicator& comm, const SequenceShape& shape) {
    try {
      run_gpu_sequence(comm, bench, shape);
    } catch (const ccl::Error&) {
      bench.wait();
      throw;
    }
  };
  REQUIRE_NOTHROW(play_chaos<GpuCommunicator>(largest, run, LeakCheck{false}));
}

TEST_CASE("on the GPU, processes work with CUDA_LAUNCH_BLOCKING") {
  CCL_NEEDS_GPU();
  for (Process& rank : start_ranks("[blocking_rank]", 2, {{"CUDA_LAUNCH_BLOCKING", "1"}})) {
    const auto status = rank.wait();
    CAPTURE(rank.output());
    CHECK(status == 0);
  }
}

TEST_CASE("a rank of the test of blocking launches", "[.][blocking_rank]") {
  select_gpu();
  const Workbench bench{4 << 20};
  auto comm = GpuCommunicator::from_environment();
  const int peer = 1 - comm.rank();
  const std::span<float> data =
      bench.upload(std::vector<float>(is_emulated ? 1 << 16 : 1 << 19, 1));
  const std::span<float> heard = bench.span<float>(data.size(), data.size());
  comm.all_reduce(data.first(1), ccl::sum, bench.stream());
  ccl::group([&] {
    comm.all_reduce(data.subspan(1), ccl::sum, bench.stream());
    comm.barrier(bench.stream());
  });
  ccl::group([&] {
    comm.send(data, peer, bench.stream());
    comm.recv(heard, peer, bench.stream());
  });
  CHECK(bench.download(heard) == std::vector<float>(data.size(), 2));
  CHECK_FALSE(comm.status());
}

TEST_CASE("on the GPU, processes get the same results, with and without registered buffers") {
  CCL_NEEDS_GPU();
  const auto [ranks, algorithm] =
      GENERATE(table<int, std::string>({{2, "auto"}, {2, "ring"}, {2, "tree"}, {3, "auto"}}));
  for (Process& rank :
       start_ranks("[sequence_rank]", ranks,
                   {{"CCL_ALGO", algorithm}, {"CCL_TAKE_TURNS", "0"}, {"CCL_DEBUG", "TRACE"}})) {
    const auto status = rank.wait();
    CAPTURE(ranks, algorithm, rank.output());
    CHECK(status == 0);
    CHECK(rank.printed(", Simple,"));
    if (algorithm == "auto") CHECK(rank.printed(", zero copy,"));
  }
}

TEST_CASE("processes that take turns on one GPU get the same results") {
  CCL_NEEDS_GPU();
  const auto [ranks, blocks] = GENERATE(table<int, std::string>({{2, "32"}, {3, "2"}, {4, "32"}}));
  const Environment settings{{"CUDA_VISIBLE_DEVICES", first_visible_gpu()},
                             {"CCL_MAX_CTAS", is_emulated ? "2" : blocks},
                             {"CCL_DEBUG", "INFO"}};
  for (Process& rank : start_ranks("[sequence_rank]", ranks, settings)) {
    const auto status = rank.wait();
    CAPTURE(ranks, rank.output());
    CHECK(status == 0);
    CHECK(rank.printed("the processes take turns"));
  }
}

TEST_CASE("through the proxy, processes get the same results") {
  CCL_NEEDS_GPU();
  for (Process& rank :
       start_ranks("[sequence_rank]", 2,
                   {{"CCL_P2P_DISABLE", "1"}, {"CCL_SHM_DISABLE", "1"}, {"CCL_DEBUG", "INFO"}})) {
    const auto status = rank.wait();
    CAPTURE(rank.output());
    CHECK(status == 0);
    CHECK(rank.printed("device proxy: for ranks"));
    CHECK(rank.printed(": Tcp"));
  }
}

// Processes, since the sanitizer runs the kernels of one process one at a time. Threads have only
// the guard regions round their buffers.
TEST_CASE("memcheck finds no bad access in the kernels") {
  CCL_NEEDS_GPU();
  if (is_emulated) CCL_SKIP("compute-sanitizer needs a GPU; the emulator checks accesses itself");
  if (Process{"/usr/bin/env", {"compute-sanitizer", "--version"}}.wait() != 0) {
    CCL_SKIP("compute-sanitizer is not on the PATH");
  }
  const auto [ranks, algorithm] =
      GENERATE(table<int, std::string>({{1, "auto"}, {2, "auto"}, {3, "ring"}, {3, "tree"}}));
  for (Process& rank : start_ranks("[sequence_rank]", ranks, {{"CCL_ALGO", algorithm}},
                                   {"/usr/bin/env", "compute-sanitizer", "--tool", "memcheck",
                                    "--report-api-errors", "no", "--error-exitcode", "1"})) {
    const auto status = rank.wait();
    if (rank.printed("Device not supported")) CCL_SKIP("compute-sanitizer cannot use this GPU");
    CAPTURE(ranks, algorithm, rank.output());
    CHECK(status == 0);
    CHECK(rank.printed("ERROR SUMMARY: 0 errors"));
  }
}
