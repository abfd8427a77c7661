// Shows that rdma-core's header and library have come along with ccl's.

#include <infiniband/verbs.h>

#include "switches.hpp"

int main() {
  print_switches();
  return ibv_wc_status_str(IBV_WC_SUCCESS) != nullptr ? 0 : 1;
}
