#include <algorithm>
#include <atomic>
#include <ccl/ccl.hpp>
#include <vector>

#include "switches.hpp"

int main() {
  std::atomic<int> correct{0};
  const auto run_rank = [&](ccl::Communicator<>& comm) {
    std::vector<int> values(10'000, comm.rank() + 1);
    comm.all_reduce(values, ccl::sum);
    if (std::ranges::count(values, 1 + 2 + 3) == std::ssize(values)) ++correct;
  };
  ccl::run_local(3, run_rank, {.socket_ifname = "lo"});
  print_switches();
  return correct == 3 ? 0 : 1;
}
