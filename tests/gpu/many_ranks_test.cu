#include <algorithm>
#include <string>
#include <vector>

#include "../support/catch.hpp"
#include "../support/own_ranks.hpp"
#include "../support/scenario.hpp"
#include "../support/skip.hpp"
#include "floats.cuh"

using namespace ccl::testing;

namespace {

using Kinds = std::vector<Collective>;

Kinds all_kinds() {
  Kinds kinds;
  for (int kind = 0; kind <= static_cast<int>(Collective::transfer); ++kind)
    kinds.push_back(static_cast<Collective>(kind));
  kinds.insert(kinds.end(), {Collective::gather_v, Collective::scatter_v});
  return kinds;
}

/// So many streams share hardware queues, in which a copy must not come between the ranks' kernels.
template <class Call>
void run_apart(GpuCommunicator& comm, const Workbench& bench, const Call& call) {
  if (!is_emulated) comm.barrier();
  call();
  if (!is_emulated) comm.barrier();
  bench.wait();
}

/// Makes one call of each kind, with about `count` elements in a part, and checks all memory.
void check_calls(GpuCommunicator& comm, const Workbench& bench, const Kinds& kinds,
                 std::size_t count) {
  for (const Collective kind : kinds) {
    const auto seed = static_cast<std::uint64_t>(kind);
    const Operation operation{kind, Arithmetic::float_sum, count, comm.size() - 3, false, true,
                              seed};
    ccl::Bytes image;
    ccl::Bytes expected;
    const RankPart part{operation, comm.rank(), comm.size(), image, expected};
    const std::span<std::byte> memory = bench.upload(image);
    run_apart(comm, bench, [&] { part.issue(comm, memory.data(), bench.stream()); });
    expect(bench.download(memory) == expected, "the result of " + operation.name());
  }
  comm.check();
}

/// Sends `from` to the ranks that are `first` to `end` places ahead, and receives a part of `to`
/// from those that are as far behind, in one group.
void exchange(GpuCommunicator& comm, const Workbench& bench, std::span<float> from,
              std::span<float> to, int first, int end) {
  ccl::group([&] {
    for (int distance = first; distance < end; ++distance) {
      const int behind = (comm.rank() + comm.size() - distance) % comm.size();
      comm.send(from, (comm.rank() + distance) % comm.size(), bench.stream());
      comm.recv(to.subspan(from.size() * static_cast<std::size_t>(behind), from.size()), behind,
                bench.stream());
    }
  });
}

void expect_ranks(const Workbench& bench, std::span<float> buffer, int ranks) {
  std::vector<float> expected;
  for (int rank = 0; rank < ranks; ++rank)
    expected.resize(expected.size() + buffer.size() / static_cast<std::size_t>(ranks),
                    static_cast<float>(rank));
  expect(bench.download(buffer) == expected, "a part from each rank");
}

void check_exchange_with_all(GpuCommunicator& comm, const Workbench& bench) {
  const std::span<float> from = filled(bench, small, comm.rank());
  const std::span<float> to =
      filled(bench, small * static_cast<std::size_t>(comm.size()), -1, small);
  // A group's second launch would hold up the other streams of its hardware queue.
  constexpr int in_one_launch = ccl::detail::LongWorkList::capacity / 2;
  for (int first = 0; first < comm.size(); first += in_one_launch) {
    const int end = std::min(first + in_one_launch, comm.size());
    run_apart(comm, bench, [&] { exchange(comm, bench, from, to, first, end); });
  }
  expect_ranks(bench, to, comm.size());
}

/// Returns the pinned memory of the rank's proxied queues, in KiB.
int pinned_kib(const GpuCommunicator& comm) {
  const std::string words = comm.describe();
  return std::stoi(words.substr(words.rfind(' ', words.find(" KiB pinned") - 1)));
}

}  // namespace

TEST_CASE("a queue to another node is made by the first call that uses it, even in a graph") {
  CCL_NEEDS_GPU();
  const bool transfers = GENERATE(false, true);
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::size_t all = small * static_cast<std::size_t>(comm.size());
    const std::span<float> from = filled(bench, all, comm.rank());
    const std::span<float> to = bench.span<float>(all, all);
    const auto call = [&] {
      if (transfers) return exchange(comm, bench, from.first(small), to, 0, comm.size());
      comm.all_to_all(from, to, bench.stream());
    };
    const auto check = [&](const auto& run) {
      filled(bench, all, -1, all);
      comm.barrier();
      run();
      expect_ranks(bench, to, comm.size());
      comm.barrier();
    };
    const int at_first = pinned_kib(comm);
    const Replay first = bench.instantiate(bench.capture(call));
    const int after_use = pinned_kib(comm);
    expect(after_use > at_first, "more queues after the first call");
    const Replay second = bench.instantiate(bench.capture(call));
    // Whichever runs first must find the queues, and the others must not reset them.
    const auto replay_first = [&] { bench.launch(first); };
    const auto replay_second = [&] { bench.launch(second); };
    for (int turn = comm.rank(); turn < comm.rank() + 4; ++turn) {
      if (turn % 3 == 0) check(replay_first);
      if (turn % 3 == 1) check(replay_second);
      if (turn % 3 == 2) check(call);
    }
    expect(pinned_kib(comm) == after_use, "no more queues after later calls");
    comm.check();
  };
  REQUIRE_NOTHROW(run_on_gpus(8, room, body, {}, 8));
}

TEST_CASE("a queue to another node is made while a kernel waits for that very call") {
  CCL_NEEDS_GPU();
  const std::vector<Workbench> others = make_benches(2, room);
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const Workbench& other = ccl::detail::item(others, comm.rank());
    const std::span<float> sum = filled(other, small, 1);
    const std::span<float> message = filled(bench, medium, comm.rank());
    comm.barrier();
    if (comm.rank() == 0) {
      comm.all_reduce(sum, ccl::sum, other.stream());
      comm.send(message, 1, bench.stream());
    } else {
      comm.recv(message, 0, bench.stream());
      bench.wait();
      comm.all_reduce(sum, ccl::sum, other.stream());
    }
    expect_all(bench, message, 0);
    expect_all(other, sum, 2);
    comm.check();
  };
  REQUIRE_NOTHROW(run_on_gpus(2, room, body, {}, 2));
}

#if defined(CCL_EMULATOR)

namespace {

/// Keeps the emulator's memory small, and allows for its speed.
ccl::Config for_many(int channels = 1) {
  return {.timeout = std::chrono::minutes{20}, .max_ctas = channels, .device_chunk_size = 8 << 10};
}

/// Runs a hidden case in a process whose emulator has these settings.
void run_alone(const std::string& tag, const Environment& settings) {
  for (Process& process : start_ranks(tag, 1, settings)) {
    const auto status = process.wait();
    CAPTURE(process.output());
    CHECK(status == 0);
  }
}

}  // namespace

TEST_CASE("66 threads of one node", "[.][many_of_one_node]") {
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    check_calls(comm, bench, all_kinds(), 3);
    check_exchange_with_all(comm, bench);
  };
  REQUIRE_NOTHROW(run_on_gpus(66, 64 << 10, body, for_many()));
}

TEST_CASE("every call is right on more than 64 ranks, with four blocks for all transfers") {
  run_alone("[many_of_one_node]", {{"EMULATOR_GPUS", "4"}, {"EMULATOR_SMS", "17"}});
}

TEST_CASE("rings and trees between nodes are right on more than 64 ranks") {
  using enum Collective;
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    check_calls(comm, bench, {all_reduce, broadcast, all_gather}, 3);
  };
  REQUIRE_NOTHROW(run_on_gpus(66, 64 << 10, body, for_many(8), 2));
}

// The next two need many cores, since every rank's proxy polls. Run the first with EMULATOR_SMS=17,
// and the second with EMULATOR_GPUS=8 and EMULATOR_HANG_MS=600000. On two cores that takes half an
// hour, and the thread named "emulator" needs a higher priority than the others.

TEST_CASE("every call is right on 66 ranks of two nodes", "[.][many_of_two_nodes]") {
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    check_calls(comm, bench, all_kinds(), 3);
    check_exchange_with_all(comm, bench);
  };
  REQUIRE_NOTHROW(run_on_gpus(66, 64 << 10, body, for_many(), 2));
}

TEST_CASE("calls are right on 1024 ranks of 32 nodes", "[.][thousand_ranks]") {
  using enum Collective;
  // The other calls would take a link to every rank, or a million steps round the ring.
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    check_calls(comm, bench, {all_reduce, barrier, reduce, broadcast, transfer}, 1);
  };
  REQUIRE_NOTHROW(run_on_gpus(1024, 64 << 10, body, for_many(), 32));
}

TEST_CASE("three threads on a GPU with two multiprocessors", "[.][crowded_gpu]") {
  try {
    run_on_gpus(3, 64, [](GpuCommunicator&, const Workbench&) {});
    FAIL("the communicator was made");
  } catch (const ccl::Error& error) {
    CHECK_NOTHROW(
        expect_error(error, ccl::Errc::invalid_argument,
                     "3 ranks share device 0, but it can run the kernels of only 2 at once"));
  }
}

TEST_CASE("33 threads on a GPU, with a long group", "[.][long_group]") {
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    const auto send_many = [&] {
      for (int index = 0; index < 241; ++index) comm.send(bench.span<float>(1), 1, bench.stream());
    };
    if (comm.rank() != 0) return;
    (void)error_of(comm, bench, [&] { ccl::group(send_many); });
    comm.check();
  };
  try {
    run_on_gpus(33, 64, body, for_many());
    FAIL("the group was launched");
  } catch (const ccl::Error& error) {
    CAPTURE(error.what());
    CHECK(std::string{error.what()}.find("can have only 240") != std::string::npos);
  }
}

TEST_CASE("a group of two launches is refused if the ranks share hardware queues") {
  run_alone("[long_group]", {{"EMULATOR_GPUS", "1"}});
}

TEST_CASE("a communicator is refused if a GPU cannot run all its ranks at once") {
  run_alone("[crowded_gpu]", {{"EMULATOR_GPUS", "1"}, {"EMULATOR_SMS", "2"}});
}

#else

TEST_CASE("every call is right on 128 ranks") {
  CCL_NEEDS_GPU();
  int processors = 0;
  must(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0));
  if (processors < 128) CCL_SKIP("the GPU has fewer than 128 multiprocessors");
  const int hosts = GENERATE(1, 2);
  CAPTURE(hosts);
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    check_calls(comm, bench, all_kinds(), 3);
    if (hosts == 1) check_calls(comm, bench, all_kinds(), 20'000);
    check_exchange_with_all(comm, bench);
  };
  ccl::Config config{.timeout = std::chrono::seconds{60}};
  // The one process would otherwise have to pin several GiB for all ranks' proxies.
  if (hosts > 1) config.device_chunk_size = 8 << 10;
  REQUIRE_NOTHROW(run_on_gpus(128, 21 << 20, body, config, hosts));
}

#endif
