#include <ccl/transport/net_plugin.hpp>
#include <filesystem>
#include <string>

#include "../gpu/floats.cuh"
#include "../support/catch.hpp"
#include "../support/environment.hpp"
#include "gpu/settings.hpp"

using namespace ccl::testing;

namespace {

/// Describes a host on which the test plugin's NIC shares a switch with one GPU.
std::string host_with_nic_near(int gpu) {
  return ccl::detail::text(
      R"(<system version="1"><cpu numaid="0"><pci busid="ffff:00:00.0" class="0x060400">
           <pci busid="{}"><gpu sm="90"/></pci>
           <pci busid="ffff:01:00.0"><nic><net name="loop0" speed="100000"/></nic></pci>
         </pci></cpu></system>)",
      ccl::emulator::bus_id_of(gpu));
}

}  // namespace

TEST_CASE("a plugin carries device memory in the way that it offers, from threads on its GPU") {
  // These are host memory alone, with device memory, and with dma-bufs.
  const std::string kinds = GENERATE("1", "3", "5");
  const std::string way = kinds == "1" ? "staged in pinned memory" : "by GPUDirect RDMA";
  const ScopedVariable memory{"LOOPBACK_NET_MEMORY", kinds};
  const std::filesystem::path tests =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  const TemporaryDirectory folder;
  const std::vector<Workbench> benches = make_benches(2, room);
  const auto bootstraps = ccl::InProcessBootstrap::create(2);
  ccl::detail::FirstCause failures;
  const auto run_rank = [&](int rank) {
    must(cudaSetDevice(rank));
    const std::string host = ccl::detail::text("host{}", rank);
    ccl::Communicator<ccl::Stack<ccl::CudaP2p, ccl::NetPlugin>> comm{
        ccl::detail::item(bootstraps, rank),
        {.net_plugin = tests / "libnccl-net-v11.so",
         .topo_file = folder.write(host, host_with_nic_near(rank)),
         .hostid = host}};
    expect(comm.describe().find(way) != std::string::npos, way + " in\n" + comm.describe());
    const Workbench& bench = ccl::detail::item(benches, rank);
    for (const std::size_t count : {+small, +large}) {
      const std::span<float> data = filled(bench, count, 1 + rank);
      comm.all_reduce(data, ccl::sum, bench.stream());
      expect_all(bench, data, 3);
    }
    // The progress thread has no GPU, and asks for this call's link.
    comm.barrier(ccl::async).wait();
    comm.check();
  };
  REQUIRE_FALSE(
      ccl::detail::run_in_parallel(2, [&](int rank) { failures.watch([&] { run_rank(rank); }); }));
  REQUIRE_NOTHROW(failures.rethrow());
}
