#pragma once

#include "../transport/p2p/peer_memory.hpp"
#include "../tuning/queue_sizes.hpp"

namespace ccl::inline v1::detail {

/// The queues to those GPUs of a host that have no peer access, like NCCL's SHM transport. They lie
/// in pinned host memory that both GPUs map, so no CPU touches a message.
///
/// Each rank allocates, in its GPU's NUMA node, all that it reads: an inbox for each such peer,
/// with the slots and the credits. So only stores cross between sockets, and nothing waits for
/// them.
class HostQueues {
 public:
  /// Why the queues to some peer could not be made, or empty.
  std::string failure{};

  /// Each of the `peers` must call this too. It removes those with which that fails, which includes
  /// all if this rank does not `accept`.
  [[gnu::cold]] MaybeError connect(const PeerExchange& exchange, const CudaDriver& driver,
                                   int device, const QueueSizes& sizes, const Plan& plan, int rank,
                                   std::vector<int>& peers, bool accept) {
    if (peers.empty()) return {};
    // The counters start past the values at which slots are cleared, since fresh slots are clear.
    first_count_ = plan.first_count + queue_slots;
    choose_channels(sizes, plan, rank, peers);
    for (Pair& pair : pairs_) {
      if (accept) pair.inbox = keep(create_inbox(driver, device, pair), rank, pair.peer);
      if (MaybeError error = offer_memory(exchange, pair.peer, pair.inbox)) return error;
      if (pair.inbox) pair.inbox->close_file();
    }
    for (Pair& pair : pairs_) {
      Result<PeerMessage> offer = exchange.receive(pair.peer);
      if (!offer) return offer.error();
      // A peer that offers nothing reports the reason itself.
      if (pair.inbox && (offer->object || offer->code != 0))
        pair.outbox =
            keep(map_offer(std::move(*offer), driver, device, bytes(pair)), rank, pair.peer);
    }
    const MaybeError error =
        exchange.keep_mutual(peers, [&](int peer) { return pair_with(peer).outbox != nullptr; });
    std::erase_if(pairs_, [&](const Pair& pair) { return index_of(peers, pair.peer) < 0; });
    return error;
  }

  /// Returns an empty queue if the channel has none to this peer.
  [[nodiscard]] Queue queue(int channel, int peer) const {
    const Pair& pair = pair_with(peer);
    const auto found = std::ranges::find(pair.queues, channel, &Placed::channel);
    if (found == pair.queues.end()) return {};
    const std::size_t flags = found->flags;
    const std::size_t payloads = flag_bytes(pair) + found->payloads;
    std::byte* const in = pair.inbox->data();
    std::byte* const out = pair.outbox->data();
    return {.sent = first_count_,
            .received = first_count_,
            .acknowledged = first_count_,
            .inbox = in + flags + counter_bytes,
            .outbox = out + flags + counter_bytes,
            .simple_inbox = in + payloads,
            .simple_outbox = out + payloads,
            .remote = reinterpret_cast<Queue*>(out + flags),
            .forwarded = &reinterpret_cast<const Queue*>(in + flags)->acknowledged,
            .simple_slot_bytes = static_cast<std::uint32_t>(found->slots.simple),
            .ll_slot_bytes = static_cast<std::uint32_t>(found->slots.ll_slot())};
  }

  /// Returns the size of this rank's inboxes.
  [[nodiscard]] std::size_t pinned_bytes() const {
    std::size_t total = 0;
    for (const Pair& pair : pairs_) total += pair.inbox->size();
    return total;
  }

 private:
  /// The peer writes its credits into a `Queue` before the slots, on cache lines of their own.
  static constexpr std::size_t counter_bytes = 128;
  static_assert(sizeof(Queue) <= counter_bytes);

  /// A queue, and where its counters and its Simple slots start among those of its inbox.
  struct Placed {
    int channel;
    SlotSizes slots;
    std::size_t flags;
    std::size_t payloads;
  };

  /// The peer has the same queues.
  struct Pair {
    int peer;
    std::vector<Placed> queues{};
    std::size_t flags = 0;
    std::size_t payloads = 0;
    std::shared_ptr<ShareableMemory> inbox{};
    std::shared_ptr<ShareableMemory> outbox{};
  };

  void choose_channels(const QueueSizes& sizes, const Plan& plan, int rank,
                       const std::vector<int>& peers) {
    for (const int peer : peers) pairs_.push_back({peer});
    for (int channel = 0; channel < sizes.channels + sizes.transfer_channels; ++channel) {
      const Position own = plan.position(rank, channel);
      for (Pair& pair : pairs_) {
        const SlotSizes slots = sizes.slots(sizes.kind_of(own, channel, pair.peer));
        if (slots.simple == 0) continue;
        pair.queues.push_back({channel, slots, pair.flags, pair.payloads});
        pair.flags += counter_bytes + slots.ll_bytes();
        pair.payloads += slots.simple_bytes();
      }
    }
  }

  [[nodiscard]] ShareableMemory::Made create_inbox(const CudaDriver& driver, int device,
                                                   const Pair& pair) const {
    ShareableMemory::Made inbox = ShareableMemory::create_on_host(driver, device, bytes(pair));
    if (!inbox) return inbox;
    std::byte* const flags = (*inbox)->host_data();
    std::memset(flags, 0, flag_bytes(pair));
    for (const Placed& queue : pair.queues)
      new (flags + queue.flags) Queue{.acknowledged = first_count_};
    return inbox;
  }

  std::shared_ptr<ShareableMemory> keep(const ShareableMemory::Made& made, int rank, int peer) {
    if (made) return *made;
    failure = text("ranks {} and {} share no pinned memory ({})", rank, peer, made.error().what());
    return {};
  }

  [[nodiscard]] const Pair& pair_with(int peer) const {
    return *std::ranges::lower_bound(pairs_, peer, {}, &Pair::peer);
  }

  /// An inbox starts with all its counters, headers and LL slots. The Simple slots follow.
  static std::size_t flag_bytes(const Pair& pair) {
    return round_up<std::size_t>(pair.flags, 4096);
  }
  static std::size_t bytes(const Pair& pair) { return flag_bytes(pair) + pair.payloads; }

  std::uint32_t first_count_ = 0;
  std::vector<Pair> pairs_;
};

}  // namespace ccl::inline v1::detail
