#pragma once

#include "../algorithms/call.hpp"

// What the host and the kernels share. Each block of a kernel is one channel, and has a queue to
// each peer's block of the same number. Senders write into the receiver's memory, so all polling is
// local.
namespace ccl::inline v1::detail {

/// Up to this many ranks, a block keeps a channel's queues and ring in shared memory.
inline constexpr int max_cached_ranks = 32;
inline constexpr int max_windows = 64;
inline constexpr std::uint32_t queue_slots = schedule_window;
inline constexpr std::uint32_t header_bytes = 128;
inline constexpr int signature_words = sizeof(Signature) / sizeof(std::uint64_t);
/// The most threads of a block. Only the small-message kernels need so few registers that more fit.
inline constexpr int block_threads = 512;
inline constexpr int max_small_threads = 1024;

/// Every byte of a failed call's output holds this value. It is NaN in every float type.
inline constexpr std::uint8_t poison_byte = 0xff;

/// The kernels of one queue set run one after the other. There is a set for the collectives, one
/// for the sends to each peer, and one for the receives from each peer.
inline constexpr int collective_queue_set = 0;

constexpr int count_queue_sets(int size) { return 1 + 2 * size; }

CCL_HOST_DEVICE constexpr int transfer_queue_set(int peer, bool sends) {
  return 1 + 2 * peer + (sends ? 1 : 0);
}

/// One rank's end of a channel's connection to one peer. The counters wrap, and live in device
/// memory so that a captured graph can be replayed.
struct alignas(64) Queue {
  std::uint32_t sent = 0;
  std::uint32_t received = 0;
  /// The peer writes these two: how many messages it has consumed, and whether it has given up and
  /// no longer touches this rank's buffers.
  std::uint32_t acknowledged = 0;
  std::uint32_t closed = 0;
  /// Each of these is a ring of slots. A slot holds a header, and then room for an LL payload.
  std::byte* inbox = nullptr;
  std::byte* outbox = nullptr;
  std::byte* simple_inbox = nullptr;
  std::byte* simple_outbox = nullptr;
  /// The peer's end of the connection.
  Queue* remote = nullptr;
  /// It is null if the peer has access to this GPU. Otherwise the peer, or the proxy that stands in
  /// for it, counts here in place of `acknowledged`.
  const std::uint32_t* forwarded = nullptr;
  /// The distances between slots, which differ from queue to queue but not between its two ends.
  std::uint32_t simple_slot_bytes = 0;
  std::uint32_t ll_slot_bytes = 0;
  bool proxied = false;
};

/// This 16-byte LL line of a header tells a proxy the payload's size times two, plus one for LL.
inline constexpr std::uint32_t proxy_size_line = 7;

/// Flags repeat after 2^31 messages. Slots are cleared more often than that, so the tail of an old,
/// longer message is never taken for a new one.
CCL_HOST_DEVICE constexpr bool must_clear_slot(std::uint32_t count) {
  return count % (1U << 30) < queue_slots;
}

/// Returns the flag that the lines of a message carry. It is never 0, which fresh memory holds.
CCL_HOST_DEVICE constexpr std::uint32_t flag_of(std::uint32_t count) { return count | 0x80000000U; }

inline constexpr std::size_t endpoint_bytes_per_rank = 128;

/// A rank's neighbours in a channel have slots: two in the ring, and then those in the tree.
inline constexpr int ring_neighbours = 2;
inline constexpr int max_neighbours = 6;

/// Returns -1 for an empty slot.
CCL_HOST_DEVICE constexpr int neighbour_in(const Position& me, int slot) {
  if (slot > ring_neighbours) return me.children[slot - ring_neighbours - 1];
  return slot == 0 ? me.previous : (slot == 1 ? me.next : me.parent);
}

/// Returns the first slot that has the peer, or -1 if it is no neighbour.
CCL_HOST_DEVICE constexpr int neighbour_slot(const Position& me, int peer) {
  for (int slot = 0; slot < max_neighbours; ++slot) {
    if (neighbour_in(me, slot) == peer) return slot;
  }
  return -1;
}

/// A channel's state in device memory.
struct alignas(64) ChannelState {
  std::uint32_t calls = 0;
  std::uint32_t failed = 0;
  /// Its `ring` is null up to `max_cached_ranks`, and a kernel points it to its own copy of the
  /// array. With more ranks it points to the ring in device memory.
  Position position{};
  /// Room for `endpoint_bytes_per_rank` for each rank. It exists only with more than
  /// `max_cached_ranks`, in the channels that have a queue to every peer.
  std::byte* endpoints = nullptr;
  /// A ring of slots in this rank's arena for payloads that every peer gathers, or null. A header
  /// then holds the slot's distance from the sender's `Queue` in place of a weight.
  std::byte* shared_slots = nullptr;
  std::uint32_t shared_slot_bytes = 0;
  std::uint32_t shared_count = 0;
  int ring[max_cached_ranks]{};
};

/// The last three are wrong uses of a `DeviceView`.
enum class FaultKind : std::uint32_t {
  none,
  mismatch,
  departure,
  peer_failed,
  input_too_small,
  output_too_small,
  bad_peer,
  bad_range,
  bad_grid
};

/// A wait of the user's own kernel is reported as a receive whose elements have no size.
CCL_HOST_DEVICE constexpr Signature window_signature(std::uint32_t window) {
  return {.count = window, .collective = Collective::transfer};
}

struct Fault {
  Signature own{};
  Signature other{};
  /// If a buffer is too small for counts on the device, their sum and what the buffer holds.
  std::uint64_t count = 0;
  std::uint64_t capacity = 0;
  int peer = -1;
  /// The kernel writes it last.
  FaultKind kind = FaultKind::none;
};

/// Says that some thread of a kernel has waited long. The kernel renews it while the wait lasts.
struct StallReport {
  /// It is odd while the rest is being written.
  std::uint64_t version = 0;
  std::uint64_t signature[signature_words]{};
  std::uint64_t waited_ns = 0;
  std::uint64_t peer = 0;
};

/// There is one report for a collective's first block, one for its other blocks, and one for
/// transfers.
inline constexpr int stall_kinds = 3;
inline constexpr std::uint64_t stall_report_interval_ns = 20'000'000;

/// What a rank's kernels and its host tell each other, in pinned host memory. Kernels read it only
/// when they have waited a while.
struct StatusBlock {
  /// The communicator has failed, so every wait must end.
  std::uint32_t stop = 0;
  /// A kernel that has failed does not end, so that nothing runs on its unfinished results.
  std::uint32_t hold = 0;
  /// It is 0 until a rank leaves. Then the upper half is that rank plus one, and the lower half is
  /// the number of its last call.
  std::uint64_t departure = 0;
  /// A bit for each rank whose process has ended. Only zero copy needs it, so the ranks fit.
  std::uint64_t dead = 0;
  /// A failed kernel sets the first while it waits for peers to leave its buffers. It sets the
  /// second after that, when it starts to fill its outputs with `poison_byte`.
  std::uint32_t awaiting_peers = 0;
  std::uint32_t call_failed = 0;
  /// How many transfers graphs have made, for each queue set.
  std::uint32_t* replayed = nullptr;
  Fault fault{};
  StallReport stall_reports[stall_kinds]{};
  /// For how long some thread of the kernels has waited, and the peer of the latest such wait.
  std::uint64_t waited_ns = 0;
  std::uint32_t awaited = 0;
};

/// A rank's slot in the process barrier, in host memory that the processes share.
struct alignas(64) BarrierSlot {
  /// The stream waits until this is not 0. Kernels write the lower half. The host sets the upper
  /// half to end all waits for good.
  std::uint64_t released = 0;
  std::uint64_t arrivals = 0;
  /// The signature of the call in which the rank last arrived.
  std::uint64_t signature[signature_words]{};
};

/// The parameter of the kernel that arrives at the process barrier.
struct BarrierArrival {
  BarrierSlot* slots = nullptr;
  /// Counts the arrivals of all ranks, in the memory of the GPU that they share.
  unsigned long long* counter = nullptr;
  Signature signature{};
};

/// Tracks the end of the kernel that is running on a queue set.
struct KernelExit {
  /// How many of its blocks have ended.
  std::uint32_t blocks = 0;
  /// The first block that fails sets it.
  std::uint32_t claimed = 0;
};

/// The part of a rank's device state that kernels need only rarely, in device memory.
struct DeviceCommExtras {
  StatusBlock* status_block = nullptr;
  /// Where each rank's registered buffers are mapped here, by window and then by rank.
  const std::uintptr_t* windows = nullptr;
  /// The first channel's queues, by peer.
  const Queue* queues = nullptr;
  int size = 0;
  /// The number of channels, including those for transfers.
  int channels = 0;
  /// The one thread that reports a fault sets it.
  std::uint32_t fault_claim = 0;
  /// When each stall report is next due. The thread that writes a report also uses this as a lock.
  unsigned long long stall_reports_due[stall_kinds]{};

  /// How long a failed kernel waits for a peer that is neither dead nor leaves its buffers.
  std::uint64_t timeout_ns = 0;
  /// The device's own copy of `StatusBlock::replayed`.
  std::uint32_t* replayed = nullptr;
  /// The device's own copy of `StatusBlock::waited_ns`, and the time up to which it counts.
  std::uint64_t waited_ns = 0;
  unsigned long long waits_counted_until = 0;
};

/// A rank's device state, as kernels get it.
struct DeviceComm {
  /// The queues, in the order of `queue_index`.
  Queue* queues = nullptr;
  ChannelState* channels = nullptr;
  DeviceCommExtras* extras = nullptr;
  int rank = 0;
  int size = 1;
  /// The first channels of the collectives reach every peer, and the others only neighbours.
  std::uint8_t all_to_all_channels = 0;
  std::uint8_t collective_channels = 0;
  bool has_proxy = false;
  /// One for each queue set.
  KernelExit* exits = nullptr;

  /// Returns null if the channel has no queue to the peer. Up to `max_cached_ranks` it never does,
  /// and loads nothing. A queue that has not been made has no `inbox`, but can be closed.
  [[nodiscard]] CCL_HOST_DEVICE Queue* queue(int channel, int peer) const {
    if (size <= max_cached_ranks) return queues + channel * size + peer;
    const int index = queue_index(channel, peer, channels[channel].position);
    return index < 0 ? nullptr : queues + index;
  }

  /// The table goes channel by channel. In a large communicator, a channel that reaches only its
  /// neighbours has an entry for each of their slots. All others have one for each rank.
  [[nodiscard]] CCL_HOST_DEVICE constexpr int queue_index(int channel, int peer,
                                                          const Position& me) const {
    if (size <= max_cached_ranks || channel < all_to_all_channels) return channel * size + peer;
    const int by_slot = min<int>(channel, collective_channels) - all_to_all_channels;
    const int first = (channel - by_slot) * size + by_slot * max_neighbours;
    if (channel >= collective_channels) return first + peer;
    const int slot = neighbour_slot(me, peer);
    return slot < 0 ? -1 : first + slot;
  }
};

/// A queue that is made after the communicator, and its place in the table.
struct QueuePatch {
  Queue queue{};
  Queue* target = nullptr;
};

/// The queues that one call has made, in pinned host memory.
struct alignas(QueuePatch) QueueBatch {
  static constexpr int threads = 128;
  const QueuePatch* patches = nullptr;
  int count = 0;
  /// A kernel sets it when the queues are in the table.
  std::uint32_t installed = 0;
};

enum class Protocol : std::uint8_t {
  /// Every 8 bytes carry 4 of data and a flag, so no fence is needed. It has the least latency.
  ll,
  /// LL for a call of one round on few ranks, with a thread for each word.
  ll_small,
  /// The data, a fence, and then the header. It has the full bandwidth.
  simple,
  /// Ranks work in each other's buffers if all can reach them, and otherwise use `simple`.
  zero_copy,
};

/// Encodes how peers reach a call's buffers: not at all, by plain addresses, or through two
/// windows.
struct BufferAccess {
  static constexpr std::uint16_t none = 0;
  static constexpr std::uint16_t plain = 1;

  static constexpr std::uint16_t through(int input_window, int output_window) {
    return static_cast<std::uint16_t>(2 + input_window * max_windows + output_window);
  }
  CCL_HOST_DEVICE static constexpr int input_window(int code) { return (code - 2) / max_windows; }
  CCL_HOST_DEVICE static constexpr int output_window(int code) { return (code - 2) % max_windows; }
};

/// One call, as a kernel takes it.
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
  std::uint16_t access = BufferAccess::none;
  /// Only transfers use these, since each has blocks and channels of its own.
  std::uint16_t first_block = 0;
  std::uint16_t first_channel = 0;
  std::uint16_t blocks = 0;
  /// Processes that take turns on a GPU launch a kernel for each pass.
  int pass = all_passes;

  [[nodiscard]] CCL_HOST_DEVICE constexpr bool is_send() const {
    return schedule.algorithm == algorithm_id<Send>;
  }
  [[nodiscard]] CCL_HOST_DEVICE constexpr int queue_set() const {
    return transfer_queue_set(schedule.root, is_send());
  }

  /// Returns the bytes that the call writes, relative to `output`.
  [[nodiscard]] CCL_HOST_DEVICE constexpr Extent written(int rank, std::uint32_t growth) const {
    const Collective collective = signature.collective;
    const bool own_part = collective == Collective::reduce_scatter ||
                          collective == Collective::reduce_scatter_v ||
                          collective == Collective::scatter;
    return {own_part ? slicing.part(rank).offset * growth : 0, written_bytes};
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
  static constexpr int capacity = 128;
  int count = 0;
  Extent parts[capacity];
};

}  // namespace ccl::inline v1::detail
