#include <array>
#include <ccl/ccl.hpp>
#include <cmath>
#include <functional>
#include <limits>
#include <string_view>
#include <utility>
#include <vector>

#include "support/catch.hpp"
#include "support/findings.hpp"

namespace {

using ccl::Errc;
using namespace ccl::testing;
using Comm = ccl::Communicator<>;
using Located = std::pair<double, int>;

}  // namespace

TEST_CASE("the calls on one value return their result, but not inside a group") {
  check_on_ranks(3, [](Comm& comm, Findings& expect) {
    const int rank = comm.rank();
    expect(comm.broadcast(rank + 10, 2) == 12);
    expect(comm.broadcast(std::array{rank, 7}, 1) == std::array{1, 7});
    expect(comm.scan(rank + 1, ccl::sum) == (rank + 1) * (rank + 2) / 2);
    expect(comm.exclusive_scan(rank + 1, 100, ccl::sum) == 100 + rank * (rank + 1) / 2);
    expect(comm.all_reduce(std::array{rank, 1}, ccl::sum) == std::array{3, 3});
    expect(comm.all_gather(2 * rank) == std::vector{0, 2, 4});
    expect(comm.all_gather(rank == 1) == std::vector{false, true, false});
    const auto is_refused = [](const std::function<void()>& call) {
      return throws([&] { ccl::group(call); }, Errc::invalid_argument,
                    {"inside a group", "values_test.cpp:"});
    };
    expect(is_refused([&] { (void)comm.broadcast(1, 0); }));
    expect(is_refused([&] { (void)comm.all_gather(1); }));
    expect(is_refused([&] { (void)comm.exclusive_scan(1, 0, ccl::sum); }));
  });
}

TEST_CASE("the built-in ops reduce arrays element by element") {
  using Matrix = std::array<std::array<int, 3>, 2>;
  const auto algorithm = ccl::detail::AlgorithmValue::parse(GENERATE("ring", "halving_doubling"));
  const auto body = [](Comm& comm, Findings& expect) {
    const int rank = comm.rank();
    std::vector<Matrix> values(1001, {{{rank, -rank, 1}, {2, 3, rank % 2}}});
    std::vector<Matrix> results(values.size());
    comm.all_reduce(values, results, ccl::sum);
    expect(results == std::vector<Matrix>(1001, {{{6, -6, 4}, {8, 12, 2}}}));
    comm.all_reduce(values, results, ccl::min);
    expect(results == std::vector<Matrix>(1001, {{{0, -3, 1}, {2, 3, 0}}}));
  };
  check_on_ranks(4, body, {.algo = algorithm, .host_chunk_size = 4 << 10});
  STATIC_REQUIRE(ccl::reducible<std::array<float, 2>, decltype(ccl::avg)>);
  STATIC_REQUIRE_FALSE(ccl::reducible<std::array<float, 2>, decltype(ccl::bit_or)>);
}

TEST_CASE("min and max pick a pair by its own order, and a NaN wins") {
  check_on_ranks(4, [](Comm& comm, Findings& expect) {
    const int rank = comm.rank();
    const Located own{rank % 2 == 1 ? -1.5 : 2.5, rank};
    expect(comm.all_reduce(own, ccl::min) == Located{-1.5, 1});
    expect(comm.all_reduce(own, ccl::max) == Located{2.5, 2});
    std::vector<Located> values{own,
                                {rank < 2 ? 0 : std::numeric_limits<double>::quiet_NaN(), rank}};
    comm.all_reduce(values, ccl::min);
    expect(values[0] == Located{-1.5, 1} && std::isnan(values[1].first) && values[1].second == 2);
  });
  STATIC_REQUIRE(ccl::detail::holds_addresses<std::pair<int, std::string_view>>());
  STATIC_REQUIRE_FALSE(ccl::reducible<std::pair<int&, int>, decltype(ccl::min)>);
}
