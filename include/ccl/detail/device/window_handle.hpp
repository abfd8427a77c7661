#pragma once

#include <cstddef>
#include <cstdint>

// What a kernel needs in order to reach the other ranks' buffers and to signal their blocks.
namespace ccl::inline v1::detail {

struct DeviceCommExtras;

inline constexpr int max_window_ranks = 16;
inline constexpr int max_window_blocks = 256;

/// A barrier has counters of its own, so that it never takes a signal for an arrival.
enum class SignalKind : std::uint8_t { signal, barrier };

/// What one block has exchanged with the block of the same number on one rank. The counters wrap,
/// and live in device memory so that a captured graph can be replayed.
struct alignas(32) SignalCounters {
  /// By kind. The peer writes `arrived`.
  std::uint32_t arrived[2];
  std::uint32_t sent[2];
  /// How many signals have been waited for.
  std::uint32_t taken;
  /// The block has given up, so its counts mean nothing. Only its own rank's entry has this.
  std::uint32_t failed;
};

/// One buffer of every rank, as this rank's kernels address it.
struct WindowHandle {
  int rank = 0;
  int size = 0;
  std::byte* buffers[max_window_ranks]{};
  /// Each rank's counters go by block and then by peer.
  SignalCounters* counters[max_window_ranks]{};
  DeviceCommExtras* extras = nullptr;
  std::uint64_t bytes = 0;
  /// Tells the host which window a wait belongs to.
  std::uint32_t number = 0;
};

}  // namespace ccl::inline v1::detail
