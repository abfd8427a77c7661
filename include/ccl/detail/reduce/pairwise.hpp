#pragma once

#include <vector>

#include "host_reducer.hpp"

// The pairwise order on the host. It runs a reduction's usual loop on two operands at a time, and
// so needs no code for each type and op.
namespace ccl::inline v1::detail {

/// Room for intermediate results, which stays in the first-level cache unless more is needed.
class BlockRoom {
 public:
  /// It holds `blocks` of equal size, which is a multiple of `granule`.
  BlockRoom(std::size_t blocks, std::size_t granule)
      : block_bytes_{max(sizeof on_stack_ / blocks / granule, std::size_t{1}) * granule},
        on_heap_(blocks * block_bytes_ > sizeof on_stack_ ? blocks * block_bytes_ : 0) {}

  [[nodiscard]] std::size_t block_bytes() const { return block_bytes_; }
  [[nodiscard]] std::byte* data() { return on_heap_.empty() ? on_stack_ : on_heap_.data(); }

 private:
  alignas(64) std::byte on_stack_[12 << 10];
  std::size_t block_bytes_;
  std::vector<std::byte> on_heap_;
};

/// Folds the block at `offset` of two or more operands. `room` has a block for each level.
// NOLINTNEXTLINE(misc-no-recursion): it is only as deep as the tree.
inline void fold_pairwise(const Reducer& reducer, const ReduceTask& task, std::size_t offset,
                          std::byte* room) {
  const std::size_t split = std::bit_floor(task.operands.size() - 1);
  const std::array sides{task.operands.first(split), task.operands.subspan(split)};
  std::array<Operand, 2> pair;
  for (std::size_t i = 0; i < pair.size(); ++i) {
    pair[i] = {sides[i][0].data + offset, sides[i][0].weight};
    if (sides[i].size() == 1) continue;
    fold_pairwise(reducer, {sides[i], room, task.bytes}, offset, room);
    pair[i] = {room, 0};
    room += task.bytes;
  }
  reducer.run(reducer.reduction, {pair, task.result, task.bytes, task.finish});
}

[[gnu::noinline]] inline void reduce_pairwise(const Reducer& reducer, const ReduceTask& task) {
  BlockRoom room{static_cast<std::size_t>(std::bit_width(task.operands.size() - 1)),
                 reducer.granule};
  for (std::size_t done = 0; done < task.bytes; done += room.block_bytes()) {
    const std::size_t bytes = min(room.block_bytes(), task.bytes - done);
    fold_pairwise(reducer, {task.operands, task.result + done, bytes, task.finish}, done,
                  room.data());
  }
}

/// Reduces operands that have the result's type, in the task's order.
inline void reduce_in_order(const Reducer& reducer, const ReduceTask& task) {
  if (task.pairwise && task.operands.size() > 2) return reduce_pairwise(reducer, task);
  reducer.run(reducer.reduction, task);
}

/// Runs any task.
inline void reduce_on_host(const Reducer& reducer, const ReduceTask& task) {
  reducer.widen != nullptr ? reducer.widen(reducer, task) : reduce_in_order(reducer, task);
}

}  // namespace ccl::inline v1::detail
