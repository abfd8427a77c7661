#include <cstdlib>

#include "devices.hpp"
#include "options.hpp"

namespace {

int run(bench::Arguments arguments) {
  const auto options = bench::parse_options(arguments);
  if (!options) return 0;
  // Ranks that this program starts are all on this host.
  if (options->ranks) ::setenv("CCL_SOCKET_IFNAME", "lo", 0);
  const bool correct = options->cuda ? bench::run_on_cuda(*options) : bench::run_on_cpu(*options);
  return correct ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) { return bench::run_main(argc, argv, run); }
