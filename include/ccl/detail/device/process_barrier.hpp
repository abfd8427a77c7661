#pragma once

#include "../cuda/deferred_free.hpp"
#include "../transport/descriptor_passing.hpp"
#include "../util/deadline.hpp"
#include "kernel_launch.hpp"

namespace ccl::inline v1::detail {

/// A barrier between the streams of processes that share a GPU. The GPU runs one process at a time.
/// A kernel that spins uses up its whole time slice, but a stream that waits here lets the GPU
/// switch at once.
class ProcessBarrier {
 public:
  /// Returns whether the GPU time-slices processes, and its streams can wait for a word in memory.
  static bool is_supported(const CudaDriver& driver, int device) {
    return driver.supports(device, CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS) &&
           !driver.supports(device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED);
  }

  /// Gives every rank the file that holds the slots. It is collective.
  static Result<Descriptor> share_slots(TransportContext& context) {
    const bool is_root = context.rank() == 0;
    const int first = is_root ? 1 : 0;
    const int end = is_root ? context.size() : 1;
    for (int peer = first; peer < end; ++peer)
      context.request_socket(peer, SocketKind::local, topic);
    Result<Descriptor> file = is_root ? create_shared_memory(file_bytes(context.size()))
                                      : Result<Descriptor>{Descriptor{}};
    for (int peer = first; file && peer < end; ++peer) {
      const Result<Socket> socket = await_socket(context, peer, topic);
      if (!socket) return socket.error();
      if (!is_root) return await_descriptor(context, peer, *socket);
      if (MaybeError error = pass_descriptor(context, peer, *socket, *file)) return *error;
    }
    return file;
  }

  /// `counter` must be the same word of device memory on every rank.
  static Result<ProcessBarrier> open(const CudaDriver& driver, int device, const Descriptor& file,
                                     const DeviceComm& device_comm, std::byte* counter) {
    const std::size_t bytes = file_bytes(device_comm.size);
    Result<Mapping> pages = Mapping::shared(file, bytes);
    if (!pages) return pages.error();
    void* const on_host = pages->data();
    if (MaybeError error = pin_pages(on_host, bytes)) return *error;
    auto slots = std::static_pointer_cast<BarrierSlot[]>(
        DeferredFree::own(driver, device, on_host, &cudaHostUnregister, std::move(*pages)));
    void* on_device = nullptr;
    if (MaybeError error =
            cuda_failure(cudaHostGetDevicePointer(&on_device, on_host, 0), "map shared memory"))
      return *error;
    return ProcessBarrier{
        device_comm,
        std::move(slots),
        {static_cast<BarrierSlot*>(on_device), reinterpret_cast<unsigned long long*>(counter)}};
  }

  /// Makes later work on the stream wait until every rank's stream has come this far.
  [[nodiscard]] MaybeError enqueue(const CudaDriver& driver, const Signature& call,
                                   Stream stream) const {
    BarrierArrival arrival = arrival_;
    arrival.signature = call;
    if (MaybeError error =
            launch_kernel({KernelRegistry::arrive, 1, 1, stream}, &device_comm_, &arrival))
      return error;
    const auto flag = reinterpret_cast<CUdeviceptr>(&arrival.slots[device_comm_.rank].released);
    return driver.failure(driver.wait_value(stream, flag, 1, CU_STREAM_WAIT_VALUE_GEQ),
                          "make a stream wait");
  }

  /// Ends every wait of this rank, now and later. Relaxed: the word guards no other data.
  void abort() const {
    static_assert(std::endian::native == std::endian::little);
    std::atomic_ref{reinterpret_cast<std::uint32_t*>(&slots_[device_comm_.rank].released)[1]}.store(
        1, std::memory_order_relaxed);
  }

  /// Returns the report that a kernel would make if it waited in the stream's place. It prefers to
  /// name a rank that `is_gone`. One thread calls it periodically.
  template <class Predicate>
  std::optional<StallReport> stall_report(const Predicate& is_gone) {
    BarrierSlot& own = slots_[device_comm_.rank];
    const std::uint64_t arrivals = load(own.arrivals);
    const Clock::time_point now = Clock::now();
    if (std::exchange(seen_arrivals_, arrivals) != arrivals) seen_since_ = now;
    std::optional<int> late;
    for (int peer = 0; peer < device_comm_.size; ++peer) {
      if (load(slots_[peer].arrivals) < arrivals && (!late || is_gone(peer))) late = peer;
    }
    StallReport report{.waited_ns = static_cast<std::uint64_t>(
                           std::chrono::nanoseconds{now - seen_since_}.count())};
    if (!late || report.waited_ns < stall_report_interval_ns) return {};
    report.peer = static_cast<std::uint64_t>(*late);
    for (int i = 0; i < 3; ++i) report.signature[i] = load(own.signature[i]);
    return load(own.arrivals) == arrivals ? std::optional{report} : std::nullopt;
  }

 private:
  static constexpr std::uint64_t topic = std::uint64_t{1} << 56 | 1;

  static std::size_t file_bytes(int size) {
    return static_cast<std::size_t>(size) * sizeof(BarrierSlot);
  }

  ProcessBarrier(const DeviceComm& device_comm, std::shared_ptr<BarrierSlot[]> slots,
                 const BarrierArrival& arrival)
      : device_comm_{device_comm}, slots_{std::move(slots)}, arrival_{arrival} {}

  // Acquire: the kernel wrote its call, and then a fence, before its arrival.
  static std::uint64_t load(std::uint64_t& word) {
    return std::atomic_ref{word}.load(std::memory_order_acquire);
  }

  DeviceComm device_comm_;
  std::shared_ptr<BarrierSlot[]> slots_;
  BarrierArrival arrival_;
  std::uint64_t seen_arrivals_ = 0;
  Clock::time_point seen_since_;
};

}  // namespace ccl::inline v1::detail
