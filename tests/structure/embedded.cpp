// Built with -fno-exceptions -fno-rtti -DCCL_NO_ENV -DCCL_NO_LOG, and without fmt.

#include <algorithm>
#include <atomic>
#include <ccl/ccl.hpp>
#include <cstdio>
#include <vector>

#if defined(CCL_NO_LOG) && defined(FMT_VERSION)
#error "CCL_NO_LOG must leave fmt out"
#endif

namespace {

constexpr int ranks = 3;
std::atomic<int> invalid_arguments{0};
std::atomic<int> other_errors{0};
std::atomic<int> correct_sums{0};

void count_error(const ccl::Error& error) {
  ++(error.code() == ccl::Errc::invalid_argument ? invalid_arguments : other_errors);
}

void run_rank(ccl::Communicator<>& comm) {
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
  ccl::Communicator<> rest = comm.shrink();
  if (rest.all_reduce(1, ccl::sum) == 2 && !rest.status()) ++correct_sums;
}

}  // namespace

int main() {
  ccl::set_error_handler(count_error);
  ccl::run_local(ranks, run_rank, {.timeout = std::chrono::seconds{60}, .socket_ifname = "lo"});
  if (invalid_arguments == ranks && other_errors == 2 && correct_sums == ranks + 2) {
    std::puts("correct");
    return 0;
  }
  std::printf("%d invalid arguments, %d other errors, %d correct sums\n", invalid_arguments.load(),
              other_errors.load(), correct_sums.load());
  return 1;
}
