#include <unistd.h>

#include <csignal>
#include <fstream>
#include <random>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "support/catch.hpp"
#include "support/sampling.hpp"
#include "support/sockets.hpp"
#include "support/worker_job.hpp"

namespace {

using namespace ccl::testing;
using ccl::detail::SocketAddress;
using ccl::detail::text;

void check_others_said(const WorkerJob& job, int size, int culprit, const std::string& code) {
  for (int rank = 0; rank < size; ++rank) {
    if (rank != culprit) job.check_said(rank, text("{} by {}:", code, culprit));
  }
}

std::vector<SocketAddress> listeners_in(const std::string& output) {
  std::vector<SocketAddress> addresses;
  std::istringstream lines{output};
  for (std::string line; std::getline(lines, line);) {
    if (line.find(": listens at ") == std::string::npos) continue;
    const std::string written = line.substr(line.rfind(' ') + 1);
    addresses.push_back(written[0] == '@' ? SocketAddress::unix_name(written.substr(1))
                                          : value_of(parse_address(written)));
  }
  return addresses;
}

/// How often the main thread has gone to sleep.
long sleeps_of(const Process& process) {
  std::ifstream status{text("/proc/{}/status", process.pid())};
  long sleeps = -1;
  for (std::string word; status >> word;) {
    if (word == "voluntary_ctxt_switches:") status >> sleeps;
  }
  return sleeps;
}

double cpu_seconds_of(const Process& process) {
  clockid_t clock{};
  timespec used{};
  REQUIRE(::clock_getcpuclockid(process.pid(), &clock) == 0);
  REQUIRE(::clock_gettime(clock, &used) == 0);
  return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) * 1e-9;
}

TEST_CASE("every survivor names a rank that is killed", "[failure]") {
  const std::string stack = GENERATE("shm", "tcp");
  const int victim = GENERATE(0, 3);
  const std::string steps = GENERATE("ready watch", "ready pause@0 pause@3 sum:1",
                                     "sum:200003 ready sum_for_ever:200003");
  if (!is_sampled()) return;
  CAPTURE(stack, victim, steps);
  // With six ranks, 0 and 3 are neighbours in neither the ring nor the control plane.
  WorkerJob job{6, stack, steps, {{"CCL_ALGO", "ring"}}};
  job.require_ready();
  job[victim].kill();
  job.resume();
  job.require_end();
  check_others_said(job, 6, victim, "peer_lost");
}

TEST_CASE("two ranks that are killed at once leave no survivor waiting", "[failure]") {
  WorkerJob job{5, GENERATE("shm", "tcp"), "ready sum_for_ever:1001"};
  job.require_ready();
  job[0].signal(SIGKILL);
  job[2].signal(SIGKILL);
  job.require_end();
  INFO(job.output());
  for (const int rank : {1, 3, 4}) {
    CHECK((job.said(rank, "peer_lost by 0:") || job.said(rank, "peer_lost by 2:")));
  }
}

TEST_CASE("status and check show a failure that no call has met", "[failure]") {
  WorkerJob job{3, "host", "healthy sum:1 healthy ready watch"};
  job.require_ready();
  job[1].kill();
  job.require_end();
  for (const int rank : {0, 2}) job.check_said(rank, "status peer_lost");
  check_others_said(job, 3, 1, "peer_lost");
}

TEST_CASE("a rank that throws or returns early is named", "[failure]") {
  const std::string stack = GENERATE("in_process", "shm", "tcp");
  const std::string earlier = GENERATE("", "sum:1001 ");
  const auto [leaving, leaver] = GENERATE(table<std::string, int>({{"throw", 0}, {"return", 3}}));
  if (!is_sampled()) return;
  CAPTURE(stack, earlier, leaving);
  WorkerJob job = WorkerJob::over(stack, 6, text("{}{}@{} sum:1001", earlier, leaving, leaver));
  job.require_end();
  check_others_said(job, 6, leaver, "peer_lost");
}

TEST_CASE("a rank that leaves is named by one that sends to it or receives from it", "[failure]") {
  const std::string stack = GENERATE("in_process", "shm", "tcp");
  // The lower rank makes a link, so the two directions differ.
  const int waiter = GENERATE(0, 3);
  const int leaver = 3 - waiter;
  const bool sends = GENERATE(false, true);
  const std::string delay = GENERATE("0", "100");
  if (!is_sampled()) return;
  CAPTURE(stack, waiter, sends, delay);
  // A link takes the first few messages whether or not anyone will read them.
  std::string steps = text("sleep:{}@{}", delay, leaver);
  for (int i = 0; i < 100; ++i) {
    steps += text("{}{}@{}", sends ? " send_to:" : " recv_from:", leaver, waiter);
  }
  WorkerJob job = WorkerJob::over(stack, 4, steps);
  job.require_end();
  job.check_said(waiter, text("peer_lost by {}:", leaver));
}

TEST_CASE("a rank that finishes first harms no one", "[failure]") {
  const std::string stack = GENERATE("in_process", "shm", "tcp");
  const std::string steps =
      GENERATE("", "sum:0", "sum:40009", "sleep:100@3 broadcast:20011", "split",
               "sleep:100@3 send_to:3@0 recv_from:0@3", "sleep:100@0 send_to:0@3 recv_from:3@0",
               // Longer than a broken link is given to explain itself.
               "sum:1 sleep:600@2 healthy@2 send_to:1@2 recv_from:2@1");
  if (!is_sampled()) return;
  CAPTURE(stack, steps);
  WorkerJob::over(stack, 4, steps).require_success(4);
}

TEST_CASE("a timeout names the rank that was waited for", "[failure]") {
  const std::string stack = GENERATE("shm", "tcp");
  WorkerJob job;
  job.start_rank(0, 2, stack, "watch");
  // Joining must fit into the timeout too, so the hasty rank comes last and is given long.
  REQUIRE(eventually([&] { return sleeps_of(job[0]) > 0; }));
  job.start_rank(1, 2, stack, "sum:5", {{"CCL_TIMEOUT", "3"}});
  job.require_end();
  for (const int rank : {0, 1}) job.check_said(rank, "timeout by 0:", "all_reduce(5 x int64, sum)");
}

TEST_CASE("abort from another thread ends the calls of every rank", "[failure]") {
  const std::string stack = GENERATE("in_process", "shm", "tcp");
  const std::string steps = GENERATE("watch@0 sum:1", "sum_for_ever:100003");
  CAPTURE(stack, steps);
  WorkerJob job = WorkerJob::over(stack, 4, "sum:1 abort_after_pause@2 ready " + steps);
  for (int rank = 0; rank < 4; ++rank) {
    REQUIRE(job[stack == "in_process" ? 0 : rank].wait_for(text("rank {}: ready", rank)));
  }
  job.resume();
  job.require_end();
  for (int rank = 0; rank < 4; ++rank) job.check_said(rank, "aborted by 2:");
}

TEST_CASE("calls that differ are both shown, and stay inside their buffers", "[failure]") {
  const std::string stack = GENERATE("in_process", "shm", "tcp");
  const std::string algorithm = GENERATE("ring", "tree", "direct");
  const auto [step, shown] = GENERATE(table<std::string, std::string>(
      {{"fenced_sum:0", "all_reduce(0 x int64, sum)"},
       {"fenced_sum:101", "all_reduce(101 x int64, sum)"},
       {"fenced_sum:50000", "all_reduce(50000 x int64, sum)"},
       {"fenced_max:100", "all_reduce(100 x int64, max)"},
       {"fenced_double_sum:100", "all_reduce(100 x float64, sum)"}}));
  if (!is_sampled()) return;
  CAPTURE(stack, algorithm, step);
  WorkerJob job = WorkerJob::over(stack, 3, "fenced_sum:100@0 fenced_sum:100@2 " + step + "@1",
                                  {{"CCL_ALGO", algorithm}});
  job.require_end();
  for (int rank = 0; rank < 3; ++rank) {
    job.check_said(rank, "mismatch", "all_reduce(100 x int64, sum)");
    job.check_said(rank, "mismatch", shown);
    job.check_said(rank, "done");
  }
}

TEST_CASE("strangers at a rank's listeners change nothing", "[failure]") {
  const std::string stack = GENERATE("shm", "tcp");
  // The links are made only after the strangers have come.
  WorkerJob job{3, stack, "sockets@1 sockets@2 ready pause sum:40009 others:3 healthy"};
  job.require_ready();
  const std::vector<SocketAddress> listeners = listeners_in(job.output());
  REQUIRE(listeners.size() == 4);

  std::mt19937 random{1};
  std::vector<ccl::detail::Descriptor> strangers;
  for (const SocketAddress& listener : listeners) {
    for (const ccl::Bytes& words : {ccl::Bytes{}, to_bytes("GET /health HTTP/1.1\r\n\r\n"),
                                    random_bytes(random, 3), random_bytes(random, 5000)}) {
      strangers.push_back(connect_plainly(listener));
      CHECK(ccl::detail::send_some(strangers.back().get(), words).bytes == words.size());
    }
    connect_plainly(listener);
  }
  job.resume();
  job.require_success(3);
}

TEST_CASE("a late rank is waited for asleep", "[failure]") {
  const std::string stack = GENERATE("in_process", "shm", "tcp");
  WorkerJob job = WorkerJob::over(stack, 2, "sum:1 ready pause@1 sum:1001");
  job.require_ready();
  const double before = cpu_seconds_of(job[0]);
  std::this_thread::sleep_for(std::chrono::seconds{1});
  // Processor time, which a busy machine can only lower.
  CHECK(cpu_seconds_of(job[0]) - before < 0.2);
  CHECK_FALSE(job.said(0, "done"));
  job.resume();
  job.require_success(2);
}

TEST_CASE("communicators between processes leave nothing behind", "[failure]") {
  WorkerJob{3, GENERATE("shm", "tcp"), "churn:25"}.require_success(3);
}

}  // namespace
