#include <array>
#include <ccl/detail/cuda/driver.hpp>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "../gpu/floats.cuh"
#include "../support/catch.hpp"
#include "../support/environment.hpp"
#include "../support/machines.hpp"

using namespace ccl::testing;

namespace {

/// TCP that passes for RDMA over two NICs, and records how they are used. Only in the emulator can
/// a socket read device memory.
struct TwoRails : ccl::Tcp {
  static inline std::mutex mutex;
  /// The lower rank, the higher rank, the channel and the rail of each end of a link.
  static inline std::set<std::array<int, 4>> links;
  /// The GPU and the rail of each block of device memory.
  static inline std::set<std::array<int, 2>> blocks;

  static int rail_of(const std::vector<std::string>& nics) { return nics.at(0).back() - '0'; }

  static std::vector<std::string> nics(ccl::TransportContext& /*context*/) {
    return {"ib0", "ib1"};
  }

  static ccl::Reach reach(ccl::TransportContext& /*context*/, int /*peer*/,
                          ccl::ByteView /*address*/) {
    return {
        .reached = true, .transport = "TwoRails", .offloaded = true, .takes_device_memory = true};
  }

  static ccl::Result<std::shared_ptr<void>> register_memory(ccl::TransportContext& /*context*/,
                                                            const ccl::Memory& memory) {
    const auto pointer =
        ccl::detail::PointerAttributes::of(*ccl::detail::CudaDriver::load(), memory.bytes.data());
    const std::lock_guard lock{mutex};
    for (const std::string& nic : memory.nics) blocks.insert({pointer.device, rail_of({nic})});
    return std::shared_ptr<void>{};
  }

  static ccl::Result<std::unique_ptr<ccl::Link>> connect(ccl::TransportContext& context,
                                                         const ccl::LinkSpec& spec,
                                                         ccl::ByteView address) {
    const std::lock_guard lock{mutex};
    links.insert({std::min(context.rank(), spec.peer), std::max(context.rank(), spec.peer),
                  static_cast<int>(spec.channel), rail_of(spec.nics)});
    return Tcp::connect(context, spec, address);
  }
};

/// Runs an all-reduce and an all-to-all on hosts of two GPUs, and returns rank 0's description. GPU
/// i of a host is beside its NIC i, and is the emulator's device i.
std::string run_on_rails(int hosts, ccl::Config config, int links_to_nvswitch = 6) {
  using Comm = ccl::Communicator<ccl::Stack<ccl::CudaP2p, ccl::InProcess, TwoRails>>;
  const TemporaryDirectory folder;
  config.topo_file = folder.write("topo.xml", Server{2, 2, 1, {}, links_to_nvswitch}.xml());
  config.max_ctas = 2;
  TwoRails::links.clear();
  TwoRails::blocks.clear();
  const int size = 2 * hosts;
  const auto bootstraps = ccl::InProcessBootstrap::create(size);
  std::vector<Workbench> benches;
  for (int rank = 0; rank < size; ++rank) {
    const ccl::detail::DeviceScope scope{rank % 2};
    benches.emplace_back(room);
  }
  std::string description;
  ccl::detail::FirstCause failures;
  const auto rank_main = [&](int rank) {
    ccl::Config own = patient(config);
    own.hostid = ccl::detail::text("host{}", rank / 2);
    Comm comm;
    failures.watch([&] {
      must(cudaSetDevice(rank % 2));
      comm = Comm{ccl::detail::item(bootstraps, rank), own};
      const Workbench& bench = ccl::detail::item(benches, rank);
      const std::size_t count = medium * static_cast<std::size_t>(size);
      const std::span<float> in = filled(bench, count, rank);
      const std::span<float> out = filled(bench, count, -1, count);
      comm.all_to_all(in, out, bench.stream());
      comm.all_reduce(in, ccl::sum, bench.stream());
      for (int peer = 0; peer < size; ++peer)
        expect_all(bench, out.subspan(medium * static_cast<std::size_t>(peer), medium), peer);
      expect_all(bench, in, size * (size - 1) / 2);
      if (rank == 0) description = comm.describe();
      comm.barrier();
    });
  };
  expect(!ccl::detail::run_in_parallel(size, rank_main), "the threads to start");
  failures.rethrow();
  return description;
}

int links_across_rails() {
  int count = 0;
  for (const auto& [low, high, channel, rail] : TwoRails::links)
    count += rail == 0 && TwoRails::links.contains({low, high, channel, 1}) ? 1 : 0;
  return count;
}

bool has(const std::string& words, const char* part) { return words.find(part) != words.npos; }

}  // namespace

TEST_CASE("device calls keep to one rail, through the GPU that is beside its NIC") {
  const std::string description = run_on_rails(GENERATE(2, 3), {});
  CAPTURE(description);
  CHECK(has(description, "payloads by GPUDirect RDMA, some through the GPUs of ranks 1 (PXN);"));
  CHECK(links_across_rails() == 0);
  CHECK(TwoRails::blocks == std::set<std::array<int, 2>>{{0, 0}, {1, 1}});
}

TEST_CASE("CCL_P2P_LEVEL turns peer access off, and the other rail's payloads are staged") {
  const std::string description = run_on_rails(2, {.p2p_level = ccl::PathLevel::pxb}, 0);
  CAPTURE(description);
  CHECK(has(description, "for ranks 2 3; payloads by GPUDirect RDMA, and some staged"));
  CHECK(links_across_rails() == 0);
}

TEST_CASE("CCL_CROSS_NIC=1 lets links cross rails, and CCL_NET_GDR_LEVEL=LOC stages them") {
  const std::string description =
      run_on_rails(2, {.net_gdr_level = ccl::PathLevel::loc, .cross_nic = 1});
  CAPTURE(description);
  CHECK(has(description, "beyond CCL_NET_GDR_LEVEL"));
  CHECK(links_across_rails() > 0);
  CHECK(TwoRails::blocks.empty());
}
