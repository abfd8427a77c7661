#pragma once

#include "../algorithms/describe.hpp"
#include "../settings/algorithm_lists.hpp"
#include "queue_sizes.hpp"

namespace ccl::inline v1::detail {

/// What one protocol costs an executor. Times are in nanoseconds.
struct ProtocolCosts {
  /// The time from a send to its receipt, within a node and between nodes.
  std::uint64_t hop = 0;
  std::uint64_t network_hop = 0;
  /// The time that a channel spends on each step and on each message.
  std::uint64_t step = 0;
  std::uint64_t message = 0;
  std::uint64_t network_message = 0;
  /// How fast one channel moves data.
  Bandwidth channel_bandwidth = unlimited_bandwidth;
  /// The bytes on the link for each byte of data.
  std::uint64_t inflation = 1;
  /// The largest call that may use the LL protocol, or 0 if the executor has none.
  std::uint64_t max_bytes = 0;
  /// A call takes one more channel for each this many bytes in its largest part.
  std::uint64_t channel_bytes = 1;
  std::uint64_t largest_chunk = 1;
  /// In a kernel, these take its place for all but rings. LL cannot run what has no chunk.
  std::uint64_t tree_chunk = 0;
  std::uint64_t direct_chunk = 0;
  std::uint64_t transfer_chunk = 0;
};

/// What an executor costs and what it can do. This must be the same on every rank.
struct ExecutorCosts {
  /// The executor runs kernels. Otherwise one host thread runs all channels in turn.
  bool on_device = false;
  std::uint64_t start = 0;
  ProtocolCosts ll{};
  ProtocolCosts simple{};
  /// The channels that a kernel runs at the same time.
  int channels = 0;
  /// Those of them that reach every peer, and not only the neighbours in their ring and tree.
  int all_to_all_channels = 0;
  /// The channels that a transfer may use.
  int transfer_channels = 1;
  /// With more ranks than this, links to every peer take too much memory.
  int max_direct_ranks = 0;
  /// The largest chunk of an algorithm that fills a link to every peer.
  std::uint64_t largest_all_pairs_chunk = ~std::uint64_t{0};
  /// The ranks of one node reach each other through the network too.
  bool all_by_network = false;
  /// How fast one rank can send through the network.
  Bandwidth network_bandwidth = unlimited_bandwidth;
  /// The network moves the data itself, while the next messages are posted.
  bool network_offloads = false;
  /// Only direct algorithms are used, unless CCL_ALGO asks for another.
  bool prefers_direct = false;
  /// Direct algorithms may skip the queues.
  bool zero_copy = false;
  /// Small LL calls have kernels of their own, in which a step costs nothing.
  bool has_small_kernels = false;
  /// A payload for all peers is written once, and they all read that copy.
  bool shares_payloads = false;
  /// In memory, the time of each hop of recursive doubling after the first, or 0 if it is not used.
  std::uint64_t doubling_hop = 0;
  /// The chunk for short parts that go to every peer, or 0 if it is the usual one.
  std::uint64_t short_all_pairs_chunk = 0;
  /// If GPUs exchange data in host memory, the most that one rank can send that way. Otherwise 0.
  Bandwidth host_bandwidth = 0;
};

/// Which algorithms give a call the result that it needs.
enum class RequiredOrder : std::uint8_t {
  any,
  /// Those with a `single_reduction`.
  single_reduction,
  /// Those that are pairwise.
  pairwise_tree,
  /// Both of these, since the executor folds the operands of one step pairwise too.
  pairwise,
};

/// How a call is run, and how long that is expected to take.
struct Choice {
  AlgorithmId algorithm{};
  bool ll = false;
  /// This is 0 until a choice is made.
  int channels = 0;
  std::uint64_t chunk = 0;
  std::uint64_t nanoseconds = 0;
};

/// Predicts the time of each algorithm and protocol for a call, and picks the fastest.
class CostModel {
 public:
  CostModel(const Topology& topology, const ExecutorCosts& costs, const Config& config)
      : topology_{topology}, costs_{costs}, rules_{config} {
    if (config.reproducible.value_or(false)) {
      default_order_ = config.reproducible_order == Order::pairwise
                           ? pairwise_order(false)
                           : RequiredOrder::single_reduction;
    }
  }

  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] std::uint64_t largest_chunk() const { return costs_.simple.largest_chunk; }

  /// Returns the largest slice that a small-message kernel takes, or 0 if there is none.
  [[nodiscard]] std::uint64_t small_slice(AlgorithmId id) const {
    if (!costs_.has_small_kernels) return 0;
    return small_slice_limit(id, topology_.size, chunk_of(id, costs_.ll));
  }

  [[nodiscard]] RequiredOrder required_order(const Call& call) const {
    const Signature& what = call.signature;
    if (call.single_reduction || what.has(CallFlag::widens)) return RequiredOrder::single_reduction;
    if (what.op == OpCode::none) return RequiredOrder::any;
    if (default_order_ == RequiredOrder::any && !what.has(CallFlag::reproducible)) {
      // The little time that recursive doubling saves in memory is not worth rounding at each hop.
      const bool rounds = costs_.doubling_hop != 0 && what.collective == Collective::all_reduce &&
                          is_short_float(what) && !rules_.of(Collective::all_reduce).restricts();
      return rounds ? RequiredOrder::single_reduction : RequiredOrder::any;
    }
    // The built-in ops on integers commute too. Among floats, `min` picks the first of two zeros.
    const bool associates = is_associative(what.element, what.op);
    if (associates && is_integer(what.element)) return RequiredOrder::any;
    if (associates && !is_scan(what.collective)) return RequiredOrder::pairwise;
    if (!what.has(CallFlag::pairwise)) return RequiredOrder::single_reduction;
    return pairwise_order(what.has(CallFlag::reproducible) &&
                          has_pairwise_kernels(what.element, what.op, what.element_size));
  }

  /// Returns the order that a plain sum of floats requires.
  [[nodiscard]] RequiredOrder default_order() const { return default_order_; }

  /// `bytes` is the size of the larger buffer. `granule` is the call's `min_slice`. CCL_ALGO is
  /// ignored if none of the rows that it allows can run the call.
  [[nodiscard, gnu::cold]] Choice choose(Collective collective, std::uint64_t bytes,
                                         RequiredOrder order, std::uint64_t granule = 1) const {
    const Query query{collective, bytes, order, granule};
    const AlgorithmRule direct{1U << static_cast<unsigned>(Algorithm::direct), true};
    AlgorithmRule rule = topology_.size == 1 ? direct : rules_.of(collective);
    if (costs_.prefers_direct && rule.allows(Direct::name)) rule = direct;
    Choice best = fastest(query, rule, rule.forces);
    if (best.channels == 0 && rule.restricts()) best = fastest(query, rule, true);
    if (best.channels == 0) best = fastest(query, {}, false);
    // Direct algorithms serve every call, however many links they need.
    return best.channels != 0 ? best : fastest(query, direct, true);
  }

  /// Says which algorithm all_reduce takes, from which power of two on.
  [[nodiscard, gnu::cold]] std::string describe() const {
    std::string out;
    std::string previous;
    const AlgorithmRule& rule = rules_.of(Collective::all_reduce);
    bool follows_rule = true;
    for (std::uint64_t bytes = 64; bytes <= std::uint64_t{1} << 36; bytes *= 2) {
      const AlgorithmId id = choose(Collective::all_reduce, bytes, default_order()).algorithm;
      const std::string name = algorithm_name(id);
      follows_rule = follows_rule && rule.allows(info_of(id).name);
      if (name != previous) out += out.empty() ? name : text(", from {} B {}", bytes, name);
      previous = name;
    }
    if (default_order_ != RequiredOrder::any) return out + ", because CCL_REPRODUCIBLE is set";
    if (rule.restricts())
      return out + (follows_rule ? ", because CCL_ALGO says so"
                                 : "; CCL_ALGO is ignored, since it cannot run this call");
    return links_all_pairs() ? out
                             : out + "; not direct, since not every pair has a link of its own";
  }

 private:
  static constexpr std::uint64_t smallest_chunk = 8192;
  /// A block that works in its peers' buffers has no pipeline, and is slower than one with queues.
  static constexpr Bandwidth zero_copy_bandwidth = 16'000;
  /// The host's one thread gains nothing from more rings, and each takes links of its own.
  static constexpr int max_host_rings = 4;
  /// A transfer has only a few channels to share the LL protocol's extra work.
  static constexpr std::uint64_t max_ll_transfer = 64 << 10;

  struct Query {
    Collective collective;
    std::uint64_t bytes;
    RequiredOrder order;
    std::uint64_t granule;
  };

  /// Returns the fastest row that the rule allows. It must suit the links, unless `any_links`.
  [[nodiscard, gnu::cold, gnu::noinline]] Choice fastest(const Query& query,
                                                         const AlgorithmRule& rule,
                                                         bool any_links) const {
    Choice best;
    for (int index = 0; index < algorithm_count; ++index) {
      const auto id = static_cast<AlgorithmId>(index);
      const AlgorithmInfo& row = info_of(id);
      if (!can_run(id, query) || !rule.allows(row.name) || (!any_links && !suits_links(row)))
        continue;
      const Cost cost = row.cost(cost_input(query.bytes));
      for (const bool ll : {true, false}) {
        if (!cost.usable || (ll && (!allows_ll(query) || chunk_of(id, costs_.ll) == 0))) continue;
        const Choice choice = tune(id, ll, cost);
        if (best.channels == 0 || choice.nanoseconds < best.nanoseconds) best = choice;
      }
    }
    return best;
  }

  [[nodiscard]] bool can_run(AlgorithmId id, const Query& query) const {
    const AlgorithmInfo& row = info_of(id);
    if (row.collective != base_collective(query.collective)) return false;
    if (costs_.on_device && row.kernel == KernelFamily::none) return false;
    const auto slots = static_cast<std::uint64_t>(part_count(id, topology_.size));
    if (row.uses_scratch && slots * query.granule > largest_chunk()) return false;
    if (row.is_pairwise) return query.order >= RequiredOrder::pairwise_tree;
    return query.order == RequiredOrder::any ||
           (row.single_reduction && query.order != RequiredOrder::pairwise_tree);
  }

  /// The usual kernels fold from the left, which is pairwise only for two operands.
  [[nodiscard]] RequiredOrder pairwise_order(bool has_kernels) const {
    return has_kernels || !costs_.on_device || topology_.size <= 2 ? RequiredOrder::pairwise
                                                                   : RequiredOrder::pairwise_tree;
  }

  static bool is_short_float(const Signature& call) {
    return call.element >= ElementKind::ieee_float && call.element_size <= 2;
  }

  [[nodiscard]] bool doubles_in_memory(const AlgorithmInfo& row) const {
    return costs_.doubling_hop != 0 && &row == &info_of(algorithm_id<RecursiveDoubling>);
  }

  [[nodiscard]] bool suits_links(const AlgorithmInfo& row) const {
    if (doubles_in_memory(row)) return true;
    // Between a few ranks in one host's memory, a hop costs too little to pay for the extra copies.
    if (row.uses_scratch) return uses_network() || !links_all_pairs();
    return row.links != Links::all_pairs || links_all_pairs();
  }

  /// Returns whether every pair of ranks has a link of its own. A network joins every pair of
  /// nodes, but that does not count where several ranks have to share it.
  [[nodiscard]] bool links_all_pairs() const {
    if (topology_.size <= 2) return true;
    // Through host memory, no pair is much farther apart than the neighbours in a ring.
    const bool are_alike = topology_.all_direct || costs_.host_bandwidth != 0;
    return topology_.size <= costs_.max_direct_ranks &&
           (topology_.nodes == 1 ? are_alike : topology_.max_local_ranks == 1);
  }

  [[nodiscard]] bool uses_network() const { return costs_.all_by_network || topology_.nodes > 1; }

  [[nodiscard]] bool allows_ll(const Query& query) const {
    if (query.collective == Collective::transfer && query.bytes > max_ll_transfer) return false;
    return costs_.ll.max_bytes != 0 && query.bytes <= costs_.ll.max_bytes;
  }

  [[nodiscard]] CostInput cost_input(std::uint64_t bytes) const {
    const auto size = static_cast<std::uint64_t>(topology_.size);
    return {.bytes = bytes,
            .part = divide_up(bytes, size),
            .size = size,
            .peers = size - 1,
            .nodes = static_cast<std::uint64_t>(topology_.nodes),
            .local_depth = static_cast<std::uint64_t>(topology_.local_depth),
            .network_depth = static_cast<std::uint64_t>(topology_.network_depth),
            .shares_payloads = costs_.shares_payloads,
            .has_small_kernels = costs_.has_small_kernels};
  }

  static bool follows_plan(AlgorithmId id) {
    return info_of(id).links == Links::rings || info_of(id).links == Links::trees;
  }

  [[nodiscard]] int max_device_channels(AlgorithmId id) const {
    if (is_transfer(id)) return costs_.transfer_channels;
    return info_of(id).neighbours_only ? costs_.channels : costs_.all_to_all_channels;
  }

  /// Returns the largest chunk that fits all the queues which an algorithm may use.
  [[nodiscard]] std::uint64_t chunk_of(AlgorithmId id, const ProtocolCosts& protocol) const {
    const AlgorithmInfo& row = info_of(id);
    if (!costs_.on_device || row.links == Links::rings) return protocol.largest_chunk;
    if (is_transfer(id)) return protocol.transfer_chunk;
    return row.neighbours_only ? protocol.tree_chunk : protocol.direct_chunk;
  }

  /// Gives each ring or tree equally many channels.
  [[nodiscard]] int channels_for(AlgorithmId id, std::uint64_t wanted) const {
    const int rings = costs_.on_device ? topology_.rings : min(topology_.rings, max_host_rings);
    const int routes = follows_plan(id) ? rings * (info_of(id).links == Links::trees ? 2 : 1) : 1;
    const int most = costs_.on_device ? max_device_channels(id) : routes;
    const auto channels =
        static_cast<int>(min(max<std::uint64_t>(wanted, 1), static_cast<std::uint64_t>(most)));
    return channels < routes ? channels : channels - channels % routes;
  }

  /// Picks the number of channels and the chunk size.
  [[nodiscard]] Choice tune(AlgorithmId id, bool ll, const Cost& cost) const {
    const ProtocolCosts& protocol = ll ? costs_.ll : costs_.simple;
    const std::uint64_t chunk = chunk_of(id, protocol);
    std::uint64_t channels = divide_up(cost.part, protocol.channel_bytes);
    if (is_transfer(id)) {
      // Channels that may have to share a block pay only if their slots are full.
      const int own = QueueSizes::guaranteed_transfer_channels(costs_.channels, topology_.size);
      channels = max(min(channels, static_cast<std::uint64_t>(own)), cost.part / chunk);
    }
    Choice best{id, ll, channels_for(id, channels), chunk};
    if (info_of(id).links == Links::all_pairs) {
      best.chunk = min(best.chunk, costs_.largest_all_pairs_chunk);
      // Longer parts come from main memory, which is read faster in long runs.
      if (cost.part <= 32 * costs_.short_all_pairs_chunk && costs_.short_all_pairs_chunk != 0)
        best.chunk = min(best.chunk, costs_.short_all_pairs_chunk);
    }
    best.nanoseconds = predict(best, cost);
    for (Choice finer = best; cost.pipelined && (finer.chunk /= 2) >= smallest_chunk;) {
      finer.nanoseconds = predict(finer, cost);
      if (finer.nanoseconds < best.nanoseconds - best.nanoseconds / 32) best = finer;
    }
    return best;
  }

  static std::uint64_t time_for(std::uint64_t bytes, Bandwidth bandwidth) {
    bandwidth = max<Bandwidth>(bandwidth, 1);
    return bytes / bandwidth * 1000 + bytes % bandwidth * 1000 / bandwidth;
  }

  [[nodiscard, gnu::cold]] std::uint64_t predict(const Choice& choice, const Cost& cost) const {
    const ProtocolCosts& protocol = choice.ll ? costs_.ll : costs_.simple;
    const auto channels = static_cast<std::uint64_t>(choice.channels);
    const std::uint64_t share = divide_up(cost.part, channels);
    const bool zero_copy = costs_.zero_copy && !choice.ll && has_zero_copy_step(choice.algorithm);
    const std::uint64_t rounds =
        zero_copy ? 1 : max<std::uint64_t>(divide_up(share, choice.chunk), 1);

    const std::uint64_t network_hops = topology_.nodes > 1 ? cost.network_hops : 0;
    const std::uint64_t local_hop = costs_.all_by_network ? protocol.network_hop : protocol.hop;
    // Without queues, only one fence has to wait for data.
    std::uint64_t latency = (zero_copy ? 1 : cost.hops - network_hops) * local_hop +
                            network_hops * protocol.network_hop;
    if (doubles_in_memory(info_of(choice.algorithm)))
      latency = local_hop + (cost.hops - 1) * costs_.doubling_hop;
    const std::uint64_t chunk = divide_up(share, rounds);
    const Bandwidth links = link_bandwidth(choice);
    if (cost.pipelined && cost.hops > 0) {
      latency += (cost.hops - 1) * time_for(chunk, protocol.channel_bandwidth) +
                 network_hops * time_for(chunk, min(links, costs_.network_bandwidth));
    }
    // A kernel's next step waits until the whole chunk has passed through one NIC.
    if (cost.lockstep && costs_.on_device && follows_plan(choice.algorithm))
      latency += network_hops * time_for(chunk, links / senders(choice));
    const bool small = choice.ll && share <= small_slice(choice.algorithm);
    std::uint64_t round_time =
        (small ? 0 : (zero_copy ? 1 : cost.steps)) * protocol.step +
        cost.messages * (uses_network() ? protocol.network_message : protocol.message);
    if (!costs_.on_device) round_time *= channels;

    const std::uint64_t moved = (zero_copy ? cost.sent / 2 : cost.sent) + cost.copied / 2;
    // A call leaves channels idle only while the work of each is too little to count.
    const auto workers = static_cast<Bandwidth>(max(max_device_channels(choice.algorithm), 1));
    const Bandwidth each = zero_copy ? zero_copy_bandwidth : protocol.channel_bandwidth;
    const std::uint64_t copy_time = time_for(moved, each * (costs_.on_device ? workers : 1));
    // In the Simple protocol, a block works on the other rounds of a pass while one waits. Costs
    // that were fitted to zero copy are too low for a ring already.
    const auto together = static_cast<std::uint64_t>(
        costs_.on_device && !choice.ll ? info_of(choice.algorithm).rounds_per_pass : 1);
    const std::uint64_t other_rounds = (together - 1) * (copy_time / rounds + round_time);
    const std::uint64_t hidden = costs_.zero_copy ? 0 : min(latency, other_rounds);
    const std::uint64_t stalls = cost.lockstep ? (rounds - 1) / together * (latency - hidden) : 0;
    // The bandwidth of the rings already allows for the links within the nodes.
    const bool is_ring = info_of(choice.algorithm).links == Links::rings;
    std::uint64_t link_time =
        protocol.inflation * max(time_for(cost.link_bytes, links),
                                 is_ring ? 0 : time_for(cost.sent, topology_.local_bandwidth));
    // One thread of each sender posts all its channels' messages, and cannot copy meanwhile.
    const std::uint64_t post_time =
        (rounds * channels - 1) * cost.messages * protocol.network_message / senders(choice);
    if (uses_network())
      link_time = costs_.network_offloads ? max(link_time, post_time) : link_time + post_time;
    // Rounds that share one scratch cannot overlap, so the links are idle during every hop.
    if (info_of(choice.algorithm).uses_scratch) link_time += stalls;
    return costs_.start + latency + round_time +
           max(copy_time + (rounds - 1) * round_time + stalls, link_time) + 1;
  }

  /// Returns how fast the links let one rank send.
  [[nodiscard]] Bandwidth link_bandwidth(const Choice& choice) const {
    const auto rings = static_cast<Bandwidth>(topology_.rings);
    Bandwidth links = topology_.direct_bandwidth;
    if (follows_plan(choice.algorithm)) {
      links =
          topology_.ring_bandwidth * min(static_cast<Bandwidth>(choice.channels), rings) / rings;
    } else if (topology_.nodes > 1) {
      // All ranks of a node send through its NICs. If their speed is unknown, an algorithm that
      // could lose to a ring by that is assumed to have only one rank's bandwidth for the node.
      const bool assumed = topology_.ring_bandwidth == unlimited_bandwidth &&
                           info_of(choice.algorithm).links == Links::some_pairs;
      const Bandwidth nics = assumed ? costs_.network_bandwidth : topology_.ring_bandwidth;
      links = min(links, nics / static_cast<Bandwidth>(topology_.max_local_ranks));
    }
    if (costs_.host_bandwidth != 0) links = min(links, costs_.host_bandwidth);
    if (!uses_network()) return links;
    // A proxy that copies was measured a fifth slower to many peers at once than round a ring.
    const bool is_scattered = costs_.on_device && !costs_.network_offloads && topology_.size > 2 &&
                              info_of(choice.algorithm).links == Links::all_pairs;
    links = min(links, costs_.network_bandwidth * senders(choice));
    return is_scattered ? links - links / 5 : links;
  }

  /// Returns how many ranks of a node share the sending to other nodes.
  [[nodiscard]] std::uint64_t senders(const Choice& choice) const {
    if (costs_.all_by_network || !follows_plan(choice.algorithm)) return 1;
    return static_cast<std::uint64_t>(
        min(min(choice.channels, topology_.rings), topology_.max_local_ranks));
  }

  Topology topology_;
  ExecutorCosts costs_;
  AlgorithmRules rules_;
  /// It is `any` unless CCL_REPRODUCIBLE is set.
  RequiredOrder default_order_ = RequiredOrder::any;
};

}  // namespace ccl::inline v1::detail
