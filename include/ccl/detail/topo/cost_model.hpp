#pragma once

#include <bit>
#include <cstdint>
#include <string>

#include "../../config.hpp"
#include "../schedule/call.hpp"
#include "routing.hpp"

namespace ccl::inline v1::detail {

/// What one way of moving data costs an executor. Times are in nanoseconds.
struct ProtocolCosts {
  /// From a send to its receipt, within a node and between nodes.
  std::uint64_t hop = 0;
  std::uint64_t network_hop = 0;
  /// What each step and each message take of a lane's time.
  std::uint64_t step = 0;
  std::uint64_t message = 0;
  std::uint64_t network_message = 0;
  /// How fast a lane passes data on.
  Bandwidth lane_bandwidth = unlimited_bandwidth;
  /// Bytes on the link for each byte of data.
  std::uint64_t inflation = 1;
  /// The largest call that may use it, or 0 if there is no such protocol.
  std::uint64_t most_bytes = 0;
  /// A call takes one more lane for each of these in its largest part.
  std::uint64_t lane_bytes = 1;
  std::uint64_t largest_chunk = 1;
};

/// What an executor costs. It must be the same on every rank.
struct ExecutorCosts {
  std::uint64_t start = 0;
  ProtocolCosts eager{};
  ProtocolCosts bulk{};
  /// Lanes that run at the same time, or 0 if one thread runs them all in turn.
  int lanes = 0;
  /// Those that reach every peer, and not only the neighbours in their ring and tree.
  int dense_lanes = 0;
  /// What a transfer may use, and how many of those have a block whatever other transfers run.
  int transfer_lanes = 1;
  int sure_transfer_lanes = 1;
  /// Beyond it, the links to every peer take too much memory.
  int most_direct_ranks = 0;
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
  bool eager = false;
  /// 0 until it is chosen.
  int lanes = 0;
  std::uint64_t chunk = 0;
  std::uint64_t nanoseconds = 0;
};

/// Predicts the time of each way to run a call, and picks the least.
class CostModel {
 public:
  CostModel(const Terrain& terrain, const ExecutorCosts& costs, const Config& config)
      : terrain_{terrain},
        costs_{costs},
        forced_{config.algo.value_or(Algorithm::automatic)},
        reproducible_{config.reproducible.value_or(false)} {}

  [[nodiscard]] const Terrain& terrain() const { return terrain_; }
  [[nodiscard]] std::uint64_t largest_chunk() const { return costs_.bulk.largest_chunk; }

  /// The largest slice that a quick kernel takes, or 0 if there is none.
  [[nodiscard]] std::uint64_t quick_slice(Pattern pattern) const {
    if (!costs_.has_quick_kernels) return 0;
    return quick_slice_limit(pattern, terrain_.size, costs_.eager.largest_chunk);
  }

  /// Whether each element must meet all its contributions in one fold.
  [[nodiscard]] bool must_be_direct(const Call& call) const {
    return call.single_fold || (reproducible_ && call.signature.op != OpCode::none);
  }

  /// `bytes` is the size of the larger buffer.
  [[nodiscard, gnu::cold]] Choice choose(Collective collective, std::uint64_t bytes,
                                         bool direct_only) const {
    const Candidates candidates = candidates_for(collective);
    Algorithm only = direct_only || terrain_.size == 1 ? Algorithm::direct : forced_;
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
      for (const bool eager : {true, false}) {
        if (eager && !may_be_eager(collective, bytes)) continue;
        const Choice choice = tune(pattern, eager, bytes);
        if (best.lanes == 0 || choice.nanoseconds < best.nanoseconds) best = choice;
      }
    }
    return best;
  }

  /// What nccl-tests would report for a large all-reduce.
  [[nodiscard, gnu::cold]] Bandwidth bus_bandwidth() const {
    constexpr std::uint64_t bytes = std::uint64_t{8} << 30;
    const auto size = static_cast<std::uint64_t>(terrain_.size);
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
      if (name != previous) out += out.empty() ? text(name) : text(", from ", bytes, " B ", name);
      previous = name;
    }
    if (reproducible_) return out + ", because CCL_REPRODUCIBLE is set";
    if (forced_ != Algorithm::automatic) return out + ", because CCL_ALGO says so";
    return may_be_direct() ? out : out + "; not direct, since not every pair has a link of its own";
  }

 private:
  static constexpr std::uint64_t smallest_chunk = 8192;
  /// One thread gains nothing from more, and each takes links of its own.
  static constexpr int most_serial_rings = 4;
  /// A transfer has only a few lanes to share the eager protocol's extra work.
  static constexpr std::uint64_t most_eager_transfer = 64 << 10;

  struct Candidates {
    int count;
    /// Direct ones first, so they win a tie.
    Pattern patterns[4];
  };

  /// What a pattern asks of the busiest rank.
  struct Demand {
    /// What is cut into lanes and chunks.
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
    if (terrain_.size <= 2) return true;
    return terrain_.size <= costs_.most_direct_ranks &&
           (terrain_.nodes == 1 ? terrain_.all_direct : terrain_.widest == 1);
  }

  [[nodiscard]] bool may_be_eager(Collective collective, std::uint64_t bytes) const {
    if (collective == Collective::transfer && bytes > most_eager_transfer) return false;
    return costs_.eager.most_bytes != 0 && bytes <= costs_.eager.most_bytes;
  }

  [[nodiscard]] Demand demand_of(Pattern pattern, std::uint64_t bytes) const {
    using enum Pattern;
    const auto size = static_cast<std::uint64_t>(terrain_.size);
    const std::uint64_t peers = size - 1;
    const std::uint64_t part = divide_up(bytes, size);
    const std::uint64_t far = terrain_.nodes > 1 ? 1 : 0;
    const std::uint64_t near = 1 - far;
    const std::uint64_t borders = far * smaller(static_cast<std::uint64_t>(terrain_.nodes), peers);
    const auto inner = static_cast<std::uint64_t>(terrain_.local_depth);
    const auto outer = static_cast<std::uint64_t>(terrain_.network_depth);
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
        return {
            bytes, smaller<std::uint64_t>(peers, 2) * bytes, bytes / 2, 2 * inner, 2 * outer, 2, 3,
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

  [[nodiscard]] int most_lanes_for(Pattern pattern) const {
    if (is_transfer(pattern)) return costs_.transfer_lanes;
    const bool stays_with_neighbours =
        algorithm_of(pattern) == Algorithm::ring || pattern == Pattern::tree_all_reduce;
    return stays_with_neighbours ? costs_.lanes : costs_.dense_lanes;
  }

  /// Each ring or tree gets equally many lanes.
  [[nodiscard]] int lanes_for(Pattern pattern, std::uint64_t wanted) const {
    const Algorithm algorithm = algorithm_of(pattern);
    const int rings =
        costs_.lanes == 0 ? smaller(terrain_.rings, most_serial_rings) : terrain_.rings;
    const int routes =
        algorithm == Algorithm::direct ? 1 : rings * (algorithm == Algorithm::tree ? 2 : 1);
    const int most = costs_.lanes == 0 ? routes : most_lanes_for(pattern);
    const auto lanes = static_cast<int>(
        smaller(larger<std::uint64_t>(wanted, 1), static_cast<std::uint64_t>(most)));
    return lanes < routes ? lanes : lanes - lanes % routes;
  }

  [[nodiscard]] Choice tune(Pattern pattern, bool eager, std::uint64_t bytes) const {
    const ProtocolCosts& protocol = eager ? costs_.eager : costs_.bulk;
    const Demand demand = demand_of(pattern, bytes);
    std::uint64_t lanes = divide_up(demand.part, protocol.lane_bytes);
    if (is_transfer(pattern)) {
      // Lanes that may have to share a block only pay if their slots are full.
      lanes = larger(smaller(lanes, static_cast<std::uint64_t>(costs_.sure_transfer_lanes)),
                     demand.part / protocol.largest_chunk);
    }
    Choice best{pattern, eager, lanes_for(pattern, lanes), protocol.largest_chunk};
    best.nanoseconds = predict(best, demand);
    for (Choice finer = best; demand.pipelined && (finer.chunk /= 2) >= smallest_chunk;) {
      finer.nanoseconds = predict(finer, demand);
      if (finer.nanoseconds < best.nanoseconds - best.nanoseconds / 32) best = finer;
    }
    return best;
  }

  static std::uint64_t time_for(std::uint64_t bytes, Bandwidth bandwidth) {
    bandwidth = larger<Bandwidth>(bandwidth, 1);
    return bytes / bandwidth * 1000 + bytes % bandwidth * 1000 / bandwidth;
  }

  [[nodiscard]] std::uint64_t predict(const Choice& choice, const Demand& demand) const {
    const ProtocolCosts& protocol = choice.eager ? costs_.eager : costs_.bulk;
    const Algorithm algorithm = algorithm_of(choice.pattern);
    const auto lanes = static_cast<std::uint64_t>(choice.lanes);
    const std::uint64_t share = divide_up(demand.part, lanes);
    const bool unstaged = costs_.zero_copy && !choice.eager && has_sole_step(choice.pattern);
    const std::uint64_t rounds =
        unstaged ? 1 : larger<std::uint64_t>(divide_up(share, choice.chunk), 1);
    const bool networked = costs_.all_by_network || terrain_.nodes > 1;

    const std::uint64_t local_hop = costs_.all_by_network ? protocol.network_hop : protocol.hop;
    // Without queues, only one fence has to wait for data.
    std::uint64_t latency =
        (unstaged ? 1 : demand.hops) * local_hop + demand.network_hops * protocol.network_hop;
    const std::uint64_t chunk = divide_up(share, rounds);
    const Bandwidth links = link_bandwidth(choice);
    if (demand.pipelined && demand.hops + demand.network_hops > 0) {
      latency +=
          (demand.hops + demand.network_hops - 1) * time_for(chunk, protocol.lane_bandwidth) +
          demand.network_hops * time_for(chunk, smaller(links, costs_.network_bandwidth));
    }
    const bool quick = choice.eager && share <= quick_slice(choice.pattern);
    std::uint64_t round_time =
        (quick ? 0 : (unstaged ? 1 : demand.steps)) * protocol.step +
        demand.messages * (networked ? protocol.network_message : protocol.message);
    // A ring's every step waits for the one before.
    const bool in_step = algorithm == Algorithm::ring && !demand.pipelined;
    const std::uint64_t stalls = in_step ? (rounds - 1) * latency : 0;

    const std::uint64_t moved =
        unstaged ? demand.sent / 2 + demand.kept / 2 : demand.sent + demand.kept / 2;
    if (costs_.lanes == 0) round_time *= lanes;
    // A call leaves lanes idle only while the work of each is too little to count.
    const auto workers = static_cast<Bandwidth>(larger(most_lanes_for(choice.pattern), 1));
    const std::uint64_t working =
        time_for(moved, protocol.lane_bandwidth * (costs_.lanes == 0 ? 1 : workers));
    // Of two nodes neither is inner, so a tree's data crosses the network once each way.
    const bool crosses_once = choice.pattern == Pattern::tree_all_reduce && terrain_.nodes == 2;
    std::uint64_t carrying =
        protocol.inflation * larger(time_for(crosses_once ? demand.part : demand.sent, links),
                                    time_for(demand.sent, terrain_.local_bandwidth));
    // One thread of each sender posts all its lanes' messages, and cannot copy meanwhile.
    const std::uint64_t posting =
        (rounds * lanes - 1) * demand.messages * protocol.network_message / senders(choice);
    if (networked)
      carrying = costs_.network_offloads ? larger(carrying, posting) : carrying + posting;
    return costs_.start + latency + round_time +
           larger(working + (rounds - 1) * round_time + stalls, carrying) + 1;
  }

  /// What the links let a rank send.
  [[nodiscard]] Bandwidth link_bandwidth(const Choice& choice) const {
    const bool networked = costs_.all_by_network || terrain_.nodes > 1;
    if (algorithm_of(choice.pattern) == Algorithm::direct) {
      const Bandwidth share = terrain_.ring_bandwidth / static_cast<Bandwidth>(terrain_.widest);
      const Bandwidth links =
          smaller(terrain_.direct_bandwidth, terrain_.nodes > 1 ? share : unlimited_bandwidth);
      return networked ? smaller(links, costs_.network_bandwidth) : links;
    }
    const auto used = static_cast<Bandwidth>(smaller(choice.lanes, terrain_.rings));
    const Bandwidth links = terrain_.ring_bandwidth * used / static_cast<Bandwidth>(terrain_.rings);
    return networked ? smaller(links, costs_.network_bandwidth * senders(choice)) : links;
  }

  /// How many ranks of a node share what one rank's links would carry.
  [[nodiscard]] std::uint64_t senders(const Choice& choice) const {
    if (costs_.all_by_network || algorithm_of(choice.pattern) == Algorithm::direct) return 1;
    return static_cast<std::uint64_t>(
        smaller(smaller(choice.lanes, terrain_.rings), terrain_.widest));
  }

  Terrain terrain_;
  ExecutorCosts costs_;
  Algorithm forced_;
  bool reproducible_;
};

}  // namespace ccl::inline v1::detail
