#include <ccl/detail/fault/shrink/messages.hpp>
#include <chrono>
#include <string>
#include <thread>

#include "support/catch.hpp"
#include "support/pausing.hpp"
#include "support/skip.hpp"
#include "support/sockets.hpp"
#include "support/worker_job.hpp"

namespace {

using namespace ccl::testing;
using ccl::detail::text;

TEST_CASE("the members of a shrink take few bytes, and must be ranks", "[joining]") {
  using namespace ccl::detail;
  constexpr int size = 100'000;
  ShrinkMessage sent{ShrinkKind::members};
  sent.proposal.members = ranks_where(size, [](int rank) { return rank != 0 && rank / 8 != 77; });
  sent.excluded = {0, 2, 3, size - 1};
  const ccl::Bytes bytes = pack(sent);
  CHECK(bytes.size() < 100);

  ShrinkMessage received{.size = size};
  Decoder in{bytes};
  REQUIRE(unpack(in, received));
  CHECK((received.proposal.members == sent.proposal.members));
  CHECK(received.excluded == sent.excluded);

  ShrinkMessage of_smaller{.size = size - 1};
  Decoder again{bytes};
  CHECK_FALSE(unpack(again, of_smaller));
}

TEST_CASE("an ID reaches other processes as text", "[joining]") {
  WorkerJob job;
  Process& creator = job.start("host threads:1:1:3 sum:1001");
  REQUIRE(creator.wait_for(" made"));
  const std::string line = creator.output();
  const std::size_t start = line.find("ccl-");
  const std::string id = line.substr(start, line.find(' ', start) - start);
  job.start(text("host threads:0:1:3:{} sum:1001", id));
  job.start(text("host threads:2:1:3:{} sum:1001", id));
  job.require_success(3);
}

TEST_CASE("the root's address is read in all three forms", "[joining]") {
  const std::string variable = GENERATE("CCL_COMM_ID", "NCCL_COMM_ID");
  const std::string host = GENERATE("127.0.0.1", "localhost", "[::1]");
  CAPTURE(variable, host);
  if (host == "[::1]" && loopback_addresses().back().family() != AF_INET6) {
    CCL_SKIP("no IPv6 loopback");
  }
  const ReservedPort port{value_of(parse_address(host + ":1")).with_port(0)};
  WorkerJob job{{{variable, text("{}:{}", host, port.address().port())}}};
  // Rank 0 comes last.
  REQUIRE(job.start("host threads:1:2:3 sum:1001").wait_for(" made"));
  job.start("host threads:0:1:3 sum:1001");
  job.require_success(3);
}

TEST_CASE("communicators are made in a row at one address", "[joining]") {
  const ReservedPort port;
  WorkerJob{3, "host", "churn:5", {{"CCL_COMM_ID", port.address().to_string()}}}.require_success(3);
}

TEST_CASE("stacks that differ are both named on every rank", "[joining]") {
  WorkerJob job;
  for (int rank = 0; rank < 3; ++rank) job.start_rank(rank, 3, rank == 2 ? "tcp" : "host", "");
  job.require_end();
  for (int rank = 0; rank < 3; ++rank) {
    job.check_said(rank, "mismatch by 2:",
                   "rank 0 has the stack Stack<InProcess, Shm, Tcp>, but rank 2 has the stack Tcp");
  }
}

TEST_CASE("settings that change the plan must agree", "[joining]") {
  const auto [name, usual, odd] =
      GENERATE(table<std::string, std::string, std::string>({{"CCL_ALGO", "auto", "tree"},
                                                             {"CCL_REPRODUCIBLE", "0", "1"},
                                                             {"CCL_ZERO_COPY", "1", "0"},
                                                             {"CCL_P2P_DISABLE", "0", "1"},
                                                             {"CCL_MAX_CTAS", "(unset)", "4"}}));
  WorkerJob job;
  job.start_rank(0, 3, "host", "");
  job.start_rank(1, 3, "host", "", {{name, odd}});
  job.start_rank(2, 3, "host", "");
  job.require_end();
  for (int rank = 0; rank < 3; ++rank) {
    job.check_said(rank,
                   "mismatch by 1:", text("{}={}, but rank 1 has {}={}", name, usual, name, odd));
  }
}

TEST_CASE("a rank with a bad setting tells those that are joining", "[joining]") {
  const auto [name, value] = GENERATE(table<std::string, std::string>(
      {{"CCL_TIMEOUT", "soon"}, {"CCL_ALGO", "fastest"}, {"CCL_DEBUG_FILE", "/dev/null/log"}}));
  const ReservedPort port;
  WorkerJob job{{{"CCL_COMM_ID", port.address().to_string()}}};
  job.start_rank(0, 2, "host", "");
  REQUIRE(eventually([&] {
    std::byte first_byte{};
    const ccl::detail::Descriptor caller = ccl::detail::connect_to(port.address()).socket;
    pollfd answer{caller.get(), POLLIN, 0};
    return caller && ::poll(&answer, 1, 5000) == 1 &&
           ccl::detail::receive_some(caller.get(), {&first_byte, 1}).bytes == 1;
  }));
  job.start_rank(1, 2, "host", "", {{name, value}, {"CCL_DEBUG", "WARN"}});
  job.require_end();
  job.check_said(1, "", value);
  job.check_said(0, "peer_lost by 1: rank 1 could not join", value);
}

TEST_CASE("a rank that joins just after the timeout fails the constructor, or nothing",
          "[joining]") {
  using namespace std::chrono_literals;
  const auto bootstraps = ccl::InProcessBootstrap::create(2);
  const auto fails_later = [&](std::size_t rank) {
    if (rank == 1) Pausing::on_reach = [] { std::this_thread::sleep_for(620ms); };
    ccl::Communicator<Pausing> comm;
    try {
      comm = {bootstraps[rank], {.timeout = 500ms, .debug = ccl::LogLevel::none}};
    } catch (const ccl::Error&) {
      return false;
    }
    std::this_thread::sleep_for(400ms);
    return comm.status().has_value();
  };
  std::jthread late{fails_later, 1};
  CHECK_FALSE(fails_later(0));
}

TEST_CASE("ranks are silent unless they are asked to trace", "[joining]") {
  WorkerJob job;
  job.start_rank(0, 2, "host", "sum:5 others:3");
  job.start_rank(1, 2, "host", "sum:5 others:3", {{"CCL_DEBUG", "TRACE"}});
  job.require_success(2);
  CHECK(job[0].output() == "rank 0: done\n");
  INFO(job[1].output());
  CHECK(job[1].printed("all_reduce(5 x int64, sum)"));
  CHECK(job[1].printed("broadcast(3 x int64, root 1)"));
  CHECK(job[1].printed("Shm (same host"));
}

}  // namespace
