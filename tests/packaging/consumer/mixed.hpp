#pragma once

#include <ccl/cuda.cuh>

// Defined in mixed.cu. Each returns the sum of `value` over the ranks.
int sum_on_host(ccl::Communicator<>& comm, int value);
int sum_on_device(ccl::Communicator<ccl::CudaStack>& comm, int value);
