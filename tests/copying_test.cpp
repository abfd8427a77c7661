#include <algorithm>
#include <ccl/detail/os/copying.hpp>
#include <ccl/detail/transport/shm/shared_outbox.hpp>
#include <deque>
#include <random>
#include <vector>

#include "support/catch.hpp"

namespace {

using ccl::detail::StreamingPolicy;

/// Makes `copies` copies that cost what is given, and returns how many of them streamed.
int count_streamed(StreamingPolicy& policy, int copies, double cached_cost, double streaming_cost) {
  int streamed = 0;
  for (int copy = 0; copy < copies; ++copy) {
    const StreamingPolicy::Mode mode = policy.next_mode();
    const bool streams = policy.streams() != (mode == StreamingPolicy::Mode::trial);
    streamed += streams ? 1 : 0;
    if (mode != StreamingPolicy::Mode::usual)
      policy.record(mode, streams ? streaming_cost : cached_cost);
  }
  return streamed;
}

}  // namespace

TEST_CASE("each way of copying writes just its bytes, at any alignment and distance") {
  const auto copy = GENERATE(&ccl::detail::copy_cached, &ccl::detail::copy_interleaved<true>,
                             &ccl::detail::copy_uncached);
  constexpr std::size_t half = 32768;
  std::mt19937 random{7};  // NOLINT(cert-msc*)
  std::vector<std::byte> source(2 * half);
  for (std::byte& item : source) item = static_cast<std::byte>(random());
  for (int turn = 0; turn < 300; ++turn) {
    const std::size_t bytes = random() % (turn % 2 == 0 ? 200U : 32000U);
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

TEST_CASE("a payload is placed within its ring, and clear of those that may be unread") {
  const std::size_t largest = GENERATE(4096U, 5000U, 65536U);
  const std::size_t wanted = GENERATE(0U, 699050U);
  constexpr std::size_t unread = 8;
  ccl::detail::PayloadRing ring{largest, unread, wanted};
  CHECK(ring.bytes() >= wanted);
  std::mt19937 random{11};  // NOLINT(cert-msc*)
  std::deque<std::pair<std::size_t, std::size_t>> earlier;
  int misplaced = 0;
  for (int turn = 0; turn < 5000; ++turn) {
    // Payloads of nearly the largest size waste the most at the end of the ring.
    const std::size_t bytes = largest - random() % (turn % 64 < 48 ? 300 : largest);
    const std::size_t begin = ring.next_offset(bytes);
    if (ring.allocate(bytes) != begin || begin + bytes > ring.bytes()) ++misplaced;
    for (const auto& [from, to] : earlier) misplaced += begin < to && from < begin + bytes ? 1 : 0;
    earlier.emplace_back(begin, begin + bytes);
    if (earlier.size() == unread) earlier.pop_front();
  }
  CHECK(misplaced == 0);
}

TEST_CASE("a link streams while that is clearly cheaper, and follows a change") {
  StreamingPolicy policy{3};
  CHECK(count_streamed(policy, 1000, 1.0, 0.8) < 25);
  CHECK(count_streamed(policy, 1000, 10.0, 1.0) > 900);
  CHECK(policy.streams());
  CHECK(count_streamed(policy, 8000, 0.5, 1.0) < 800);
  CHECK_FALSE(policy.streams());
}

TEST_CASE("without a margin, copies stream as soon as that is cheaper at all") {
  StreamingPolicy policy{1};
  CHECK(count_streamed(policy, 1000, 1.0, 1.2) < 25);
  CHECK(count_streamed(policy, 2000, 1.2, 1.0) > 1800);
}

TEST_CASE("one interrupted copy does not make a link change over") {
  StreamingPolicy policy{3};
  count_streamed(policy, 16, 100.0, 1.0);
  CHECK_FALSE(policy.streams());
}
