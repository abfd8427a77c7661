// Their device runtime. It is a file of its own so that host programs need not link CUDA.
#include "cuda.hpp"
