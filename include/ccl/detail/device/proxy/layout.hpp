#pragma once

#include "../../tuning/executor_costs.hpp"

namespace ccl::inline v1::detail {

/// One piece of memory, by the address that the proxy uses and the one that kernels use.
struct DualAddress {
  std::byte* proxy = nullptr;
  std::byte* kernel = nullptr;
};

/// The proxied queues to one peer that share a link. The peer's group has the same channels and
/// slots, whenever it is made.
struct ProxyGroup {
  int peer = 0;
  /// The link uses this ring's NIC.
  int ring = 0;
  /// Tells apart the groups of one peer.
  int link_id = 0;
  SlotSizes slots{};
  std::uint32_t first_count = 0;
  std::vector<int> channels{};

  /// Kernels write these headers and LL slots, in pinned host memory. They must start as zero.
  std::byte* outgoing = nullptr;
  /// Kernels poll these, which must start as zero too. They are on the device if the CPU can map
  /// it.
  DualAddress incoming{};
  /// The Simple slots, in pinned host memory or on a GPU that the NIC reaches.
  std::byte* payloads = nullptr;

  /// The size of `outgoing`, which is also that of `incoming`.
  [[nodiscard]] std::size_t flag_bytes() const { return channels.size() * flags_stride(); }
  [[nodiscard]] std::size_t payload_bytes() const { return 2 * simple_inboxes().size(); }

  /// Returns the inboxes of all the queues, which are contiguous.
  [[nodiscard]] std::span<std::byte> simple_inboxes() const {
    return {payloads, channels.size() * slots.simple_bytes()};
  }

  /// Returns the queue of `channels[index]`, with the addresses that kernels or the proxy use.
  [[nodiscard]] Queue queue(std::size_t index, bool for_kernel) const {
    std::byte* const out = outgoing + index * flags_stride();
    std::byte* const in = (for_kernel ? incoming.kernel : incoming.proxy) + index * flags_stride();
    return {.sent = first_count,
            .received = first_count,
            .acknowledged = first_count,
            .inbox = in + counter_bytes,
            .outbox = out + counter_bytes,
            .simple_inbox = payloads + index * slots.simple_bytes(),
            .simple_outbox = payloads + (channels.size() + index) * slots.simple_bytes(),
            .remote = reinterpret_cast<Queue*>(out),
            .forwarded = reinterpret_cast<const std::uint32_t*>(in),
            .simple_slot_bytes = static_cast<std::uint32_t>(slots.simple),
            .ll_slot_bytes = static_cast<std::uint32_t>(slots.ll_slot()),
            .proxied = true};
  }

 private:
  /// A queue's counters come before its slots, on cache lines of their own.
  static constexpr std::size_t counter_bytes = 128;

  [[nodiscard]] std::size_t flags_stride() const { return counter_bytes + slots.ll_bytes(); }
};

/// Says how a rank's proxied queues form groups. A group has queues of one kind.
class ProxyLayout {
 public:
  /// With `offloaded`, a NIC moves the data, and each gets links of its own. Otherwise the CPU
  /// does, and each of two threads gets some.
  [[gnu::cold]] ProxyLayout(const Routing& routing, int rank, const QueueSizes& sizes,
                            bool offloaded)
      : sizes_{sizes},
        ring_links_{offloaded ? routing.plan.rings() : 2},
        other_links_{offloaded ? max(ring_links_ / routing.topology.max_local_ranks, 1) : 2},
        first_count_{routing.plan.first_count + queue_slots} {
    for (int channel = 0; channel < sizes.channels + sizes.transfer_channels; ++channel)
      positions_.push_back(routing.plan.position(rank, channel));
  }

  [[nodiscard]] const QueueSizes& sizes() const { return sizes_; }
  [[nodiscard]] const Position& position(int channel) const { return item(positions_, channel); }

  [[nodiscard]] TransferQueues transfers_to(int peer) const {
    return sizes_.proxied_transfers(position(0).rank, peer, position(0).size);
  }

  /// Returns the `link_id` of the group that has a queue, or -1 if there is no such queue.
  [[nodiscard]] int link_of(int channel, int peer) const {
    const QueueKind kind = sizes_.kind_of(position(channel), channel, peer);
    const int first = kind == QueueKind::transfer ? sizes_.channels : 0;
    if (kind == QueueKind::none || (first != 0 && channel - first >= transfers_to(peer).channels))
      return -1;
    // Rings and trees use the NICs that the plan gave them, and other calls those near the rank.
    const int links = kind <= QueueKind::tree ? ring_links_ : other_links_;
    return static_cast<int>(kind) * ring_links_ + (channel - first) % links;
  }

  /// Returns a group that has no memory yet.
  [[nodiscard, gnu::cold]] ProxyGroup group(int peer, int link_id) const {
    const auto kind = static_cast<QueueKind>(link_id / ring_links_);
    ProxyGroup made{peer, link_id % ring_links_, link_id,
                    kind == QueueKind::transfer ? transfers_to(peer).slots : sizes_.slots(kind),
                    first_count_};
    for (int channel = 0; channel < count_of(positions_); ++channel) {
      if (link_of(channel, peer) == link_id) made.channels.push_back(channel);
    }
    return made;
  }

 private:
  QueueSizes sizes_;
  int ring_links_;
  int other_links_;
  std::uint32_t first_count_;
  std::vector<Position> positions_;
};

}  // namespace ccl::inline v1::detail
