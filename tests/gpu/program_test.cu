#include <cstdint>
#include <string>
#include <vector>

#include "../support/catch.hpp"
#include "../support/own_ranks.hpp"
#include "../support/skip.hpp"
#include "floats.cuh"
#include "random_program.cuh"

using namespace ccl::testing;

namespace {

/// `TEST_SEED` picks other programs.
std::uint64_t first_program() {
  const char* const seed = std::getenv("TEST_SEED");
  return seed != nullptr ? std::stoull(seed) * 1000 : 0;
}

TEST_CASE("random programs of threads match a serial reference") {
  CCL_NEEDS_GPU();
  // The ranks use peer access, host memory, the proxy, or two of those at once. With two ranks,
  // every send shares its queues with a receive.
  const auto [ranks, hosts, without_p2p] = GENERATE(table<int, int, bool>({{2, 1, false},
                                                                           {3, 1, false},
                                                                           {4, 1, false},
                                                                           {2, 1, true},
                                                                           {2, 2, false},
                                                                           {3, 3, false},
                                                                           {4, 2, false}}));
  const std::uint64_t seed = first_program() + static_cast<std::uint64_t>(100 * ranks + 20 * hosts);
  // Ranks that share a GPU must leave room for all of each other's kernels.
  const ccl::Config config{.max_ctas = 12 / ranks, .p2p_disable = without_p2p};
  const std::vector<Workbench> others = make_benches(ranks, 16);
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    run_random_programs(comm, bench, ccl::detail::item(others, comm.rank()), seed,
                        is_emulated ? 8 : 20);
  };
  CAPTURE(ranks, hosts, without_p2p);
  CHECK_NOTHROW(run_on_gpus(ranks, RandomProgram::memory, body, config, hosts));
}

TEST_CASE("a rank of the test of random programs", "[.][program_rank]") {
  select_gpu();
  const Workbench first{RandomProgram::memory};
  const Workbench second{16};
  auto comm = GpuCommunicator::from_environment();
  const ccl::Registration registration = comm.register_buffer(first.bytes());
  const std::uint64_t seed = std::stoull(std::getenv("SEED"));
  REQUIRE_NOTHROW(run_random_programs(comm, first, second, seed, is_emulated ? 6 : 12));
}

TEST_CASE("random programs of processes match a serial reference") {
  CCL_NEEDS_GPU();
  const auto [ranks, name, value] =
      GENERATE(table<int, std::string, std::string>({{2, "CCL_TAKE_TURNS", "1"},
                                                     {3, "CCL_TAKE_TURNS", "1"},
                                                     {3, "CCL_TAKE_TURNS", "0"},
                                                     {2, "CCL_P2P_DISABLE", "1"},
                                                     {2, "CCL_SHM_DISABLE", "1"}}));
  const std::string seed =
      std::to_string(first_program() + 900 + 12 * static_cast<std::size_t>(ranks));
  Environment settings{{name, value}, {"SEED", seed}};
  // With neither shared memory nor peer access, the ranks use the proxy.
  if (name == "CCL_SHM_DISABLE") settings["CCL_P2P_DISABLE"] = "1";
  // Processes take turns only if they share a GPU.
  if (name == "CCL_TAKE_TURNS" && value == "1")
    settings["CUDA_VISIBLE_DEVICES"] = first_visible_gpu();
  for (Process& rank : start_ranks("[program_rank]", ranks, settings)) {
    const auto status = rank.wait();
    CAPTURE(ranks, name, value, rank.output());
    CHECK(status == 0);
  }
}

TEST_CASE("a group may exchange several messages of different sizes through the proxy") {
  CCL_NEEDS_GPU();
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    const int peer = 1 - comm.rank();
    const std::span<float> own = filled(bench, large, comm.rank());
    for (int round = 0; round < 12; ++round) {
      const auto size = [&](int from, int turn) {
        return large >> (round * (from + 2) + turn * 3 + from) % 6;
      };
      const auto inbox = [&](int turn) {
        return bench.span<float>(size(peer, turn), turn == 0 ? large : 2 * large);
      };
      ccl::group([&] {
        for (int turn = 0; turn < 2; ++turn) {
          comm.send(own.first(size(comm.rank(), turn)), peer, bench.stream());
          comm.recv(inbox(turn), peer, bench.stream());
        }
      });
      for (int turn = 0; turn < 2; ++turn) expect_all(bench, inbox(turn), peer);
    }
    comm.check();
  };
  REQUIRE_NOTHROW(run_on_gpus(2, room, body, {}, 2));
}

TEST_CASE("replays and plain calls run in the order in which they were launched, on any streams") {
  CCL_NEEDS_GPU();
  const std::vector<Workbench> others = make_benches(2, 16);
  REQUIRE_NOTHROW(run_on_gpus(2, room, [&](GpuCommunicator& comm, const Workbench& bench) {
    const Workbench& other = ccl::detail::item(others, comm.rank());
    const std::span<float> data = filled(bench, medium, 1);
    const auto sum_on = [&](const Workbench& on) { comm.all_reduce(data, ccl::sum, on.stream()); };
    const Replay twice = bench.instantiate(bench.capture([&] { sum_on(bench), sum_on(bench); }));
    const Replay once = other.instantiate(other.capture([&] { sum_on(other); }));
    comm.barrier();
    for (int round = 0; round < 5; ++round) {
      if (comm.rank() == round % 2) std::this_thread::sleep_for(std::chrono::milliseconds{1});
      bench.launch(twice);
      sum_on(other);
      other.launch(once);
    }
    comm.synchronize();
    expect(cudaStreamQuery(other.stream()) == cudaSuccess, "synchronize to wait for a replay");
    expect_all(bench, data, 1 << 20);
    comm.barrier();
  }));
}

TEST_CASE("calls of a group that build on each other's results keep their order on the GPU") {
  CCL_NEEDS_GPU();
  REQUIRE_NOTHROW(run_on_gpus(2, room, [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> data = filled(bench, 40'000, 1);
    ccl::group([&] {
      for (int call = 0; call < 5; ++call) {
        comm.all_reduce(data, ccl::sum, bench.stream());
        comm.all_reduce(data.last(100), ccl::sum, bench.stream());
      }
    });
    expect_all(bench, data.first(data.size() - 100), 1 << 5);
    expect_all(bench, data.last(100), 1 << 10);

    const std::span<float> whole = filled(bench, large, 1 - comm.rank());
    const std::span<float> tail = filled(bench, 100, 2, large);
    ccl::group([&] {
      if (comm.rank() == 0)
        return comm.send(whole, 1, bench.stream()), comm.send(tail, 1, bench.stream());
      comm.recv(whole, 0, bench.stream()), comm.recv(whole.last(100), 0, bench.stream());
    });
    expect_all(bench, whole.last(100), 1 + comm.rank());

    const auto races = [&] {
      ccl::group([&] {
        comm.send(whole, 1 - comm.rank(), bench.stream()),
            comm.recv(whole, 1 - comm.rank(), bench.stream());
      });
    };
    expect_error(error_of(comm, bench, races), ccl::Errc::invalid_argument, "overlap");
  }));
}

}  // namespace
