#pragma once

#include <algorithm>

#include "../tuning/executor_costs.hpp"
#include "../util/function.hpp"
#include "layout.hpp"

namespace ccl::inline v1::detail {

/// The layout of a rank's arena, its one block of device memory. It is the same on every rank.
class ArenaLayout {
 public:
  ArenaLayout(int size, const QueueSizes& sizes, int rings = 1)
      : size_{size}, sizes_{sizes}, ll_slot_{header_bytes + 2 * sizes.ll_payload} {
    const std::size_t slots = inboxes() * queue_slots;
    std::size_t end = 0;
    const auto add = [&end](std::size_t needed) {
      return std::exchange(end, end + round_up<std::size_t>(needed, 256));
    };
    extras = add(sizeof(DeviceCommExtras));
    channel_states = add(all_channels() * sizeof(ChannelState));
    queues = add(all_channels() * ranks() * sizeof(Queue));
    windows = add(max_windows * ranks() * sizeof(std::uintptr_t));
    const auto sets = static_cast<std::size_t>(count_queue_sets(size));
    exits_ = add(sets * sizeof(KernelExit));
    replayed_ = add(sets * sizeof(std::uint32_t));
    const bool cached = size <= max_cached_ranks;
    rings_ = add(cached ? 0 : static_cast<std::size_t>(rings) * ranks() * sizeof(int));
    endpoints_ = add(cached ? 0 : all_channels() * ranks() * endpoint_bytes_per_rank);
    parts = add(2 * ranks() * sizeof(Extent));
    probes = add(ranks() * sizeof(Extent));
    counter = add(sizeof(*BarrierArrival::counter));
    ll_slots = add(slots * ll_slot_);
    simple_slots = add(slots * sizes.simple_payload);
    bytes = end;
  }

  /// The number of channels for collectives. The channels for transfers follow them.
  [[nodiscard]] int channels() const { return sizes_.channels; }
  [[nodiscard]] const QueueSizes& sizes() const { return sizes_; }

  [[nodiscard]] DeviceComm device_comm(std::byte* own, int rank) const {
    return {reinterpret_cast<Queue*>(own + queues),
            reinterpret_cast<ChannelState*>(own + channel_states),
            reinterpret_cast<DeviceCommExtras*>(own + extras),
            rank,
            size_,
            static_cast<std::uint32_t>(ll_slot_),
            static_cast<std::uint32_t>(sizes_.simple_payload),
            false,
            reinterpret_cast<KernelExit*>(own + exits_)};
  }

  /// Returns the initial contents of a rank's arena, up to `probes`. `queue_to` takes a channel and
  /// a peer.
  [[nodiscard]] Bytes image(std::byte* own, int rank, const Plan& plan, DeviceCommExtras initial,
                            const Function<Queue(int, int)>& queue_to) const {
    Bytes out(probes);
    const auto put = [&out]<class T>(std::size_t table, std::size_t index, const T& value) {
      std::memcpy(out.data() + table + index * sizeof(T), &value, sizeof(T));
    };

    initial.windows = reinterpret_cast<const std::uintptr_t*>(own + windows);
    initial.queues = reinterpret_cast<const Queue*>(own + queues);
    initial.replayed = reinterpret_cast<std::uint32_t*>(own + replayed_);
    initial.size = size_;
    initial.channels = static_cast<int>(all_channels());
    initial.ll_slot_bytes = static_cast<std::uint32_t>(ll_slot_);
    put(extras, 0, initial);
    for (int channel = 0; channel < channels() + sizes_.transfer_channels; ++channel) {
      ChannelState state{.calls = channel < channels() ? plan.first_count : 0,
                         .position = plan.place(rank, channel)};
      std::copy_n(std::exchange(state.position.ring, nullptr),
                  min(size_, static_cast<int>(std::size(state.ring))), state.ring);
      if (size_ > max_cached_ranks) {
        const std::size_t ring =
            rings_ + static_cast<std::size_t>(channel % plan.rings()) * ranks() * sizeof(int);
        std::memcpy(out.data() + ring, item(plan.orders, channel % plan.rings()).data(),
                    ranks() * sizeof(int));
        state.position.ring = reinterpret_cast<const int*>(own + ring);
        state.endpoints = own + endpoints_ + queue_index(channel, 0) * endpoint_bytes_per_rank;
      }
      put(channel_states, static_cast<std::size_t>(channel), state);
      for (int peer = 0; peer < size_; ++peer) {
        if (peer == rank && channel < channels()) continue;
        Queue queue = queue_to(channel, peer);
        // A failed kernel closes all of its channel's queues, so an unused queue points to itself.
        if (queue.remote == nullptr)
          queue.remote = reinterpret_cast<Queue*>(own + queues) + queue_index(channel, peer);
        put(queues, queue_index(channel, peer), queue);
      }
    }
    return out;
  }

  /// A rank whose arena is mapped here.
  struct End {
    std::byte* arena;
    int rank;
    /// The rank's index among those that may write into each other's arenas.
    int inbox;
  };

  [[nodiscard]] Queue queue(End own, End other, int channel, const Plan& plan) const {
    // The counters start past the values at which slots are cleared, since fresh slots are clear.
    const std::uint32_t count = plan.first_count + queue_slots;
    const std::size_t in = first_slot(channel, own.inbox, other.inbox);
    const std::size_t out = first_slot(channel, other.inbox, own.inbox);
    return {
        .sent = count,
        .received = count,
        .acknowledged = count,
        .inbox = own.arena + ll_slots + in * ll_slot_,
        .outbox = other.arena + ll_slots + out * ll_slot_,
        .simple_inbox = own.arena + simple_slots + in * sizes_.simple_payload,
        .simple_outbox = other.arena + simple_slots + out * sizes_.simple_payload,
        .remote = reinterpret_cast<Queue*>(other.arena + queues) + queue_index(channel, own.rank),
        .simple_slot_bytes = static_cast<std::uint32_t>(sizes_.simple_payload),
        .ll_slot_bytes = static_cast<std::uint32_t>(ll_slot_)};
  }

  // These are offsets in the arena. All before `simple_slots` must start as zero or as in the
  // image.
  std::size_t extras = 0;
  std::size_t channel_states = 0;
  std::size_t queues = 0;
  std::size_t windows = 0;
  std::size_t parts = 0;
  std::size_t probes = 0;
  std::size_t counter = 0;
  std::size_t ll_slots = 0;
  std::size_t simple_slots = 0;
  std::size_t bytes = 0;

 private:
  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(size_); }
  [[nodiscard]] std::size_t all_channels() const {
    return static_cast<std::size_t>(channels()) +
           static_cast<std::size_t>(sizes_.transfer_channels);
  }
  [[nodiscard]] std::size_t inboxes() const {
    return all_channels() * static_cast<std::size_t>(sizes_.mapped_ranks) -
           static_cast<std::size_t>(channels());
  }

  [[nodiscard]] std::size_t queue_index(int channel, int peer) const {
    return static_cast<std::size_t>(channel) * ranks() + static_cast<std::size_t>(peer);
  }

  /// Only transfers go from a rank to itself.
  [[nodiscard]] std::size_t first_slot(int channel, int owner, int sender) const {
    const int own_before = channel >= channels() ? channels() : channel + (sender > owner ? 1 : 0);
    const int inbox = channel * sizes_.mapped_ranks + sender - own_before;
    return static_cast<std::size_t>(inbox) * queue_slots;
  }

  int size_;
  QueueSizes sizes_;
  std::size_t ll_slot_;
  std::size_t exits_ = 0;
  std::size_t replayed_ = 0;
  std::size_t rings_ = 0;
  std::size_t endpoints_ = 0;
};

}  // namespace ccl::inline v1::detail
