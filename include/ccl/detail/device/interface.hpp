#pragma once

#include "../../transport_context.hpp"
#include "../membership/membership.hpp"
#include "../transport/network.hpp"
#include "../tuning/executor_costs.hpp"
#include "norm_work.hpp"

namespace ccl::inline v1::detail {

/// What a call uses beside its input and output: a norm's weight and residual, or device counts.
struct ExtraBuffers {
  Extent read{};
  Extent written{};
};

/// A checked device call, with what the typed front end adds to it.
struct DeviceCall {
  Call call;
  const KernelSet* kernels = nullptr;
  ByteView reduction;
  Stream stream = nullptr;
  ExtraBuffers extra{};
};

/// A buffer that is to become part of a window.
struct WindowRequest {
  ByteView buffer;
  ElementKind element;
  std::uint32_t element_size;
  std::source_location where;
};

/// Returns every rank's bytes, in rank order. All ranks must pass equally many.
using AllGather = Function<Result<Bytes>(ByteView)>;

/// The device side of a communicator, as the rest of it sees it. The interface keeps CUDA out of
/// host programs.
class DeviceExecutor {
 public:
  DeviceExecutor() = default;
  DeviceExecutor(const DeviceExecutor&) = delete;
  DeviceExecutor& operator=(const DeviceExecutor&) = delete;
  virtual ~DeviceExecutor() = default;

  [[nodiscard]] virtual int device() const = 0;
  [[nodiscard]] virtual std::string describe() const = 0;

  [[nodiscard]] virtual bool is_device_memory(const void* buffer) const = 0;

  /// Returns `invalid_argument` unless this rank's kernels can use the buffer.
  [[nodiscard]] virtual MaybeError check_buffer(const void* buffer) const = 0;

  virtual MaybeError launch(const DeviceCall& task) = 0;
  /// Fills the output of a call that could not be launched, as a failed kernel would.
  virtual void poison(const DeviceCall& task) = 0;

  /// A group is launched in three passes over all its communicators, so that none waits for another
  /// that shares its stream. `taken` lists the streams that already have kernels of this group.
  virtual MaybeError fork(std::span<const DeviceCall> tasks, std::vector<Stream>& taken) = 0;
  virtual MaybeError launch_forked() = 0;
  virtual MaybeError join() = 0;

  /// This call is collective. The buffer stays registered while the result lives.
  virtual Result<std::shared_ptr<void>> register_buffer(ByteView buffer,
                                                        const AllGather& all_gather) = 0;

  /// This call is collective too. If it succeeds it sets `handle`, which is valid while the result
  /// lives.
  virtual Result<std::shared_ptr<void>> register_window(const WindowRequest& request,
                                                        const AllGather& all_gather,
                                                        WindowHandle& handle) = 0;

  /// Fails the communicator if a kernel has reported a fault. Any thread may call it.
  virtual void collect_faults() = 0;

  /// Lets failed kernels end in spite of `hold_on_failure`. Any thread may call it.
  virtual void release_streams() = 0;

  /// Returns whether a kernel has failed. It makes no CUDA call.
  [[nodiscard]] virtual bool has_failed_call() const = 0;
  /// Adds the transfers that graphs have made to the transfer counts. Call it once. It makes no
  /// CUDA call.
  virtual void count_replays() = 0;
  /// Returns whether all kernels that were launched have ended.
  [[nodiscard]] virtual bool is_idle() const = 0;
  /// Waits until they have ended or the communicator has failed.
  virtual void synchronize() = 0;

  /// Waits for the kernels, no longer than the timeout, and returns the number of the last
  /// collective. A rank calls it before it leaves.
  virtual std::uint32_t drain() = 0;

  /// Ends the proxy, so that its links can close without losing data. It makes no CUDA call.
  virtual void stop_sending() = 0;
};

/// The arguments for starting a device executor. All that they refer to outlives the executor.
struct DeviceStart {
  Membership& membership;
  TransportContext& context;
  Network& network;
  const Routing& routing;
  LinkKinds link_kinds;
};

}  // namespace ccl::inline v1::detail
