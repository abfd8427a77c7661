#pragma once

// Marks a class as [[nodiscard]]. nvcc takes an assignment to such a class for a discarded result,
// and would warn of `request = comm.send(...)` in users' code.
#if defined(__NVCC__)
#define CCL_NODISCARD_CLASS
#else
#define CCL_NODISCARD_CLASS [[nodiscard]]
#endif
