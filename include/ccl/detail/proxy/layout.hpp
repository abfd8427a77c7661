#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "../device/layout.hpp"
#include "../topo/executor_costs.hpp"

namespace ccl::inline v1::detail {

/// The same memory as the proxy and as the kernels address it.
struct TwoViews {
  std::byte* proxy = nullptr;
  std::byte* kernel = nullptr;
};

/// Where a proxy's queues lie. Everything must start as zero.
struct ProxyMemory {
  /// What kernels write, in pinned host memory.
  std::byte* outgoing = nullptr;
  /// What kernels poll: in pinned host memory, or on the device if the CPU can map that.
  TwoViews incoming{};
  /// Large payloads, in pinned host memory, and on the device for peers whose NICs reach it.
  std::byte* staged = nullptr;
  std::byte* direct = nullptr;
};

/// Which queues a rank has to the peers that its GPU cannot reach, and which link each shares.
class ProxyLayout {
 public:
  /// The queues to one peer that share a link. The peer has the same lanes in it.
  struct Group {
    int peer;
    int channel;
    std::vector<int> lanes;
    bool direct = false;
    /// The number of its first queue among all, and among those whose payloads lie where its do.
    std::size_t first = 0;
    std::size_t first_payload = 0;
  };

  /// Lane i uses the link of channel `i % channels`.
  [[gnu::cold]] ProxyLayout(const Plan& plan, int rank, QueueSizes sizes,
                            const std::vector<int>& peers, int channels)
      : sizes_{sizes}, channels_{channels}, first_count_{plan.first_count + queue_slots} {
    for (int lane = 0; lane < sizes.lanes + sizes.transfer_lanes; ++lane)
      places_.push_back(plan.place(rank, lane));
    for (const int peer : peers) {
      for (int channel = 0; channel < channels; ++channel) {
        Group group{peer, channel, {}};
        for (int lane = channel; lane < count_of(places_); lane += channels) {
          if (has_queue(lane, peer)) group.lanes.push_back(lane);
        }
        if (!group.lanes.empty()) groups_.push_back(group);
      }
    }
    keep_on_device({});
  }

  /// Moves the payloads of those peers into `ProxyMemory::direct`.
  void keep_on_device(const std::vector<int>& peers) {
    queues_ = direct_queues_ = 0;
    for (Group& group : groups_) {
      group.direct = index_of(peers, group.peer) >= 0;
      group.first = queues_;
      group.first_payload = group.direct ? direct_queues_ : queues_ - direct_queues_;
      queues_ += group.lanes.size();
      direct_queues_ += group.direct ? group.lanes.size() : 0;
    }
  }

  [[nodiscard]] const std::vector<Group>& groups() const { return groups_; }
  [[nodiscard]] const QueueSizes& sizes() const { return sizes_; }
  [[nodiscard]] const Place& place(int lane) const { return item(places_, lane); }
  [[nodiscard]] std::uint32_t first_count() const { return first_count_; }
  [[nodiscard]] std::size_t eager_slot() const { return header_bytes + 2 * sizes_.eager_payload; }

  /// Of `outgoing`, and of `incoming`.
  [[nodiscard]] std::size_t flag_bytes() const { return queues_ * flags_stride(); }
  [[nodiscard]] std::size_t staged_bytes() const {
    return (queues_ - direct_queues_) * 2 * payloads_stride();
  }
  [[nodiscard]] std::size_t direct_bytes() const { return direct_queues_ * 2 * payloads_stride(); }

  /// -1 for a peer that the GPU reaches.
  [[nodiscard]] int group_of(int lane, int peer) const {
    for (int index = 0; index < count_of(groups_); ++index) {
      if (item(groups_, index).peer == peer && item(groups_, index).channel == lane % channels_)
        return index;
    }
    return -1;
  }

  /// Of all the group's queues, one after the other.
  [[nodiscard]] std::span<std::byte> bulk_inboxes(const ProxyMemory& memory,
                                                  const Group& group) const {
    return {(group.direct ? memory.direct : memory.staged) +
                2 * group.first_payload * payloads_stride(),
            group.lanes.size() * payloads_stride()};
  }

  /// As a kernel sees it, or the proxy. Empty if there is no such queue.
  [[nodiscard]] Queue queue(const ProxyMemory& memory, int lane, int peer, bool for_kernel) const {
    const int number = group_of(lane, peer);
    if (number < 0 || !has_queue(lane, peer)) return {};
    const Group& group = item(groups_, number);
    const auto index = static_cast<std::size_t>(index_of(group.lanes, lane));
    const std::size_t offset = (group.first + index) * flags_stride();
    std::byte* const out = memory.outgoing + offset;
    std::byte* const in = (for_kernel ? memory.incoming.kernel : memory.incoming.proxy) + offset;
    const std::span<std::byte> inboxes = bulk_inboxes(memory, group);
    return {.sent = first_count_,
            .received = first_count_,
            .acknowledged = first_count_,
            .inbox = in + counter_bytes,
            .outbox = out + counter_bytes,
            .bulk_inbox = inboxes.data() + index * payloads_stride(),
            .bulk_outbox = inboxes.data() + inboxes.size() + index * payloads_stride(),
            .remote = reinterpret_cast<Queue*>(out),
            .forwarded = reinterpret_cast<const std::uint32_t*>(in)};
  }

 private:
  /// Before a queue's slots, on cache lines of its own.
  static constexpr std::size_t counter_bytes = 128;

  [[nodiscard]] std::size_t flags_stride() const {
    return counter_bytes + queue_slots * eager_slot();
  }
  [[nodiscard]] std::size_t payloads_stride() const { return queue_slots * sizes_.bulk_payload; }

  [[nodiscard]] bool has_queue(int lane, int peer) const {
    const Place& own = place(lane);
    return lane < sizes_.dense_lanes || lane >= sizes_.lanes || peer == own.previous ||
           peer == own.next || peer == own.parent || own.children.index_of(peer) >= 0;
  }

  QueueSizes sizes_;
  int channels_;
  std::uint32_t first_count_;
  std::vector<Place> places_;
  std::vector<Group> groups_;
  std::size_t queues_ = 0;
  std::size_t direct_queues_ = 0;
};

}  // namespace ccl::inline v1::detail
