#include <algorithm>
#include <ccl/ccl.hpp>
#include <cmath>
#include <span>
#include <vector>

#include "support/catch.hpp"
#include "support/findings.hpp"
#include "support/tour.hpp"

namespace {

using ccl::Algorithm;
using namespace ccl::testing;

/// Values whose sum depends on the order. They repeat, so that each is seen at many offsets.
float awkward(int rank, std::size_t index) {
  const auto seed = static_cast<unsigned>(index % 251 * 31) + static_cast<unsigned>(rank) * 7919;
  const unsigned bits = seed * seed * 2654435761U;
  return std::ldexp(static_cast<float>(bits >> 8) - 8e6F, static_cast<int>(bits % 13) - 26);
}

float sum_in_rank_order(int size, std::size_t index) {
  float total = awkward(0, index);
  for (int rank = 1; rank < size; ++rank) total += awkward(rank, index);
  return total;
}

template <class T>
void check_rank_order(ccl::Communicator<T>& comm, Findings& expect) {
  const auto size = static_cast<std::size_t>(comm.size());
  const auto rank = static_cast<std::size_t>(comm.rank());
  std::vector<float> sums(251);
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = sum_in_rank_order(comm.size(), i);
  const auto matches = [&](std::span<const float> results, std::size_t first) {
    return std::all_of(results.begin(), results.end(),
                       [&](float result) { return result == sums[first++ % sums.size()]; });
  };
  for (const std::size_t part : {1U, 67U, 17000U}) {
    // Each rank's buffers start at another offset.
    std::vector<float> storage(2 * (rank + size * part));
    std::span<float> in = std::span{storage}.subspan(rank, size * part);
    std::span<float> out = std::span{storage}.last(size * part);
    std::span<float> own = out.first(part);
    for (std::size_t i = 0; i < in.size(); ++i) in[i] = awkward(comm.rank(), part + i);
    comm.reduce_scatter(in, own, ccl::sum);
    expect(matches(own, part + rank * part));
    comm.reduce(in, out, ccl::sum, 2);
    expect(rank != 2 || matches(out, part));
    comm.all_reduce(in, ccl::sum);
    expect(matches(in, part));
  }
}

}  // namespace

TEST_CASE("CCL_REPRODUCIBLE reduces in rank order whatever the size, offset and algorithm") {
  // The values would show another order.
  int differences = 0;
  for (std::size_t i = 0; i < 251; ++i) {
    const float backwards = awkward(4, i) + awkward(3, i) + awkward(2, i) + awkward(1, i);
    differences += backwards + awkward(0, i) != sum_in_rank_order(5, i) ? 1 : 0;
  }
  REQUIRE(differences > 50);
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
