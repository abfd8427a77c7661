#pragma once

#include <algorithm>

#include "../tuning/executor_costs.hpp"
#include "../util/function.hpp"
#include "norm_work.hpp"

namespace ccl::inline v1::detail {

/// The layout of the arenas of one node. An arena is a rank's one block of device memory: its
/// tables, and an inbox for each queue from a rank of the node. All have the same size and tables.
class ArenaLayout {
 public:
  /// `writers` are the ranks that may write into each other's arenas, in ascending order.
  [[gnu::cold]] ArenaLayout(const Plan& plan, const QueueSizes& sizes, std::vector<int> writers,
                            int fused_blocks = 0)
      : norm_blocks{fused_blocks}, sizes_{sizes}, writers_{std::move(writers)} {
    table_.size = plan.size();
    table_.collective_channels = static_cast<std::uint8_t>(channels());
    table_.all_to_all_channels = static_cast<std::uint8_t>(sizes.all_to_all_channels);
    const Offsets slots = place_inboxes(plan);
    std::size_t end = 0;
    const auto add = [&end](int count, std::size_t each) {
      const std::size_t needed = static_cast<std::size_t>(count) * each;
      return std::exchange(end, end + round_up<std::size_t>(needed, 256));
    };
    const int size = plan.size();
    const int uncached = size > max_cached_ranks ? size : 0;
    extras = add(1, sizeof(DeviceCommExtras));
    channel_states = add(all_channels(), sizeof(ChannelState));
    queues = add(table_.queue_index(all_channels(), 0, {}), sizeof(Queue));
    rings_ = add(plan.rings() * uncached, sizeof(int));
    probes = add(size, sizeof(Extent));
    windows = add(max_windows * (size - uncached), sizeof(std::uintptr_t));
    exits_ = add(count_queue_sets(size), sizeof(KernelExit));
    replayed_ = add(count_queue_sets(size), sizeof(std::uint32_t));
    endpoints_ = add(sizes.all_to_all_channels * uncached, endpoint_bytes_per_rank);
    // With counts on the device, each block makes a table of its own.
    parts = add(2 * max(size, sizes.all_to_all_channels * uncached), sizeof(Extent));
    counter = add(1, sizeof(*BarrierArrival::counter));
    const bool has_windows = size <= max_window_ranks && count_of(writers_) == size;
    window_counters = add(has_windows ? max_window_blocks * size : 0, sizeof(SignalCounters));
    norm_counters = add(norm_blocks * size, sizeof(SignalCounters));
    norm_inboxes = add(2 * norm_blocks, norm_inbox_bytes);
    ll_slots = add(1, slots.ll);
    simple_slots = add(1, slots.simple);
    shared_slots_ = add(sizes.all_to_all_channels, sizes.shared_bytes());
    bytes = end;
  }

  /// The number of channels for collectives. The channels for transfers follow them.
  [[nodiscard]] int channels() const { return sizes_.channels; }
  [[nodiscard]] const QueueSizes& sizes() const { return sizes_; }

  [[nodiscard]] DeviceComm device_comm(std::byte* own, int rank) const {
    DeviceComm comm = table_;
    comm.queues = reinterpret_cast<Queue*>(own + queues);
    comm.channels = reinterpret_cast<ChannelState*>(own + channel_states);
    comm.extras = reinterpret_cast<DeviceCommExtras*>(own + extras);
    comm.exits = reinterpret_cast<KernelExit*>(own + exits_);
    comm.rank = rank;
    return comm;
  }

  /// A rank whose arena is mapped here.
  struct End {
    std::byte* arena;
    int rank;
  };

  /// Returns where the rank keeps a queue, or null if the channel has none to that peer.
  [[nodiscard]] Queue* stored_queue(End own, int channel, int peer) const {
    const int index = table_.queue_index(channel, peer, inboxes(own.rank, channel).position);
    return index < 0 ? nullptr : reinterpret_cast<Queue*>(own.arena + queues) + index;
  }

  /// Returns the initial contents of a rank's arena, up to `probes`. `queue_to` takes a channel and
  /// a peer, and may return an empty queue if that is made later. `readable` says that all peers
  /// may read this arena.
  [[nodiscard, gnu::cold]] Bytes image(End own, const Plan& plan, DeviceCommExtras initial,
                                       const Function<Queue(int, int)>& queue_to,
                                       bool readable = false) const {
    Bytes out(probes);
    const auto put = [&]<class T>(const T* address, const T& value) {
      const auto offset = reinterpret_cast<const std::byte*>(address) - own.arena;
      std::memcpy(out.data() + offset, &value, sizeof(T));
    };
    const DeviceComm comm = device_comm(own.arena, own.rank);
    initial.windows = reinterpret_cast<const std::uintptr_t*>(own.arena + windows);
    initial.queues = comm.queues;
    initial.replayed = reinterpret_cast<std::uint32_t*>(own.arena + replayed_);
    initial.size = comm.size;
    initial.channels = all_channels();
    put(comm.extras, initial);
    for (int channel = 0; channel < all_channels(); ++channel) {
      const Position& position = inboxes(own.rank, channel).position;
      ChannelState state{.calls = channel < channels() ? plan.first_count : 0,
                         .position = position};
      store_ring(state, channel, plan, own.arena, out);
      if (readable && sizes_.has_shared_slots && channel < sizes_.all_to_all_channels) {
        state.shared_slots =
            own.arena + shared_slots_ + static_cast<std::size_t>(channel) * sizes_.shared_bytes();
        state.shared_slot_bytes = static_cast<std::uint32_t>(sizes_.direct);
      }
      put(comm.channels + channel, state);
      for (int peer = 0; peer < comm.size; ++peer) {
        Queue* const stored = stored_queue(own, channel, peer);
        if (stored == nullptr) continue;
        const bool exists = sizes_.kind_of(position, channel, peer) != QueueKind::none;
        Queue queue = exists ? queue_to(channel, peer) : Queue{};
        // The counters start past the values at which slots are cleared, since fresh slots are
        // clear.
        queue.sent = queue.received = queue.acknowledged = plan.first_count + queue_slots;
        // A failed kernel closes all of its channel's queues, so an unused queue points to itself.
        if (queue.remote == nullptr) queue.remote = stored;
        put(stored, queue);
      }
    }
    return out;
  }

  [[nodiscard]] Queue queue(End own, End other, int channel) const {
    const Position& position = inboxes(own.rank, channel).position;
    const SlotSizes slots = sizes_.slots(sizes_.kind_of(position, channel, other.rank));
    const Offsets in = inbox(inboxes(own.rank, channel), channel, writer_index(other.rank));
    const Offsets out = inbox(inboxes(other.rank, channel), channel, writer_index(own.rank));
    return {.inbox = own.arena + ll_slots + in.ll,
            .outbox = other.arena + ll_slots + out.ll,
            .simple_inbox = own.arena + simple_slots + in.simple,
            .simple_outbox = other.arena + simple_slots + out.simple,
            .remote = stored_queue(other, channel, own.rank),
            .simple_slot_bytes = static_cast<std::uint32_t>(slots.simple),
            .ll_slot_bytes = static_cast<std::uint32_t>(slots.ll_slot())};
  }

  /// The most blocks of a fused all_reduce_rms_norm, or 0 if there is no room for one.
  int norm_blocks = 0;

  // These are offsets in the arena. All before `simple_slots` must start as zero or as in the
  // image.
  std::size_t extras = 0;
  std::size_t channel_states = 0;
  std::size_t queues = 0;
  std::size_t probes = 0;
  std::size_t windows = 0;
  std::size_t parts = 0;
  std::size_t counter = 0;
  std::size_t window_counters = 0;
  std::size_t norm_counters = 0;
  std::size_t norm_inboxes = 0;
  std::size_t ll_slots = 0;
  std::size_t simple_slots = 0;
  std::size_t bytes = 0;

 private:
  /// A place among the LL slots, and one among the Simple slots.
  struct Offsets {
    std::size_t ll = 0;
    std::size_t simple = 0;

    void add(int count, SlotSizes slots) {
      ll += static_cast<std::size_t>(count) * slots.ll_bytes();
      simple += static_cast<std::size_t>(count) * slots.simple_bytes();
    }
  };

  /// One rank's inboxes of one channel, which lie in the order of their writers.
  struct Inboxes {
    Position position;
    Offsets start;
  };

  [[nodiscard]] int all_channels() const { return channels() + sizes_.transfer_channels; }

  /// Returns -1 for a rank that is not among the writers.
  [[nodiscard]] int writer_index(int rank) const {
    const auto found = std::lower_bound(writers_.begin(), writers_.end(), rank);
    return found != writers_.end() && *found == rank ? static_cast<int>(found - writers_.begin())
                                                     : -1;
  }

  [[nodiscard]] const Inboxes& inboxes(int owner, int channel) const {
    return item(inboxes_, writer_index(owner) * all_channels() + channel);
  }

  /// Returns where the inbox for the writer with that index starts.
  [[nodiscard]] Offsets inbox(const Inboxes& all, int channel, int writer) const {
    Offsets offsets = all.start;
    if (channel >= channels())
      return offsets.add(writer, sizes_.slots(QueueKind::transfer)), offsets;
    const Position& position = all.position;
    // Only transfers go from a rank to itself.
    int others = writer - (writer_index(position.rank) < writer ? 1 : 0);
    for (int slot = 0; slot < max_neighbours; ++slot) {
      const int peer = neighbour_in(position, slot);
      const int index = writer_index(peer);
      if (index < 0 || index >= writer || peer == position.rank ||
          neighbour_slot(position, peer) != slot)
        continue;
      offsets.add(1, sizes_.slots(sizes_.kind_of(position, channel, peer)));
      --others;
    }
    if (channel < sizes_.all_to_all_channels) offsets.add(others, sizes_.slots(QueueKind::direct));
    return offsets;
  }

  /// Returns the most room that any rank's inboxes take.
  Offsets place_inboxes(const Plan& plan) {
    Offsets most;
    for (const int owner : writers_) {
      Offsets end;
      for (int channel = 0; channel < all_channels(); ++channel) {
        // Transfers follow no ring or tree.
        inboxes_.push_back(
            {channel < channels() ? plan.position(owner, channel) : Position{owner, plan.size()},
             end});
        // Graphs may keep the layout for longer than the plan lives.
        inboxes_.back().position.ring = nullptr;
        end = inbox(inboxes_.back(), channel, count_of(writers_));
      }
      most = {max(most.ll, end.ll), max(most.simple, end.simple)};
    }
    return most;
  }

  /// A ring that does not fit the channel's state lies in `image`, beside room for its endpoints.
  void store_ring(ChannelState& state, int channel, const Plan& plan, std::byte* arena,
                  Bytes& image) const {
    const std::vector<int>& ring = item(plan.orders, channel % plan.rings());
    std::copy_n(ring.begin(), min(ring.size(), std::size(state.ring)), state.ring);
    if (plan.size() <= max_cached_ranks) return;
    const std::size_t ring_bytes = ring.size() * sizeof(int);
    const std::size_t offset =
        rings_ + static_cast<std::size_t>(channel % plan.rings()) * ring_bytes;
    std::memcpy(image.data() + offset, ring.data(), ring_bytes);
    state.position.ring = reinterpret_cast<const int*>(arena + offset);
    if (channel >= sizes_.all_to_all_channels) return;
    state.endpoints = arena + endpoints_ +
                      static_cast<std::size_t>(channel) * ring.size() * endpoint_bytes_per_rank;
  }

  QueueSizes sizes_;
  std::vector<int> writers_;
  /// By writer and then by channel.
  std::vector<Inboxes> inboxes_;
  /// Has only the members that index the table of queues.
  DeviceComm table_{};
  std::size_t rings_ = 0;
  std::size_t exits_ = 0;
  std::size_t replayed_ = 0;
  std::size_t endpoints_ = 0;
  std::size_t shared_slots_ = 0;
};

}  // namespace ccl::inline v1::detail
