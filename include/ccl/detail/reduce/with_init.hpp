#pragma once

#include "host_reducer.hpp"

// The reduction of an exclusive scan. In a step with `finish`, `init` is the first operand.
namespace ccl::inline v1::detail {

/// `Size` is that of the user's element, which may be an array of the reduction's.
template <class Reduction, std::size_t Size>
struct ReductionWithInit {
  Reduction reduction;
  /// The loop for the steps without `finish`.
  ReduceFunction plain;
  std::byte init[Size];
};

template <class Reduction, std::size_t Size>
CCL_UNFUSED void reduce_with_init(const void* erased, const ReduceTask& shared_task) {
  using Value = typename Reduction::Value;
  const auto& [reduction, plain, init] =
      *static_cast<const ReductionWithInit<Reduction, Size>*>(erased);
  if (!shared_task.finish) return plain(&reduction, shared_task);
  const StandardFloatMode mode;
  // The compiler knows that the stores below cannot change this copy.
  const ReduceTask task = shared_task;
  std::size_t offset = 0;
  if constexpr (std::is_trivial_v<Value> && 32 % Size == 0) {
    constexpr std::size_t width = 32 / sizeof(Value);
    constexpr std::size_t block = 8 * width;
    for (; offset + block * sizeof(Value) <= task.bytes; offset += block * sizeof(Value)) {
      typename Reduction::Accumulator totals[block];
      for (std::size_t i = 0; i < block; ++i)
        totals[i] =
            reduction.to_accumulator(load_unaligned<Value>(init + i * sizeof(Value) % Size), 0);
      for (const Operand& next : task.operands)
        reduce_pass<width, NoHalves, false, false, false>(reduction, task, next, offset, block,
                                                          totals);
      for (std::size_t i = 0; i < block; ++i) {
        const Value result = reduction.finish(totals[i]);
        std::memcpy(task.result + offset + i * sizeof result, &result, sizeof result);
      }
    }
  }
  for (; offset < task.bytes; offset += sizeof(Value)) {
    const auto first = reduction.to_accumulator(load_unaligned<Value>(init + offset % Size), 0);
    fold_element(reduction, first, task.operands, task, offset);
  }
}

template <class Reduction, class T>
auto with_init(const BoundReduction<Reduction>& bound, const T& init) {
  BoundReduction<ReductionWithInit<Reduction, sizeof(T)>> result{
      {bound.reduction, make_reducer(bound.reduction).run, {}}, bound.weight};
  std::memcpy(result.reduction.init, static_cast<const void*>(&init), sizeof init);
  return result;
}

/// Slices hold whole elements of the user's, so that each starts at the start of `init`.
template <class Reduction, std::size_t Size>
Reducer make_reducer(const ReductionWithInit<Reduction, Size>& reduction) {
  return {&reduce_with_init<Reduction, Size>, &reduction, granule_of(Size)};
}

}  // namespace ccl::inline v1::detail
