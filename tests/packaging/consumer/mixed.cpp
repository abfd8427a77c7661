// A host compiler makes the communicators here, and code from nvcc calls them. With any argument,
// the program also uses the GPU.

#include "mixed.hpp"

#include <atomic>
#include <cstdio>

int main(int argc, char** /*argv*/) {
  const ccl::Config config{.socket_ifname = "lo"};
  std::atomic<int> total{0};
  // The call of one rank is compiled here, and that of the other by nvcc.
  const auto on_host = [&](ccl::Communicator<>& comm) {
    total += comm.rank() == 0 ? comm.all_reduce(1, ccl::sum) : sum_on_host(comm, 2);
  };
  ccl::run_local(2, on_host, config);
  if (total.exchange(0) == 2 * 3) std::puts("host: correct");
  if (argc == 1) return 0;

  const auto on_device = [&](ccl::Communicator<ccl::CudaStack>& comm) {
    total += sum_on_device(comm, comm.rank() + 1);
  };
  ccl::run_local<ccl::CudaStack>(2, on_device, config);
  if (total == 2 * 3) std::puts("device: correct");
}
