#include <array>
#include <ccl/ccl.hpp>
#include <ccl/detail/comm/thread_job.hpp>
#include <ccl/detail/os/parallel.hpp>
#include <cstdint>

#include "support/catch.hpp"
#include "support/chaos_rank.hpp"
#include "support/sampling.hpp"
#include "support/tour.hpp"

namespace {

using namespace ccl::testing;

// A sanitizer's time goes by the bytes. A call of this many still takes several rounds.
#if defined(CCL_TEST_SANITIZED)
constexpr std::size_t max_bytes = 1 << 19;
#else
constexpr std::size_t max_bytes = 1 << 21;
#endif

/// Runs a few seeds under each value of CCL_ALGO.
void run_seeds(std::uint64_t first, bool separate_hosts) {
  constexpr std::uint64_t seeds_each = 6;
  constexpr std::array sizes{1, 2, 3, 4, 5, 6, 7, 8, 17};
  for (std::uint64_t seed = first; seed < first + seeds_each * all_algorithms.size(); ++seed) {
    if (!is_sampled()) continue;
    const ccl::Algorithm algorithm = all_algorithms[(seed - first) / seeds_each];
    const int ranks = sizes[seed % sizes.size()];
    const SequenceShape shape{
        .seed = seed, .batches = 8, .max_bytes = ranks > 8 ? max_bytes / 8 : max_bytes};
    const auto bootstraps = ccl::InProcessBootstrap::create(ranks);
    ccl::detail::FirstCause failures;
    const auto rank_main = [&](int rank) {
      ccl::Config config = config_for_seed(seed);
      config.algo = algorithm;
      if (separate_hosts) config.hostid = ccl::detail::text("host{}", rank % 3);
      ccl::Communicator<> comm;
      failures.watch([&] {
        comm = {bootstraps[static_cast<std::size_t>(rank)], config};
        run_host_sequence(comm, shape);
      });
    };
    CAPTURE(seed, ranks, algorithm);
    REQUIRE_FALSE(ccl::detail::run_in_parallel(ranks, rank_main));
    REQUIRE_NOTHROW(failures.rethrow());
  }
}

}  // namespace

TEST_CASE("random sequences of operations match a serial reference, through memory") {
  run_seeds(1, false);
}

TEST_CASE("random sequences of operations match a serial reference, through memory and TCP") {
  run_seeds(101, true);
}

TEST_CASE("a rank of the chaos test", "[.][chaos_rank]") {
  using Comm = ccl::Communicator<>;
  REQUIRE_NOTHROW(
      play_chaos<Comm>({.max_bytes = 1 << 19}, run_host_sequence<Comm>, LeakCheck{true}));
}
