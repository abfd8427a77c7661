#pragma once

#include <array>

#include "support.cuh"

// nvcc's device passes cannot read the executor.
#if !defined(__CUDA_ARCH__)
#include <ccl/detail/device/executor.hpp>
#endif

namespace ccl::testing {

/// Does what ncclCommSuspend or ncclCommResume does. Returns the bytes that change hands.
inline std::size_t set_suspended([[maybe_unused]] GpuCommunicator& comm,
                                 [[maybe_unused]] bool suspends) {
  std::array<std::size_t, 2> bytes{};
#if !defined(__CUDA_ARCH__)
  auto& device = static_cast<detail::CudaExecutor&>(*core_of(comm).device);
  if (suspends) device.await_kernels();
  comm.barrier();
  const MaybeError error = suspends ? device.suspend() : device.resume();
  expect(!error && device.is_suspended() == suspends, "a change of state");
  bytes = device.memory_use();
#endif
  expect(bytes[0] > 0 && bytes[1] == 0, "all memory to be of the kind that can be given back");
  return bytes[0];
}

}  // namespace ccl::testing
