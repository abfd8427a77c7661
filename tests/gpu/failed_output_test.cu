#include <chrono>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "../support/catch.hpp"
#include "../support/own_ranks.hpp"
#include "../support/scenario.hpp"
#include "../support/skip.hpp"
#include "floats.cuh"

using namespace ccl::testing;
using namespace std::chrono_literals;

namespace {

TEST_CASE("a failed call and each later one fill their outputs with 0xFF, and nothing else") {
  CCL_NEEDS_GPU();
  const std::size_t max_bytes = GENERATE(100U, 100'000U, 3'000'000U);
  const bool grouped = GENERATE(false, true);
  const int hosts = GENERATE(1, 2);
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    std::mt19937_64 random{max_bytes};
    ccl::Bytes before;
    ccl::Bytes after;
    std::vector<RankPart> parts;
    for (int kind = 0; kind <= static_cast<int>(Collective::scatter_v); ++kind) {
      Operation operation = draw_operation(random, comm.size(), max_bytes);
      operation.collective = static_cast<Collective>(kind);
      operation.root = kind == static_cast<int>(Collective::transfer) ? 1 : 0;
      operation.in_place = false;
      // The absent rank's neighbour alone would finish a transfer.
      if (grouped && operation.collective == Collective::transfer) continue;
      parts.emplace_back(operation, comm.rank(), comm.size(), before, after).expect_failure(after);
    }
    const auto calls = [&] {
      for (const RankPart& part : parts) part.issue(comm, bench.bytes().data(), bench.stream());
    };
    const std::span<std::byte> memory = bench.upload(before);
    comm.barrier();
    if (comm.rank() != 2) grouped ? ccl::group(calls) : calls();
    comm.barrier();
    if (comm.rank() == 2) return std::this_thread::sleep_for(50ms), comm.abort();
    expect(bench.download(memory) == after, "0xFF in the outputs of the kernels");

    bench.upload(before);
    for (const RankPart& part : parts) {
      const auto call = [&] { part.issue(comm, memory.data(), bench.stream()); };
      if (part.operation().collective == Collective::transfer) break;
      expect_error(error_of(comm, bench, call), ccl::Errc::aborted, "rank 2");
      expect(part.has_failed(bench.download(memory)), "0xFF from " + part.operation().name());
    }
  };
  CAPTURE(max_bytes, grouped, hosts);
  REQUIRE_NOTHROW(run_on_gpus(3, 30 * (max_bytes + 1024), body, {}, hosts));
}

TEST_CASE("a failed broadcast in place leaves the root's data as it is") {
  CCL_NEEDS_GPU();
  REQUIRE_NOTHROW(run_on_gpus(2, room, [](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> data = filled(bench, large, 7);
    if (comm.rank() == 1) return;
    (void)error_of(comm, bench, [&] { comm.broadcast(data, 0, bench.stream()); });
    expect_all(bench, data, 7);
  }));
}

/// Takes its time once, on the element that holds 2.
struct SlowSum {
  std::uint64_t delay_ns;

  __host__ __device__ float operator()(float a, float b) const {
#if defined(__CUDA_ARCH__) || defined(CCL_EMULATOR)
    const std::uint64_t start = ccl::detail::kernels::nanoseconds();
    while (a == 2 && ccl::detail::kernels::nanoseconds() - start < delay_ns) __nanosleep(1000);
#endif
    return a + b;
  }
};

TEST_CASE("a zero-copy call that fails ends only when a slow peer has left its buffers") {
  CCL_NEEDS_GPU();
  REQUIRE_NOTHROW(run_on_gpus(2, room, [](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> data = filled(bench, large, 1);
    filled(bench, 1, 2, large - 1);
    comm.barrier();
    comm.all_reduce(data, SlowSum{1'500'000'000}, bench.stream());
    std::this_thread::sleep_for(100ms);
    if (comm.rank() == 0) comm.abort();
    if (comm.rank() == 1) bench.wait();
    (void)error_of(comm, bench, [&] {
      try {
        comm.synchronize();
      } catch (const ccl::Error&) {
        expect(cudaStreamQuery(bench.stream()) == cudaSuccess, "synchronize to wait for the peer");
        throw;
      }
    });
    if (comm.rank() == 1) return;
    filled(bench, large, 5);
    std::this_thread::sleep_for(1s);
    expect_all(bench, data, 5);
  }));
}

TEST_CASE("a rank of the test of device calls that nobody asks about", "[.][careless_gpu_rank]") {
  select_gpu();
  const Workbench bench{room};
  auto comm = GpuCommunicator::from_environment();
  const std::string way = std::getenv("WAY");
  const std::span<float> data = filled(bench, small, 1);
  if (way == "sends") {
    const auto transfer = [&] {
      comm.rank() == 0 ? comm.send(data, 1, bench.stream()) : comm.recv(data, 0, bench.stream());
    };
    const Replay replay = bench.instantiate(bench.capture(transfer));
    transfer();
    for (int turn = comm.rank(); turn < 2; ++turn) bench.launch(replay);
    bench.wait();
    return comm.barrier();
  }
  comm.all_reduce(data, ccl::sum, bench.stream());
  bench.wait();
  if (comm.rank() == 1) return;
  comm.all_reduce(data, ccl::sum, bench.stream());
  REQUIRE_NOTHROW(expect_poison(bench, data));
  if (way == "exits") std::exit(0);
}

TEST_CASE("a device call that fails unasked is printed, and denies a successful exit") {
  CCL_NEEDS_GPU();
  const std::string way = GENERATE("returns", "exits");
  std::list<Process> ranks = start_ranks("[careless_gpu_rank]", 2, {{"WAY", way}});
  CHECK(ranks.front().wait() == 1);
  CHECK(ranks.back().wait() == 0);
  CAPTURE(way, ranks.front().output());
  CHECK(ranks.front().printed("never asked: peer_lost: rank 1"));
  CHECK_FALSE(ranks.front().printed("FAILED"));
}

TEST_CASE("a device send that is never received is reported, from a graph too") {
  CCL_NEEDS_GPU();
  std::string output;
  for (Process& rank : start_ranks("[careless_gpu_rank]", 2, {{"WAY", "sends"}})) {
    CHECK(rank.wait() == 0);
    output += rank.output();
  }
  CAPTURE(output);
  CHECK(output.find("rank 1 never received 1 device send from rank 0, made at ") != output.npos);
}

TEST_CASE("an exception does not wait for a kernel whose peer is absent, and its rank is named") {
  CCL_NEEDS_GPU();
  REQUIRE_NOTHROW(run_on_gpus(2, room, [](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> data = filled(bench, small, 1);
    try {
      GpuCommunicator own = comm.split(0, 0);
      if (comm.rank() == 1)
        return expect_error(error_of(own, bench, [&] { own.barrier(); }), ccl::Errc::aborted,
                            "threw an exception");
      own.recv(data, 1, bench.stream());
      throw std::logic_error{"a bug"};
    } catch (const std::logic_error&) {
      expect_poison(bench, data);
    }
  }));
}

}  // namespace
