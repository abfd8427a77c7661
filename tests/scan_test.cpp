#include <algorithm>
#include <array>
#include <ccl/ccl.hpp>
#include <cstdint>
#include <string_view>
#include <vector>

#include "support/catch.hpp"
#include "support/findings.hpp"

namespace {

using ccl::Algorithm;
using ccl::Errc;
using namespace ccl::testing;
using Comm = ccl::Communicator<>;

/// The function x -> scale * x + shift. Composing two does not commute.
struct Affine {
  std::uint32_t scale;
  std::uint32_t shift;
  bool operator==(const Affine&) const = default;
};

Affine compose(Affine f, Affine g) { return {g.scale * f.scale, g.scale * f.shift + g.shift}; }

Affine affine(int rank, std::size_t index) {
  const auto own = static_cast<std::uint32_t>(rank);
  return {2 * own + 3, static_cast<std::uint32_t>(index) + own};
}

void check_scans(Comm& comm, Findings& expect, std::size_t count, bool in_place) {
  const Affine init{5, 7};
  std::vector<Affine> in;
  std::vector<Affine> inclusive;
  std::vector<Affine> exclusive(count, init);
  for (std::size_t i = 0; i < count; ++i) {
    in.push_back(affine(comm.rank(), i));
    inclusive.push_back(affine(0, i));
    for (int rank = 0; rank < comm.rank(); ++rank) {
      inclusive[i] = compose(inclusive[i], affine(rank + 1, i));
      exclusive[i] = compose(exclusive[i], affine(rank, i));
    }
  }
  std::vector<Affine> first = in_place ? in : std::vector<Affine>(count);
  std::vector<Affine> second = first;
  if (in_place) {
    ccl::Request request = comm.exclusive_scan(second, Affine{init}, compose, ccl::async);
    comm.scan(first, compose);
    request.wait();
  } else {
    ccl::group([&] {
      comm.scan(in, first, compose);
      comm.exclusive_scan(in, second, Affine{init}, compose);
    });
  }
  expect(first == inclusive, "scan");
  expect(second == exclusive, "exclusive_scan");
}

}  // namespace

TEST_CASE("scans fold in rank order, in groups and requests, in place and out of place") {
  const Algorithm algorithm = GENERATE(Algorithm::automatic, Algorithm::direct, Algorithm::ring);
  const auto body = [](auto& comm, Findings& expect) {
    // The last is more than a link holds.
    for (const std::size_t count : {0U, 1U, 77U, 5001U}) {
      for (const bool in_place : {false, true}) check_scans(comm, expect, count, in_place);
    }
  };
  for (const int size : {1, 2, 5}) {
    CAPTURE(algorithm, size);
    check_on_ranks(size, body, {.algo = algorithm, .host_chunk_size = 4 << 10});
  }
}

TEST_CASE("a scan of floats has the bits of a serial loop, and scales each input once") {
  const Algorithm algorithm = GENERATE(Algorithm::direct, Algorithm::ring);
  CAPTURE(algorithm);
  const auto body = [](Comm& comm, Findings& expect) {
    const auto value = [](int rank) { return rank % 2 == 0 ? 0.1F : 1e7F; };
    float before = 0.3F;
    for (int rank = 0; rank < comm.rank(); ++rank) before += value(rank);
    std::vector<float> values(100, value(comm.rank()));
    comm.exclusive_scan(values, 0.3F, ccl::sum);
    expect(values == std::vector<float>(100, before));

    const auto rank = static_cast<float>(comm.rank());
    const auto op = ccl::scaled_sum(rank + 1);
    expect(comm.scan(2.0F, op) == (rank + 1) * (rank + 2));
    expect(comm.exclusive_scan(2.0F, 5, op) == 5 + rank * (rank + 1));
  };
  check_on_ranks(4, body, {.algo = algorithm});
}

TEST_CASE("an array as init starts every element, however the buffer is cut") {
  using Triple = std::array<int, 3>;
  const auto body = [](Comm& comm, Findings& expect) {
    const int rank = comm.rank();
    const Triple expected{10 + rank, 20 + 2 * rank, 30 + 3 * rank};
    std::vector<Triple> values(1000, {1, 2, 3});
    comm.exclusive_scan(values, {10, 20, 30}, ccl::sum);
    expect(std::ranges::count(values, expected) == 1000);
    expect(comm.exclusive_scan(Triple{1, 2, 3}, {10, 20, 30}, ccl::sum) == expected);
  };
  check_on_ranks(3, body, {.host_chunk_size = 4 << 10});
}

TEST_CASE("a rank whose scan differs is named, with its line") {
  const Algorithm algorithm = GENERATE(Algorithm::direct, Algorithm::ring);
  const int odd_rank = GENERATE(0, 2);
  const int way = GENERATE(0, 1, 2);
  CAPTURE(algorithm, odd_rank, way);
  const auto body = [&](Comm& comm, Findings& expect) {
    const bool odd = comm.rank() == odd_rank;
    std::vector<int> values(odd && way == 0 ? 2 : 1);
    try {
      if (odd && way == 1) {
        comm.scan(values, ccl::sum);
      } else {
        comm.exclusive_scan(values, odd && way == 2 ? 1 : 0, ccl::sum);
      }
      comm.barrier();
      expect(false, "the calls succeeded");
    } catch (const ccl::Error& error) {
      const std::string_view message = error.what();
      expect(error.code() == Errc::mismatch && error.culprit() == odd_rank, message);
      expect(message.find("scan_test.cpp:") != std::string_view::npos, message);
      expect(message.find("sum, init with digest") != std::string_view::npos, message);
    }
  };
  check_on_ranks(3, body, {.algo = algorithm});
}
