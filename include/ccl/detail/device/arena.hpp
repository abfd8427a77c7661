#pragma once

#include <cstring>
#include <vector>

#include "../base/function.hpp"
#include "../topo/executor_costs.hpp"
#include "layout.hpp"

namespace ccl::inline v1::detail {

/// Where everything lies in a rank's block of device memory. It is the same on every rank.
class ArenaLayout {
 public:
  ArenaLayout(int size, const QueueSizes& sizes, int rings)
      : size_{size}, sizes_{sizes}, eager_slot_{header_bytes + 2 * sizes.eager_payload} {
    const std::size_t slots = inboxes() * queue_slots;
    std::size_t end = 0;
    const auto add = [&end](std::size_t needed) {
      return std::exchange(end, end + round_up<std::size_t>(needed, 256));
    };
    extras = add(sizeof(StationExtras));
    lane_states = add(all_lanes() * sizeof(LaneState));
    queues = add(all_lanes() * ranks() * sizeof(Queue));
    ring_orders = add(static_cast<std::size_t>(rings) * ranks() * sizeof(int));
    windows = add(most_windows * ranks() * sizeof(std::uintptr_t));
    parts = add(sizeof(PartTable::parts));
    probes = add(ranks() * sizeof(Extent));
    tally = add(sizeof(*Ticket::tally));
    eager_slots = add(slots * eager_slot_);
    bulk_slots = add(slots * sizes.bulk_payload);
    bytes = end;
  }

  /// For collectives. The lanes of transfers follow them.
  [[nodiscard]] int lanes() const { return sizes_.lanes; }
  [[nodiscard]] const QueueSizes& sizes() const { return sizes_; }

  [[nodiscard]] Station station(std::byte* own, int rank) const {
    return {reinterpret_cast<Queue*>(own + queues),
            reinterpret_cast<LaneState*>(own + lane_states),
            reinterpret_cast<StationExtras*>(own + extras),
            rank,
            size_,
            static_cast<std::uint32_t>(eager_slot_),
            static_cast<std::uint32_t>(sizes_.bulk_payload)};
  }

  /// The first contents of a rank's arena, up to `probes`. `queue_to` takes a lane and a peer.
  [[nodiscard]] Bytes image(std::byte* own, int rank, const Plan& plan, StationExtras rare,
                            const Function<Queue(int, int)>& queue_to) const {
    Bytes out(probes);
    const auto put = [&out]<class T>(std::size_t table, std::size_t index, const T& value) {
      std::memcpy(out.data() + table + index * sizeof(T), &value, sizeof(T));
    };

    rare.windows = reinterpret_cast<const std::uintptr_t*>(own + windows);
    rare.queues = reinterpret_cast<const Queue*>(own + queues);
    rare.size = size_;
    rare.lanes = static_cast<int>(all_lanes());
    rare.eager_slot_bytes = static_cast<std::uint32_t>(eager_slot_);
    put(extras, 0, rare);
    std::size_t next = 0;
    for (const std::vector<int>& order : plan.channels) {
      for (const int member : order) put(ring_orders, next++, member);
    }
    for (int lane = 0; lane < lanes() + sizes_.transfer_lanes; ++lane) {
      LaneState state{.calls = lane < lanes() ? plan.first_count : 0,
                      .place = plan.place(rank, lane)};
      state.ring = ShortRing::of(state.place);
      state.place.ring =
          reinterpret_cast<const int*>(own + ring_orders) + lane % plan.rings() * size_;
      put(lane_states, static_cast<std::size_t>(lane), state);
      for (int peer = 0; peer < size_; ++peer) {
        if (peer == rank && lane < lanes()) continue;
        Queue queue = queue_to(lane, peer);
        // A kernel that fails closes all of its lane's queues, so one without a far end is its own.
        if (queue.remote == nullptr)
          queue.remote = reinterpret_cast<Queue*>(own + queues) + queue_index(lane, peer);
        put(queues, queue_index(lane, peer), queue);
      }
    }
    return out;
  }

  /// A rank whose arena is mapped here.
  struct End {
    std::byte* arena;
    int rank;
    /// Its number among those that may write into each other's arenas.
    int inbox;
  };

  [[nodiscard]] Queue queue(End own, End other, int lane, const Plan& plan) const {
    // Past the messages after which fresh slots would be wiped for nothing.
    const std::uint32_t count = plan.first_count + queue_slots;
    const std::size_t in = first_slot(lane, own.inbox, other.inbox);
    const std::size_t out = first_slot(lane, other.inbox, own.inbox);
    return {.sent = count,
            .received = count,
            .acknowledged = count,
            .inbox = own.arena + eager_slots + in * eager_slot_,
            .outbox = other.arena + eager_slots + out * eager_slot_,
            .bulk_inbox = own.arena + bulk_slots + in * sizes_.bulk_payload,
            .bulk_outbox = other.arena + bulk_slots + out * sizes_.bulk_payload,
            .remote = reinterpret_cast<Queue*>(other.arena + queues) + queue_index(lane, own.rank)};
  }

  // Offsets. What comes before `bulk_slots` must start as zero or as in the image.
  std::size_t extras = 0;
  std::size_t lane_states = 0;
  std::size_t queues = 0;
  std::size_t ring_orders = 0;
  std::size_t windows = 0;
  std::size_t parts = 0;
  std::size_t probes = 0;
  std::size_t tally = 0;
  std::size_t eager_slots = 0;
  std::size_t bulk_slots = 0;
  std::size_t bytes = 0;

 private:
  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(size_); }
  [[nodiscard]] std::size_t all_lanes() const {
    return static_cast<std::size_t>(lanes()) + static_cast<std::size_t>(sizes_.transfer_lanes);
  }
  [[nodiscard]] std::size_t inboxes() const {
    return all_lanes() * static_cast<std::size_t>(sizes_.mapped_ranks) -
           static_cast<std::size_t>(lanes());
  }

  [[nodiscard]] std::size_t queue_index(int lane, int peer) const {
    return static_cast<std::size_t>(lane) * ranks() + static_cast<std::size_t>(peer);
  }

  /// Only transfers go from a rank to itself.
  [[nodiscard]] std::size_t first_slot(int lane, int owner, int sender) const {
    const int own_before = lane >= lanes() ? lanes() : lane + (sender > owner ? 1 : 0);
    const int inbox = lane * sizes_.mapped_ranks + sender - own_before;
    return static_cast<std::size_t>(inbox) * queue_slots;
  }

  int size_;
  QueueSizes sizes_;
  std::size_t eager_slot_;
};

}  // namespace ccl::inline v1::detail
