// Takes nvcc seconds, since it makes no call.

// kernels/ stands inside include/ccl/ once installed, and beside include/ in the source tree.
#if __has_include(<ccl/kernels/prims/memory.cuh>)
#include <ccl/kernels/prims/memory.cuh>
#else
#include <../kernels/prims/memory.cuh>
#endif

#include "switches.hpp"

static_assert(__cplusplus >= 202002L);

// A kernel makes the program need CUDA's runtime.
__global__ void do_nothing() {}

void print_switches_of_nvcc() { print_switches(); }
