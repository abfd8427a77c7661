#pragma once

#include "queue_protocol.cuh"

// Runs a collective under the LL or the simple protocol. The code of a step is large, and a copy
// for each primitive would add seconds to the compilation of every user's file. So there is one
// copy, in a loop that asks the algorithm's `run_pass` which primitive comes next. An algorithm
// without a `run_pass` runs straight from its schedule, so a new one needs no kernel.
namespace ccl::inline v1::detail::kernels {

/// Whether the collective kernels of a reduction serve a row. Those of `NoReduction` serve
/// all-reduce too, which is the barrier. Those of an `OrderedReduction` serve only fixed orders.
template <class Reduction, class Row>
inline constexpr bool serves =
    Row::kernel != KernelFamily::none && Row::kernel != KernelFamily::sendrecv &&
    (!is_ordered_reduction<Reduction> || Row::single_reduction || Row::is_pairwise) &&
    (!Row::is_pairwise || (Reduces<Reduction> && growth_of<Reduction> == 1)) &&
    (Row::collective == Collective::all_reduce ||
     Reduces<Reduction> ==
         (Row::collective == Collective::reduce || Row::collective == Collective::reduce_scatter));

/// Calls `visit` with the row that `id` names.
template <class Reduction, class Visit, class Row, class... Rest>
CCL_DEVICE void visit_row(AlgorithmId id, const Visit& visit,
                          AlgorithmList<Row, Rest...> /*rows*/) {
  if constexpr (serves<Reduction, Row>) {
    if (id == algorithm_id<Row>) return visit(Row{});
  }
  if constexpr (sizeof...(Rest) > 0) visit_row<Reduction>(id, visit, AlgorithmList<Rest...>{});
}

/// Returns a step of the schedule, in the shape of the primitive that `run_pass` has for it.
template <class Row>
CCL_DEVICE ScheduleEntry step_of(const Work& work, const Position& me, int index) {
  const ScheduleEntry entry = Row::at(me, work.schedule.root, index);
  if constexpr (HasKernel<Row>) {
    PrimitiveLookup lookup{work, me, index};
    Primitives<Row, PrimitiveLookup> prims{lookup};
    run_pass(prims);
    invariant(lookup.count == entry.steps && lookup.shape == Shape::of(entry.step));
    return {lookup.count, Shape::apply(lookup.shape, entry.step)};
  } else {
    return entry;
  }
}

template <class Reduction>
CCL_DEVICE ScheduleEntry entry_at(const Work& work, const Position& me, int index) {
  ScheduleEntry entry;
  const auto look_up = [&]<class Row>(Row) { entry = step_of<Row>(work, me, index); };
  visit_row<Reduction>(work.schedule.algorithm, look_up, Algorithms{});
  return entry;
}

/// Returns false, on all threads, if a wait was aborted.
template <class Reduction>
CCL_DEVICE bool run_steps(LL<Reduction> protocol) {
  for (int index = 0;;) {
    const ScheduleEntry entry = entry_at<Reduction>(protocol.work, protocol.position(), index);
    if (!protocol.run(entry.step)) return false;
    if (++index < entry.steps) continue;
    if (!protocol.next_pass(entry.step.lag)) return true;
    index = 0;
  }
}

/// The latest steps of a schedule, kept for the next pass. Working a step out takes one warp longer
/// than the block needs to move a small slot, and its code would not fit the instruction cache.
struct StepCache {
  static constexpr int size = 4;

  struct Line {
    int index;
    int steps;
    StepPlan plan;
    /// Each connection thread's latest rank, or -1, and its role.
    int peers[warp_size];
    Role roles[warp_size];
  };

  Line lines[size];
};

/// Returns false, on all threads of the control warp, if a wait was aborted.
template <class Reduction, class Pipeline>
CCL_DEVICE bool run_steps(Simple<Pipeline, growth_of<Reduction>> protocol) {
  StepCache& cache = shared_variable<StepCache>();
  if (lane() < StepCache::size) cache.lines[lane()].index = -1;
  sync_warp();
  for (int index = 0;;) {
    StepCache::Line& line = cache.lines[index % StepCache::size];
    if (line.index != index) {
      const ScheduleEntry entry = entry_at<Reduction>(protocol.work, protocol.position(), index);
      // Other threads may still be reading the line.
      sync_warp();
      if (lane() == 0) {
        line.index = index;
        line.steps = entry.steps;
        line.plan = protocol.plan_of(entry.step);
      }
      line.peers[lane()] = -1;
      sync_warp();
    }
    const auto role_of = [&](int peer) {
      if (line.peers[lane()] != peer) line.roles[lane()] = protocol.role_of(line.plan, peer);
      line.peers[lane()] = peer;
      return line.roles[lane()];
    };
    if (!protocol.run(line.plan, role_of)) return false;
    if (++index < line.steps) continue;
    if (!protocol.next_pass(line.plan.step.lag)) return true;
    index = 0;
  }
}

}  // namespace ccl::inline v1::detail::kernels
