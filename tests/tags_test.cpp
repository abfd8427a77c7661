#include <array>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include <ccl/ccl.hpp>

#include "support/catch.hpp"
#include "support/findings.hpp"
#include "support/forwarding_link.hpp"
#include "support/worker_job.hpp"

// Tags, probes and receives from any source.
namespace {

using ccl::any_source;
using ccl::Errc;
using ccl::Request;
using ccl::Tag;
using namespace ccl::testing;
using Comm = ccl::Communicator<>;

/// Like a queue pair of RDMA, it does not notice that its peer has gone.
struct UnwatchedLink final : ForwardingLink {
  using ForwardingLink::ForwardingLink;
  ccl::Wakeup arm(ccl::Need /*need*/) override { return {}; }
  void disarm() override {}
};

struct Unwatched : ccl::InProcess {
  static ccl::Result<std::unique_ptr<ccl::Link>> connect(ccl::TransportContext& context,
                                                         const ccl::LinkSpec& spec,
                                                         ccl::ByteView address) {
    auto link = InProcess::connect(context, spec, address);
    if (!link) return link;
    return std::unique_ptr<ccl::Link>{new UnwatchedLink{std::move(*link)}};
  }
};

}  // namespace

TEST_CASE("messages with random tags and sizes reach their receives in any order") {
  const std::string stack = GENERATE("in_process", "shm", "tcp");
  CAPTURE(stack);
  WorkerJob::over(stack, 3, "random_tags:1 random_tags:2").require_success(3);
}

TEST_CASE("a message overtakes megabytes of others, which stay with their sender") {
  const std::size_t count = GENERATE(std::size_t{1} << 21, std::size_t{1} << 10);
  check_on_ranks(2, [&](Comm& comm, Findings& expect) {
    std::vector<int> data(1 << 21, comm.rank());
    std::array small{comm.rank()};
    std::vector<Request> requests;
    for (std::size_t at = 0; comm.rank() == 1 && at < data.size(); at += count)
      requests.push_back(comm.send(std::span{data}.subspan(at, count), 0, ccl::async));
    comm.rank() == 1 ? comm.send(small, 0, Tag{1}) : comm.recv(small, 1, Tag{1});
    expect(requests.empty() || !requests.back().test());
    comm.barrier();
    for (std::size_t at = 0; comm.rank() == 0 && at < data.size(); at += count)
      comm.recv(std::span{data}.subspan(at, count), 1);
    requests.clear();
    expect(small[0] == 1 && data == std::vector<int>(data.size(), 1));

    // After that, a short send does not wait for its receive.
    comm.barrier();
    comm.send(small, 1 - comm.rank());
    comm.barrier();
    comm.recv(small, 1 - comm.rank());
  });
}

TEST_CASE("receives take messages in the order in which they were made, unless cancelled") {
  Comm comm{ccl::InProcessBootstrap::create(1)[0]};
  std::array<std::array<int, 1>, 5> got{};
  std::array requests{
      comm.recv(got[0], any_source, Tag{3}, ccl::async), comm.recv(got[1], 0, Tag{3}, ccl::async),
      comm.recv(got[2], any_source, Tag{3}, ccl::async), comm.recv(got[3], 0, Tag{4}, ccl::async),
      comm.recv(got[4], 0, Tag{3}, ccl::async)};
  CHECK((requests[0].cancel() && requests[3].cancel()));
  for (const std::array value : {std::array{1}, std::array{2}, std::array{3}})
    comm.send(value, 0, Tag{3});
  for (Request& request : requests) request.wait();
  CHECK(got == decltype(got){{{0}, {1}, {2}, {0}, {3}}});
  CHECK((requests[0].source() == -1 && requests[1].source() == 0 && requests[2].source() == 0));
}

TEST_CASE("a wrong tag, source or buffer is refused, and the communicator stays usable") {
  Comm comm{ccl::InProcessBootstrap::create(1)[0]};
  std::array value{1};
  const auto refuses = [](const std::function<void()>& call, const char* words) {
    return throws(call, Errc::invalid_argument, {words, "tags_test.cpp:"});
  };
  CHECK(refuses([&] { comm.send(value, 0, Tag{-1}); }, "a tag must be from 0"));
  CHECK(refuses([&] { comm.probe(0, Tag{std::size_t{1} << 32}); }, "a tag must be from 0"));
  CHECK(refuses([&] { comm.probe(-1); }, "the peer is -1"));
  CHECK(refuses([&] { comm.send(value, any_source); }, "cannot go to any_source"));
  CHECK(refuses([&] { ccl::group([&] { comm.probe(0); }); }, "inside a group"));
  for (const int source : {0, any_source}) {
    Request first = comm.recv(value, source, Tag{1}, ccl::async);
    CHECK(refuses([&] { comm.recv(value, source, Tag{source == 0 ? 2 : 1}); }, "overlaps"));
    CHECK(first.cancel());
  }
  CHECK_FALSE(comm.status());
}

TEST_CASE("a tagged message that differs from its receive is a mismatch, also once overtaken") {
  const int source = GENERATE(1, +any_source);
  const bool is_overtaken = GENERATE(false, true);
  check_on_ranks(2, [&](Comm& comm, Findings& expect) {
    std::vector<int> data(2 + static_cast<std::size_t>(comm.rank()), comm.rank());
    std::array other{0};
    const int line = __LINE__ + 3;
    const auto calls = [&] {
      if (comm.rank() == 0 && is_overtaken) comm.recv(other, source, Tag{6});
      comm.rank() == 0 ? comm.recv(data, source, Tag{5}) : comm.send(data, 0, Tag{5});
      comm.send(other, 0, Tag{6});
      comm.barrier();
    };
    const std::string place = " at " __FILE__ ":" + std::to_string(line);
    const std::string send = "(3 x int32) with tag 5 to rank 0" + place;
    expect(throws(calls, Errc::mismatch, {send.c_str(), "(2 x int32) with tag 5 from "}));
    expect(data[0] == comm.rank());
  });
}

TEST_CASE("a deadlock by a wrong tag names both tags") {
  const std::string receive = GENERATE("recv_tag:5@0", "recv_any:5@0");
  WorkerJob job = WorkerJob::over("in_process", 2, "send_tag:7@1 recv_tag:0@1 " + receive,
                                  {{"CCL_TIMEOUT", "2"}});
  job.require_end();
  for (const char* words : {"deadlock", "with tag 5 from ", "has sent a message with tag 7"})
    job.check_said(1, "timeout by ", words);
}

TEST_CASE("a receive whose sender has left names the tag that came instead") {
  WorkerJob job{2, GENERATE("shm", "tcp"), "send_tag:7@1 recv_tag:5@0"};
  job.require_end();
  job.check_said(0, "peer_lost by 1:", "has sent a message with tag 7 instead");
}

TEST_CASE("a wait for any source names the one rank that does not wait too") {
  WorkerJob job =
      WorkerJob::over("in_process", 4, "recv_any@0 watch@3 recv_tag", {{"CCL_TIMEOUT", "3"}});
  job.require_end();
  job.check_said(0, "timeout by 3:", "probe from any rank");
}

TEST_CASE("a wait for any source outlasts senders that leave, and fails when all have left") {
  const std::string stack = GENERATE("in_process", "shm", "tcp");
  CAPTURE(stack);
  // Rank 3 is no neighbour of rank 0, and rank 4 sends nothing.
  WorkerJob job = WorkerJob::over(stack, 6,
                                  "return@4 sleep:600@3 send_tag:2@1 send_tag:2@2 send_tag:2@3 "
                                  "send_tag:2@5 recv_any:2@0 recv_any:2@0 recv_any:2@0 "
                                  "recv_any:2@0 ready@0 recv_any:2@0");
  job.require_end();
  job.check_said(0, "ready");
  job.check_said(0, "peer_lost", "every other rank has left");
}

TEST_CASE("a wait for any source ends when ranks of other hosts have left without a word") {
  // Rank 3 is no neighbour of rank 0, which learns no more than that its port refuses.
  WorkerJob job;
  for (int rank = 0; rank < 6; ++rank)
    job.start_rank(rank, 6, "tcp", "barrier recv_any@0", {{"CCL_HOSTID", std::to_string(rank)}});
  job.require_end();
  job.check_said(0, "peer_lost", "every other rank has left");
}

TEST_CASE("a wait ends with the last message of a rank that has left, whatever the link") {
  const int source = GENERATE(1, +any_source);
  const auto body = [&](ccl::Communicator<Unwatched>& comm, Findings& expect) {
    std::array value{comm.rank()};
    if (comm.rank() == 1) {
      for (const int tag : {1, 2, 3}) comm.send(value, 0, Tag{tag});
      return;
    }
    for (const int tag : {3, 2}) comm.recv(value, source, Tag{tag});
    expect(throws([&] { comm.probe(source); }, Errc::peer_lost,
                  {"has left", "rank 0 waits in probe", "with tag 1 instead"}));
  };
  check_on_ranks<Unwatched>(2, body);
}

TEST_CASE("a wait for any source names a rank that has thrown, while the others wait too") {
  const auto manage = [](Comm& comm, Findings& expect) {
    if (comm.rank() == 3) throw std::logic_error{"on purpose"};
    const auto wait = [&] { comm.probe(comm.rank() == 0 ? any_source : 0); };
    expect(throws(wait, Errc::peer_lost, {"rank 3 (", "threw", "probe from any rank"}));
  };
  Findings findings;
  CHECK_THROWS_AS(ccl::run_local(6, [&](Comm& comm) { manage(comm, findings); },
                                 {.timeout = std::chrono::seconds{30}}),
                  std::logic_error);
  findings.report();
}

TEST_CASE("a deadlock with a wait for any source names a rank that has returned") {
  WorkerJob job =
      WorkerJob::over("in_process", 3, "return@2 recv_any@0 recv_tag@1", {{"CCL_TIMEOUT", "2"}});
  job.require_end();
  job.check_said(0, "timeout", "rank 2 has left, and may have been the sender");
}

TEST_CASE("a receive can be cancelled before or after its peer leaves") {
  const std::string stack = GENERATE("in_process", "shm", "tcp");
  CAPTURE(stack);
  // The lower rank makes a link, so the two directions differ. Each sleep outlasts the time in
  // which a rank finds that a peer has left, and then fails.
  WorkerJob job = WorkerJob::over(stack, 4,
                                  "recv_in_background:3@0 recv_in_background:1@2 barrier "
                                  "return@1 return@3 sleep:800 cancel recv_in_background:3@0 "
                                  "recv_in_background:1@2 cancel send_tag@2 recv_any@0 sleep:800 "
                                  "healthy");
  job.require_success(4);
}

TEST_CASE("a receive that is polled fails when its peer has left") {
  const int waiter = GENERATE(0, 1);
  const std::string peer = std::to_string(1 - waiter);
  WorkerJob job{2, "shm", "return@" + peer + " recv_in_background:" + peer + " poll"};
  job.require_end();
  job.check_said(waiter, "peer_lost by " + peer, "waits in send/recv");
}

TEST_CASE("a send that was overtaken and never received is reported with its tag") {
  const std::string last = GENERATE("sleep:100@0", "sleep:100@1");
  WorkerJob job{2, "shm", "send_tag:7@1 send_tag:8@1 recv_tag:8@0 " + last};
  job.require_success(2);
  INFO(job.output());
  CHECK(job.output().find("rank 0 never received 1 send from rank 1 with tag 7, made at ") !=
        std::string::npos);
}
