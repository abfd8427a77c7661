#include <pthread.h>

#include <array>
#include <chrono>
#include <optional>
#include <stdexcept>
#include <thread>
#include <vector>

#include <ccl/ccl.hpp>

#include "support/catch.hpp"
#include "support/findings.hpp"
#include "support/internals.hpp"

namespace {

using ccl::Errc;
using namespace ccl::testing;
using Comm = ccl::Communicator<>;

template <class Stack>
void check_cancel() {
  check_on_ranks<Stack>(2, [](auto& comm, Findings& expect) {
    std::array<std::array<int, 1>, 3> values{};
    // First over a link that has never connected, and then over one that has.
    for (int round = 1; round <= 2; ++round) {
      if (comm.rank() == 1) {
        comm.barrier();
        values[0] = {round};
        comm.send(values[0], 0);
        continue;
      }
      values = {};
      ccl::Request running = comm.recv(values[0], 1, ccl::async);
      ccl::Request kept = comm.recv(values[1], 1, ccl::async);
      ccl::Request queued = comm.recv(values[2], 1, ccl::async);
      std::this_thread::sleep_for(std::chrono::milliseconds{5});
      expect(queued.cancel() && running.cancel() && running.cancel());
      expect(running.test() && queued.test());
      comm.barrier();
      kept.wait();
      expect(!kept.cancel());
      expect(values[0][0] == 0 && values[1][0] == round && values[2][0] == 0);
    }
  });
}

}  // namespace

TEST_CASE("a receive that is cancelled leaves its message to the next") {
  check_cancel<ccl::HostStack>();
  check_cancel<ccl::Tcp>();
}

TEST_CASE("cancel withdraws only receives, and only those that have not begun") {
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    const int peer = 1 - comm.rank();
    std::array value{1};
    ccl::Request sum = comm.all_reduce(value, ccl::sum, ccl::async);
    expect(!sum.cancel());
    sum.wait();
    expect(value[0] == 2);

    // Whichever wins the race, the message arrives once and whole.
    for (int round = 0; round < 20; ++round) {
      std::vector<int> data(1 << 20, comm.rank() == 0 ? round : -1);
      if (comm.rank() == 0) {
        comm.send(data, peer);
        continue;
      }
      ccl::Request request = comm.recv(data, peer, ccl::async);
      std::this_thread::sleep_for(std::chrono::microseconds{round % 4 * 100});
      if (request.cancel()) {
        expect(data.front() == -1);
        comm.recv(data, peer);
      }
      request.wait();
      expect(data.front() == round && data.back() == round);
    }
  });
}

TEST_CASE("an exception does not wait for a pending request, and its rank is named") {
  const bool receives = GENERATE(true, false);
  const auto body = [&](Comm& comm, Findings& expect) {
    std::array value{0};
    if (comm.rank() != 1) {
      const auto waits = [&] { comm.recv(value, 1); };
      return expect(
          throws(waits, Errc::aborted, {"rank 1 (", "threw an exception", "request_test.cpp:"}));
    }
    try {
      const ccl::Request request =
          receives ? comm.recv(value, 0, ccl::async) : comm.barrier(ccl::async);
      throw std::logic_error{"a bug"};
    } catch (const std::logic_error&) {
      expect(comm.status() == Errc::aborted);
    }
  };
  check_on_ranks(3, body);
}

TEST_CASE("diagnose names a late rank, and set_timeout ends the wait for it") {
  check_on_ranks(3, [](Comm& comm, Findings& expect) {
    const auto pause = [] { std::this_thread::sleep_for(std::chrono::milliseconds{10}); };
    ccl::Request request;
    if (comm.rank() == 0) expect(!comm.diagnose());
    if (comm.rank() != 2) request = comm.barrier(ccl::async);
    if (comm.rank() == 0) {
      // Rank 1 is late too, at first.
      for (auto cause = comm.diagnose(); !cause || cause->culprit() != 2; cause = comm.diagnose())
        pause();
      expect(!comm.status());
      comm.set_timeout(std::chrono::milliseconds{1});
    }
    while (!comm.status()) pause();
    expect(comm.diagnose()->code() == Errc::timeout && comm.diagnose()->culprit() == 2);
  });
}

TEST_CASE("a request that is made and ended during unwinding waits as usual") {
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    struct Cleanup {
      Comm& comm;
      ~Cleanup() { const ccl::Request request = comm.barrier(ccl::async); }
    };
    try {
      const Cleanup cleanup{comm};
      throw std::logic_error{"a bug"};
    } catch (const std::logic_error&) {
      expect(comm.all_reduce(1, ccl::sum) == 2);
    }
  });
}

TEST_CASE("a request can be waited for in slices, and then still times out") {
  std::vector<Comm> ranks = Comm::create_all({0, 0}, {.timeout = std::chrono::seconds{2}});
  std::array value{0};
  const std::array sent{5};
  ccl::Request request = ranks[0].recv(value, 1, ccl::async);
  CHECK_FALSE(request.wait_for(std::chrono::milliseconds{2}));
  CHECK_FALSE(request.wait_for(std::chrono::seconds{-1}));
  ranks[1].send(sent, 0);
  CHECK(request.wait_for(std::chrono::nanoseconds::max()));
  CHECK(value == sent);

  request = ranks[0].recv(value, 1, ccl::async);
  const auto waits = [&] {
    while (!request.wait_for(std::chrono::microseconds{10}))
      std::this_thread::sleep_for(std::chrono::microseconds{300});
  };
  CHECK(throws(waits, Errc::timeout, {"rank 1 (", "is late"}));
}

TEST_CASE("a callback runs once, when all calls are done, and may use the library") {
  std::vector<Comm> ranks = Comm::create_all({0, 0, 0});
  std::array<std::array<int, 1>, 3> values{{{1}, {2}, {3}}};
  const auto reduce = [&](std::size_t i) { ranks[i].all_reduce(values[i], ccl::sum); };
  ccl::Request request = ccl::group([&] { reduce(0), reduce(1); }, ccl::async);
  std::optional<Errc> outcome;
  ccl::detail::Latch finished;
  request.on_done([&](const ccl::MaybeError& error) {
    request = {};
    // One of these is the communicator whose thread this is.
    ranks[0] = {};
    ranks[1] = {};
    if (error) outcome = error->code();
    finished.open();
  });
  CHECK(throws([&] { request.on_done([](const ccl::MaybeError&) {}); }, Errc::invalid_argument,
               {"already"}));
  SECTION("success") {
    reduce(2);
    finished.wait();
    CHECK_FALSE(outcome);
    CHECK(values == decltype(values){{{6}, {6}, {6}}});
  }
  SECTION("failure") {
    ranks[2].abort();
    finished.wait();
    CHECK(outcome == Errc::aborted);
  }
  bool has_run = false;
  request.on_done([&](const ccl::MaybeError& error) { has_run = !error; });
  CHECK(has_run);
}

TEST_CASE("threads wait for requests while another makes the communicator's calls") {
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    const int peer = 1 - comm.rank();
    std::array<std::vector<int>, 3> received;
    std::vector<std::jthread> waiters;
    for (std::size_t tag = 0; tag < received.size(); ++tag) {
      received[tag].resize(1 + 50'000 * tag);
      ccl::Request request = comm.recv(received[tag], peer, ccl::Tag{tag}, ccl::async);
      waiters.emplace_back([&, tag, own = std::move(request)]() mutable {
        own.wait();
        expect(received[tag].back() == peer + 1);
      });
    }
    for (std::size_t tag = received.size(); tag-- > 0;) {
      for (int turn = 0; turn < 20; ++turn) expect(comm.all_reduce(turn, ccl::sum) == 2 * turn);
      const std::vector<int> sent(1 + 50'000 * tag, comm.rank() + 1);
      comm.send(sent, peer, ccl::Tag{tag});
    }
  });
}

TEST_CASE("a request whose thread cannot start fails, and counts as a failed call") {
  std::vector<Comm> ranks = Comm::create_all({0, 0});
  pthread_attr_t usual;
  REQUIRE(::pthread_getattr_default_np(&usual) == 0);
  pthread_attr_t impossible;
  ::pthread_attr_init(&impossible);
  ::pthread_attr_setstacksize(&impossible, std::size_t{1} << 60);
  REQUIRE(::pthread_setattr_default_np(&impossible) == 0);
  ccl::Request request = ranks[0].barrier(ccl::async);
  ::pthread_setattr_default_np(&usual);
  for (pthread_attr_t* attributes : {&usual, &impossible}) ::pthread_attr_destroy(attributes);
  CHECK(core_of(ranks[0]).host->engine().has_failed_call());
  CHECK(throws([&] { request.wait(); }, Errc::system, {"rank 0", "cannot start the thread"}));
}

TEST_CASE("a short request that its caller leaves alone still progresses, also after a pause") {
  std::vector<Comm> ranks = Comm::create_all({0, 0});
  for (const int pause : {0, 0, 50}) {
    std::this_thread::sleep_for(std::chrono::milliseconds{pause});
    // This is more than one turn sends, and too little to wake the thread at once.
    std::vector<int> sent(200'000, pause + 1);
    std::vector<int> received(sent.size());
    const ccl::Request request = ranks[0].send(sent, 1, ccl::async);
    std::jthread{[&] { ranks[1].recv(received, 0); }}.join();
    CHECK((received == sent));
  }
}
