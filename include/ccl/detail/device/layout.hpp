#pragma once

#include <cstddef>
#include <cstdint>

#include "../algorithms/call.hpp"

// What the host and the kernels share. Each block of a kernel is one channel, and has a queue to
// each peer's block of the same number. Senders write into the receiver's memory, so all polling is
// local.
namespace ccl::inline v1::detail {

inline constexpr int max_device_ranks = 64;

inline constexpr int max_windows = 64;
inline constexpr std::uint32_t queue_slots = schedule_window;
inline constexpr std::uint32_t header_bytes = 128;
inline constexpr int max_ll_threads = 1024;
inline constexpr int simple_threads = 512;

/// What every byte of a failed call's output holds. It is NaN in every float type.
inline constexpr std::uint8_t poison_byte = 0xff;

/// A line is a set of queues whose kernels run one after the other: the collectives, the sends to
/// one peer, or the receives from one.
inline constexpr int collective_line = 0;
inline constexpr int max_lines = 1 + 2 * max_device_ranks;

CCL_HOST_DEVICE constexpr int transfer_line(int peer, bool sends) {
  return 1 + 2 * peer + (sends ? 1 : 0);
}

/// The counters wrap, and live in device memory so that a captured graph can be replayed.
struct alignas(64) Queue {
  std::uint32_t sent = 0;
  std::uint32_t received = 0;
  /// The peer writes these two: how many messages it has consumed, and that it has given up and
  /// touches this rank's buffers no more.
  std::uint32_t acknowledged = 0;
  std::uint32_t closed = 0;
  /// A ring of slots, each a header and then room for an eager payload.
  std::byte* inbox = nullptr;
  std::byte* outbox = nullptr;
  std::byte* simple_inbox = nullptr;
  std::byte* simple_outbox = nullptr;
  /// The peer's end.
  Queue* remote = nullptr;
  /// Null, unless a proxy stands in for the peer. It then counts here, in place of `acknowledged`,
  /// the messages that it has sent on.
  const std::uint32_t* forwarded = nullptr;
};

/// In this line of a header, a proxy is told the payload's size, doubled, plus 1 if it is eager.
inline constexpr std::uint32_t manifest_line = 7;

/// Flags repeat after 2^31 messages. Slots are wiped more often than that, so the tail of an old,
/// longer message is never taken for a new one.
CCL_HOST_DEVICE constexpr bool is_due_for_wiping(std::uint32_t count) {
  return count % (1U << 30) < queue_slots;
}

/// What the lines of a message carry. Never 0, which fresh memory holds.
CCL_HOST_DEVICE constexpr std::uint32_t flag_of(std::uint32_t count) { return count | 0x80000000U; }

/// A ring of at most `max_quick_ranks`, four bits to a rank, from one rank's place backward.
struct ShortRing {
  std::uint32_t ranks = 0;

  static constexpr ShortRing of(const Position& place) {
    ShortRing ring;
    for (int i = 0; i < place.size && place.size <= max_quick_ranks; ++i) {
      const int rank = place.ring[(place.ring_position + 2 * place.size - 1 - i) % place.size];
      ring.ranks |= static_cast<std::uint32_t>(rank) << 4 * i;
    }
    return ring;
  }

  /// The rank that has `between` others between itself and this one.
  [[nodiscard]] CCL_HOST_DEVICE constexpr int behind(int between) const {
    return static_cast<int>(ranks >> 4 * between & 15);
  }
  [[nodiscard]] CCL_HOST_DEVICE constexpr int previous() const { return behind(0); }
  [[nodiscard]] CCL_HOST_DEVICE constexpr int next(int size) const { return behind(size - 2); }
};

struct alignas(64) ChannelState {
  /// The quick kernels read these three with one load.
  std::uint32_t calls = 0;
  std::uint32_t failed = 0;
  ShortRing ring{};
  Position place{};
};

enum class FaultKind : std::uint32_t { none, mismatch, departure, peer_failed };

struct Fault {
  Signature own{};
  Signature other{};
  int peer = -1;
  /// Written last.
  FaultKind kind = FaultKind::none;
};

/// That some thread of a kernel has waited long. It is renewed while the wait lasts.
struct StallReport {
  /// Odd while the rest is being written.
  std::uint64_t version = 0;
  std::uint64_t signature[3]{};
  std::uint64_t waited_ns = 0;
  std::uint64_t peer = 0;
};

/// For the first block of a collective, its other blocks, and transfers.
inline constexpr int notice_kinds = 3;
inline constexpr std::uint64_t notice_interval_ns = 20'000'000;

/// In pinned host memory. Kernels look at it only when they have waited a while.
struct StatusBlock {
  /// The communicator has failed, so every wait must end.
  std::uint32_t stop = 0;
  /// A kernel that has failed does not end, so that nothing runs on its unfinished results.
  std::uint32_t hold = 0;
  /// 0, or one more than a rank that has left in the upper half, and its last call in the lower.
  std::uint64_t departure = 0;
  /// A bit for each rank whose process has ended.
  std::uint64_t dead = 0;
  /// A failed kernel has begun to wait for peers to leave its buffers. It has done so, and fills
  /// its
  /// outputs with `poison_byte`, from `call_failed` on.
  std::uint32_t withdrawing = 0;
  std::uint32_t call_failed = 0;
  /// How many transfers graphs have made, by line.
  std::uint32_t replayed[max_lines]{};
  Fault fault{};
  StallReport notices[notice_kinds]{};
};

/// A rank's place at the process barrier, in host memory that the processes share.
struct alignas(64) StreamGate {
  /// The stream waits until this is not 0. Kernels write the lower half, and the upper opens it for
  /// good.
  std::uint64_t open = 0;
  std::uint64_t arrivals = 0;
  /// Of the call in which it last arrived.
  std::uint64_t signature[3]{};
};

/// What a rank's stream brings to the process barrier.
struct BarrierArrival {
  StreamGate* gates = nullptr;
  /// The arrivals of all ranks, in the memory of the GPU that they share.
  unsigned long long* tally = nullptr;
  Signature signature{};
};

/// Of the kernel that is running on a line.
struct KernelExit {
  /// How many of its blocks have ended.
  std::uint32_t blocks = 0;
  /// Taken by the first block that fails.
  std::uint32_t claimed = 0;
};

/// What a kernel needs only rarely.
struct DeviceCommExtras {
  StatusBlock* status_block = nullptr;
  /// Where each rank's registered buffers are mapped here, by window and then by rank.
  const std::uintptr_t* windows = nullptr;
  /// Those of the first channel, by peer.
  const Queue* queues = nullptr;
  int size = 0;
  /// Those of transfers too.
  int channels = 0;
  std::uint32_t ll_slot_bytes = 0;
  /// Taken by the one block that reports a fault.
  std::uint32_t fault_claim = 0;
  /// When each notice is due, which the thread that writes it takes in turn.
  unsigned long long notices_due[notice_kinds]{};

  /// How long a failed kernel waits for a peer that is neither dead nor leaves its buffers.
  std::uint64_t timeout_ns = 0;
  KernelExit endings[max_lines]{};
  /// The device's own copy of the status block's.
  std::uint32_t replayed[max_lines]{};
};

/// A rank's device state, as kernels get it.
struct DeviceComm {
  /// By channel, and then by peer.
  Queue* queues = nullptr;
  ChannelState* channels = nullptr;
  DeviceCommExtras* extras = nullptr;
  int rank = 0;
  int size = 1;
  std::uint32_t ll_slot_bytes = 0;
  std::uint32_t simple_slot_bytes = 0;
  bool has_proxy = false;
};

enum class Protocol : std::uint8_t {
  /// Every 8 bytes carry 4 of data and a flag, so no fence is needed: the least latency.
  ll,
  /// The same lines, with all the steps of a turn round the ring in one message.
  packed,
  /// Data, a fence, and then the header: the full bandwidth.
  simple,
  /// Ranks work in each other's buffers if all can reach them, and else as in `simple`.
  zero_copy,
};

/// How peers can reach a call's buffers: not at all, by their addresses, or through two windows.
struct BufferAccess {
  static constexpr std::uint16_t hidden = 0;
  static constexpr std::uint16_t plain = 1;

  static constexpr std::uint16_t through(int input_window, int output_window) {
    return static_cast<std::uint16_t>(2 + input_window * max_windows + output_window);
  }
  CCL_HOST_DEVICE static constexpr int input_window(int code) { return (code - 2) / max_windows; }
  CCL_HOST_DEVICE static constexpr int output_window(int code) { return (code - 2) % max_windows; }
};

/// One call, ready to run.
struct Work {
  Signature signature{};
  Slicing slicing{};
  std::uintptr_t input = 0;
  std::uintptr_t output = 0;
  std::uint64_t written_bytes = 0;
  Weight weight = 0;
  Schedule schedule{};
  Protocol protocol = Protocol::ll;
  bool captured = false;
  std::uint16_t exposure = BufferAccess::hidden;
  /// Of a transfer, which has its own blocks and channels.
  std::uint16_t first_block = 0;
  std::uint16_t first_channel = 0;
  std::uint16_t blocks = 0;
  int pass = all_passes;

  /// Of a transfer.
  [[nodiscard]] CCL_HOST_DEVICE constexpr int line() const {
    return transfer_line(schedule.root, schedule.pattern == Pattern::send);
  }

  /// What the call writes, from `output` on.
  [[nodiscard]] CCL_HOST_DEVICE constexpr Extent written(int rank) const {
    const Collective collective = signature.collective;
    const bool own_part = collective == Collective::reduce_scatter ||
                          collective == Collective::reduce_scatter_v ||
                          collective == Collective::scatter;
    return {own_part ? slicing.part(rank).offset : 0, written_bytes};
  }
};

template <int Capacity>
struct WorkList {
  static constexpr int capacity = Capacity;
  int count = 0;
  Work works[static_cast<std::size_t>(Capacity)];
};

/// A launch copies all of its parameters, so the common case has a short list.
using ShortWorkList = WorkList<16>;
using LongWorkList = WorkList<240>;

/// Carries the parts of a call with counts to the device, in a way that a graph can capture.
struct PartTable {
  int count = 0;
  Extent parts[2 * max_device_ranks];
};

}  // namespace ccl::inline v1::detail
