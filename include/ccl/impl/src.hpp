#pragma once

// The runtime for host memory. Include this in one .cpp file of a program that defines
// CCL_SEPARATE_COMPILATION everywhere.

#if !defined(CCL_SEPARATE_COMPILATION)
#error "ccl: define CCL_SEPARATE_COMPILATION in every file of a program that includes ccl/impl/src"
#endif

#if !defined(__CUDA_ARCH__)
#include "communicator.hpp"
#include "in_process.hpp"
#include "in_process_bootstrap.hpp"
#include "local_rank.hpp"
#include "shm.hpp"
#include "socket_bootstrap.hpp"
#include "stack.hpp"
#include "tcp.hpp"
#include "transport_context.hpp"
#endif
