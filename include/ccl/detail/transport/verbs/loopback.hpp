#pragma once

#include <thread>

#include "../../os/mapping.hpp"
#include "queue_pair.hpp"

namespace ccl::inline v1::detail {

/// A queue pair that is connected to itself. With it, the NIC reads and writes memory that the CPU
/// may be unable to access.
class Loopback {
 public:
  /// The port must outlive the result.
  [[gnu::cold]] static Result<Loopback> create(const VerbsPort& port) {
    Result<Mapping> scratch = Mapping::anonymous(2 * probe_bytes);
    if (!scratch) return scratch.error();
    Result<MemoryRegion> mr =
        port.register_memory({.bytes = {scratch->data(), 2 * probe_bytes}, .is_landing = true});
    if (!mr) return mr.error();
    Result<CompletionQueue> completions = CompletionQueue::create(port, 1);
    if (!completions) return completions.error();
    Result<QueuePair> qp = QueuePair::create(port, *completions);
    if (!qp) return qp.error();
    for (const Clock::time_point deadline = Clock::now() + time_limit;;) {
      const Result<bool> connected = qp->connect(qp->address(), deadline);
      if (!connected) return connected.error();
      if (*connected) break;
      std::this_thread::sleep_for(std::chrono::milliseconds{10});
    }
    return Loopback{port, std::move(*scratch), std::move(*mr), std::move(*completions),
                    std::move(*qp)};
  }

  /// Asks that earlier RDMA writes become visible to the GPU, which their completion does not
  /// guarantee. Returns the number of the flush that will do so.
  std::uint64_t request_flush() { return requested_ = begun_ + 1; }
  [[nodiscard]] std::uint64_t flushes_done() const { return done_; }

  /// A flush reads from the same memory, since a read cannot pass a write on PCIe. One is in flight
  /// at a time, and the requests made meanwhile share the next.
  MaybeError advance_flushes(RemoteAddress memory) {
    if (ibv_wc wc; done_ != begun_ && completions_.poll({&wc, 1}) > 0) {
      if (MaybeError error = check(wc.status)) return error;
      ++done_;
    }
    if (done_ != begun_ || begun_ == requested_) return {};
    ++begun_;
    return post(IBV_WR_RDMA_READ, 0, 1, memory);
  }

  CompletionQueue& completions() { return completions_; }

  /// Writes a pattern to the start of the memory, and reads it back.
  [[gnu::cold]] MaybeError test(RemoteAddress memory) {
    std::byte* const own = scratch_.data();
    for (std::size_t i = 0; i < probe_bytes; ++i) own[i] = static_cast<std::byte>(i + 1);
    if (MaybeError error = execute(IBV_WR_RDMA_WRITE, 0, probe_bytes, memory)) return error;
    if (MaybeError error = execute(IBV_WR_RDMA_READ, probe_bytes, probe_bytes, memory))
      return error;
    if (std::memcmp(own, own + probe_bytes, probe_bytes) == 0) return {};
    return Error{Errc::system, text("what {} writes to the memory does not arrive", port_->device)};
  }

 private:
  static constexpr std::size_t probe_bytes = 128;
  static constexpr std::chrono::seconds time_limit{5};

  Loopback(const VerbsPort& port, Mapping scratch, MemoryRegion mr, CompletionQueue completions,
           QueuePair qp)
      : port_{&port},
        scratch_{std::move(scratch)},
        mr_{std::move(mr)},
        completions_{std::move(completions)},
        qp_{std::move(qp)} {}

  MaybeError post(ibv_wr_opcode opcode, std::size_t offset, std::size_t bytes,
                  RemoteAddress memory) {
    ibv_sge sge = QueuePair::make_sge(scratch_.data() + offset, bytes, mr_->lkey);
    if (const int cause = qp_.post_send({opcode, {&sge, 1}, memory}))
      return verbs_error(cause, "post a request");
    return {};
  }

  [[nodiscard]] MaybeError check(ibv_wc_status status) const {
    if (status == IBV_WC_SUCCESS) return {};
    return Error{Errc::system,
                 text("{} cannot reach the memory: {}", port_->device, ibv_wc_status_str(status))};
  }

  /// Posts one request and polls for it. That takes microseconds, unless the device is broken.
  MaybeError execute(ibv_wr_opcode opcode, std::size_t offset, std::size_t bytes,
                     RemoteAddress memory) {
    if (MaybeError error = post(opcode, offset, bytes, memory)) return error;
    const Clock::time_point deadline = Clock::now() + time_limit;
    ibv_wc wc{};
    wc.status = IBV_WC_RESP_TIMEOUT_ERR;
    while (completions_.poll({&wc, 1}) == 0 && Clock::now() < deadline) {
    }
    return check(wc.status);
  }

  const VerbsPort* port_;
  Mapping scratch_;
  MemoryRegion mr_;
  CompletionQueue completions_;
  QueuePair qp_;
  /// These count flushes.
  std::uint64_t requested_ = 0;
  std::uint64_t begun_ = 0;
  std::uint64_t done_ = 0;
};

}  // namespace ccl::inline v1::detail
