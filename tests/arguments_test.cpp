#include <array>
#include <ccl/ccl.hpp>
#include <cstdint>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "support/catch.hpp"
#include "support/findings.hpp"
#include "support/tour.hpp"
#include "support/watched.hpp"

namespace {

using ccl::Algorithm;
using ccl::Errc;
using ccl::detail::Plan;
using namespace ccl::testing;
using Comm = ccl::Communicator<>;

struct Refusing : ccl::InProcess {
  static ccl::Result<std::unique_ptr<ccl::Link>> connect(ccl::TransportContext& /*context*/,
                                                         const ccl::LinkSpec& /*spec*/,
                                                         ccl::ByteView /*address*/) {
    return ccl::Error{Errc::invalid_argument, "no such port"};
  }
};

/// Makes calls that every one of three ranks must refuse.
void make_bad_calls(WatchedComm& comm, Findings& expect) {
  std::array<int, 32> memory{};
  std::iota(memory.begin(), memory.end(), comm.rank());
  const auto before = memory;
  const auto at = [&](std::size_t offset, std::size_t count) {
    return Ints{memory}.subspan(offset, count);
  };
  const auto in = [&](std::size_t count) { return at(0, count); };
  const auto out = [&](std::size_t count) { return at(16, count); };
  const auto refused = [&](const std::function<void()>& call, int line = __builtin_LINE()) {
    expect(code_thrown_by(call) == Errc::invalid_argument && memory == before, "", line);
  };

  refused([&] { comm.all_reduce(in(4), out(3), ccl::sum); });
  refused([&] { comm.all_reduce(in(4), out(0), ccl::sum); });
  refused([&] { comm.reduce(in(4), out(5), ccl::sum, 0); });
  refused([&] { comm.reduce(in(4), out(0), ccl::sum, comm.rank()); });
  refused([&] { comm.broadcast(in(3), out(4), 1); });
  refused([&] { comm.broadcast(in(0), out(4), comm.rank()); });
  refused([&] { comm.all_gather(in(2), out(7)); });
  refused([&] { comm.gather(in(2), out(4), 0); });
  refused([&] { comm.reduce_scatter(in(7), out(2), ccl::sum); });
  refused([&] { comm.scatter(in(5), out(2), 2); });
  refused([&] { comm.all_to_all(in(4), out(4)); });
  refused([&] { comm.all_to_all(in(6), out(3)); });
  refused([&] { comm.all_reduce(Ints{static_cast<int*>(nullptr), 4}, out(4), ccl::sum); });

  for (const int rank : {-1, 3, 1 << 30}) {
    refused([&] { comm.reduce(in(4), out(4), ccl::sum, rank); });
    refused([&] { comm.broadcast(in(0), rank); });
    refused([&] { comm.gather(in(2), out(6), rank); });
    refused([&] { comm.scatter(in(6), out(2), rank); });
    refused([&] { comm.send(in(2), rank); });
    refused([&] { comm.recv(out(2), rank); });
  }

  using Signed = std::vector<std::int64_t>;
  constexpr std::int64_t huge = INT64_MAX;
  const Signed twos{2, 2, 2};
  // The last one's sum wraps round to 6.
  for (const Signed& counts : {Signed{}, Signed{3, 3}, Signed{2, 2, 2, 0}, Signed{2, 2, 3},
                               Signed{4, -2, 4}, Signed{huge, huge, 8}}) {
    refused([&] { comm.all_gather_v(in(2), out(6), counts); });
    refused([&] { comm.reduce_scatter_v(in(6), out(2), counts, ccl::sum); });
    refused([&] { comm.all_to_all_v(in(6), counts, out(6), twos); });
    refused([&] { comm.all_to_all_v(in(6), twos, out(6), counts); });
  }
  refused([&] { comm.all_gather_v(in(1), out(6), twos); });
  refused([&] { comm.reduce_scatter_v(in(6), out(3), twos, ccl::sum); });
  const Signed ones{1, 1, 1};
  refused([&] { comm.all_to_all_v(in(6), twos, out(3), ones); });

  refused([&] { comm.all_reduce(in(4), at(3, 4), ccl::sum); });
  refused([&] { comm.all_reduce(at(1, 4), in(4), ccl::sum); });
  refused([&] { comm.reduce(in(4), at(1, 4), ccl::sum, 0); });
  refused([&] { comm.broadcast(in(4), at(1, 4), 0); });
  refused([&] { comm.all_to_all(in(6), at(2, 6)); });
  const std::size_t next_part = static_cast<std::size_t>(comm.rank() + 1) % 3 * 2;
  refused([&] { comm.all_gather(at(next_part, 2), in(6)); });
  refused([&] { comm.gather(at(next_part, 2), in(6), 0); });
  refused([&] { comm.reduce_scatter(in(6), at(next_part, 2), ccl::sum); });
  refused([&] { comm.scatter(in(6), at(1, 2), 0); });
  refused([&] { comm.all_gather_v(at(next_part, 2), in(6), twos); });
  refused([&] { comm.reduce_scatter_v(in(6), at(1, 2), twos, ccl::sum); });
  Signed uneven{1, 2, 3};
  std::swap(uneven[1], uneven[static_cast<std::size_t>(comm.rank())]);
  refused([&] { comm.all_to_all_v(in(6), twos, in(6), std::as_const(uneven)); });
}

}  // namespace

TEST_CASE("bad arguments are refused with nothing sent or written") {
  const Plan plan{{{0, 1, 2}}};
  run_with_plan(plan, Algorithm::automatic, make_bad_calls);
  CHECK(Watched::traffic.messages == 0);
  run_with_plan(plan, Algorithm::automatic, [](WatchedComm& comm, Findings& expect) {
    // They do not count as calls, so it does no harm if only one rank makes them.
    if (comm.rank() == 1) make_bad_calls(comm, expect);
    tour(comm, expect, {5});
  });
}

TEST_CASE("buffers that touch do not overlap, and one that only the root uses may be null") {
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    std::array<int, 4> memory{1, 2, 0, 0};
    const Ints all{memory};
    comm.all_reduce(all.first(2), all.last(2), ccl::sum);
    expect(memory == std::array{1, 2, 2, 4});
    comm.reduce(all.last(2), Ints{comm.rank() == 0 ? memory.data() : nullptr, 2}, ccl::sum, 0);
    expect(memory[1] == (comm.rank() == 0 ? 8 : 2));
  });
}

TEST_CASE("an empty communicator refuses every call") {
  std::vector<Comm> ranks = Comm::create_all({0});
  Comm taken = std::move(ranks[0]);
  CHECK(taken.all_reduce(7, ccl::sum) == 7);
  ranks.emplace_back();
  ranks.push_back(taken.split(-1, 0));
  std::vector<int> values(1);
  const Counts counts{1};
  for (Comm& comm : ranks) {
    CHECK_FALSE(comm);
    CHECK(comm.rank() == -1);
    CHECK(comm.size() == 0);
    CHECK(comm.describe() == "an empty communicator\n");
    comm.abort();
    CHECK(comm.status() == Errc::invalid_argument);
    const std::vector<std::function<void()>> calls{
        [&] { comm.check(); },
        [&] { comm.barrier(); },
        [&] { comm.all_reduce(values, ccl::sum); },
        [&] { comm.all_gather_v(values, values, counts); },
        [&] { (void)comm.send(values, 0, ccl::async); },
        [&] { (void)comm.split(0, 0); },
        [&] { (void)comm.register_buffer(values); }};
    for (const auto& call : calls) CHECK(code_thrown_by(call) == Errc::invalid_argument);
  }
}

TEST_CASE("an element that is larger than CCL_HOST_CHUNK_SIZE is moved but not reduced") {
  struct Large {
    std::array<char, 4097> bytes;
  };
  const auto body = [](Comm& comm, Findings& expect) {
    std::vector<Large> values(2);
    values[1].bytes.back() = static_cast<char>(comm.rank() + 1);
    const auto first = [](const Large& a, const Large& /*b*/) { return a; };
    expect(code_thrown_by([&] { comm.all_reduce(values, first); }) == Errc::invalid_argument);
    comm.broadcast(values, 1);
    expect(values[1].bytes.back() == 2);
  };
  check_on_ranks(2, body, {.host_chunk_size = 4096});
}

TEST_CASE("a transport that refuses to connect fails the communicator, with no invalid_argument") {
  check_on_ranks<Refusing>(2, [](ccl::Communicator<Refusing>& comm, Findings& expect) {
    expect(code_thrown_by([&] { comm.barrier(); }) == Errc::system);
    expect(comm.status() == Errc::system);
  });
}
