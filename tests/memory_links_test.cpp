#include <ccl/ccl.hpp>
#include <ccl/detail/os/mapping.hpp>
#include <ccl/detail/tuning/host_costs.hpp>
#include <cstddef>

#include "support/catch.hpp"
#include "support/skip.hpp"
#include "support/worker_job.hpp"

TEST_CASE("the chunks of an all-to-all keep a rank's links under 8 MiB") {
  constexpr std::size_t slots_bytes = 32 << 10;
  for (int size = 2; size <= 160; ++size) {
    CAPTURE(size);
    const std::size_t ring = ccl::detail::chunks_in_link * ccl::detail::all_pairs_chunk(size);
    CHECK(static_cast<std::size_t>(size - 1) * (ring + slots_bytes) <= std::size_t{8} << 20);
  }
}

TEST_CASE("the NUMA node that is preferred for shared memory holds for every mapping of it") {
  using namespace ccl::detail;
  constexpr std::size_t bytes = 1 << 20;
  const ccl::Result<Descriptor> file = create_shared_memory(bytes);
  const ccl::Result<Mapping> own = Mapping::shared(file, bytes);
  const ccl::Result<Mapping> other = Mapping::shared(file, bytes);
  REQUIRE((own && other));
  prefer_numa_node(own->data(), bytes, 0);
  int policy = -1;
  std::array<unsigned long, 16> nodes{};
  constexpr int of_address = 2;  // MPOL_F_ADDR
  if (::syscall(SYS_get_mempolicy, &policy, nodes.data(), 1024, other->data(), of_address) != 0)
    CCL_SKIP("this system forbids NUMA policies");
  CHECK(policy == 1);  // MPOL_PREFERRED
  CHECK(nodes[0] == 1);
}

TEST_CASE("payloads for a link's slots and for both of its rings alternate") {
  // With so many ranks, an all-to-all has smaller chunks than a ring, and uses the same links.
  constexpr int size = 26;
  const char* const steps = "all_to_all:3 all_to_all:2500 sum:120011 all_to_all:600 sum:26";
  ccl::testing::WorkerJob::over("in_process", size, steps, {{"CCL_ALGO", "ring"}})
      .require_success(size);
}
