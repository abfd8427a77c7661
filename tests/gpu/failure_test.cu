#include <ccl/detail/cuda/deferred_free.hpp>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "../support/catch.hpp"
#include "../support/own_ranks.hpp"
#include "../support/own_resources.hpp"
#include "../support/skip.hpp"
#include "floats.cuh"

using namespace ccl::testing;
using namespace std::chrono_literals;
using ccl::Errc;

TEST_CASE("ranks that disagree on the GPU get a mismatch that shows both calls") {
  CCL_NEEDS_GPU();
  const auto [usual, odd] = GENERATE(table<std::size_t, std::size_t>(
      {{small, 0}, {small, large}, {medium, medium + 1}, {large, large - 1}}));
  ccl::Config config;
  config.algo = GENERATE(ccl::Algorithm::automatic, ccl::Algorithm::ring);
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> all = filled(bench, large + 1, 1);
    const std::size_t count = comm.rank() == 2 ? odd : usual;
    comm.barrier(bench.stream());
    const ccl::Error error =
        error_of(comm, bench, [&] { comm.all_reduce(all.first(count), ccl::sum, bench.stream()); });
    for (const std::size_t shown : {usual, odd}) {
      expect_error(error, Errc::mismatch,
                   ccl::detail::text("all_reduce({} x float32, sum)", shown));
    }
    expect_poison(bench, all.first(count));
    expect_all(bench, all.subspan(count), 1);
  };
  const int hosts = GENERATE(1, 2);
  CAPTURE(usual, odd, *config.algo, hosts);
  REQUIRE_NOTHROW(run_on_gpus(4, room, body, config, hosts));
}

TEST_CASE("a kernel that waits ends on abort, on a timeout, and when the peer leaves") {
  CCL_NEEDS_GPU();
  const std::size_t count = GENERATE(+small, +large);
  const Errc ending = GENERATE(Errc::aborted, Errc::timeout, Errc::peer_lost);
  ccl::Config config;
  if (ending == Errc::timeout) config.timeout = 1s;
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> data = filled(bench, count, 1);
    comm.all_reduce(data, ccl::sum, bench.stream());
    bench.wait();
    comm.barrier();
    if (comm.rank() == 1) {
      std::this_thread::sleep_for(50ms);
      if (ending == Errc::aborted) comm.abort();
      while (ending == Errc::timeout && !comm.status()) std::this_thread::sleep_for(10ms);
      return;
    }
    const ccl::Error error = error_of(comm, bench, [&] {
      for (int call = 0; call < 3; ++call) comm.all_reduce(data, ccl::sum, bench.stream());
    });
    expect_error(error, ending, "rank 1");
    expect(error.culprit() == 1, "rank 1 to be the culprit");
    expect_poison(bench, data);
  };
  const int hosts = GENERATE(1, 2);
  CAPTURE(count, ending, hosts);
  REQUIRE_NOTHROW(run_on_gpus(3, room, body, config, hosts));
}

TEST_CASE("a kernel may fail in a channel that has queues only to its neighbours") {
  CCL_NEEDS_GPU();
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> data = filled(bench, large, 1);
    comm.barrier();
    if (comm.rank() == 1) {
      std::this_thread::sleep_for(200ms);
      return comm.abort();
    }
    const ccl::Error error =
        error_of(comm, bench, [&] { comm.all_reduce(data, ccl::sum, bench.stream()); });
    expect_error(error, Errc::aborted, "rank 1");
    expect_all(bench, filled(bench, small, 4), 4);
  };
  const auto algorithm = GENERATE(ccl::Algorithm::ring, ccl::Algorithm::tree);
  CAPTURE(algorithm);
  REQUIRE_NOTHROW(run_on_gpus(7, room, body, {.algo = algorithm}, 7));
}

TEST_CASE("a rank of the test of a killed process", "[.][doomed_rank]") {
  select_gpu();
  const Workbench bench{room};
  auto comm = GpuCommunicator::from_environment();
  ccl::Registration registration = comm.register_buffer(bench.bytes());
  const std::span<float> data = filled(bench, large, 0);
  const ccl::Error error = error_of(comm, bench, [&] {
    for (int call = 0;; ++call) {
      comm.all_reduce(data, ccl::sum, bench.stream());
      bench.wait();
      if (call == 3) expect(std::puts("running") >= 0 && std::fflush(stdout) == 0, "to print");
    }
  });
  CHECK(error.code() == Errc::peer_lost);
  CHECK(error.culprit() == 1);
  CHECK_NOTHROW(expect_all(bench, filled(bench, small, 4), 4));
  registration = {};
  comm = {};
  CHECK_FALSE(ccl::detail::DeferredFree::is_pending());
  CHECK(Resources::now().shared_mappings == 0);
}

TEST_CASE("a process that is killed in mid-call is named, and the survivor's GPU stays usable") {
  CCL_NEEDS_GPU();
  const Environment settings =
      GENERATE(Environment{{"CCL_TAKE_TURNS", "0"}}, Environment{{"CCL_TAKE_TURNS", "1"}},
               Environment{{"CCL_CUMEM_ENABLE", "0"}}, Environment{{"CCL_P2P_DISABLE", "1"}},
               Environment{{"CCL_P2P_DISABLE", "1"}, {"CCL_CUMEM_ENABLE", "0"}},
               Environment{{"CCL_P2P_DISABLE", "1"}, {"CCL_SHM_DISABLE", "1"}});
  std::list<Process> ranks = start_ranks("[doomed_rank]", 2, settings);
  CHECK(ranks.back().wait_for("running"));
  ranks.back().kill();
  const auto status = ranks.front().wait();
  CAPTURE(ranks.front().output(), ranks.back().output());
  CHECK(status == 0);
}

TEST_CASE("a mismatch on the GPU shows both lines, in graph replays too") {
  CCL_NEEDS_GPU();
  const bool captured = GENERATE(false, true);
  const bool meet = GENERATE(false, true);
  constexpr int line = __LINE__;
  const auto call = [meet](GpuCommunicator& comm, std::span<float> data, cudaStream_t stream) {
    if (comm.rank() != 0) return comm.broadcast(data, meet ? 1 : 0, stream);
    comm.broadcast(data.first(meet ? 1 : data.size()), 1, stream);
  };
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> data = filled(bench, large, 1);
    const auto calls = [&] {
      comm.barrier(bench.stream());
      call(comm, data, bench.stream());
    };
    const Replay replay = captured ? bench.instantiate(bench.capture(calls)) : nullptr;
    comm.barrier();
    const ccl::Error error = error_of(comm, bench, [&] {
      comm.barrier(bench.stream());
      captured ? bench.launch(replay) : calls();
      comm.barrier(bench.stream());
    });
    expect_error(error, Errc::mismatch, "rank 0 is in device call 3, broadcast(");
    for (const int below : {2, 3})
      expect_error(error, Errc::mismatch, ccl::detail::text("_test.cu:{}", line + below));
    expect(error.culprit() == 0, std::string{"rank 0 to be the culprit: "} + error.what());
  };
  const int hosts = GENERATE(1, 2);
  CAPTURE(captured, meet, hosts);
  REQUIRE_NOTHROW(run_on_gpus(4, room, body, {}, hosts));
}

TEST_CASE("a rank whose kernel waits for one that has finished gets a mismatch") {
  CCL_NEEDS_GPU();
  const bool captured = GENERATE(false, true);
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> data = filled(bench, small, comm.rank());
    const auto call = [&] { comm.broadcast(data, comm.rank() == 2 ? 1 : 0, bench.stream()); };
    const Replay replay = captured ? bench.instantiate(bench.capture(call)) : nullptr;
    comm.barrier();
    const ccl::Error error = error_of(comm, bench, [&] {
      captured ? bench.launch(replay) : call();
      while (!comm.status()) std::this_thread::sleep_for(1ms);
    });
    expect_error(error, Errc::mismatch,
                 "rank 2 is in device call 1, broadcast(5 x float32, root 1) at");
    expect_error(error, Errc::mismatch, "root 0) at");
    expect(error.culprit() == 2, "rank 2 to be the culprit");
  };
  CAPTURE(captured);
  REQUIRE_NOTHROW(run_on_gpus(4, room, body, {.algo = ccl::Algorithm::direct}));
}

TEST_CASE("a rank of the test of exit", "[.][exiting_rank]") {
  select_gpu();
  const Workbench bench{room};
  auto comm = GpuCommunicator::from_environment();
  const std::span<float> data = filled(bench, small, 1);
  comm.all_reduce(data, ccl::sum, bench.stream());
  expect_all(bench, data, 2);
  if (comm.rank() == 0) {
    // As at exit, only with time for the control thread to look at its memory again.
    must(cudaDeviceReset());
    std::this_thread::sleep_for(100ms);
    std::exit(0);
  }
  const ccl::Error error = error_of(comm, bench, [&] { comm.barrier(bench.stream()); });
  expect_error(error, Errc::peer_lost, "rank 0 destroyed its communicator or exited");
  std::exit(0);
}

TEST_CASE(
    "a process may exit with its communicator alive, and is named by kernels that wait for it") {
  CCL_NEEDS_GPU();
  const std::string by_proxy = GENERATE("0", "1");
  for (Process& rank : start_ranks(
           "[exiting_rank]", 2, {{"CCL_P2P_DISABLE", by_proxy}, {"CCL_SHM_DISABLE", by_proxy}})) {
    const auto status = rank.wait();
    CAPTURE(rank.output());
    CHECK(status == 0);
  }
}

TEST_CASE("a device send and recv that differ are a mismatch, and a recv ends if its peer leaves") {
  CCL_NEEDS_GPU();
  const bool leaves = GENERATE(false, true);
  REQUIRE_NOTHROW(run_on_gpus(2, room, [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> data = filled(bench, small + 1, comm.rank());
    comm.barrier();
    if (comm.rank() == 0) {
      if (!leaves) comm.send(data, 1, bench.stream());
      while (!leaves && !comm.status()) std::this_thread::sleep_for(1ms);
      return;
    }
    const ccl::Error error =
        error_of(comm, bench, [&] { comm.recv(data.first(small), 0, bench.stream()); });
    expect_error(error, leaves ? Errc::peer_lost : Errc::mismatch, "(5 x float32) from rank 0 at ");
    expect(error.culprit() == 0, "rank 0 to be the culprit");
    expect_poison(bench, data.first(small));
    expect_all(bench, data.last(1), 1);
  }));
}

TEST_CASE("a timeout on the GPU names the absent rank, and the rest shrink and go on") {
  CCL_NEEDS_GPU();
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> data = filled(bench, large, 1);
    comm.barrier();
    if (comm.rank() == 2) {
      while (!comm.status()) std::this_thread::sleep_for(10ms);
      return;
    }
    const ccl::Error error =
        error_of(comm, bench, [&] { comm.all_reduce(data, ccl::sum, bench.stream()); });
    expect_error(error, Errc::timeout, "is late");
    expect(error.culprit() == 2, std::string{"rank 2 to be the culprit: "} + error.what());
    filled(bench, large, 1);
    GpuCommunicator rest = comm.shrink();
    rest.all_reduce(data, ccl::sum, bench.stream());
    expect_all(bench, data, 4);
    rest.check();
  };
  REQUIRE_NOTHROW(
      run_on_gpus(5, room, body, {.timeout = 2s, .algo = ccl::Algorithm::ring}, GENERATE(1, 2)));
}

TEST_CASE("with hold_on_failure, a failed call holds its stream until this rank aborts") {
  CCL_NEEDS_GPU();
  const std::size_t count = GENERATE(+small, +medium, +large);
  const bool transfer = GENERATE(false, true);
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> data = filled(bench, count, 1);
    comm.all_reduce(data, ccl::sum, bench.stream());
    comm.synchronize();
    expect(cudaStreamQuery(bench.stream()) == cudaSuccess, "synchronize to wait for the kernel");
    if (comm.rank() == 0 && transfer) comm.recv(data, 1, bench.stream());
    if (comm.rank() == 0 && !transfer) comm.all_reduce(data, ccl::sum, bench.stream());
    while (comm.rank() == 0 && !comm.status()) std::this_thread::sleep_for(10ms);
    std::this_thread::sleep_for(200ms);
    const bool is_held = cudaStreamQuery(bench.stream()) == cudaErrorNotReady;
    comm.abort();
    bench.wait();
    expect(is_held == (comm.rank() == 0), "the stream to be held on the rank that made the call");
  };
  CAPTURE(count, transfer);
  REQUIRE_NOTHROW(run_on_gpus(2, room, body, {.hold_on_failure = true}));
}
