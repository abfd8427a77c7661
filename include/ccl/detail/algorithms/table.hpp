#pragma once

#include "bruck_reduce_scatter.hpp"
#include "one_shot.hpp"
#include "pairwise_tree.hpp"
#include "recursive_doubling.hpp"
#include "scan.hpp"
#include "tree.hpp"
#include "two_shot.hpp"
#include "uneven.hpp"

namespace ccl::inline v1::detail {

template <class... Rows>
struct AlgorithmList {
  static constexpr int count = sizeof...(Rows);
};

/// The table of algorithms. The cost model, CCL_ALGO, the executors and the tests all read it. Of
/// two rows that cost the same, the first is chosen. See docs/adding-an-algorithm.md.
// clang-format off
using Algorithms = AlgorithmList<
    OneShotAllReduce,
    TwoShotAllReduce,
    DirectReduce,
    DirectBroadcast,
    TwoShotBroadcast,
    DirectAllGather,
    DirectReduceScatter,
    DirectAllToAll,
    DirectGather,
    DirectScatter,
    Send,
    Receive,
    RingAllReduce,
    RingReduce,
    RingBroadcast,
    RingAllGather,
    RingReduceScatter,
    TreeAllReduce,
    TreeReduce,
    TreeBroadcast,
    RecursiveDoubling,
    HalvingDoubling,
    BruckAllGather,
    BruckReduceScatter,
    DirectGatherV,
    DirectScatterV,
    DirectScan<Collective::scan>,
    DirectScan<Collective::exclusive_scan>,
    ChainScan<Collective::scan>,
    ChainScan<Collective::exclusive_scan>,
    PairwiseTree<Collective::all_reduce>,
    PairwiseTree<Collective::reduce>,
    PairwiseTree<Collective::reduce_scatter>>;
// clang-format on

inline constexpr int algorithm_count = Algorithms::count;

/// The index of a row.
enum class AlgorithmId : std::uint8_t {};

template <class Row, class... Rows>
constexpr AlgorithmId find_row(AlgorithmList<Rows...> /*table*/) {
  static_assert((std::is_same_v<Row, Rows> || ...), "this algorithm has no row in the table");
  int index = 0;
  (void)((std::is_same_v<Row, Rows> || ++index == 0) || ...);
  return static_cast<AlgorithmId>(index);
}

template <class Row>
inline constexpr AlgorithmId algorithm_id = find_row<Row>(Algorithms{});

CCL_HOST_DEVICE constexpr bool is_transfer(AlgorithmId id) {
  return id == algorithm_id<Send> || id == algorithm_id<Receive>;
}

/// A row as a value, for host code that picks one at run time. algorithm.hpp explains the members.
struct AlgorithmInfo {
  const char* name;
  const char* variant;
  ScheduleEntry (*at)(const Position&, int root, int index);
  Cost (*cost)(const CostInput&);
  int (*parts)(int size);
  int (*ll_small_messages_per_slot)(int size);
  int zero_copy_step;
  int hops;
  int rounds_per_pass;
  Collective collective;
  KernelFamily kernel;
  Links links;
  bool neighbours_only;
  bool single_reduction;
  bool is_pairwise;
  bool uses_scratch;
  bool overwrites_sent_input;
};

template <class... Rows>
constexpr auto make_infos(AlgorithmList<Rows...> /*table*/) {
  return std::array{AlgorithmInfo{
      Rows::name, Rows::variant, Rows::at, Rows::cost, Rows::parts,
      Rows::ll_small_messages_per_slot, Rows::zero_copy_step, Rows::hops, Rows::rounds_per_pass,
      Rows::collective, Rows::kernel, Rows::links, Rows::neighbours_only, Rows::single_reduction,
      Rows::is_pairwise, Rows::uses_scratch, Rows::overwrites_sent_input}...};
}

inline constexpr std::array algorithm_infos = make_infos(Algorithms{});

constexpr const AlgorithmInfo& info_of(AlgorithmId id) {
  return algorithm_infos[static_cast<std::size_t>(id)];
}

/// Returns how many parts an algorithm's steps refer to, which is also its number of scratch slots.
constexpr int part_count(AlgorithmId id, int size) {
  return has_part_per_rank(info_of(id).collective) ? size : info_of(id).parts(size);
}

}  // namespace ccl::inline v1::detail
