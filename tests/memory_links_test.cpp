#include <ccl/ccl.hpp>
#include <ccl/detail/os/mapping.hpp>
#include <ccl/detail/tuning/host_costs.hpp>
#include <cstddef>
#include <numeric>
#include <random>
#include <vector>

#include "support/catch.hpp"
#include "support/findings.hpp"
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

TEST_CASE("payloads arrive whole while swap buffers go round, pile up and run out") {
  const int size = GENERATE(2, 3, 4);
  const auto body = [size](ccl::Communicator<ccl::Shm>& comm, ccl::testing::Findings& expect) {
    std::mt19937 random{5};  // NOLINT(cert-msc*)
    const auto below = [&](int limit) {
      return static_cast<int>(random() % static_cast<unsigned>(limit));
    };
    for (int turn = 0; turn < 120; ++turn) {
      const auto count = 1 + static_cast<std::size_t>(below(turn % 3 == 0 ? 90'000 : 1500));
      const auto data_of = [&](int rank) {
        std::vector<int> data(count);
        std::iota(data.begin(), data.end(), 1000 * turn + rank);
        return data;
      };
      const std::vector<int> in = data_of(comm.rank());
      std::vector<int> out(count);
      // The first transfers come before the collective that maps the buffers.
      if (turn % 10 == 9) {
        comm.all_reduce(in, out, ccl::max);
        expect(out == data_of(size - 1));
      }
      const int shift = 1 + below(size - 1);
      const int from = (comm.rank() + size - shift) % size;
      // For a while rank 0 only receives, and so collects all the buffers.
      const int silent = turn / 20 % 2 == 1 ? 0 : -1;
      ccl::group([&] {
        if (comm.rank() != silent) comm.send(in, (comm.rank() + shift) % size);
        if (from != silent) comm.recv(out, from);
      });
      expect(from == silent || out == data_of(from));
    }
  };
  ccl::testing::check_on_ranks<ccl::Shm>(size, body);
}

TEST_CASE("a rank may leave after recursive doubling, which connects links that it does not use") {
  const char* const steps = GENERATE("sum:1", "sum:1001 split others:9001");
  ccl::testing::WorkerJob::over("shm", 8, steps, {{"CCL_ALGO", "recursive_doubling"}})
      .require_success(8);
}
