#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "../../bytes.hpp"
#include "../../result.hpp"
#include "../../transport_context.hpp"
#include "../algorithms/call.hpp"
#include "../transport/network.hpp"
#include "../tuning/executor_costs.hpp"
#include "../util/function.hpp"
#include "kernel_set.hpp"

namespace ccl::inline v1::detail {

struct DeviceJob {
  Call call;
  const KernelSet* kernels = nullptr;
  ByteView reduction;
  Stream stream = nullptr;
};

/// Gives every rank's bytes, in rank order. All ranks must offer equally many.
using AllGather = Function<Result<Bytes>(ByteView)>;

/// What the rest of a communicator knows of its device side.
class DeviceExecutor {
 public:
  DeviceExecutor() = default;
  DeviceExecutor(const DeviceExecutor&) = delete;
  DeviceExecutor& operator=(const DeviceExecutor&) = delete;
  virtual ~DeviceExecutor() = default;

  [[nodiscard]] virtual int device() const = 0;
  [[nodiscard]] virtual std::string describe() const = 0;

  [[nodiscard]] virtual bool is_device_memory(const void* buffer) const = 0;

  /// `invalid_argument` unless this rank's kernels can use the buffer.
  [[nodiscard]] virtual MaybeError check_buffer(const void* buffer) const = 0;

  /// `invalid_argument` unless the ranks' devices are joined.
  [[nodiscard]] virtual MaybeError check_joined() const = 0;

  virtual MaybeError launch(const DeviceJob& job) = 0;
  /// For a call that a failure has kept from being launched: fills its output as its kernel would.
  virtual void poison(const DeviceJob& job) = 0;

  /// A group, in three passes over all its communicators, so that none waits for another that
  /// shares its stream. `taken` lists the streams that already have kernels of this group.
  virtual MaybeError fork(std::span<const DeviceJob> jobs, std::vector<Stream>& taken) = 0;
  virtual MaybeError launch_forked() = 0;
  virtual MaybeError join() = 0;

  /// Collective. The buffer stays registered while the result lives.
  virtual Result<std::shared_ptr<void>> register_buffer(ByteView buffer,
                                                        const AllGather& all_gather) = 0;

  /// Fails the communicator if a kernel has reported a fault. Any thread.
  virtual void collect_faults() = 0;

  /// Lets kernels that have failed end, in spite of `hold_on_failure`. Any thread.
  virtual void release_streams() = 0;

  /// Whether a kernel has failed. It makes no CUDA call.
  [[nodiscard]] virtual bool has_failed_call() const = 0;
  /// Adds the transfers of graphs to the ledger. Once; it makes no CUDA call.
  virtual void count_replays() = 0;
  /// Whether the kernels launched so far have ended.
  [[nodiscard]] virtual bool is_idle() const = 0;
  /// Waits for those, or for a failure.
  virtual void synchronize() = 0;

  /// Before leaving: waits for them no longer than the timeout, and returns how many collectives
  /// have run.
  virtual std::uint32_t drain() = 0;

  /// Ends the proxy, so that its links can close without losing data. It makes no CUDA call.
  virtual void stop_sending() = 0;
};

/// What a device executor is started with. All of it outlives the executor.
struct DeviceStart {
  Membership& membership;
  TransportContext& context;
  Network& network;
  const Routing& routing;
  LinkKinds link_kinds;
};

/// cuda.cuh defines it.
template <class DeviceTransport>
struct DeviceSupport;

}  // namespace ccl::inline v1::detail
