#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <functional>
#include <optional>
#include <stdexcept>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include <ccl/ccl.hpp>

#include "support/catch.hpp"
#include "support/findings.hpp"

namespace {

using ccl::Errc;
using ccl::Request;
using ccl::testing::check_on_ranks;
using ccl::testing::code_thrown_by;
using ccl::testing::Findings;
using Comm = ccl::Communicator<>;
using Values = std::vector<int>;

/// More than a link holds, so that a call cannot end unless its peer works too.
constexpr std::size_t large_count = 300001;

std::vector<Comm> create_ranks(std::size_t size) {
  return Comm::create_all(std::vector<int>(size), {.timeout = std::chrono::seconds{120}});
}

/// Holds a rank back without a call to the library.
void await(const std::atomic<bool>& flag) {
  while (!flag) std::this_thread::sleep_for(std::chrono::milliseconds{1});
}

/// Each member's `own`, in the communicator's order.
Values gathered(Comm& comm, int own) {
  Values in{own};
  Values all(static_cast<std::size_t>(comm.size()));
  comm.all_gather(in, all);
  return all;
}

struct ModularSum {
  int modulus;
  int operator()(int a, int b) const { return (a + b) % modulus; }
};

}  // namespace

TEST_CASE("a group lets every rank send before it receives") {
  check_on_ranks(3, [](Comm& comm, Findings& expect) {
    const int previous = (comm.rank() + 2) % 3;
    Values sent(large_count, comm.rank());
    Values received(large_count, -1);
    Values total{1};
    ccl::group([&] {
      comm.send(sent, (comm.rank() + 1) % 3);
      comm.all_reduce(total, ccl::sum);
      comm.recv(received, previous);
    });
    expect(received == Values(large_count, previous) && total[0] == 3);
  });
}

TEST_CASE("nested groups start their calls in order when the outermost ends") {
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    Values values{comm.rank() + 1};
    ccl::group([] {});
    ccl::group([&] {
      ccl::group([&] { comm.all_reduce(values, ccl::sum); });
      expect(values[0] == comm.rank() + 1);
      comm.all_reduce(values, ccl::prod);
      ccl::group([&] { ccl::group([&] { comm.all_reduce(values, ccl::sum); }); });
    });
    expect(values[0] == 18);
  });
}

TEST_CASE("a group may call communicators in another order on each rank") {
  check_on_ranks(3, [](Comm& comm, Findings& expect) {
    Comm other = comm.split(0, -comm.rank());
    Values first(large_count, 1);
    Values second(large_count, 2);
    ccl::group([&] {
      if (comm.rank() != 1) comm.all_reduce(first, ccl::sum);
      other.all_reduce(second, ccl::sum);
      if (comm.rank() == 1) comm.all_reduce(first, ccl::sum);
    });
    expect(first == Values(large_count, 3) && second == Values(large_count, 6));
  });
}

TEST_CASE("two communicators on two threads may be called in another order on each rank") {
  check_on_ranks(3, [](ccl::Communicator<>& comm, Findings& expect) {
    std::array halves{comm.split(0, 0), comm.split(0, 0)};
    std::vector<std::jthread> threads;
    for (const int which : {comm.rank() % 2, 1 - comm.rank() % 2}) {
      threads.emplace_back([&, which] {
        auto& own = halves[static_cast<std::size_t>(which)];
        for (int turn = 0; turn < 50; ++turn)
          expect(own.all_reduce(turn + which, ccl::sum) == 3 * (turn + which));
      });
    }
  });
}

TEST_CASE("a group whose function throws starts none of its calls") {
  std::vector<Comm> ranks = create_ranks(2);
  std::array<Values, 2> values{Values{1}, Values{2}};
  const auto reduce_all = [&] {
    for (std::size_t i = 0; i < 2; ++i) ranks[i].all_reduce(values[i], ccl::sum);
  };
  const auto failing = [&] {
    reduce_all();
    throw std::range_error{"the user's own"};
  };
  CHECK_THROWS_AS(ccl::group(failing), std::range_error);
  CHECK_THROWS_AS((void)ccl::group(failing, ccl::async), std::range_error);
  CHECK(code_thrown_by([&] {
          ccl::group([&] {
            reduce_all();
            ranks[1].send(values[1], 2);
          });
        }) == Errc::invalid_argument);
  CHECK(values[0][0] == 1);

  // The outer group keeps its own calls.
  ccl::group([&] {
    reduce_all();
    CHECK_THROWS_AS(ccl::group(failing), std::range_error);
  });
  CHECK(values == std::array{Values{3}, Values{3}});
}

TEST_CASE("async inside a group is refused, and the group goes on") {
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    Values values{1};
    ccl::group([&] {
      expect(code_thrown_by([&] { (void)comm.all_reduce(values, ccl::sum, ccl::async); }) ==
             Errc::invalid_argument);
      expect(code_thrown_by([&] { (void)ccl::group([&] { comm.barrier(); }, ccl::async); }) ==
             Errc::invalid_argument);
      comm.all_reduce(values, ccl::sum);
    });
    expect(values[0] == 2);
  });
}

TEST_CASE("a group reports one communicator's failure and finishes the other's calls") {
  std::vector<Comm> broken = create_ranks(2);
  std::vector<Comm> sound = create_ranks(2);
  std::array<Values, 4> values{Values(1), Values(2), Values(large_count, 1),
                               Values(large_count, 2)};
  const auto issue = [&] {
    for (std::size_t i = 0; i < 2; ++i) {
      broken[i].all_reduce(values[i], ccl::sum);
      sound[i].all_reduce(values[2 + i], ccl::sum);
    }
  };
  CHECK(code_thrown_by([&] { ccl::group(issue); }) == Errc::mismatch);
  CHECK((values[2] == Values(large_count, 3) && values[3] == values[2]));
  CHECK_FALSE(sound[0].status());
}

TEST_CASE("one thread drives all ranks, through split and register_buffer") {
  std::vector<Comm> ranks = create_ranks(4);
  std::vector<Comm> halves(4);
  std::vector<ccl::Registration> registrations(4);
  std::vector<Values> values;
  values.reserve(ranks.size());
  for (const Comm& comm : ranks) values.emplace_back(large_count, comm.rank());
  const auto issue = [&] {
    for (std::size_t i = 0; i < 4; ++i) {
      registrations[i] = ranks[i].register_buffer(values[i]);
      CHECK_FALSE(registrations[i]);
      ranks[i].all_reduce(values[i], ccl::sum);
      halves[i] = ranks[i].split(i == 3 ? -1 : ranks[i].rank() % 2, -ranks[i].rank());
      CHECK_FALSE(halves[i]);
      ranks[i].barrier();
    }
  };
  SECTION("blocking") { ccl::group(issue); }
  SECTION("async") { ccl::group(issue, ccl::async).wait(); }

  CHECK(Values{halves[0].rank(), halves[1].rank(), halves[2].rank(), halves[3].rank()} ==
        Values{1, 0, 0, -1});
  ccl::group([&] {
    for (std::size_t i = 0; i < 3; ++i) halves[i].all_reduce(values[i], ccl::sum);
  });
  for (std::size_t i = 0; i < 4; ++i) {
    CHECK(registrations[i]);
    CHECK((values[i] == Values(large_count, i % 2 == 0 ? 12 : 6)));
  }
}

TEST_CASE("a registration whose group fails is false") {
  std::vector<Comm> ranks = create_ranks(2);
  Values values(4);
  ccl::Registration registration;
  const auto issue = [&] {
    registration = ranks[0].register_buffer(values);
    ranks[1].abort();
  };
  CHECK(code_thrown_by([&] { ccl::group(issue); }) == Errc::aborted);
  CHECK_FALSE(registration);
}

TEST_CASE("split orders each colour by key and then by rank") {
  check_on_ranks(7, [](Comm& comm, Findings& expect) {
    const auto rank = static_cast<std::size_t>(comm.rank());
    const std::array colours{9, 0, 9, -5, 0, 9, 1 << 30};
    const std::array keys{4, 1, -3, 0, 1, 4, 0};
    const std::array<Values, 7> members{
        {{2, 0, 5}, {1, 4}, {2, 0, 5}, {}, {1, 4}, {2, 0, 5}, Values{6}}};
    Comm child = comm.split(colours[rank], keys[rank]);
    expect(child.size() == static_cast<int>(members[rank].size()));
    if (child) expect(gathered(child, comm.rank()) == members[rank]);
    expect(!comm.split(-1, 0));
    expect(comm.all_reduce(1, ccl::sum) == 7);
  });
}

TEST_CASE("a split can be split, and outlives its parent and its parent's failure") {
  check_on_ranks(8, [](Comm& comm, Findings& expect) {
    const int rank = comm.rank();
    Comm half = comm.split(rank / 4, -rank);
    Comm pair = half.split(half.rank() % 2, 0);
    comm.barrier();
    half.abort();
    half = {};
    comm = {};
    expect(gathered(pair, rank) == Values{rank | 2, rank & ~2});
  });
}

TEST_CASE("an async call progresses while its caller makes no call") {
  std::atomic<bool> issued{false};
  std::atomic<bool> peer_done{false};
  check_on_ranks(2, [&](Comm& comm, Findings& expect) {
    Values values(large_count, comm.rank() + 1);
    if (comm.rank() == 0) {
      Request request = comm.all_reduce(values, ccl::sum, ccl::async);
      expect(!request.test());
      issued = true;
      await(peer_done);
      request.wait();
    } else {
      await(issued);
      expect(!code_thrown_by([&] { comm.all_reduce(values, ccl::sum); }));
      peer_done = true;
    }
    expect(values == Values(large_count, 3));
  });
}

TEST_CASE("a request completes once, and waits when it is dropped") {
  STATIC_REQUIRE(!std::is_copy_constructible_v<Request>);
  STATIC_REQUIRE(std::is_nothrow_move_constructible_v<Request>);
  STATIC_REQUIRE(std::is_nothrow_destructible_v<Request>);
  CHECK(Request{}.test());
  CHECK_NOTHROW(Request{}.wait());
  CHECK(ccl::group([] {}, ccl::async).test());

  std::vector<Comm> ranks = create_ranks(2);
  Values own(large_count, 1);
  Values other(large_count, 2);
  std::vector<Request> requests(2);
  requests[0] = ranks[0].all_reduce(own, ccl::sum, ccl::async);
  requests[1] = std::move(requests[0]);
  CHECK(requests[0].test());
  CHECK_FALSE(requests[1].test());
  const Request peer = ranks[1].all_reduce(other, ccl::sum, ccl::async);

  SECTION("wait") {
    requests[1].wait();
    requests[1].wait();
    CHECK(requests[1].test());
  }
  SECTION("test") {
    while (!requests[1].test()) std::this_thread::yield();
  }
  SECTION("assignment") { requests[1] = {}; }
  SECTION("destruction") { requests.clear(); }
  CHECK((own == Values(large_count, 3)));
}

TEST_CASE("a failed request throws from wait and test, and not from its destructor") {
  std::vector<Comm> ranks = create_ranks(2);
  Values values(3);
  CHECK(code_thrown_by([&] { (void)ranks[0].recv(values, 2, ccl::async); }) ==
        Errc::invalid_argument);
  std::optional<Request> request = ranks[0].recv(values, 1, ccl::async);
  ranks[1].abort();
  SECTION("wait") {
    CHECK(code_thrown_by([&] { request->wait(); }) == Errc::aborted);
  }
  SECTION("test") {
    CHECK(code_thrown_by([&] {
            while (!request->test()) std::this_thread::yield();
          }) == Errc::aborted);
  }
  SECTION("destruction") { request.reset(); }
  CHECK(code_thrown_by([&] { ranks[0].barrier(); }) == Errc::aborted);
}

TEST_CASE("ops and counts are copied at the call") {
  std::vector<Comm> ranks = create_ranks(2);
  std::array<Values, 2> sums{Values{5}, Values{6}};
  std::array<Values, 2> scaled = sums;
  std::array<Values, 2> parts{Values{1}, Values{2, 3}};
  std::array<Values, 2> wholes{Values(3), Values(3)};
  const auto issue = [&](std::size_t i) {
    std::vector<short> counts{1, 2};
    ranks[i].all_gather_v(parts[i], wholes[i], counts);
    ModularSum modular{7};
    ranks[i].all_reduce(sums[i], modular);
    modular.modulus = 100;
    auto op = ccl::scaled_sum(ranks[i].rank() + 2);
    ranks[i].all_reduce(scaled[i], op);
    op.factor = 0;
    // These take the place of the first counts in any space that the library reuses.
    counts = {0, 0};
    Values none;
    ranks[i].all_gather_v(none, none, counts);
  };
  Request request = ccl::group([&] { issue(0); }, ccl::async);
  ccl::group([&] { issue(1); });
  request.wait();
  CHECK(wholes == std::array{Values{1, 2, 3}, Values{1, 2, 3}});
  CHECK(sums == std::array{Values{4}, Values{4}});
  CHECK(scaled == std::array{Values{28}, Values{28}});
}

TEST_CASE("destroying a communicator fails its pending requests") {
  std::vector<Comm> ranks = create_ranks(2);
  Values values(large_count);
  Values received(1);
  Request collective = ranks[0].all_reduce(values, ccl::sum, ccl::async);
  Request transfer = ranks[0].recv(received, 1, ccl::async);
  ranks[0] = {};
  CHECK(code_thrown_by([&] { collective.wait(); }) == Errc::aborted);
  CHECK(code_thrown_by([&] { transfer.wait(); }) == Errc::aborted);
  CHECK(code_thrown_by([&] { ranks[1].all_reduce(values, ccl::sum); }) == Errc::aborted);
}

TEST_CASE("a communicator may be moved or dropped while a group holds its calls") {
  std::vector<Comm> ranks = create_ranks(2);
  std::array<Values, 2> values{Values{1}, Values{2}};
  Comm moved;
  ccl::group([&] {
    for (std::size_t i = 0; i < 2; ++i) ranks[i].all_reduce(values[i], ccl::sum);
    moved = std::move(ranks[0]);
    ranks.clear();
  });
  CHECK(values == std::array{Values{3}, Values{3}});
}

TEST_CASE("a group may be the last owner of its one communicator") {
  std::vector<Comm> ranks = create_ranks(1);
  Values values{1, 2};
  Values received(2);
  const auto exchange = [&] {
    ranks[0].send(values, 0);
    ranks[0].recv(received, 0);
  };
  ccl::group(exchange);
  values = {3, 4};
  ccl::group([&] {
    exchange();
    ranks.clear();
  });
  CHECK(received == Values{3, 4});
}

TEST_CASE("a group's calls keep nothing of the group before") {
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    const Values part(1 + static_cast<std::size_t>(comm.rank()), comm.rank() + 1);
    for (int turn = 0; turn < 3; ++turn) {
      Values modular{5};
      Values whole(3);
      ccl::group([&] {
        comm.all_reduce(modular, ModularSum{7 + turn});
        comm.all_gather_v(part, whole, std::array{1, 2});
      });
      expect(modular[0] == 3 - turn && whole == Values{1, 2, 2});
      Values sum{5};
      ccl::group([&] {
        comm.broadcast(whole, 0);
        comm.all_reduce(sum, ccl::sum);
      });
      expect(sum[0] == 10 && whole == Values{1, 2, 2});
    }
  });
}

TEST_CASE("blocking, grouped and async calls run in the order in which they were made") {
  check_on_ranks(3, [](Comm& comm, Findings& expect) {
    // Each call reads what the one before wrote, and the ranks make it in different ways.
    Values values(600, 1);
    std::vector<Request> requests;
    unsigned expected = 1;
    for (int turn = 0; turn < 300; ++turn) {
      // The factors add up to an odd number, so the product never wraps to zero.
      const auto op = ccl::scaled_sum(2 * turn + comm.rank());
      expected *= static_cast<unsigned>(6 * turn + 3);
      const auto call = [&] { comm.all_reduce(values, op); };
      const int way = turn / (comm.rank() + 1) % 4;
      if (way == 0) call();
      if (way == 1) requests.push_back(comm.all_reduce(values, op, ccl::async));
      if (way == 2) ccl::group(call);
      if (way == 3) requests.push_back(ccl::group(call, ccl::async));
    }
    comm.barrier();
    for (Request& request : requests) expect(request.test());
    expect(values == Values(600, static_cast<int>(expected)));
  });
}
