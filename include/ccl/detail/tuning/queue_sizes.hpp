#pragma once

#include <algorithm>

#include "../device/layout.hpp"
#include "../topo/routing.hpp"
#include "link_kinds.hpp"

namespace ccl::inline v1::detail {

/// How fast one block of a kernel moves data with the Simple protocol.
inline constexpr Bandwidth block_bandwidth = 40'000;

/// The largest payloads of one queue's slots. Without room for LL, a slot still holds a header.
struct SlotSizes {
  std::size_t ll = 0;
  std::size_t simple = 0;

  [[nodiscard]] constexpr std::size_t ll_slot() const { return header_bytes + 2 * ll; }
  /// The memory of all LL slots, of all Simple slots and of both, in one direction.
  [[nodiscard]] constexpr std::size_t ll_bytes() const { return queue_slots * ll_slot(); }
  [[nodiscard]] constexpr std::size_t simple_bytes() const { return queue_slots * simple; }
  [[nodiscard]] constexpr std::size_t bytes() const { return ll_bytes() + simple_bytes(); }
};

/// What the size of a queue's slots was chosen for. Every call that has the queue may use it.
enum class QueueKind : std::uint8_t { ring, tree, direct, transfer, none };

/// The channels and the slots of the transfers to one peer.
struct TransferQueues {
  int channels;
  SlotSizes slots;
};

/// The number and the sizes of the queues between the ranks' kernels.
struct QueueSizes {
  int channels = 1;
  /// The first channels have a queue to every peer. The others have one to each neighbour in their
  /// ring and tree.
  int all_to_all_channels = 1;
  int transfer_channels = 1;
  /// The largest LL payload, and the Simple payload of each kind. `ring` is at least `tree`.
  std::size_t ll = 0;
  std::size_t ring = 0;
  std::size_t tree = 0;
  std::size_t direct = 0;
  std::size_t transfer = 0;
  /// The Simple payloads of transfers through a proxy. See `proxied_transfers`.
  std::size_t near_transfer = 0;
  std::size_t far_transfer = 0;
  /// Each channel has slots of the size `direct` from which all peers read. Reads are slow over
  /// PCIe.
  bool has_shared_slots = false;

  /// The memory of a rank's queues within its node, and that of the processes that share one GPU,
  /// where a round can cost each of them a time slice. A little is left for the arena's tables.
  static constexpr std::size_t local_budget = (28 << 20) - (256 << 10);
  static constexpr std::size_t time_sliced_budget = 256 << 20;
  /// The memory of a rank's proxied queues to its neighbours, and to all peers. Direct calls and
  /// transfers each have the second.
  static constexpr std::size_t neighbour_budget = 40 << 20;
  static constexpr std::size_t all_peers_budget = 128 << 20;

  /// `may_map` is false if peer access is turned off.
  static constexpr int max_channels(const Topology& topology, LinkKinds link_kinds, bool may_map,
                                    std::optional<int> asked) {
    // A few blocks fill a socket, or a proxy that copies.
    const bool is_fast = may_map && (topology.nodes == 1 || link_kinds.fast_network);
    // More channels would leave slots too small to be of use.
    const int fitting = min(63, 512 / max(topology.max_local_ranks - 1, 1));
    // As in NCCL, PCIe gets two blocks for each that could fill it at full speed.
    const auto filling = static_cast<int>(2 * divide_up(topology.ring_bandwidth, block_bandwidth));
    const int on_pcie = min(round_up(max(filling, 4), topology.rings), 32);
    // NICs get twice that, since their queues wait longer.
    const int on_nics = min(round_up(max(2 * filling, 8), topology.rings), 32);
    // Ranks on one GPU, or on its MIG instances, also use PCIe if they have no peer access.
    const int on_one_gpu = topology.nodes == 1 && link_kinds.memory_within_nodes ? 4 : 8;
    const int on_others = is_fast ? (topology.nodes > 1 ? on_nics : 32) : on_one_gpu;
    return max(min(asked.value_or(topology.over_pcie ? on_pcie : on_others), fitting), 1);
  }

  /// Returns how many channels each transfer can have if all transfers run at once, a block each.
  static constexpr int guaranteed_transfer_channels(int channels, int size) {
    return min(max(channels / (2 * size), 1), 8);
  }

  /// The slots grow until they fill the budgets. `chunk` sets their size instead, as far as the
  /// queues to all proxied peers can have it. `joins_node` is false if the GPUs of a node may use
  /// neither peer access nor host memory.
  [[gnu::cold]] static constexpr QueueSizes of(const Topology& topology, bool joins_node,
                                               int channels, std::optional<int> chunk = {},
                                               bool time_sliced = false) {
    const int local = topology.max_local_ranks;
    const bool has_proxy = topology.nodes > 1 || (!joins_node && local > 1);
    QueueSizes sizes{channels, channels, std::clamp(min(56 / local, channels / 2), 1, 10),
                     smallest_ll};
    sizes.has_shared_slots = !has_proxy && topology.all_direct && !topology.over_pcie && local > 2;
    if (has_proxy) {
      // Two blocks can fill a NIC, and four do so with ease. Many peers need large slots more.
      const auto fits = [&](int wanted, std::size_t slot) {
        return sizes.to_all_peers(topology, wanted, slot) <= all_peers_budget;
      };
      const int affordable = fits(4, 32 << 10) ? 4 : (fits(2, 8 << 10) ? 2 : 1);
      sizes.all_to_all_channels = min(max(32 / topology.size, affordable), channels);
      sizes.transfer_channels = min(4, channels);
    }
    if (chunk) {
      const auto asked = static_cast<std::size_t>(*chunk);
      sizes.ll = largest_ll;
      sizes.ring = sizes.tree = sizes.direct = sizes.transfer =
          has_proxy ? min(asked, largest_slot) : asked;
      if (has_proxy) sizes.direct = sizes.fitting(topology, sizes.all_to_all_channels, asked);
    } else {
      sizes.grow(topology, has_proxy, time_sliced);
    }
    const std::size_t most = chunk ? static_cast<std::size_t>(*chunk) : largest_slot;
    sizes.far_transfer = sizes.fitting(topology, sizes.far_channels(topology.size), most);
    sizes.near_transfer = max(sizes.far_transfer, min<std::size_t>(most, 128 << 10));
    return sizes;
  }

  /// LL payloads grow with the Simple ones. Any element fits one that is not 0.
  [[nodiscard]] constexpr SlotSizes slots(std::size_t simple) const {
    return {simple / 4 < smallest_ll ? 0 : min(simple / 4, ll), simple};
  }

  [[nodiscard]] constexpr SlotSizes slots(QueueKind kind) const {
    const std::array simple{ring, tree, direct, transfer, std::size_t{0}};
    SlotSizes sizes = slots(simple[static_cast<std::size_t>(kind)]);
    // Only short transfers use LL, and they can spread over several channels.
    if (kind == QueueKind::transfer) sizes.ll = min(sizes.ll, max(sizes.simple / 16, smallest_ll));
    return sizes;
  }

  [[nodiscard]] constexpr std::size_t shared_bytes() const {
    return has_shared_slots ? slots(direct).simple_bytes() : 0;
  }

  /// A queue that serves several kinds of call has the kind with the largest slots. `own` is the
  /// rank's position in the channel. The peer finds the same kind.
  [[nodiscard]] constexpr QueueKind kind_of(const Position& own, int channel, int peer) const {
    if (channel >= channels) return QueueKind::transfer;
    if (peer == own.rank) return QueueKind::none;
    const bool reaches_all = channel < all_to_all_channels;
    const int slot = neighbour_slot(own, peer);
    if (slot < 0) return reaches_all ? QueueKind::direct : QueueKind::none;
    const bool in_ring = slot < ring_neighbours;
    if (reaches_all && direct > (in_ring ? ring : tree)) return QueueKind::direct;
    return in_ring ? QueueKind::ring : QueueKind::tree;
  }

  /// Only small slots to every peer fit the budget of a large communicator. So the few peers that
  /// are a power of two away, as in pipelines and shifts, get queues that can fill a NIC.
  [[nodiscard]] constexpr TransferQueues proxied_transfers(int rank, int peer, int size) const {
    const auto distance = static_cast<unsigned>(max(rank, peer) - min(rank, peer));
    if (std::has_single_bit(distance) ||
        std::has_single_bit(static_cast<unsigned>(size) - distance))
      return {transfer_channels, slots(near_transfer)};
    return {far_channels(size), slots(far_transfer)};
  }

 private:
  static constexpr std::size_t smallest_slot = 4 << 10;
  /// Links take no larger payload.
  static constexpr std::size_t largest_slot = 256 << 10;
  static constexpr std::size_t smallest_ll = 2 << 10;
  static constexpr std::size_t largest_ll = 16 << 10;

  static constexpr std::size_t times(int count, std::size_t bytes) {
    return static_cast<std::size_t>(max(count, 0)) * bytes;
  }

  [[nodiscard]] constexpr int far_channels(int size) const {
    return min(transfer_channels, max(512 / size, 1));
  }

  /// A proxied queue has slots for both directions.
  [[nodiscard]] constexpr std::size_t to_all_peers(const Topology& topology, int each,
                                                   std::size_t simple) const {
    return times(2 * each * (topology.size - 1), slots(simple).bytes());
  }

  /// Returns the largest slot, up to `most`, with which `each` queues to all peers fit the budget.
  [[nodiscard]] constexpr std::size_t fitting(const Topology& topology, int each,
                                              std::size_t most) const {
    std::size_t simple = min(most, largest_slot);
    while (simple > smallest_slot && to_all_peers(topology, each, simple) > all_peers_budget)
      simple /= 2;
    return simple;
  }

  /// Returns the memory of a rank's inboxes for the ranks of its node. In a channel's two trees, it
  /// averages at most two neighbours there that are not beside it in the ring.
  [[nodiscard]] constexpr std::size_t local_bytes(const Topology& topology) const {
    const int peers = topology.max_local_ranks - 1;
    const int in_ring = min(peers, ring_neighbours);
    const int in_tree = topology.all_direct ? min(peers - in_ring, 2) : 0;
    const auto neighbours = [&](std::size_t least) {
      return times(in_ring, slots(max(ring, least)).bytes()) +
             times(in_tree, slots(max(tree, least)).bytes());
    };
    const std::size_t others = times(peers - in_ring - in_tree, slots(direct).bytes());
    return times(all_to_all_channels, neighbours(direct) + others + shared_bytes()) +
           times(channels - all_to_all_channels, neighbours(0)) +
           times(transfer_channels * (peers + 1), slots(QueueKind::transfer).bytes());
  }

  [[nodiscard]] constexpr bool fits_proxy(const Topology& topology) const {
    const int in_ring = min(topology.size - 1, ring_neighbours);
    const int in_tree = min(topology.size - 1 - in_ring, 3);
    const std::size_t each =
        times(in_ring, slots(ring).bytes()) + times(in_tree, slots(tree).bytes());
    // The rings leave a node through different ranks, which so share its channels.
    const int senders = min(topology.nodes > 1 ? topology.rings : 1, topology.max_local_ranks);
    return times(2 * divide_up(channels, senders), each) <= neighbour_budget &&
           (direct == smallest_slot ||
            to_all_peers(topology, all_to_all_channels, direct) <= all_peers_budget);
  }

  /// Doubles the size that has the least memory for its weight, until none fits any more.
  constexpr void grow(const Topology& topology, bool has_proxy, bool time_sliced) {
    struct Share {
      std::size_t* size;
      std::size_t most;
      int queues;
      int weight;
    };
    const int local = topology.max_local_ranks;
    const int peers = max(local - 1, 1);
    // Large calls are direct where every pair has a link of its own, and otherwise take the ring.
    const bool mostly_direct = !has_proxy && topology.all_direct;
    const std::size_t most = time_sliced ? 1 << 20 : largest_slot;
    ring = tree = direct = transfer = smallest_slot;
    std::array shares{Share{&direct, most, all_to_all_channels * peers, mostly_direct ? 8 : 3},
                      Share{&ring, most, channels * min(topology.size - 1, ring_neighbours),
                            mostly_direct ? 1 : 12},
                      Share{&tree, mostly_direct ? 0 : most, 2 * channels, 3},
                      Share{&transfer, most, transfer_channels * local, mostly_direct ? 4 : 3},
                      Share{&ll, largest_ll, 2 * channels * peers, mostly_direct ? 4 : 2}};
    // Room for LL comes before all else.
    const auto memory = [this](const Share& share) {
      if (*share.size >= share.most) return ~std::size_t{0};
      return *share.size == smallest_slot && share.size != &ll
                 ? 0
                 : times(share.queues, *share.size) / static_cast<std::size_t>(share.weight);
    };
    for (;;) {
      Share& least = *std::ranges::min_element(shares, {}, memory);
      if (*least.size >= least.most) break;
      *least.size *= 2;
      if (tree <= ring && (!has_proxy || fits_proxy(topology)) &&
          local_bytes(topology) <= (time_sliced ? time_sliced_budget : local_budget))
        continue;
      least.most = *least.size /= 2;
    }
    if (all_to_all_channels == channels) tree = max(tree, direct);
    ring = max(ring, tree);
  }
};

}  // namespace ccl::inline v1::detail
