#pragma once

#include "../../tuning/executor_costs.hpp"
#include "../layout.hpp"

namespace ccl::inline v1::detail {

/// One piece of memory, by the address that the proxy uses and the one that kernels use.
struct DualAddress {
  std::byte* proxy = nullptr;
  std::byte* kernel = nullptr;
};

/// The memory of a proxy's queues. All of it must start as zero.
struct ProxyMemory {
  /// Kernels write these headers and LL slots, in pinned host memory.
  std::byte* outgoing = nullptr;
  /// Kernels poll these. They are on the device if the CPU can map it, else in pinned host memory.
  DualAddress incoming{};
  /// Simple payloads are staged in pinned host memory, unless their group has a place on a GPU.
  std::byte* staged = nullptr;
};

/// Says which queues a rank has to the peers that its GPU cannot reach, and which link each uses.
class ProxyLayout {
 public:
  /// The queues to one peer that share a link. The peer has the same channels in it.
  struct Group {
    int peer;
    int link_id;
    std::vector<int> channels;
    /// The group's payloads in device memory that the NIC reaches, or null if they are staged.
    std::byte* on_device = nullptr;
    /// The index of the group's first queue among all, and the offset of its staged payloads.
    std::size_t first = 0;
    std::size_t staged_offset = 0;
  };

  /// Channel i uses the link of channel `i % link_ids`.
  [[gnu::cold]] ProxyLayout(const Plan& plan, int rank, QueueSizes sizes,
                            const std::vector<int>& peers, int link_ids)
      : sizes_{sizes}, link_ids_{link_ids}, first_count_{plan.first_count + queue_slots} {
    for (int channel = 0; channel < sizes.channels + sizes.transfer_channels; ++channel)
      positions_.push_back(plan.place(rank, channel));
    for (const int peer : peers) {
      for (int link_id = 0; link_id < link_ids; ++link_id) {
        Group group{peer, link_id, {}};
        for (int channel = link_id; channel < count_of(positions_); channel += link_ids) {
          if (has_queue(channel, peer)) group.channels.push_back(channel);
        }
        group.first = queues_;
        queues_ += group.channels.size();
        if (!group.channels.empty()) groups_.push_back(group);
      }
    }
    keep_on_device({}, nullptr);
  }

  /// Moves the payloads of the groups with these indices into `block`, one after another.
  void keep_on_device(const std::vector<int>& indices, std::byte* block) {
    for (const int index : indices) {
      item(groups_, index).on_device = block;
      block += payload_bytes(item(groups_, index));
    }
    staged_bytes_ = 0;
    for (Group& group : groups_) {
      group.staged_offset = staged_bytes_;
      staged_bytes_ += group.on_device == nullptr ? payload_bytes(group) : 0;
    }
  }

  [[nodiscard]] const std::vector<Group>& groups() const { return groups_; }
  [[nodiscard]] const QueueSizes& sizes() const { return sizes_; }
  [[nodiscard]] const Position& place(int channel) const { return item(positions_, channel); }
  [[nodiscard]] std::uint32_t first_count() const { return first_count_; }
  [[nodiscard]] std::size_t ll_slot() const { return header_bytes + 2 * sizes_.ll_payload; }

  /// The size of `outgoing`, which is also that of `incoming`.
  [[nodiscard]] std::size_t flag_bytes() const { return queues_ * flags_stride(); }
  [[nodiscard]] std::size_t staged_bytes() const { return staged_bytes_; }
  [[nodiscard]] std::size_t payload_bytes(const Group& group) const {
    return 2 * group.channels.size() * payloads_stride();
  }

  /// Returns -1 for a peer that the GPU reaches.
  [[nodiscard]] int group_of(int channel, int peer) const {
    for (int index = 0; index < count_of(groups_); ++index) {
      if (item(groups_, index).peer == peer && item(groups_, index).link_id == channel % link_ids_)
        return index;
    }
    return -1;
  }

  /// Returns the inboxes of all the group's queues, which are contiguous.
  [[nodiscard]] std::span<std::byte> simple_inboxes(const ProxyMemory& memory,
                                                    const Group& group) const {
    return {group.on_device != nullptr ? group.on_device : memory.staged + group.staged_offset,
            group.channels.size() * payloads_stride()};
  }

  /// Returns a queue with the addresses that kernels or the proxy use, or an empty one if none
  /// exists.
  [[nodiscard]] Queue queue(const ProxyMemory& memory, int channel, int peer,
                            bool for_kernel) const {
    const int number = group_of(channel, peer);
    if (number < 0 || !has_queue(channel, peer)) return {};
    const Group& group = item(groups_, number);
    const auto index = static_cast<std::size_t>(index_of(group.channels, channel));
    const std::size_t offset = (group.first + index) * flags_stride();
    std::byte* const out = memory.outgoing + offset;
    std::byte* const in = (for_kernel ? memory.incoming.kernel : memory.incoming.proxy) + offset;
    const std::span<std::byte> inboxes = simple_inboxes(memory, group);
    return {.sent = first_count_,
            .received = first_count_,
            .acknowledged = first_count_,
            .inbox = in + counter_bytes,
            .outbox = out + counter_bytes,
            .simple_inbox = inboxes.data() + index * payloads_stride(),
            .simple_outbox = inboxes.data() + inboxes.size() + index * payloads_stride(),
            .remote = reinterpret_cast<Queue*>(out),
            .forwarded = reinterpret_cast<const std::uint32_t*>(in),
            .simple_slot_bytes = static_cast<std::uint32_t>(sizes_.simple_payload),
            .ll_slot_bytes = static_cast<std::uint32_t>(ll_slot()),
            .proxied = true};
  }

 private:
  /// A queue's counters come before its slots, on cache lines of their own.
  static constexpr std::size_t counter_bytes = 128;

  [[nodiscard]] std::size_t flags_stride() const { return counter_bytes + queue_slots * ll_slot(); }
  [[nodiscard]] std::size_t payloads_stride() const { return queue_slots * sizes_.simple_payload; }

  [[nodiscard]] bool has_queue(int channel, int peer) const {
    const Position& own = place(channel);
    return channel < sizes_.all_to_all_channels || channel >= sizes_.channels ||
           peer == own.previous || peer == own.next || peer == own.parent ||
           own.children.index_of(peer) >= 0;
  }

  QueueSizes sizes_;
  int link_ids_;
  std::uint32_t first_count_;
  std::vector<Position> positions_;
  std::vector<Group> groups_;
  std::size_t queues_ = 0;
  std::size_t staged_bytes_ = 0;
};

}  // namespace ccl::inline v1::detail
