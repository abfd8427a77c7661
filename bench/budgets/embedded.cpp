// The smallest program: its ranks are threads, so it has no sockets.

#include <array>
#include <ccl/ccl.hpp>

int main() {
  ccl::run_local<ccl::InProcess>(4, [](ccl::Communicator<ccl::InProcess>& comm) {
    std::array<float, 64> samples{};
    comm.all_reduce(samples, ccl::max);
  });
}
