#pragma once

// The runtime for host and device memory, which may replace <ccl/impl/src.hpp> or stand beside it.
// It has no kernels, since each is instantiated in the file that makes the call.

#include "src.hpp"

#if !defined(__CUDA_ARCH__)
#include "cuda.hpp"
#endif
