#include <future>
#include <thread>

#include "../support/catch.hpp"
#include "../support/own_ranks.hpp"
#include "../support/skip.hpp"
#include "floats.cuh"
#include "suspension.cuh"

using namespace ccl::testing;

namespace {

void sum_ones(GpuCommunicator& comm, const Workbench& bench, std::size_t count) {
  const std::span<float> data = filled(bench, count, 1);
  comm.all_reduce(data, ccl::sum, bench.stream());
  expect_all(bench, data, comm.size());
}

std::size_t free_device_memory(GpuCommunicator& comm) {
  std::size_t free = 0;
  std::size_t total = 0;
  comm.barrier();
  must(cudaMemGetInfo(&free, &total));
  comm.barrier();
  return free;
}

/// A graph and a message that has not been received must both outlast a suspension.
void suspend_and_resume(GpuCommunicator& comm, const Workbench& bench) {
  const std::span<float> data = bench.span<float>(small);
  const Replay replay =
      bench.instantiate(bench.capture([&] { comm.all_reduce(data, ccl::sum, bench.stream()); }));
  for (const int round : {1, 2}) {
    sum_ones(comm, bench, medium);
    if (comm.rank() == 0) comm.send(filled(bench, small, round), 1, bench.stream());
    bench.wait();
    const std::size_t before = free_device_memory(comm);
    const std::size_t releasable = set_suspended(comm, true);
    expect(free_device_memory(comm) >= before + releasable, "the memory to be free");
    set_suspended(comm, false);
    expect(free_device_memory(comm) < before + releasable, "the memory to be taken again");
    if (comm.rank() == 1) {
      comm.recv(data, 0, bench.stream());
      expect_all(bench, data, round);
    }
    (void)filled(bench, small, round);
    bench.launch(replay);
    expect_all(bench, data, round * comm.size());
  }
  // The communicator may also end while it is suspended.
  set_suspended(comm, true);
}

}  // namespace

TEST_CASE("a rank of the test of suspension", "[.][suspending_rank]") {
  select_gpu();
  const Workbench bench{room};
  auto comm = GpuCommunicator::from_environment();
  CHECK_NOTHROW(suspend_and_resume(comm, bench));
}

TEST_CASE("suspending gives the queues' memory back, and resuming restores them") {
  CCL_NEEDS_GPU();
  CHECK_NOTHROW(run_on_gpus(2, room, suspend_and_resume));
  for (Process& rank : start_ranks("[suspending_rank]", 2, {{"CCL_TAKE_TURNS", "0"}})) {
    const auto status = rank.wait();
    CAPTURE(rank.output());
    CHECK(status == 0);
  }
}

TEST_CASE("a device communicator grows") {
  CCL_NEEDS_GPU();
  const Workbench own_bench{room};
  std::future<void> newcomer;
  CHECK_NOTHROW(run_on_gpus(2, room, [&](GpuCommunicator& comm, const Workbench& bench) {
    sum_ones(comm, bench, small);
    comm.barrier();
    if (comm.rank() == 1) {
      newcomer = std::async(std::launch::async, [&own_bench, id = comm.invite()] {
        auto joined = GpuCommunicator::join(id, patient());
        sum_ones(joined, own_bench, medium);
        joined.barrier();
      });
    }
    while (comm.waiting() == 0) std::this_thread::sleep_for(std::chrono::milliseconds{1});
    comm = comm.grow();
    expect(comm.size() == 3, "three ranks");
    sum_ones(comm, bench, medium);
    comm.barrier();
  }));
  CHECK_NOTHROW(newcomer.get());
}
