#include <ccl/detail/os/address.hpp>
#include <ccl/detail/os/interfaces.hpp>

#include "fuzz.hpp"

using namespace ccl::detail;
using namespace ccl::testing;

// No name is looked up.
static void check(FuzzInput input) {
  (void)interface_matches(input.words(), "eth0");
  const auto written = parse_host_port(input.words());
  if (!written) {
    return insist(std::string_view{written.error().what()}.ends_with("[ipv6]:port and host:port"));
  }
  insist(written->port != 0 && written->name.empty() != written->numeric.empty());
  if (written->numeric.empty()) return;
  const auto again = parse_host_port(written->numeric.with_port(written->port).to_string());
  insist(again && again->numeric == written->numeric && again->port == written->port);
}

CCL_FUZZ_WITH(check)
