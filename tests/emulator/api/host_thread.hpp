#pragma once

#include <cuda_runtime_api.h>

namespace ccl::emulator {

/// What the CUDA runtime keeps for each thread of the host.
struct HostThread {
  int device = 0;
  cudaError_t last_error = cudaSuccess;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  /// How many captures it has begun, and not ended, in a mode other than the relaxed one.
  int strict_captures = 0;
  int streams_created = 0;

  /// Whether it must not allocate, free or query, since a graph could not replay that.
  [[nodiscard]] bool forbids_unsafe_calls() const {
    return strict_captures > 0 && capture_mode != cudaStreamCaptureModeRelaxed;
  }
};

inline thread_local HostThread host_thread;

/// Keeps an error for cudaGetLastError, and returns it.
inline cudaError_t failure(cudaError_t error) { return host_thread.last_error = error; }

}  // namespace ccl::emulator
