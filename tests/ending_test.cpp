#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <ccl/ccl.hpp>

#include "support/catch.hpp"
#include "support/findings.hpp"
#include "support/internals.hpp"
#include "support/own_ranks.hpp"
#include "support/sampling.hpp"

// What a process says, and with which status it ends.
namespace {

using namespace ccl::testing;
using Comm = ccl::Communicator<>;

/// Nobody joins the threads of a communicator that is alive at the exit.
constexpr std::pair unjoined_threads{"TSAN_OPTIONS", "halt_on_error=1:report_thread_leaks=0"};

std::string way() { return std::getenv("WAY"); }

int occurrences(const std::string& all, const std::string& words) {
  int count = 0;
  for (auto at = all.find(words); at != std::string::npos; at = all.find(words, at + 1)) ++count;
  return count;
}

}  // namespace

TEST_CASE("a rank of the test of failures that nobody asks about", "[.][careless_rank]") {
  auto comm = Comm::from_environment();
  std::vector<int> data(static_cast<std::size_t>(1 + comm.rank()));
  try {
    const ccl::Request finished = comm.barrier(ccl::async);
    comm.barrier();
    throw std::logic_error{"excuses no later failure"};
  } catch (const std::logic_error&) {
    CHECK_FALSE(comm.status());
  }
  if (comm.rank() == 2) {
    comm.barrier();
    std::this_thread::sleep_for(std::chrono::milliseconds{100});
    return;
  }
  comm.barrier();
  if (comm.rank() == 0) return comm.send(data, 1);
  if (way() == "leaks") {
    static const auto* const leaked = new ccl::Request{comm.recv(data, 0, ccl::async)};

    CHECK(leaked != nullptr);
    comm = {};
    return;
  }
  if (way() == "outlives") {
    ccl::Request request = comm.recv(data, 0, ccl::async);
    comm = {};
    CHECK_THROWS(request.wait());
    return;
  }
  {
    const ccl::Request request = comm.recv(data, 0, ccl::async);
  }
  if (way() == "asks") CHECK(comm.status());
  if (way() == "exits") std::exit(0);
  if (way() == "exits with 3") std::exit(3);
}

TEST_CASE("a failure that the program never asks about is printed, and denies a successful exit") {
  const auto [chosen, expected] = GENERATE(table<std::string, int>({{"returns", 1},
                                                                    {"exits", 1},
                                                                    {"exits with 3", 3},
                                                                    {"leaks", 1},
                                                                    {"asks", 0},
                                                                    {"outlives", 0}}));
  int rank = 0;
  for (Process& process : start_ranks("[careless_rank]", 3, {{"WAY", chosen}, unjoined_threads})) {
    const auto status = process.wait();
    CAPTURE(chosen, rank, process.output());
    // The other ranks' barrier may fail too, and then they know.
    if (rank++ == 1) CHECK(status == expected);
    const bool unseen = rank == 2 && expected != 0;
    CHECK(occurrences(process.output(), "ccl: a call of rank ") == (unseen ? 1 : 0));
    if (chosen != "leaks")
      CHECK(process.printed("never asked: mismatch: ranks disagree") == unseen);
  }
}

TEST_CASE("a rank of the test of lost sends", "[.][sending_rank]") {
  auto comm = Comm::from_environment();
  std::array value{0};
  // Of 8 ranks, these two have no control connection.
  const int receiver = comm.size() == 8 ? 3 : 1;
  const int received = std::stoi(std::getenv("RECEIVED"));
  if (comm.rank() == 0) comm.send(value, receiver), comm.send(value, receiver);
  for (int i = 0; comm.rank() == receiver && i < received; ++i) comm.recv(value, 0);
  comm.barrier();
  if (way() == (comm.rank() == 0 ? "receiver first" : "sender first"))
    std::this_thread::sleep_for(std::chrono::milliseconds{100});
  if (way() == "exit") std::exit(0);
}

TEST_CASE("a send that is never received is reported once, whoever leaves first") {
  const auto [size, received] = GENERATE(table<int, int>({{2, 0}, {2, 1}, {2, 2}, {8, 0}, {8, 2}}));
  const std::string chosen = GENERATE("together", "sender first", "receiver first", "exit");
  if (!is_sampled()) return;
  std::string output;
  for (Process& process :
       start_ranks("[sending_rank]", size,
                   {{"WAY", chosen}, {"RECEIVED", std::to_string(received)}, unjoined_threads})) {
    CHECK(process.wait() == 0);
    output += process.output();
  }
  CAPTURE(size, received, chosen, output);
  CHECK(occurrences(output, "never received") == (received == 2 ? 0 : 1));
  const std::string words =
      received == 0 ? "2 sends from rank 0, the last made at " : "1 send from rank 0, made at ";
  const std::string receiver = size == 8 ? "rank 3" : "rank 1";
  CHECK(occurrences(output, receiver + " never received " + words + __FILE__ ":") ==
        (received == 2 ? 0 : 1));
}

TEST_CASE("a send to a rank that has left is named in the error") {
  check_on_ranks<ccl::Tcp>(2, [](auto& comm, Findings& expect) {
    const std::vector<int> data(1 << 22);
    if (comm.rank() == 1) return;
    const auto words = {"rank 1 never received rank 0's", "ending_test.cpp:"};
    expect(throws([&] { comm.send(data, 1); }, ccl::Errc::peer_lost, words));
  });
}

TEST_CASE("a rank of the test of a fork with a pending request", "[.][forking_rank]") {
  auto comm = Comm::from_environment();
  std::array value{comm.rank()};
  const ccl::Registration registration = comm.register_buffer(value);
  if (comm.rank() == 1) {
    comm.barrier();
    return comm.send(value, 0);
  }
  ccl::Request request = comm.recv(value, 1, ccl::async);
  pid_t child = -1;
  {
    // The progress thread may hold this lock at a fork, and the child then never gets it.
    const ccl::detail::HostExecutor::Turn turn{*core_of(comm).host};
    child = ::fork();
    const auto start = [&] { (void)comm.barrier(ccl::async); };
    if (child == 0) CHECK(throws(start, ccl::Errc::invalid_argument, {"forked"}));
  }
  if (child == 0) {
    CHECK(throws([&] { request.wait(); }, ccl::Errc::invalid_argument, {"forked"}));
    return;
  }
  int status = -1;
  CHECK(::waitpid(child, &status, 0) == child);
  CHECK(status == 0);
  comm.barrier();
  request.wait();
  CHECK(value[0] == 1);
}

TEST_CASE("a child that is forked while a request is pending can return from main") {
  // The child has lost the threads that own some of its memory.
  for (Process& process :
       start_ranks("[forking_rank]", 2, {{"ASAN_OPTIONS", "detect_leaks=0"}, unjoined_threads})) {
    const auto status = process.wait();
    CAPTURE(process.output());
    CHECK(status == 0);
  }
}
