#include <atomic>
#include <string>
#include <thread>

#include "../gpu/floats.cuh"
#include "../support/catch.hpp"
#include "../support/own_ranks.hpp"

using namespace ccl::testing;

namespace {

/// Runs two processes, and returns the log of the first.
std::string log_of_pair(const std::string& tag, Environment settings) {
  settings["CCL_DEBUG"] = "INFO";
  std::string log;
  for (Process& rank : start_ranks(tag, 2, settings)) {
    const auto status = rank.wait();
    CAPTURE(rank.output());
    CHECK(status == 0);
    if (log.empty()) log = rank.output();
  }
  return log;
}

bool has(const std::string& words, const char* part) { return words.find(part) != words.npos; }

void sum_ones(GpuCommunicator& comm, const Workbench& bench) {
  const std::span<float> data = filled(bench, large, 1);
  comm.all_reduce(data, ccl::sum, bench.stream());
  expect_all(bench, data, comm.size());
}

__global__ void wait_until_set(const std::uint32_t* flag) {
  while (ccl::detail::kernels::load_relaxed(flag) == 0) continue;
}

}  // namespace

TEST_CASE("a rank of the tests of drivers", "[.][summing_rank]") {
  select_gpu();
  const Workbench bench{room};
  auto comm = GpuCommunicator::from_environment();
  CHECK_NOTHROW(sum_ones(comm, bench));
}

TEST_CASE("two threads of the tests of drivers", "[.][summing_threads]") {
  CHECK_NOTHROW(run_on_gpus(2, room, sum_ones));
}

TEST_CASE("ranks take the best route that the driver offers") {
  const std::string tag = GENERATE("[summing_rank]", "[summing_threads]");
  const std::string lacks = GENERATE("vmm", "vmm,ipc", "p2p", "p2p,host-vmm", "p2p,vmm");
  const std::string log = log_of_pair(tag, {{"EMULATOR_LACKS", lacks}});
  const bool on_host = has(lacks, "p2p") || (has(lacks, "ipc") && tag == "[summing_rank]");
  CAPTURE(tag, lacks, log);
  CHECK(has(log, "device queues in host memory") == on_host);
  CHECK(has(log, "passes through host memory, since") == on_host);
  CHECK_FALSE(has(log, "device proxy"));
}

TEST_CASE("MIG instances are separate GPUs, although they have one bus ID") {
  const std::string log = log_of_pair(
      "[summing_rank]", {{"EMULATOR_MIG", "1"}, {"EMULATOR_SMS", "4"}, {"CCL_MAX_CTAS", "4"}});
  CAPTURE(log);
  CHECK(has(log, "up to 4 blocks"));
  CHECK(has(log, "device queues in host memory"));
  CHECK_FALSE(has(log, "ranks share device"));
}

TEST_CASE("hosts with one name and the same bus IDs do not share their GPUs") {
  const bool same_gpu = GENERATE(false, true);
  std::list<Process> ranks;
  for (const char* const rank : {"0", "1"}) {
    ranks.emplace_back(std::filesystem::read_symlink("/proc/self/exe"),
                       std::vector<std::string>{"[summing_rank]"},
                       Environment{{"CCL_RANK", rank},
                                   {"CCL_SIZE", "2"},
                                   {"CCL_SECRET", std::to_string(::getpid()) + "hosts"},
                                   {"CCL_HOSTID", rank},
                                   {"CCL_SOCKET_IFNAME", "lo"},
                                   {"CCL_DEBUG", "INFO"},
                                   {"CCL_MAX_CTAS", "4"},
                                   {"EMULATOR_GPUS", "1"},
                                   {"EMULATOR_SMS", "4"},
                                   {"EMULATOR_HOST", same_gpu ? "0" : rank}});
  }
  for (Process& rank : ranks) {
    const auto status = rank.wait();
    CAPTURE(same_gpu, rank.output());
    CHECK(status == 0);
    CHECK(rank.printed(same_gpu ? "up to 2 blocks" : "up to 4 blocks"));
  }
}

TEST_CASE("a rank of the test of a registration's end", "[.][dropping_rank]") {
  const Workbench bench{room};
  auto comm = GpuCommunicator::from_environment();
  ccl::Registration registration = comm.register_buffer(bench.bytes());
  const std::span<float> data = filled(bench, large, 1);
  void* flag = nullptr;
  must(cudaMallocHost(&flag, sizeof(std::uint32_t)));
  const Owned<void, &cudaFreeHost> owner{flag};
  std::array<void*, 1> arguments{&flag};
  must(cudaLaunchKernel(ccl::detail::kernel_address(&wait_until_set), 1, 1, arguments.data(), 0,
                        bench.stream()));
  // Closing the peer's buffer waits for that kernel, and the call is made meanwhile.
  std::jthread other{[&] { registration = {}; }};
  std::this_thread::sleep_for(std::chrono::milliseconds{200});
  comm.all_reduce(data, ccl::sum, bench.stream());
  std::atomic_ref{*static_cast<std::uint32_t*>(flag)}.store(1);
  other.join();
  CHECK_NOTHROW(expect_all(bench, data, 2));
}

TEST_CASE("a call does not use a registration that another thread is ending") {
  for (Process& rank :
       start_ranks("[dropping_rank]", 2,
                   {{"EMULATOR_GPUS", "1"}, {"CCL_TAKE_TURNS", "0"}, {"CCL_DEBUG", "TRACE"}})) {
    const auto status = rank.wait();
    CAPTURE(rank.output());
    CHECK(status == 0);
    CHECK(rank.printed(", Simple,"));
  }
}
