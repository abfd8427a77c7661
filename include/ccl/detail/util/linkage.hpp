#pragma once

// The public headers only declare the runtime; impl/ defines it. By default each public header
// includes its part of impl/ at its end. With CCL_SEPARATE_COMPILATION, only <ccl/impl/src.hpp> and
// <ccl/impl/src.cuh> do. nvcc's device passes never need the runtime, and so never parse it.
#if !defined(CCL_SEPARATE_COMPILATION) && !defined(__CUDA_ARCH__)
#define CCL_INCLUDE_IMPL
#endif

// Marks a definition in impl/. It stays inline when it is compiled apart, so that a program may
// include both src.hpp and src.cuh without duplicate symbols.
#if defined(CCL_SEPARATE_COMPILATION)
#define CCL_IMPL [[gnu::used]] inline
#else
#define CCL_IMPL inline
#endif
