#include <array>
#include <chrono>
#include <stdexcept>
#include <thread>
#include <vector>

#include <ccl/ccl.hpp>

#include "support/catch.hpp"
#include "support/findings.hpp"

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
