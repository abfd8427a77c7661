#pragma once

#include <string>

#include "options.hpp"

namespace bench {

/// Runs the sweep, and returns whether every result was right.
bool run_on_cpu(const Options& options);
bool run_on_cuda(const Options& options);

/// These list the types and ops that are compiled in.
std::string describe_cpu_cases();
std::string describe_cuda_cases();

}  // namespace bench
