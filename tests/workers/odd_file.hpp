#pragma once

#include <ccl/ccl.hpp>

namespace ccl::testing {

/// The call seems to come from a file whose name would break JSON and control a terminal.
inline void barrier_in_odd_file(Communicator<> comm) {
#line 7 "a\"b\\c\033[2J\n\302\233\303\274.cpp"
  comm.barrier();
}

}  // namespace ccl::testing
