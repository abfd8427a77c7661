#include <ccl/ccl.hpp>
#include <ccl/detail/settings/settings.hpp>
#include <span>
#include <vector>

#include "support/catch.hpp"
#include "support/findings.hpp"
#include "support/internals.hpp"
#include "support/orders.hpp"
#include "support/tour.hpp"

namespace {

using ccl::Algorithm;
using namespace ccl::testing;

/// Makes each kind of reduction at several sizes and offsets. `period` has the expected results.
template <class In, class Out, class T, class Op>
void check_results(ccl::Communicator<T>& comm, Findings& expect, const Op& op,
                   const std::vector<Out>& period) {
  const auto size = static_cast<std::size_t>(comm.size());
  const auto rank = static_cast<std::size_t>(comm.rank());
  const auto matches = [&](std::span<Out> results, std::size_t first) {
    return has_same_bits<Out>(results, repeated(period, results.size(), first));
  };
  for (const std::size_t part : {1U, 67U, 17000U}) {
    std::vector<In> input = awkward_input<In>(comm.rank(), part + size * part);
    const std::span<In> in = std::span{input}.subspan(part);
    // Each rank's output starts at another offset.
    std::vector<Out> output(rank + in.size());
    const std::span<Out> out = std::span{output}.subspan(rank);
    comm.reduce_scatter(in, out.first(part), op);
    expect(matches(out.first(part), part + rank * part));
    comm.reduce(in, out, op, comm.size() / 2);
    expect(rank != size / 2 || matches(out, part));
    if constexpr (std::same_as<In, Out>) {
      comm.all_reduce(in, op);
      expect(matches(in, part));
    } else {
      comm.all_reduce(in, out, op, ccl::async).wait();
      expect(matches(out, part));
    }
  }
}

template <class T>
void check_rank_order(ccl::Communicator<T>& comm, Findings& expect) {
  check_results<float>(comm, expect, ccl::sum,
                       serial_sums<float, float>(ccl::Order::rank, comm.size()));
}

template <class In, class Out>
void check_sums(ccl::Communicator<>& comm, Findings& expect, ccl::Order order) {
  check_results<In>(comm, expect, ccl::reproducible(ccl::sum, order),
                    serial_sums<In, Out>(order, comm.size()));
}

/// Returns the sums of eight terms, of which each of `ranks` first adds its own pairwise.
template <class T>
std::vector<T> split_sums(int ranks) {
  std::vector<T> result;
  ccl::run_local(ranks, [&](ccl::Communicator<>& comm) {
    std::vector<T> sums(awkward_period);
    const int first = comm.rank() * 8 / ranks;
    for (std::size_t i = 0; i < sums.size(); ++i) {
      const auto term = [&](int k) { return static_cast<float>(static_cast<T>(awkward(k, i))); };
      sums[i] = static_cast<T>(
          fold_serially<T>(ccl::Order::pairwise, first, first + 8 / ranks, term, std::plus{}));
    }
    comm.all_reduce(sums, ccl::reproducible(ccl::sum, ccl::Order::pairwise));
    if (comm.rank() == 0) result = sums;
  });
  return result;
}

}  // namespace

TEST_CASE("CCL_REPRODUCIBLE reduces in rank order whatever the size, offset and algorithm") {
  // The values would show another order.
  const std::vector<float> in_rank_order = serial_sums<float, float>(ccl::Order::rank, 5);
  int differences = 0;
  for (std::size_t i = 0; i < awkward_period; ++i) {
    const float backwards = awkward(4, i) + awkward(3, i) + awkward(2, i) + awkward(1, i);
    differences += backwards + awkward(0, i) != in_rank_order[i] ? 1 : 0;
  }
  REQUIRE(differences > 50);
  REQUIRE(in_rank_order != serial_sums<float, float>(ccl::Order::pairwise, 5));
  for (const Algorithm algorithm : all_algorithms) {
    CAPTURE(algorithm);
    check_on_ranks(5, check_rank_order<ccl::HostStack>, {.algo = algorithm, .reproducible = true});
  }
}

TEST_CASE("every rank gets the same bits, under every algorithm") {
  const auto body = [](ccl::Communicator<>& comm, Findings& expect) {
    const auto is_same_everywhere = [&](auto op) {
      std::vector<float> own(251);
      for (std::size_t i = 0; i < own.size(); ++i) own[i] = awkward(comm.rank(), i);
      comm.all_reduce(own, op);
      std::vector<float> first = own;
      comm.broadcast(first, 0);
      return own == first;
    };
    expect(is_same_everywhere(ccl::avg));
    expect(is_same_everywhere(ccl::scaled_sum(awkward(comm.rank(), 1))));
    // This shows even the order of two operands.
    expect(is_same_everywhere([](float a, float b) { return a - b; }));
  };
  for (const Algorithm algorithm : all_algorithms) {
    for (const int size : {2, 7, 8}) {
      CAPTURE(algorithm, size);
      check_on_ranks(size, body, {.algo = algorithm});
    }
  }
}

TEST_CASE("CCL_REPRODUCIBLE reduces in rank order whatever the transport") {
  const ccl::Config config{.reproducible = true};
  check_on_ranks<ccl::Shm>(5, check_rank_order<ccl::Shm>, config);
  check_on_ranks<ccl::Tcp>(5, check_rank_order<ccl::Tcp>, config);
}

TEST_CASE("one call is reproducible in either order, in one step and up the tree") {
  const auto body = [](ccl::Communicator<>& comm, Findings& expect) {
    constexpr ccl::Order pairwise = ccl::Order::pairwise;
    check_results<float>(comm, expect, ccl::reproducible(ccl::sum),
                         serial_sums<float, float>(ccl::Order::rank, comm.size()));
    check_sums<float, float>(comm, expect, pairwise);
    check_sums<ccl::bfloat16, ccl::bfloat16>(comm, expect, pairwise);
    check_results<float>(
        comm, expect, ccl::reproducible(ccl::scaled_sum(factor_of(comm.rank())), pairwise),
        serial_results<float, float>(pairwise, comm.size(), std::plus{}, factor_of));
    std::vector<float> means = serial_sums<float, float>(pairwise, comm.size());
    for (float& mean : means) mean /= static_cast<float>(comm.size());
    check_results<float>(comm, expect, ccl::reproducible(ccl::avg, pairwise), means);
  };
  for (const Algorithm algorithm : {Algorithm::direct, Algorithm::tree}) {
    for (const int size : {1, 5, 7}) {
      CAPTURE(algorithm, size);
      check_on_ranks(size, body, {.algo = algorithm});
    }
  }
}

TEST_CASE("the pairwise order has the same tree in every algorithm, for any number of ranks") {
  const auto body = [](ccl::Communicator<>& comm, Findings& expect) {
    // This op neither commutes nor associates.
    const auto op = [](float a, float b) { return a - b; };
    std::vector<float> data = awkward_input<float>(comm.rank(), awkward_period);
    comm.all_reduce(data, ccl::reproducible(op, ccl::Order::pairwise));
    expect(data == serial_results<float, float>(ccl::Order::pairwise, comm.size(), op,
                                                [](int) { return 1.0F; }));
  };
  for (const Algorithm algorithm : {Algorithm::direct, Algorithm::tree}) {
    for (const int size : {2, 3, 4, 6, 9, 11, 14}) {
      CAPTURE(algorithm, size);
      check_on_ranks(size, body, {.algo = algorithm});
    }
  }
}

TEST_CASE("a pairwise sum has the same bits whether it is split over 1, 2, 4 or 8 ranks") {
  const int ranks = GENERATE(2, 4, 8);
  CAPTURE(ranks);
  CHECK(has_same_bits<float>(split_sums<float>(ranks), split_sums<float>(1)));
  CHECK(
      has_same_bits<ccl::bfloat16>(split_sums<ccl::bfloat16>(ranks), split_sums<ccl::bfloat16>(1)));
}

TEST_CASE("across nodes, the pairwise order needs no link to every rank") {
  constexpr int size = 10;
  const auto bootstraps = ccl::InProcessBootstrap::create(size);
  Findings expect;
  const auto rank_main = [&](int rank) {
    const ccl::Config config{.hostid = ccl::detail::text("host{}", rank / 4),
                             .reproducible_order = ccl::Order::pairwise};
    ccl::Communicator<> comm{ccl::detail::item(bootstraps, rank), config};
    const auto links = [&] { return core_of(comm).host->engine().links().row(2).connected; };
    const int before = links();
    check_results<float>(comm, expect, ccl::sum,
                         serial_sums<float, float>(ccl::Order::pairwise, size));
    // Four in the tree, and a neighbour in the ring for the header of `reduce`.
    expect(links() > 0 && links() - before <= 5);
    check_sums<float, float>(comm, expect, ccl::Order::rank);
    expect(links() == size - 1);
  };
  REQUIRE(!ccl::detail::run_in_parallel(size, rank_main));
  expect.report();
}

TEST_CASE("CCL_REPRODUCIBLE names an order, or is a switch") {
  using Order = std::optional<ccl::Order>;
  const auto order_of = [](const char* value, const ccl::Config& given = {}) -> Order {
    const ccl::detail::Variables variables{.entries = {{"CCL_REPRODUCIBLE", value}}};
    const ccl::Config config = ccl::detail::merge_settings(given, variables, {})->config;
    if (!config.reproducible.value_or(false)) return config.reproducible_order;
    return config.reproducible_order.value_or(ccl::Order::rank);
  };
  CHECK(order_of("off") == Order{});
  CHECK(order_of("1") == ccl::Order::rank);
  CHECK(order_of("rank") == ccl::Order::rank);
  CHECK(order_of("Pairwise") == ccl::Order::pairwise);
  CHECK(order_of("pairwise", {.reproducible = true}) == ccl::Order::rank);
  CHECK(order_of("0", {.reproducible_order = ccl::Order::pairwise}) == ccl::Order::pairwise);
  CHECK(order_of("1", {.reproducible = false, .reproducible_order = ccl::Order::pairwise}) ==
        Order{});
}

TEST_CASE("narrow floats are reduced to a float that is never rounded back") {
  const auto body = [](ccl::Communicator<>& comm, Findings& expect) {
    check_results<ccl::bfloat16>(comm, expect, ccl::sum,
                                 serial_sums<ccl::bfloat16, float>(ccl::Order::rank, comm.size()));
    check_sums<ccl::float16, float>(comm, expect, ccl::Order::pairwise);
    check_results<ccl::float8_e4m3>(comm, expect, ccl::scaled_sum(factor_of(comm.rank())),
                                    serial_results<ccl::float8_e4m3, float>(
                                        ccl::Order::rank, comm.size(), std::plus{}, factor_of));
  };
  for (const int size : {1, 2, 5}) {
    CAPTURE(size);
    check_on_ranks(size, body, {.algo = Algorithm::ring});
  }
  check_on_ranks(3, body, {.host_chunk_size = 4096});
}

TEST_CASE("a long float result is right when workers share it") {
  const auto body = [](ccl::Communicator<>& comm, Findings& expect) {
    std::vector<ccl::bfloat16> in = awkward_input<ccl::bfloat16>(comm.rank(), 1'100'003);
    std::vector<float> out(in.size());
    comm.all_reduce(in, out, ccl::sum);
    expect(has_same_bits<float>(
        out, repeated(serial_sums<ccl::bfloat16, float>(ccl::Order::rank, 2), out.size())));
  };
  check_on_ranks(2, body, {.host_threads = 2});
}

TEST_CASE("ranks must agree on the order and on the result's type") {
  check_on_ranks(3, [](ccl::Communicator<>& comm, Findings& expect) {
    const ccl::Order order = comm.rank() == 1 ? ccl::Order::pairwise : ccl::Order::rank;
    expect(throws([&] { (void)comm.scan(1.0F, ccl::reproducible(ccl::sum, ccl::Order::pairwise)); },
                  ccl::Errc::invalid_argument, {"a scan cannot take the pairwise order"}));
    expect(throws([&] { (void)comm.all_reduce(1.0F, ccl::reproducible(ccl::sum, order)); },
                  ccl::Errc::mismatch,
                  {"rank 1 is in", "sum in pairwise order", "sum in rank order"}));
  });
  check_on_ranks(3, [](ccl::Communicator<>& comm, Findings& expect) {
    std::vector<ccl::bfloat16> in(8);
    std::vector<float> out(8);
    const std::span inside{reinterpret_cast<ccl::bfloat16*>(out.data()), 8};
    expect(throws([&] { comm.all_reduce(inside, out, ccl::sum); }, ccl::Errc::invalid_argument,
                  {"cannot work in place"}));
    const auto call = [&] {
      comm.rank() == 2 ? comm.all_reduce(in, ccl::sum) : comm.all_reduce(in, out, ccl::sum);
    };
    expect(throws(call, ccl::Errc::mismatch, {"rank 2 is in", "8 x bfloat16 to float32"}));
  });
}
