#include <chrono>
#include <string>
#include <thread>

#include "../support/catch.hpp"
#include "../support/environment.hpp"
#include "../support/machines.hpp"
#include "../support/skip.hpp"
#include "floats.cuh"

using namespace ccl::testing;

TEST_CASE("the proxy says whom it serves, and why it stages") {
  CCL_NEEDS_GPU();
  const auto body = [](GpuCommunicator& comm, const Workbench& /*bench*/) {
    const std::string words = comm.describe();
    const std::string served = comm.rank() == 1 ? "for ranks 0 2;" : "for ranks 1;";
    expect(words.find("device proxy: " + served) != words.npos, "the proxy's peers in\n" + words);
    expect(words.find("no GPUDirect RDMA: the transport does not take device memory") != words.npos,
           "the reason in\n" + words);
  };
  REQUIRE_NOTHROW(run_on_gpus(3, room, body, {}, 2));
}

TEST_CASE("a graph is replayed through a proxy that has long been idle") {
  CCL_NEEDS_GPU();
  const std::size_t count = GENERATE(+small, +large);
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> data = filled(bench, count, 1);
    const Replay replay =
        bench.instantiate(bench.capture([&] { comm.all_reduce(data, ccl::sum, bench.stream()); }));
    comm.barrier();
    for (int round = 0; round < 3; ++round) {
      std::this_thread::sleep_for(std::chrono::milliseconds{100});
      bench.launch(replay);
      bench.wait();
    }
    expect_all(bench, data, 4 * 4 * 4);
    comm.check();
    comm.barrier();
  };
  REQUIRE_NOTHROW(run_on_gpus(4, room, body, {}, 2));
}

TEST_CASE("kernels run the plan of a topology file, on one node and on two") {
  CCL_NEEDS_GPU();
  const TemporaryDirectory folder;
  const Server square{4, 2, 1, [](int a, int b) { return a + b == 3 || (a ^ b) == 2 ? 2 : 0; }};
  const int hosts = GENERATE(1, 2);
  const ccl::Config config{.topo_file = folder.write("topo.xml", square.xml()),
                           .algo = GENERATE(ccl::Algorithm::automatic, ccl::Algorithm::tree)};
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    if (hosts == 1)
      expect(comm.describe().find("ring 0: 0 2 1 3\n") != std::string::npos, comm.describe());
    for (const std::size_t count : {+small, +medium, +large}) {
      const std::span<float> data = filled(bench, count, 1);
      comm.all_reduce(data, ccl::sum, bench.stream());
      expect_all(bench, data, comm.size());
    }
    comm.check();
  };
  REQUIRE_NOTHROW(run_on_gpus(4 * hosts, room, body, config, hosts));
}
