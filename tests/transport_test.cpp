#include <ccl/ccl.hpp>
#include <chrono>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "support/catch.hpp"
#include "support/sampling.hpp"
#include "support/skip.hpp"
#include "support/sockets.hpp"
#include "support/worker_job.hpp"

namespace {

using namespace ccl::testing;
using ccl::detail::text;

/// Nothing, fewer elements than ranks, an odd number, and more than a link holds at once.
const std::string sums = "sum:0 sum:1 sum:2 sum:1001 sum:300007";
const std::string all_calls = "sum:9001 others:0 others:3 others:9001 split";

void check_transport(const WorkerJob& job, int a, int b, const std::string& transport) {
  job.check_said(a, text("to rank {} ", b), text("): {} (", transport));
  job.check_said(b, text("to rank {} ", a), text("): {} (", transport));
}

void check_sums_over(const std::string& stack) {
  const std::string algorithm = GENERATE("ring", "tree", "direct", "auto");
  const int size = GENERATE(1, 2, 3, 4, 5);
  if (!is_sampled()) return;
  CAPTURE(algorithm, size);
  WorkerJob::over(stack, size, sums, {{"CCL_ALGO", algorithm}}).require_success(size);
}

TEST_CASE("all_reduce is right between threads", "[transport]") { check_sums_over("in_process"); }
TEST_CASE("all_reduce is right over Shm", "[transport]") { check_sums_over("shm"); }
TEST_CASE("all_reduce is right over Tcp", "[transport]") { check_sums_over("tcp"); }

TEST_CASE("every operation is right over each stack", "[transport]") {
  const auto [stack, transport] =
      GENERATE(table<std::string, std::string>({{"in_process", "InProcess"},
                                                {"shm", "Shm"},
                                                {"tcp", "Tcp"},
                                                {"host", "Shm"},
                                                {"nested", "Shm"}}));
  const int size = GENERATE(1, 2, 5);
  if (!is_sampled()) return;
  CAPTURE(stack, size);
  WorkerJob job = WorkerJob::over(stack, size, all_calls + " describe");
  job.require_success(size);
  for (int peer = 1; peer < size; ++peer) check_transport(job, 0, peer, transport);
}

TEST_CASE("parts that take several messages arrive whole", "[transport]") {
  WorkerJob::over(GENERATE("in_process", "shm", "tcp"), 3, "others:40009").require_success(3);
}

TEST_CASE("threads can use the transports that are meant for processes", "[transport]") {
  const auto [stack, transport] =
      GENERATE(table<std::string, std::string>({{"shm", "Shm"}, {"tcp", "Tcp"}}));
  const std::string ranks = GENERATE("local:3", "threads:0:3:3");
  WorkerJob job;
  job.start(text("{} {} {} describe", stack, ranks, all_calls));
  job.require_success(3);
  check_transport(job, 0, 2, transport);
}

TEST_CASE("over Shm, a payload for all stays until its slowest reader has it", "[transport]") {
  // Within a slot and beyond, and enough of them to go round the outbox several times.
  const std::size_t count = GENERATE(100U, 2000U);
  const ccl::Config config{.algo = ccl::Algorithm::direct, .host_chunk_size = 8192};
  std::vector<int> wrong(4);
  const auto body = [&](ccl::Communicator<ccl::Shm>& comm) {
    std::vector<int> expected(count);
    for (int call = 0; call < 400; ++call) {
      // The root hears only from the last rank, and so runs ahead of this one.
      if (comm.rank() == 1 && call % 50 == 1)
        std::this_thread::sleep_for(std::chrono::milliseconds{5});
      std::iota(expected.begin(), expected.end(), call);
      std::vector<int> data = comm.rank() == 0 ? expected : std::vector<int>(count);
      comm.broadcast(data, 0);
      wrong[static_cast<std::size_t>(comm.rank())] += data == expected ? 0 : 1;
    }
  };
  ccl::run_local<ccl::Shm>(4, body, config);
  CHECK(wrong == std::vector<int>(4));
}

TEST_CASE("Tcp uses IPv6 when the root does", "[transport]") {
  const auto loopback = loopback_addresses().back();
  if (loopback.family() != AF_INET6) CCL_SKIP("no IPv6 loopback");
  const ReservedPort port{loopback};
  const std::string algorithm = GENERATE("ring", "tree", "direct", "auto");
  WorkerJob job{3,
                "tcp",
                sums + " others:3 split sockets",
                {{"CCL_COMM_ID", port.address().to_string()}, {"CCL_ALGO", algorithm}}};
  job.require_success(3);
  for (int rank = 0; rank < 3; ++rank) {
    job.check_said(rank, "connected at [::1]:");
    CHECK_FALSE(job.said(rank, "connected at 127."));
  }
}

TEST_CASE("threads, processes and hosts mix in one job", "[transport]") {
  const std::string stack = GENERATE("host", "nested");
  const std::string algorithm = GENERATE("ring", "tree", "direct", "auto");
  if (!is_sampled()) return;
  CAPTURE(stack, algorithm);
  const ReservedPort port;
  WorkerJob job{{{"CCL_COMM_ID", port.address().to_string()}, {"CCL_ALGO", algorithm}}};
  const std::string steps = sums + " others:9001 split describe";
  job.start(text("{} threads:0:2:5 {}", stack, steps), {{"CCL_HOSTID", "a"}});
  job.start(text("{} threads:2:2:5 {}", stack, steps), {{"CCL_HOSTID", "b"}});
  job.start(text("{} threads:4:1:5 {}", stack, steps), {{"CCL_HOSTID", "a"}});
  job.require_success(5);
  check_transport(job, 0, 1, "InProcess");
  check_transport(job, 2, 3, "InProcess");
  check_transport(job, 1, 4, "Shm");
  check_transport(job, 1, 2, "Tcp");
  check_transport(job, 3, 4, "Tcp");
  job.check_said(3, "to rank 4 ", "not Shm: another host");
}

TEST_CASE("CCL_SHM_DISABLE moves only that rank's pairs to Tcp", "[transport]") {
  const std::string steps = sums + " describe";
  WorkerJob job;
  job.start_rank(0, 3, "host", steps);
  job.start_rank(1, 3, "host", steps, {{"CCL_SHM_DISABLE", "1"}});
  job.start_rank(2, 3, "host", steps);
  job.require_success(3);
  check_transport(job, 0, 1, "Tcp");
  check_transport(job, 1, 2, "Tcp");
  check_transport(job, 0, 2, "Shm");
  job.check_said(0, "to rank 1 ", "CCL_SHM_DISABLE is set on rank 1");
}

TEST_CASE("Tcp survives tiny socket buffers and a slow reader", "[transport]") {
  const std::string algorithm = GENERATE("ring", "tree", "direct");
  WorkerJob job{3,
                "tcp",
                "narrow:4096 sum:1 others:1 narrow:4096 sleep:50@1 sum:40009 sleep:50@2 "
                "others:5003 sleep:50@1 send_to:1@0 recv_from:0@1",
                {{"CCL_ALGO", algorithm}}};
  job.require_success(3);
}

TEST_CASE("a stack that cannot join two ranks says why on every rank", "[transport]") {
  struct Case {
    std::string stack;
    Environment last_rank;
    std::string reason;
  };
  const Case given = GENERATE(Case{"in_process", {}, "another process"},
                              Case{"shm", {{"CCL_HOSTID", "far"}}, "another host"},
                              Case{"shm", {{"CCL_SHM_DISABLE", "1"}}, "CCL_SHM_DISABLE is set"});
  WorkerJob job;
  for (int rank = 0; rank < 4; ++rank) {
    job.start_rank(rank, 4, given.stack, "ready", rank == 3 ? given.last_rank : Environment{});
  }
  job.require_end();
  for (int rank = 0; rank < 4; ++rank) {
    job.check_said(rank, "invalid_argument", " cannot join rank ");
    job.check_said(rank, "invalid_argument", given.reason);
    CHECK_FALSE(job.said(rank, "ready"));
  }
}

TEST_CASE("run_local on the default stack opens no socket", "[transport]") {
  const std::string stack = GENERATE("host", "tcp");
  WorkerJob job;
  job.start(stack + " local:3 sum:1001 others:3 split sockets");
  job.require_success(3);
  // Tcp is the control: the step does see sockets.
  CHECK(job.said(0, "listens at ") == (stack == "tcp"));
  CHECK(job.said(0, "connected at ") == (stack == "tcp"));
}

TEST_CASE("a job fits a limit of four descriptors a rank", "[transport]") {
  const std::string stack = GENERATE("in_process", "shm", "tcp");
  constexpr int size = 24;
  WorkerJob job = WorkerJob::over(stack, size, "sum:1 sum:20011 all_to_all:3",
                                  {{"RANK_WORKER_DESCRIPTORS", text("{}", 4 * size)}});
  job.require_success(size);
}

TEST_CASE("Shm waits while too many descriptors are on their way to late ranks", "[transport]") {
  // The first half passes 64 descriptors to the second.
  constexpr int size = 16;
  std::string steps;
  for (int rank = size / 2; rank < size; ++rank) steps += text("sleep:500@{} ", rank);
  WorkerJob job{size, "shm", steps + "all_to_all:3", {{"RANK_WORKER_DESCRIPTORS", "48"}}};
  job.require_success(size);
}

}  // namespace
