#include <algorithm>
#include <ccl/detail/link/slot_filler.hpp>
#include <ccl/detail/os/copying.hpp>
#include <random>
#include <vector>

#include "support/catch.hpp"

namespace {

using ccl::detail::StreamingPolicy;

/// Makes `copies` copies that cost what is given, and returns how many of them streamed.
int count_streamed(StreamingPolicy& policy, int copies, double cached_cost, double streaming_cost) {
  int streamed = 0;
  for (int copy = 0; copy < copies; ++copy) {
    const StreamingPolicy::Turn turn = policy.next_turn();
    const bool streams = policy.streams() != (turn == StreamingPolicy::Turn::trial);
    streamed += streams ? 1 : 0;
    if (turn != StreamingPolicy::Turn::usual)
      policy.record(turn, streams ? streaming_cost : cached_cost);
  }
  return streamed;
}

}  // namespace

TEST_CASE("both ways of copying write just their bytes, at any alignment and distance") {
  const auto copy = GENERATE(&ccl::detail::copy_cached, &ccl::detail::copy_streaming);
  constexpr std::size_t half = 16384;
  std::mt19937 random{7};  // NOLINT(cert-msc*)
  std::vector<std::byte> source(2 * half);
  for (std::byte& item : source) item = static_cast<std::byte>(random());
  for (int turn = 0; turn < 300; ++turn) {
    const std::size_t bytes = random() % (turn % 2 == 0 ? 200U : 9000U);
    const std::size_t from = random() % 64;
    const std::size_t to = half + random() % 192;
    std::vector<std::byte> memory = source;
    std::vector<std::byte> expected = source;
    std::copy_n(&source[from], bytes, &expected[to]);
    copy(&memory[to], &memory[from], bytes);
    CAPTURE(bytes, from, to);
    REQUIRE(std::memcmp(memory.data(), expected.data(), memory.size()) == 0);
  }
}

TEST_CASE("a link streams while that is clearly cheaper, and follows a change") {
  StreamingPolicy policy;
  CHECK(count_streamed(policy, 1000, 1.0, 0.8) < 25);
  CHECK(count_streamed(policy, 1000, 3.0, 1.0) > 900);
  CHECK(policy.streams());
  CHECK(count_streamed(policy, 1000, 0.5, 1.0) < 100);
  CHECK_FALSE(policy.streams());
}

TEST_CASE("one interrupted copy does not make a link change over") {
  StreamingPolicy policy;
  count_streamed(policy, 16, 100.0, 1.0);
  CHECK_FALSE(policy.streams());
}
