#pragma once

#include <atomic>
#include <bit>
#include <chrono>
#include <cstdint>
#include <optional>
#include <span>

#include "../cuda/pinned.hpp"
#include "../transport/descriptor_passing.hpp"
#include "kernel_launch.hpp"

namespace ccl::inline v1::detail {

/// A barrier between the streams of processes that share a GPU. The GPU runs one process at a time
/// and lets a kernel that spins use up its whole slice, but leaves a stream that waits here at
/// once.
class ProcessBarrier {
 public:
  /// Whether the GPU runs processes in turn, and has streams that can wait for a word.
  static bool suits(const CudaDriver& driver, int device) {
    return driver.supports(device, CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS) &&
           !driver.supports(device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED);
  }

  /// Collective: gives every rank the file that holds the gates.
  static Result<Descriptor> share_gates(TransportContext& context) {
    const bool hosts = context.rank() == 0;
    const int first = hosts ? 1 : 0;
    const int end = hosts ? context.size() : 1;
    for (int peer = first; peer < end; ++peer)
      context.request_socket(peer, SocketKind::local, topic);
    Result<Descriptor> file =
        hosts ? create_shared_memory(file_bytes) : Result<Descriptor>{Descriptor{}};
    for (int peer = first; file && peer < end; ++peer) {
      const Result<Socket> socket = await_socket(context, peer, topic);
      if (!socket) return socket.error();
      if (!hosts) return take_over(context, peer, *socket);
      if (MaybeError error = hand_over(context, peer, *socket, *file)) return *error;
    }
    return file;
  }

  /// `tally` is the same word of device memory on every rank.
  static Result<ProcessBarrier> open(const Descriptor& file, const DeviceComm& device_comm,
                                     std::byte* tally) {
    Result<Mapping> pages = Mapping::shared(file, file_bytes);
    if (!pages) return pages.error();
    const Result<std::byte*> gates = PinnedPool::adopt(std::move(*pages), file_bytes);
    if (!gates) return gates.error();
    void* on_device = nullptr;
    if (MaybeError error =
            cuda_failure(cudaHostGetDevicePointer(&on_device, *gates, 0), "map shared memory"))
      return *error;
    return ProcessBarrier{
        device_comm,
        reinterpret_cast<StreamGate*>(*gates),
        {static_cast<StreamGate*>(on_device), reinterpret_cast<unsigned long long*>(tally)}};
  }

  /// What follows on the stream runs when every rank's stream has come this far.
  [[nodiscard]] MaybeError pass(const CudaDriver& driver, const Signature& call,
                                Stream stream) const {
    BarrierArrival ticket = ticket_;
    ticket.signature = call;
    if (MaybeError error =
            launch_kernel(KernelRegistry::arrive, 1, 1, stream, &device_comm_, &ticket))
      return error;
    const auto gate = reinterpret_cast<CUdeviceptr>(&ticket.gates[device_comm_.rank].open);
    return driver.failure(driver.wait_value(stream, gate, 1, CU_STREAM_WAIT_VALUE_GEQ),
                          "make a stream wait");
  }

  /// Ends every wait of this rank, now and later. Relaxed: the word says all.
  void unlock() const {
    static_assert(std::endian::native == std::endian::little);
    std::atomic_ref{reinterpret_cast<std::uint32_t*>(&gates_[device_comm_.rank].open)[1]}.store(
        1, std::memory_order_relaxed);
  }

  /// What a kernel would say if it waited in the stream's place. It names a rank that `is_gone` if
  /// it can. One thread calls it, at intervals.
  template <class Predicate>
  std::optional<StallReport> notice(const Predicate& is_gone) {
    StreamGate& own = gates_[device_comm_.rank];
    const std::uint64_t arrivals = load(own.arrivals);
    const Clock::time_point now = Clock::now();
    if (std::exchange(seen_arrivals_, arrivals) != arrivals) seen_since_ = now;
    std::optional<int> late;
    for (int peer = 0; peer < device_comm_.size; ++peer) {
      if (load(gates_[peer].arrivals) < arrivals && (!late || is_gone(peer))) late = peer;
    }
    StallReport notice{.waited_ns = static_cast<std::uint64_t>(
                           std::chrono::nanoseconds{now - seen_since_}.count())};
    if (!late || notice.waited_ns < notice_interval_ns) return {};
    notice.peer = static_cast<std::uint64_t>(*late);
    for (int i = 0; i < 3; ++i) notice.signature[i] = load(own.signature[i]);
    return load(own.arrivals) == arrivals ? std::optional{notice} : std::nullopt;
  }

 private:
  static constexpr std::uint64_t topic = std::uint64_t{1} << 56 | 1;
  static constexpr std::size_t file_bytes = max_device_ranks * sizeof(StreamGate);

  ProcessBarrier(const DeviceComm& device_comm, StreamGate* gates, const BarrierArrival& ticket)
      : device_comm_{device_comm}, gates_{gates}, ticket_{ticket} {}

  // Acquire: the kernel wrote its call, and then a fence, before its arrival.
  static std::uint64_t load(std::uint64_t& word) {
    return std::atomic_ref{word}.load(std::memory_order_acquire);
  }

  DeviceComm device_comm_;
  StreamGate* gates_;
  BarrierArrival ticket_;
  std::uint64_t seen_arrivals_ = 0;
  Clock::time_point seen_since_;
};

}  // namespace ccl::inline v1::detail
