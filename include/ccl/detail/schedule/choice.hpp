#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "../../config.hpp"
#include "call.hpp"

namespace ccl::inline v1::detail {

/// Where one algorithm gives way to the next. It must be the same on every rank.
struct Thresholds {
  int size = 1;
  Algorithm forced = Algorithm::automatic;
  bool reproducible = false;
  /// Every pair has a link so cheap that using all of them at once beats passing data along.
  bool all_pairs = false;
  /// The most that a rank sends in all to save a hop by sending its whole buffer to everyone.
  std::uint64_t one_hop_bytes = 0;
  /// A ring's many hops pay once each carries this much.
  std::uint64_t ring_hop_bytes = 0;
};

constexpr Algorithm choose_algorithm(const Signature& call, bool single_fold,
                                     const Thresholds& limits) {
  const bool reduces = call.op != OpCode::none;
  if (limits.size == 1 || single_fold || (reduces && limits.reproducible)) return Algorithm::direct;

  const bool rooted =
      call.collective == Collective::reduce || call.collective == Collective::broadcast;
  const bool has_tree =
      rooted || call.collective == Collective::all_reduce || call.collective == Collective::barrier;
  if (limits.forced != Algorithm::automatic && (has_tree || limits.forced != Algorithm::tree)) {
    return limits.forced;
  }

  const auto peers = static_cast<std::uint64_t>(limits.size - 1);
  const std::uint64_t bytes = call.count * call.element_size;
  constexpr int few_ranks = 4;
  const bool one_hop =
      (limits.all_pairs || limits.size <= few_ranks) && bytes * peers <= limits.one_hop_bytes;
  // A root that serves everyone itself is a bottleneck, however cheap its links are.
  if (one_hop || peers == 1 || (limits.all_pairs && !rooted)) return Algorithm::direct;
  return has_tree && bytes < peers * limits.ring_hop_bytes ? Algorithm::tree : Algorithm::ring;
}

inline Pattern choose_pattern(const Call& call, const Thresholds& limits) {
  const Algorithm algorithm = choose_algorithm(call.signature, call.single_fold, limits);
  const auto pick = [algorithm](Pattern direct, Pattern ring, Pattern tree) {
    if (algorithm == Algorithm::direct) return direct;
    return algorithm == Algorithm::ring ? ring : tree;
  };
  switch (call.signature.collective) {
    case Collective::all_reduce:
    case Collective::barrier: {
      const auto peers = static_cast<std::uint64_t>(limits.size - 1);
      const bool one_hop = call.signature.bytes() * peers <= limits.one_hop_bytes;
      return pick(one_hop ? Pattern::one_shot_all_reduce : Pattern::two_shot_all_reduce,
                  Pattern::ring_all_reduce, Pattern::tree_all_reduce);
    }
    case Collective::reduce:
      return pick(Pattern::direct_reduce, Pattern::ring_reduce, Pattern::tree_reduce);
    case Collective::broadcast:
      return pick(Pattern::direct_broadcast, Pattern::ring_broadcast, Pattern::tree_broadcast);
    case Collective::all_gather:
    case Collective::all_gather_v:
      return pick(Pattern::direct_all_gather, Pattern::ring_all_gather, Pattern::ring_all_gather);
    case Collective::reduce_scatter:
    case Collective::reduce_scatter_v:
      return pick(Pattern::direct_reduce_scatter, Pattern::ring_reduce_scatter,
                  Pattern::ring_reduce_scatter);
    case Collective::all_to_all:
    case Collective::all_to_all_v:
      return Pattern::direct_all_to_all;
    case Collective::gather:
      return Pattern::direct_gather;
    case Collective::scatter:
      return Pattern::direct_scatter;
    case Collective::transfer:
      break;
  }
  return call.sends ? Pattern::send : Pattern::receive;
}

/// Which algorithm all_reduce takes, from which power of two on.
inline std::string describe_choices(const Thresholds& thresholds) {
  std::string out;
  std::string_view previous;
  for (std::uint64_t bytes = 1; bytes != std::uint64_t{1} << 40; bytes *= 2) {
    const Call call{.signature = {.count = bytes, .element_size = 1, .op = OpCode::sum}};
    const std::string_view name = algorithm_name(choose_pattern(call, thresholds));
    if (name != previous) out += out.empty() ? text(name) : text(", from ", bytes, " B ", name);
    previous = name;
  }
  if (thresholds.reproducible) return out + ", because CCL_REPRODUCIBLE is set";
  return out + (thresholds.forced == Algorithm::automatic ? "" : ", because CCL_ALGO says so");
}

}  // namespace ccl::inline v1::detail
