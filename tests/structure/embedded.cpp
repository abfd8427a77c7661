// Built with -fno-exceptions -fno-rtti -DCCL_NO_ENV -DCCL_NO_LOG, and without fmt.

#include <algorithm>
#include <array>
#include <atomic>
#include <ccl/ccl.hpp>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "../support/allocations.hpp"

#if defined(CCL_NO_LOG) && defined(FMT_VERSION)
#error "CCL_NO_LOG must leave fmt out"
#endif

namespace {

using namespace std::chrono_literals;
using Comm = ccl::Communicator<ccl::InProcess>;

constexpr int ranks = 3;
std::atomic<int> invalid_arguments{0};
std::atomic<int> other_errors{0};
std::atomic<int> correct_sums{0};
std::atomic<int> allocating_ranks{0};

void count_error(const ccl::Error& error) {
  ++(error.code() == ccl::Errc::invalid_argument ? invalid_arguments : other_errors);
}

/// Whether blocking calls allocate nothing from their second use on, also when they have to wait.
bool stops_allocating(Comm& comm) {
  std::vector<int> whole(ranks * 5000UL);
  std::vector<int> other(whole.size());
  const std::array<std::size_t, ranks> ones{1, 1, 1};
  std::size_t after_first_use = 0;
  for (int turn = 0; turn < 8; ++turn) {
    if (turn == 1) after_first_use = allocations_on_this_thread();
    for (const std::size_t count : {1U, 300U, 5000U}) {
      // The others sleep, and the longer wait is also looked into.
      if (turn == 2 + comm.rank()) std::this_thread::sleep_for(count == 1 ? 250ms : 3ms);
      const std::span all{whole.data(), ranks * count};
      const std::span part{other.data(), count};
      comm.all_reduce(all, ccl::sum);
      comm.reduce(all, all, ccl::sum, 1);
      comm.broadcast(all, 2);
      comm.all_gather(part, all);
      comm.gather(part, all, 0);
      comm.reduce_scatter(all, part, ccl::sum);
      comm.scatter(all, part, 0);
      comm.all_to_all(all, all);
      comm.all_gather_v(part.first(1), all.first(ranks), ones);
      comm.all_to_all_v(all.first(ranks), ones, all.first(ranks), ones);
      comm.barrier();
      if (comm.rank() == 0) comm.send(part, 1);
      if (comm.rank() == 1) comm.recv(part, 0);
      ccl::group([&] {
        comm.send(part, (comm.rank() + 1) % ranks);
        comm.recv(all.first(count), (comm.rank() + ranks - 1) % ranks);
      });
      const ccl::Request received =
          comm.recv(all.first(count), (comm.rank() + ranks - 1) % ranks, ccl::async);
      const ccl::Request sent = comm.send(part, (comm.rank() + 1) % ranks, ccl::async);
    }
  }
  return allocations_on_this_thread() == after_first_use;
}

void run_rank(Comm& comm) {
  if (!stops_allocating(comm)) ++allocating_ranks;

  const std::vector<int> in(100'000, comm.rank() + 1);
  std::vector<int> too_short(in.size() - 1);
  comm.all_reduce(in, too_short, ccl::sum);

  // The handler has returned, so the call has too, and the communicator is still usable.
  std::vector<int> out(in.size());
  comm.all_reduce(in, out, ccl::sum);
  if (std::ranges::count(out, 1 + 2 + 3) == std::ssize(out) && !comm.status()) ++correct_sums;

  // So does a call that fails, and the survivors can shrink.
  int last = 0;
  if (comm.rank() != 2) comm.send(std::span{&last, 1}, 2);
  for (int peer = 0; comm.rank() == 2 && peer < 2; ++peer) comm.recv(std::span{&last, 1}, peer);
  if (comm.rank() == 2) return comm.abort();
  comm.barrier();
  if (comm.status() != ccl::Errc::aborted) return;
  Comm rest = comm.shrink();
  if (rest.all_reduce(1, ccl::sum) == 2 && !rest.status()) ++correct_sums;
}

}  // namespace

int main() {
  // Without fmt, messages must still read the same.
  const std::string_view expected = "a -3 18446744073709551615 0a ff 2.5 c 0.25";
  if (ccl::detail::text("{} {} {} {:02x} {:x} {:.1f} {} {}", "a", -3, ~0ULL, 10, 255U, 2.54, 'c',
                        0.25) != expected)
    return 2;

  ccl::set_error_handler(count_error);
  ccl::run_local<ccl::InProcess>(ranks, run_rank, {.timeout = 60s, .host_chunk_size = 4096});
  if (invalid_arguments == ranks && other_errors == 2 && correct_sums == ranks + 2 &&
      allocating_ranks == 0) {
    std::puts("correct");
    return 0;
  }
  std::printf("%d invalid arguments, %d other errors, %d correct sums, %d ranks that allocate\n",
              invalid_arguments.load(), other_errors.load(), correct_sums.load(),
              allocating_ranks.load());
  return 1;
}
