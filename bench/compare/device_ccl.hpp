#pragma once

#include <cuda_runtime_api.h>

#include <ccl/config.hpp>
#include <ccl/unique_id.hpp>
#include <memory>
#include <string>

#include "../perf/calls.hpp"

namespace bench {

inline constexpr float norm_epsilon = 1e-5F;

/// What all_reduce_rms_norm takes beside a call's buffers. The elements are bfloat16.
struct NormBuffers {
  void* residual;
  const void* weight;
  unsigned length;
};

/// A communicator of ccl. Only device_ccl.cu includes ccl's kernels, so a change to them recompiles
/// no other file.
class DeviceCcl {
 public:
  virtual ~DeviceCcl() = default;
  /// The elements are floats or bfloat16, and the op is the sum.
  virtual void enqueue(const Call& call, bool bfloat16, cudaStream_t stream) = 0;
  virtual void enqueue_norm(const Call& call, const NormBuffers& norm, cudaStream_t stream) = 0;
  /// These take floats. The first is an all-reduce, and the second an all_to_all_v.
  virtual void enqueue(const Call& call, ccl::Order order, cudaStream_t stream) = 0;
  virtual void enqueue(const Call& call, std::span<std::size_t> sent,
                       std::span<std::size_t> received, cudaStream_t stream) = 0;
  virtual void check() const = 0;
  [[nodiscard]] virtual std::string describe() const = 0;
};

/// Binds the current device.
std::unique_ptr<DeviceCcl> join_on_device(const ccl::UniqueId& id, Position place,
                                          const ccl::Config& config);

}  // namespace bench
