#pragma once

#include <vector>

// The parts of ccl-scale that are about joining.
namespace bench {

/// Prints the bytes, messages and CPU time that joining takes in jobs of these sizes. The root's
/// session, the all-gather and the planner are the library's own; only the sockets are left out.
void simulate_joining(const std::vector<int>& sizes);

/// Prints how long that many processes take to join through a root on loopback.
void time_joining(int size, int rounds);

}  // namespace bench
