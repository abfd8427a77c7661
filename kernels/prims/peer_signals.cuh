#pragma once

#include <ccl/detail/device/window_handle.hpp>

#include "wait_policy.cuh"

namespace ccl::inline v1::detail::kernels {

/// One thread's way to signal a peer's block, and to wait for its signals. A signal is a plain
/// store of a count, since GPUs that meet over PCIe have no atomics on each other's memory.
class PeerSignals {
 public:
  CCL_DEVICE PeerSignals(const WindowHandle& window, unsigned block, int peer)
      : own_{global<SignalCounters>(window.counters[window.rank]) + block * window.size + peer},
        remote_{window.counters[peer] + block * window.size + window.rank},
        peer_{peer} {}

  CCL_DEVICE SignalCounters& counters() const { return *own_; }
  CCL_DEVICE std::uint32_t& sent(SignalKind kind) const { return own_->sent[index_of(kind)]; }

  /// It is relaxed, so a fence must come first if the peer is to see earlier writes.
  CCL_DEVICE void send(SignalKind kind, std::uint32_t count) const {
    store_relaxed(&remote_->arrived[index_of(kind)], count);
  }

  /// Acquire: pairs with the sender's fence.
  CCL_DEVICE bool has_arrived(SignalKind kind, std::uint32_t count) const {
    return static_cast<std::int32_t>(load_acquire(&own_->arrived[index_of(kind)]) - count) >= 0;
  }

  /// Returns false if the communicator has failed.
  CCL_DEVICE bool wait(SignalKind kind, std::uint32_t count, const WaitContext& context) const {
    for (WaitPolicy policy; !has_arrived(kind, count);) {
      if (policy.should_abort(context, peer_)) return false;
    }
    return true;
  }

 private:
  CCL_DEVICE static int index_of(SignalKind kind) { return static_cast<int>(kind); }

  SignalCounters* own_;
  SignalCounters* remote_;
  int peer_;
};

}  // namespace ccl::inline v1::detail::kernels
