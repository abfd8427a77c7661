#pragma once

#include <bit>
#include <cstdint>
#include <string>

#include "../../config.hpp"
#include "../algorithms/call.hpp"
#include "../topo/routing.hpp"

namespace ccl::inline v1::detail {

/// What one way of moving data costs an executor. Times are in nanoseconds.
struct ProtocolCosts {
  /// From a send to its receipt, within a node and between nodes.
  std::uint64_t hop = 0;
  std::uint64_t network_hop = 0;
  /// What each step and each message take of a channel's time.
  std::uint64_t step = 0;
  std::uint64_t message = 0;
  std::uint64_t network_message = 0;
  /// How fast a channel passes data on.
  Bandwidth channel_bandwidth = unlimited_bandwidth;
  /// Bytes on the link for each byte of data.
  std::uint64_t inflation = 1;
  /// The largest call that may use it, or 0 if there is no such protocol.
  std::uint64_t max_bytes = 0;
  /// A call takes one more channel for each of these in its largest part.
  std::uint64_t channel_bytes = 1;
  std::uint64_t largest_chunk = 1;
};

/// What an executor costs. It must be the same on every rank.
struct ExecutorCosts {
  std::uint64_t start = 0;
  ProtocolCosts ll{};
  ProtocolCosts simple{};
  /// Channels that run at the same time, or 0 if one thread runs them all in turn.
  int channels = 0;
  /// Those that reach every peer, and not only the neighbours in their ring and tree.
  int dense_channels = 0;
  /// What a transfer may use, and how many of those have a block whatever other transfers run.
  int transfer_channels = 1;
  int sure_transfer_channels = 1;
  /// Beyond it, the links to every peer take too much memory.
  int max_direct_ranks = 0;
  /// Ranks of one node reach each other as they reach other nodes.
  bool all_by_network = false;
  /// What a rank can push through the network.
  Bandwidth network_bandwidth = unlimited_bandwidth;
  /// The network moves the data itself, while the next messages are posted.
  bool network_offloads = false;
  /// Rings and trees are used only if they are asked for.
  bool prefers_direct = false;
  /// Direct calls may skip the queues.
  bool zero_copy = false;
  /// Small eager calls have kernels in which a step costs nothing.
  bool has_quick_kernels = false;
  /// A payload for all peers is written once, and they read it there.
  bool shares_payloads = false;
};

/// How a call is run.
struct Choice {
  Pattern pattern = Pattern::one_shot_all_reduce;
  bool ll = false;
  /// 0 until it is chosen.
  int channels = 0;
  std::uint64_t chunk = 0;
  std::uint64_t nanoseconds = 0;
};

/// Predicts the time of each way to run a call, and picks the least.
class CostModel {
 public:
  CostModel(const Topology& topology, const ExecutorCosts& costs, const Config& config)
      : topology_{topology},
        costs_{costs},
        forced_{config.algo.value_or(Algorithm::automatic)},
        reproducible_{config.reproducible.value_or(false)} {}

  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] std::uint64_t largest_chunk() const { return costs_.simple.largest_chunk; }

  /// The largest slice that a quick kernel takes, or 0 if there is none.
  [[nodiscard]] std::uint64_t quick_slice(Pattern pattern) const {
    if (!costs_.has_quick_kernels) return 0;
    return quick_slice_limit(pattern, topology_.size, costs_.ll.largest_chunk);
  }

  /// Whether each element must meet all its contributions in one fold.
  [[nodiscard]] bool must_be_direct(const Call& call) const {
    return call.single_reduction || (reproducible_ && call.signature.op != OpCode::none);
  }

  /// `bytes` is the size of the larger buffer.
  [[nodiscard, gnu::cold]] Choice choose(Collective collective, std::uint64_t bytes,
                                         bool direct_only) const {
    const Candidates candidates = candidates_for(collective);
    Algorithm only = direct_only || topology_.size == 1 ? Algorithm::direct : forced_;
    if (only == Algorithm::automatic && costs_.prefers_direct) only = Algorithm::direct;
    bool is_offered = false;
    for (int i = 0; i < candidates.count; ++i)
      is_offered |= algorithm_of(candidates.patterns[i]) == only;
    if (!is_offered) only = Algorithm::automatic;
    const bool has_others =
        algorithm_of(candidates.patterns[candidates.count - 1]) != Algorithm::direct;
    Choice best;
    for (int i = 0; i < candidates.count; ++i) {
      const Pattern pattern = candidates.patterns[i];
      const bool barred =
          algorithm_of(pattern) == Algorithm::direct && has_others && !may_be_direct();
      if (only == Algorithm::automatic ? barred : algorithm_of(pattern) != only) continue;
      // It sends twice as much, which pays only where kernels write into each other's memory.
      if (pattern == Pattern::two_shot_broadcast && !costs_.has_quick_kernels) continue;
      for (const bool ll : {true, false}) {
        if (ll && !may_be_ll(collective, bytes)) continue;
        const Choice choice = tune(pattern, ll, bytes);
        if (best.channels == 0 || choice.nanoseconds < best.nanoseconds) best = choice;
      }
    }
    return best;
  }

  /// What nccl-tests would report for a large all-reduce.
  [[nodiscard, gnu::cold]] Bandwidth bus_bandwidth() const {
    constexpr std::uint64_t bytes = std::uint64_t{8} << 30;
    const auto size = static_cast<std::uint64_t>(topology_.size);
    const Choice choice = choose(Collective::all_reduce, bytes, reproducible_);
    return 2 * (bytes - bytes / size) * 1000 / choice.nanoseconds;
  }

  /// Which algorithm all_reduce takes, from which power of two on.
  [[nodiscard, gnu::cold]] std::string describe() const {
    std::string out;
    std::string_view previous;
    for (std::uint64_t bytes = 64; bytes <= std::uint64_t{1} << 36; bytes *= 2) {
      const std::string_view name =
          algorithm_name(choose(Collective::all_reduce, bytes, reproducible_).pattern);
      if (name != previous)
        out += out.empty() ? text("{}", name) : text(", from {} B {}", bytes, name);
      previous = name;
    }
    if (reproducible_) return out + ", because CCL_REPRODUCIBLE is set";
    if (forced_ != Algorithm::automatic) return out + ", because CCL_ALGO says so";
    return may_be_direct() ? out : out + "; not direct, since not every pair has a link of its own";
  }

 private:
  static constexpr std::uint64_t smallest_chunk = 8192;
  /// One thread gains nothing from more, and each takes links of its own.
  static constexpr int max_serial_rings = 4;
  /// A transfer has only a few channels to share the eager protocol's extra work.
  static constexpr std::uint64_t max_ll_transfer = 64 << 10;

  struct Candidates {
    int count;
    /// Direct ones first, so they win a tie.
    Pattern patterns[4];
  };

  /// What a pattern asks of the busiest rank.
  struct Demand {
    /// What is cut into channels and chunks.
    std::uint64_t part = 0;
    std::uint64_t sent = 0;
    /// Folded or copied besides.
    std::uint64_t kept = 0;
    /// On the longest way, within nodes and between them.
    std::uint64_t hops = 0;
    std::uint64_t network_hops = 0;
    /// In each round.
    std::uint64_t steps = 1;
    std::uint64_t messages = 1;
    /// Each chunk follows the last down a chain, so a smaller one fills the chain sooner.
    bool pipelined = false;
  };

  static constexpr Candidates candidates_for(Collective collective) {
    using enum Pattern;
    switch (collective) {
      case Collective::all_reduce:
      case Collective::barrier:
        return {4, {one_shot_all_reduce, two_shot_all_reduce, ring_all_reduce, tree_all_reduce}};
      case Collective::reduce:
        return {3, {direct_reduce, ring_reduce, tree_reduce}};
      case Collective::broadcast:
        return {4, {direct_broadcast, two_shot_broadcast, ring_broadcast, tree_broadcast}};
      case Collective::all_gather:
      case Collective::all_gather_v:
        return {2, {direct_all_gather, ring_all_gather}};
      case Collective::reduce_scatter:
      case Collective::reduce_scatter_v:
        return {2, {direct_reduce_scatter, ring_reduce_scatter}};
      case Collective::all_to_all:
      case Collective::all_to_all_v:
        return {1, {direct_all_to_all}};
      case Collective::gather:
        return {1, {direct_gather}};
      case Collective::scatter:
        return {1, {direct_scatter}};
      case Collective::transfer:
        break;
    }
    return {1, {send}};
  }

  /// Two ranks have only the one link. A network joins every pair of nodes, but it is no direct
  /// link between ranks that have to share it.
  [[nodiscard]] bool may_be_direct() const {
    if (topology_.size <= 2) return true;
    return topology_.size <= costs_.max_direct_ranks &&
           (topology_.nodes == 1 ? topology_.all_direct : topology_.widest == 1);
  }

  [[nodiscard]] bool may_be_ll(Collective collective, std::uint64_t bytes) const {
    if (collective == Collective::transfer && bytes > max_ll_transfer) return false;
    return costs_.ll.max_bytes != 0 && bytes <= costs_.ll.max_bytes;
  }

  [[nodiscard]] Demand demand_of(Pattern pattern, std::uint64_t bytes) const {
    using enum Pattern;
    const auto size = static_cast<std::uint64_t>(topology_.size);
    const std::uint64_t peers = size - 1;
    const std::uint64_t part = divide_up(bytes, size);
    const std::uint64_t far = topology_.nodes > 1 ? 1 : 0;
    const std::uint64_t near = 1 - far;
    const std::uint64_t borders = far * min(static_cast<std::uint64_t>(topology_.nodes), peers);
    const auto inner = static_cast<std::uint64_t>(topology_.local_depth);
    const auto outer = static_cast<std::uint64_t>(topology_.network_depth);
    switch (pattern) {
      case one_shot_all_reduce:
        // What another rank has just read comes from the shared cache, an eighth faster.
        if (costs_.shares_payloads) return {bytes, peers * (bytes - bytes / 8), 0, 1, 0, 2, peers};
        return {bytes, peers * bytes, bytes, near, far, 2, peers};
      case two_shot_all_reduce:
      case two_shot_broadcast:
        return {part, 2 * peers * part, part, 2 * near, 2 * far, 3, 2 * peers};
      case ring_all_reduce:
        return {part,        2 * peers * part, part,     2 * (peers - borders),
                2 * borders, 2 * size - 1,     2 * peers};
      case tree_all_reduce:
        return {bytes, min<std::uint64_t>(peers, 2) * bytes, bytes / 2, 2 * inner, 2 * outer, 2, 3,
                true};
      case direct_reduce:
        return {bytes, peers * bytes, 0, near, far, 1, peers};
      case direct_broadcast:
        return {bytes, costs_.shares_payloads ? bytes : peers * bytes, 0, near, far, 1, peers};
      case ring_reduce:
      case ring_broadcast:
        return {bytes, bytes, bytes, peers - borders, borders, 1, 1, true};
      case tree_reduce:
      case tree_broadcast:
        return {bytes, 2 * bytes, bytes, inner + near, outer + far, 2, 3, true};
      case ring_all_gather:
      case ring_reduce_scatter:
        return {part, peers * part, part, peers - borders, borders, size, peers};
      case send:
        return {bytes, bytes, 0, near, far};
      default:
        return {part, peers * part, part, near, far, 2, peers};
    }
  }

  [[nodiscard]] int max_channels_for(Pattern pattern) const {
    if (is_transfer(pattern)) return costs_.transfer_channels;
    const bool stays_with_neighbours =
        algorithm_of(pattern) == Algorithm::ring || pattern == Pattern::tree_all_reduce;
    return stays_with_neighbours ? costs_.channels : costs_.dense_channels;
  }

  /// Each ring or tree gets equally many channels.
  [[nodiscard]] int channels_for(Pattern pattern, std::uint64_t wanted) const {
    const Algorithm algorithm = algorithm_of(pattern);
    const int rings =
        costs_.channels == 0 ? min(topology_.rings, max_serial_rings) : topology_.rings;
    const int routes =
        algorithm == Algorithm::direct ? 1 : rings * (algorithm == Algorithm::tree ? 2 : 1);
    const int most = costs_.channels == 0 ? routes : max_channels_for(pattern);
    const auto channels =
        static_cast<int>(min(max<std::uint64_t>(wanted, 1), static_cast<std::uint64_t>(most)));
    return channels < routes ? channels : channels - channels % routes;
  }

  [[nodiscard]] Choice tune(Pattern pattern, bool ll, std::uint64_t bytes) const {
    const ProtocolCosts& protocol = ll ? costs_.ll : costs_.simple;
    const Demand demand = demand_of(pattern, bytes);
    std::uint64_t channels = divide_up(demand.part, protocol.channel_bytes);
    if (is_transfer(pattern)) {
      // Channels that may have to share a block only pay if their slots are full.
      channels = max(min(channels, static_cast<std::uint64_t>(costs_.sure_transfer_channels)),
                     demand.part / protocol.largest_chunk);
    }
    Choice best{pattern, ll, channels_for(pattern, channels), protocol.largest_chunk};
    best.nanoseconds = predict(best, demand);
    for (Choice finer = best; demand.pipelined && (finer.chunk /= 2) >= smallest_chunk;) {
      finer.nanoseconds = predict(finer, demand);
      if (finer.nanoseconds < best.nanoseconds - best.nanoseconds / 32) best = finer;
    }
    return best;
  }

  static std::uint64_t time_for(std::uint64_t bytes, Bandwidth bandwidth) {
    bandwidth = max<Bandwidth>(bandwidth, 1);
    return bytes / bandwidth * 1000 + bytes % bandwidth * 1000 / bandwidth;
  }

  [[nodiscard]] std::uint64_t predict(const Choice& choice, const Demand& demand) const {
    const ProtocolCosts& protocol = choice.ll ? costs_.ll : costs_.simple;
    const Algorithm algorithm = algorithm_of(choice.pattern);
    const auto channels = static_cast<std::uint64_t>(choice.channels);
    const std::uint64_t share = divide_up(demand.part, channels);
    const bool unstaged = costs_.zero_copy && !choice.ll && has_sole_step(choice.pattern);
    const std::uint64_t rounds =
        unstaged ? 1 : max<std::uint64_t>(divide_up(share, choice.chunk), 1);
    const bool networked = costs_.all_by_network || topology_.nodes > 1;

    const std::uint64_t local_hop = costs_.all_by_network ? protocol.network_hop : protocol.hop;
    // Without queues, only one fence has to wait for data.
    std::uint64_t latency =
        (unstaged ? 1 : demand.hops) * local_hop + demand.network_hops * protocol.network_hop;
    const std::uint64_t chunk = divide_up(share, rounds);
    const Bandwidth links = link_bandwidth(choice);
    if (demand.pipelined && demand.hops + demand.network_hops > 0) {
      latency +=
          (demand.hops + demand.network_hops - 1) * time_for(chunk, protocol.channel_bandwidth) +
          demand.network_hops * time_for(chunk, min(links, costs_.network_bandwidth));
    }
    const bool quick = choice.ll && share <= quick_slice(choice.pattern);
    std::uint64_t round_time =
        (quick ? 0 : (unstaged ? 1 : demand.steps)) * protocol.step +
        demand.messages * (networked ? protocol.network_message : protocol.message);
    // A ring's every step waits for the one before.
    const bool in_step = algorithm == Algorithm::ring && !demand.pipelined;
    const std::uint64_t stalls = in_step ? (rounds - 1) * latency : 0;

    const std::uint64_t moved =
        unstaged ? demand.sent / 2 + demand.kept / 2 : demand.sent + demand.kept / 2;
    if (costs_.channels == 0) round_time *= channels;
    // A call leaves channels idle only while the work of each is too little to count.
    const auto workers = static_cast<Bandwidth>(max(max_channels_for(choice.pattern), 1));
    const std::uint64_t working =
        time_for(moved, protocol.channel_bandwidth * (costs_.channels == 0 ? 1 : workers));
    // Of two nodes neither is inner, so a tree's data crosses the network once each way.
    const bool crosses_once = choice.pattern == Pattern::tree_all_reduce && topology_.nodes == 2;
    std::uint64_t carrying =
        protocol.inflation * max(time_for(crosses_once ? demand.part : demand.sent, links),
                                 time_for(demand.sent, topology_.local_bandwidth));
    // One thread of each sender posts all its channels' messages, and cannot copy meanwhile.
    const std::uint64_t posting =
        (rounds * channels - 1) * demand.messages * protocol.network_message / senders(choice);
    if (networked) carrying = costs_.network_offloads ? max(carrying, posting) : carrying + posting;
    return costs_.start + latency + round_time +
           max(working + (rounds - 1) * round_time + stalls, carrying) + 1;
  }

  /// What the links let a rank send.
  [[nodiscard]] Bandwidth link_bandwidth(const Choice& choice) const {
    const bool networked = costs_.all_by_network || topology_.nodes > 1;
    if (algorithm_of(choice.pattern) == Algorithm::direct) {
      const Bandwidth share = topology_.ring_bandwidth / static_cast<Bandwidth>(topology_.widest);
      const Bandwidth links =
          min(topology_.direct_bandwidth, topology_.nodes > 1 ? share : unlimited_bandwidth);
      return networked ? min(links, costs_.network_bandwidth) : links;
    }
    const auto used = static_cast<Bandwidth>(min(choice.channels, topology_.rings));
    const Bandwidth links =
        topology_.ring_bandwidth * used / static_cast<Bandwidth>(topology_.rings);
    return networked ? min(links, costs_.network_bandwidth * senders(choice)) : links;
  }

  /// How many ranks of a node share what one rank's links would carry.
  [[nodiscard]] std::uint64_t senders(const Choice& choice) const {
    if (costs_.all_by_network || algorithm_of(choice.pattern) == Algorithm::direct) return 1;
    return static_cast<std::uint64_t>(min(min(choice.channels, topology_.rings), topology_.widest));
  }

  Topology topology_;
  ExecutorCosts costs_;
  Algorithm forced_;
  bool reproducible_;
};

}  // namespace ccl::inline v1::detail
