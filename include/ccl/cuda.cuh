#pragma once

// All of ccl, for host and device memory. A file that passes a stream must be compiled by nvcc;
// any other may include this with a host compiler and CUDA's headers.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "ccl.hpp"
#include "detail/device/norm_kernels.hpp"
#include "transport/cuda_p2p.hpp"

#if defined(__CUDACC__) && __has_include("kernels/device_view.cuh")
#include "kernels/device_view.cuh"
#elif defined(__CUDACC__)
#include "../../kernels/device_view.cuh"
#endif

// CUDA's narrow floats have the same bits as ccl's, and share their reductions.
namespace ccl::inline v1::detail {

template <>
struct Element<__half> : Element<float16> {};
template <>
struct Element<__nv_bfloat16> : Element<bfloat16> {};
template <>
struct Element<__nv_fp8_e4m3> : Element<float8_e4m3> {};
template <>
struct Element<__nv_fp8_e5m2> : Element<float8_e5m2> {};

}  // namespace ccl::inline v1::detail

#if defined(CCL_INCLUDE_IMPL)
#include "impl/cuda.hpp"
#endif
