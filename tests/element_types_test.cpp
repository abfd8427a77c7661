#include <array>
#include <cstddef>
#include <functional>
#include <list>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include <ccl/ccl.hpp>

#include "support/catch.hpp"
#include "support/findings.hpp"
#include "support/own_ranks.hpp"

namespace {

using ccl::Errc;
using namespace ccl::testing;
using Comm = ccl::Communicator<>;

struct Position {
  float x, y;
};
struct Score {
  int points, rank;
};

int add(int a, int b) { return a + b; }
int times(int a, int b) { return a * b; }

template <class How>
constexpr bool takes_as_stream = requires(Comm& comm, std::span<int> data, How how) {
  comm.all_reduce(data, ccl::sum, how);
} || requires(Comm& comm, std::span<int> data, How how) {
  // The form that refuses a bare number as a tag has a result.
  { comm.send(data, 0, how) } -> std::same_as<void>;
};

}  // namespace

TEST_CASE("ranks that pass different structs of one size, or different functors, get a mismatch") {
  const int way = GENERATE(range(0, 7));
  const auto call = [way](Comm& comm) {
    const bool odd = comm.rank() == 1;
    std::array<Position, 2> positions{};
    std::array<Score, 2> scores{};
    const auto with_struct = [&](const auto& use) {
      odd ? use(std::span{scores}) : use(std::span{positions});
    };
    if (way == 0) with_struct([&](auto data) { comm.broadcast(data, 0); });
    if (way == 1) with_struct([&](auto data) { odd ? comm.recv(data, 0) : comm.send(data, 1); });
    if (way == 2)
      with_struct([&](auto data) {
        comm.all_gather_v(data.subspan(odd ? 1 : 0, 1), data, std::array{1, 1});
      });
    if (way == 3)
      (void)(odd ? comm.all_reduce(1, [](int a, int b) { return a + b; })
                 : comm.all_reduce(1, [](int a, int b) { return a * b; }));
    if (way == 4) (void)comm.all_reduce(1, odd ? add : times);
    const std::function<int(int, int)> sum{std::plus<>{}};
    const std::function<int(int, int)> product{std::multiplies<>{}};
    if (way == 5) (void)comm.all_reduce(1, odd ? sum : product);
    if (way == 6) (void)comm.all_reduce(1, std::function{odd ? add : times});
    comm.barrier();
  };
  CAPTURE(way);
  check_on_ranks(2, [&](Comm& comm, Findings& expect) {
    expect(throws([&] { call(comm); }, Errc::mismatch, {"types with digest"}));
  });
}

TEST_CASE("threads may pass each other pointers") {
  const int target = 0;
  check_on_ranks(2, [&](Comm& comm, Findings& expect) {
    std::array pointer{comm.rank() == 0 ? &target : nullptr};
    comm.broadcast(pointer, 0);
    expect(pointer[0] == &target);
  });
}

TEST_CASE("a rank of the test of types between processes", "[.][types_rank]") {
  auto comm = Comm::from_environment();
  const auto refuses = [&](auto element) {
    std::array data{element};
    const auto words = {"pointers or views", "element_types_test.cpp:"};
    return throws([&] { comm.broadcast(data, 0); }, Errc::invalid_argument, words) &&
           throws([&] { comm.send(data, 1 - comm.rank()); }, Errc::invalid_argument, words);
  };
  int number = 0;
  CHECK(refuses(&number));
  CHECK(refuses(std::string_view{}));
  CHECK(refuses(std::span<int>{}));
  CHECK(refuses(std::ref(number)));
  CHECK(refuses(std::vector<int>::iterator{}));
  CHECK(refuses(std::array<const char*, 2>{}));
  CHECK(refuses(std::optional<std::string_view>{}));
  CHECK(refuses(std::variant<int, std::string_view>{}));
  CHECK(refuses(std::list<int>::iterator{}));
  CHECK(refuses(std::initializer_list<int>{}));
  STATIC_REQUIRE_FALSE(ccl::detail::holds_addresses<std::variant<int, std::array<float, 2>>>());
  // Each process has its code at another address.
  CHECK(comm.all_reduce(3, add) == 6);
  CHECK(throws([&] { (void)comm.all_reduce(1, comm.rank() == 0 ? add : times); }, Errc::mismatch,
               {}));
}

TEST_CASE("processes may not pass each other pointers or views, and compare their functors") {
  for (Process& rank : start_ranks("[types_rank]", 2)) {
    const auto status = rank.wait();
    CAPTURE(rank.output());
    CHECK(status == 0);
  }
}

TEST_CASE("a buffer whose size in bytes wraps is refused") {
  Comm comm{ccl::InProcessBootstrap::create(1)[0], {}};
  std::array<double, 2> data{};
  const std::span wrapped{data.data(), GENERATE((std::size_t{1} << 61) + 1, ~std::size_t{0})};
  const auto words = {"no memory can hold", "element_types_test.cpp:"};
  CHECK(throws([&] { comm.all_reduce(wrapped, ccl::sum); }, Errc::invalid_argument, words));
  CHECK(throws([&] { (void)comm.register_buffer(wrapped); }, Errc::invalid_argument, words));
}

TEST_CASE("every invalid_argument says where the call was made") {
  Comm comm{ccl::InProcessBootstrap::create(1)[0]};
  std::array data{1};
  const auto is_located = [](const std::function<void()>& call) {
    return throws(call, Errc::invalid_argument, {"(called at " __FILE__ ":"});
  };
  CHECK(is_located([&] { comm.broadcast(data, 1); }));
  CHECK(is_located([&] { comm.recv(data, -1, ccl::async).wait(); }));
  CHECK(is_located([&] { (void)comm.shrink({0}); }));
  CHECK(is_located([&] { ccl::group([&] { (void)comm.shrink({0}); }); }));
  CHECK(is_located([&] { ccl::group([&] { (void)comm.all_reduce(1, ccl::sum); }); }));
  CHECK(is_located([&] { ccl::group([&] { comm.barrier(ccl::async).wait(); }); }));
  CHECK(is_located([] { Comm{}.barrier(); }));
  CHECK(is_located([] { Comm{}.check(); }));
  CHECK(is_located([] { const Comm bad{ccl::UniqueId{}, 2, 1}; }));
  CHECK(is_located([] { ccl::run_local(0, [](Comm&) {}); }));
}

TEST_CASE("an integer is no stream") {
  STATIC_REQUIRE(takes_as_stream<ccl::detail::Stream>);
  STATIC_REQUIRE(takes_as_stream<std::nullptr_t>);
  STATIC_REQUIRE_FALSE(takes_as_stream<int>);
  STATIC_REQUIRE_FALSE(takes_as_stream<std::size_t>);
  STATIC_REQUIRE_FALSE(takes_as_stream<bool>);
}
