// Takes the place of cuda.cu in a build without CUDA.

#include "devices.hpp"

namespace bench {

bool run_on_cuda(const Options& /*options*/) {
  throw UsageError{"--device cuda needs a build with the CUDA toolkit"};
}

std::string describe_cuda_cases() { return "  none: built without the CUDA toolkit\n"; }

}  // namespace bench
