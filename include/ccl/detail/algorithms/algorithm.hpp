#pragma once

#include "position.hpp"
#include "signature.hpp"

namespace ccl::inline v1::detail {

/// The kernels that run an algorithm on device memory.
enum class KernelFamily : std::uint8_t {
  /// It runs on host memory only.
  none,
  /// The LL and Simple kernels, which run any schedule that needs no scratch.
  generic,
  /// The same, for a schedule whose passes can also be separate launches. See `separate_passes`.
  direct,
  sendrecv,
};

/// The links that an algorithm uses: between some pairs of its own choosing, between all pairs, or
/// along the plan's rings or trees.
enum class Links : std::uint8_t { some_pairs, all_pairs, rings, trees };

/// What a schedule returns for an index: the rank's number of steps, and the step at that index.
struct ScheduleEntry {
  int steps = 0;
  Step step{};
};

/// The call and the machine for which an algorithm states its cost.
struct CostInput {
  /// The size of the larger buffer, and that size divided by the number of ranks.
  std::uint64_t bytes = 0;
  std::uint64_t part = 0;
  std::uint64_t size = 1;
  std::uint64_t peers = 0;
  std::uint64_t nodes = 1;
  /// The most levels of a tree within a node, and between nodes.
  std::uint64_t local_depth = 0;
  std::uint64_t network_depth = 0;
  /// See `ExecutorCosts`.
  bool shares_payloads = false;
  bool has_small_kernels = false;
};

/// What an algorithm asks of the busiest rank. The cost model turns this into a time.
struct Cost {
  /// The size of one part, which is what channels and rounds divide.
  std::uint64_t part = 0;
  /// The bytes that the rank sends, and those that it reduces or copies besides.
  std::uint64_t sent = 0;
  std::uint64_t copied = 0;
  /// The hops on the longest path.
  std::uint64_t hops = 1;
  /// How many of those hops leave a node, if the job has several. By default all do.
  std::uint64_t network_hops = hops;
  /// The steps and the messages of one round.
  std::uint64_t steps = 1;
  std::uint64_t messages = 1;
  /// The bytes that cross the busiest link.
  std::uint64_t link_bytes = sent;
  /// Chunks follow each other down a chain, so smaller chunks fill the chain sooner.
  bool pipelined = false;
  /// Each step waits for the one before, so every round pays for all the hops.
  bool lockstep = false;
  /// If this is false, the cost model never chooses the algorithm.
  bool usable = true;
};

/// The base of every row of the table in table.hpp. A row is one algorithm for one collective. It
/// defines the four members below, and redefines those defaults that do not suit it.
///
///   static constexpr const char* name;       the value of CCL_ALGO that forces it
///   static constexpr Collective collective;  it also serves those whose `base_collective` this is
///   CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position&, int root, int index);
///   static constexpr Cost cost(const CostInput&);
///
/// `at` is the schedule. A rank's last step must have its longest lag.
struct AlgorithmDefaults {
  /// Tells apart rows of one name and collective in logs.
  static constexpr const char* variant = "";
  static constexpr KernelFamily kernel = KernelFamily::none;
  static constexpr Links links = Links::some_pairs;
  /// It talks only to its neighbours in the channel's ring or tree, whatever the root.
  static constexpr bool neighbours_only = false;
  /// All contributions to an element meet in one step, in rank order.
  static constexpr bool single_reduction = false;
  /// Its steps fold two operands each, in the pairwise order. It serves only calls that need that.
  static constexpr bool is_pairwise = false;
  /// Its steps use scratch. Only the host executor has that.
  static constexpr bool uses_scratch = false;
  /// In place, it may overwrite input that a peer has not yet received, so links must copy it.
  static constexpr bool overwrites_sent_input = true;
  /// The index of the step that all data passes through, or -1. Kernels that can address each
  /// other's buffers run only that step, on the part that has their rank's number.
  static constexpr int zero_copy_step = -1;
  /// For the direct kernels: the hops from an input to an output.
  static constexpr int hops = 1;
  /// Under the Simple protocol, a kernel runs each step for this many rounds before the next step.
  /// Where each step waits for the one before, the other rounds fill that wait.
  static constexpr int rounds_per_pass = 1;
  /// What a rank sends to all others in one step, they only gather. A kernel may write it once, and
  /// let them fetch it.
  static constexpr bool ends_in_all_gather = false;

  /// Into how many equal parts it cuts a buffer that does not already have a part for each rank.
  static constexpr int parts(int /*size*/) { return 1; }
  /// How many messages share a slot in its small-message kernel, or 0 if it has no such kernel.
  static constexpr int ll_small_messages_per_slot(int /*size*/) { return 0; }
};

/// Puts a header-only step before and after a rooted schedule. A rank that only sends would finish
/// without learning that the others are in another call, so it also receives a header from the rank
/// before it in the ring. `inner` is the schedule's entry for `index - 1`.
CCL_HOST_DEVICE_LARGE constexpr ScheduleEntry with_header_check(const Position& position, int index,
                                                                const ScheduleEntry& inner,
                                                                bool only_sends,
                                                                bool next_only_sends) {
  const int steps = inner.steps + 2;
  if (index > 0 && index < steps - 1) return {steps, inner.step};
  const bool alone = position.size == 1;
  return {steps,
          {.from = Peers::of(index > 0 && only_sends && !alone ? position.previous : -1),
           .to = Peers::of(index == 0 && next_only_sends && !alone ? position.next : -1),
           .lag = index > 0 ? inner.step.lag : 0,
           .header_only = true}};
}

}  // namespace ccl::inline v1::detail
