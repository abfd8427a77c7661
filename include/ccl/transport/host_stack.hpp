#pragma once

#include "in_process.hpp"
#include "shm.hpp"
#include "stack.hpp"
#include "tcp.hpp"

namespace ccl::inline v1 {

/// The default stack, for host memory on one host or several.
using HostStack = Stack<InProcess, Shm, Tcp>;

}  // namespace ccl::inline v1
