#include <array>
#include <atomic>
#include <functional>
#include <numeric>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include <ccl/ccl.hpp>

#include "support/catch.hpp"
#include "support/findings.hpp"

// Calls that would run at the same time, in one buffer or on one communicator.
namespace {

using ccl::Errc;
using namespace ccl::testing;
using Comm = ccl::Communicator<>;

}  // namespace

TEST_CASE("a group may not write a buffer that another of its calls uses") {
  check_on_ranks(3, [](Comm& comm, Findings& expect) {
    const int next = (comm.rank() + 1) % 3;
    const int previous = (comm.rank() + 2) % 3;
    Comm other = comm.split(0, 0);
    std::vector<int> data(1000, comm.rank());
    const std::span all{data};
    const auto refuses = [&](const std::function<void()>& calls) {
      const auto words = {"overlap", "overlap_test.cpp:"};
      expect(throws([&] { ccl::group(calls); }, Errc::invalid_argument, words));
      expect(throws([&] { ccl::group(calls, ccl::async).wait(); }, Errc::invalid_argument, words));
    };
    refuses([&] { comm.send(all, next), comm.recv(all, previous); });
    refuses([&] { comm.recv(all.first(500), next), comm.recv(all.last(501), previous); });
    refuses([&] { comm.send(all.last(1), next), comm.all_reduce(all, ccl::sum); });
    refuses([&] { comm.all_reduce(all, ccl::sum), other.all_reduce(all, ccl::sum); });
    expect(data == std::vector<int>(1000, comm.rank()));
    expect(comm.all_reduce(1, ccl::sum) == 3);
  });
}

TEST_CASE("a group's buffers may overlap where they are only read, or the order is defined") {
  check_on_ranks(3, [](Comm& comm, Findings& expect) {
    const int next = (comm.rank() + 1) % 3;
    const int previous = (comm.rank() + 2) % 3;
    std::vector<int> own(100'000, comm.rank());
    std::vector<int> later(own.size(), 10 + comm.rank());
    std::vector<int> heard(own.size());
    std::vector<int> sum(own.size());
    std::vector<int> shared(own.size());
    ccl::group([&] {
      comm.send(own, next), comm.send(later, next);
      comm.recv(heard, previous), comm.recv(heard, previous);
      comm.all_reduce(own, sum, ccl::sum), comm.all_reduce(sum, ccl::sum);
      comm.broadcast(comm.rank() == 0 ? own : shared, 0);
    });
    expect(heard == std::vector<int>(own.size(), 10 + previous));
    expect(sum == std::vector<int>(own.size(), 9));
  });
}

TEST_CASE("a group of random transfers is refused exactly when two of them race") {
  Comm comm{ccl::InProcessBootstrap::create(1)[0]};
  std::mt19937 random{GENERATE(1U, 2U, 3U)};
  std::vector<char> memory(200);
  for (int round = 0; round < 100; ++round) {
    std::vector<std::array<std::span<char>, 2>> pairs(1 + random() % 4);
    std::vector<std::array<bool, 2>> used(memory.size());
    for (auto& pair : pairs) {
      const std::size_t size = random() % 30;
      for (std::size_t side = 0; side < 2; ++side) {
        const std::size_t first = random() % (memory.size() - size);
        pair[side] = std::span{memory}.subspan(first, size);
        for (std::size_t i = first; i < first + size; ++i) used[i][side] = true;
      }
    }
    const auto code = code_thrown_by([&] {
      ccl::group([&] {
        for (const auto& [in, out] : pairs) comm.send(in, 0), comm.recv(out, 0);
      });
    });
    const bool races = std::ranges::any_of(used, [](auto sides) { return sides[0] && sides[1]; });
    REQUIRE(code == (races ? std::optional{Errc::invalid_argument} : std::nullopt));
  }
}

TEST_CASE("a call may not race with a pending request for its buffer") {
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    Comm other = comm.split(0, 0);
    std::vector<int> data(100, comm.rank());
    if (comm.rank() == 1) {
      comm.barrier();
      comm.send(data, 0), comm.send(data, 0);
      return;
    }
    ccl::Request first = comm.recv(data, 1, ccl::async);
    const std::span last = std::span{data}.last(1);
    const auto words = {"pending request", "from rank 1 at ", "(called at "};
    expect(throws([&] { comm.send(last, 1); }, Errc::invalid_argument, words));
    expect(throws([&] { other.recv(last, 1, ccl::async).wait(); }, Errc::invalid_argument, words));
    expect(throws([&] { ccl::group([&] { comm.all_reduce(last, ccl::sum); }); },
                  Errc::invalid_argument, words));
    ccl::Request second = comm.recv(data, 1, ccl::async);
    comm.barrier();
    second.wait();
    ccl::group([&] { other.send(last, 0), other.recv(std::span{data}.first(1), 0); });
    expect(data == std::vector<int>(100, 1));
  });
}

TEST_CASE("a call is refused while another thread is in one, and both are named") {
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    Comm signals = comm.split(0, 0);
    std::array value{comm.rank()};
    if (comm.rank() == 1) {
      comm.recv(value, 0);
      signals.barrier();
      comm.send(std::span{value}, 0);
      return;
    }
    std::array reply{-1};
    std::atomic<bool> started{false};
    constexpr int line = __LINE__ + 1;
    const auto calls = [&] { comm.send(value, 1), comm.recv(reply, 1); };
    const std::jthread waiter{[&] {
      started = true;
      // The other thread's probe may hold the communicator for a moment.
      while (code_thrown_by([&] { ccl::group(calls); })) std::this_thread::yield();
      expect(reply[0] == 0);
    }};
    const std::string place =
        "another thread is in a group at " __FILE__ ":" + std::to_string(line);
    const auto is_refused = [&](const std::function<void()>& call) {
      return throws(call, Errc::invalid_argument, {place.c_str(), "(called at "});
    };
    while (!started || !is_refused([&] { comm.send(value, 2); })) std::this_thread::yield();
    expect(is_refused([&] { comm.barrier(); }));
    expect(is_refused([&] { comm.barrier(ccl::async).wait(); }));
    expect(is_refused([&] { (void)comm.split(0, 0); }));
    expect(is_refused([&] { comm.all_gather_v(value, value, std::array{1, 0}); }));
    expect(!comm.status());
    signals.barrier();
  });
}
