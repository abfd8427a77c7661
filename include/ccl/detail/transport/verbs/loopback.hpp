#pragma once

#include <chrono>
#include <cstring>
#include <memory>
#include <utility>

#include "../../os/mapping.hpp"
#include "../../util/deadline.hpp"
#include "queue_pair.hpp"

namespace ccl::inline v1::detail {

/// A connection from a port to itself, by which the NIC reaches memory that the CPU may not.
class Loopback {
 public:
  [[gnu::cold]] static Result<Loopback> create(const std::shared_ptr<const VerbsPort>& port) {
    Result<Mapping> scratch = Mapping::anonymous(2 * probe_bytes);
    if (!scratch) return scratch.error();
    Result<MemoryRegion> region =
        port->pin({.bytes = {scratch->data(), 2 * probe_bytes}, .is_landing = true});
    if (!region) return region.error();
    Result<QueuePair> pair = QueuePair::create(port);
    if (!pair) return pair.error();
    if (MaybeError error = pair->connect(pair->address())) return *error;
    return Loopback{port, std::move(*scratch), std::move(*region), std::move(*pair)};
  }

  /// A write's completion does not mean that a GPU sees it. A read from the same memory cannot pass
  /// the write on PCIe, so its completion does.
  MaybeError flush(KeyedAddress memory) { return run(IBV_WR_RDMA_READ, 0, 1, memory); }

  /// Writes a pattern to the start of the memory, and reads it back.
  [[gnu::cold]] MaybeError test(KeyedAddress memory) {
    std::byte* const own = scratch_.data();
    for (std::size_t i = 0; i < probe_bytes; ++i) own[i] = static_cast<std::byte>(i + 1);
    if (MaybeError error = run(IBV_WR_RDMA_WRITE, 0, probe_bytes, memory)) return error;
    if (MaybeError error = run(IBV_WR_RDMA_READ, probe_bytes, probe_bytes, memory)) return error;
    if (std::memcmp(own, own + probe_bytes, probe_bytes) == 0) return {};
    return Error{Errc::system, text("what {} writes to the memory does not arrive", port_->device)};
  }

 private:
  static constexpr std::size_t probe_bytes = 128;

  Loopback(std::shared_ptr<const VerbsPort> port, Mapping scratch, MemoryRegion region,
           QueuePair pair)
      : port_{std::move(port)},
        scratch_{std::move(scratch)},
        region_{std::move(region)},
        pair_{std::move(pair)} {}

  /// Takes microseconds, unless the device is broken.
  MaybeError run(ibv_wr_opcode opcode, std::size_t offset, std::size_t bytes, KeyedAddress memory) {
    ibv_sge piece = QueuePair::piece(scratch_.data() + offset, bytes, region_->lkey);
    if (const int cause = pair_.post({opcode, {&piece, 1}, memory}))
      return verbs_error(cause, "post a request");
    const Clock::time_point deadline = Clock::now() + std::chrono::seconds{5};
    ibv_wc done{};
    done.status = IBV_WC_RESP_TIMEOUT_ERR;
    while (pair_.poll({&done, 1}) == 0 && Clock::now() < deadline) {
    }
    if (done.status == IBV_WC_SUCCESS) return {};
    return Error{Errc::system, text("{} cannot reach the memory: {}", port_->device,
                                    ibv_wc_status_str(done.status))};
  }

  std::shared_ptr<const VerbsPort> port_;
  Mapping scratch_;
  MemoryRegion region_;
  QueuePair pair_;
};

}  // namespace ccl::inline v1::detail
