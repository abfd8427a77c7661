#pragma once

#include <algorithm>

#include "interface.hpp"
#include "layout.hpp"

namespace ccl::inline v1::detail {

/// Orders a group's transfers, and deals them to launches and blocks.
///
/// The first transfer of every queue set comes first, then the second, and so on. So in a group
/// that needs several launches, a receive never waits behind the sends that it would make room for.
/// Each such turn goes by the distance from sender to receiver. That is the same at both ends, so
/// the transfers need not all run at once: the first that is unfinished anywhere runs at both its
/// ends.
class TransferOrder {
 public:
  struct Transfer {
    /// How many of its queue set come before it in the group.
    int turn;
    int distance;
    const DeviceCall* task;

    [[nodiscard]] int queue_set() const {
      return transfer_queue_set(task->call.peer, task->call.sends);
    }
    auto operator<=>(const Transfer&) const = default;
  };

  struct Blocks {
    /// The blocks that the queue sets share, and the most that one may have.
    int shared;
    int for_one_set;
    /// How many blocks surely run at once. Up to that many queue sets have a block each.
    int resident;
  };

  TransferOrder(int rank, int size)
      : rank_{rank}, size_{size}, states_(static_cast<std::size_t>(count_queue_sets(size))) {}

  /// The tasks must outlive the use of the order.
  void sort(std::span<const DeviceCall> tasks) {
    transfers_.clear();
    sets_.clear();
    for (const DeviceCall& task : tasks) {
      const int ahead = task.call.sends ? task.call.peer - rank_ : rank_ - task.call.peer;
      Transfer& added = transfers_.emplace_back(Transfer{0, (ahead + size_) % size_, &task});
      added.turn = state_of(added).transfers++;
      if (added.turn == 0) sets_.push_back(added.queue_set());
    }
    for (const int set : sets_) item(states_, set) = {};
    std::sort(transfers_.begin(), transfers_.end());
  }

  [[nodiscard]] std::span<const Transfer> transfers() const { return transfers_; }
  [[nodiscard]] std::span<const int> queue_sets() const { return sets_; }

  /// Returns how many of the first transfers go into one launch. It ends with a turn if it can, and
  /// never parts a send from the receive of the same distance.
  static std::size_t count_for_launch(std::span<const Transfer> rest) {
    constexpr std::size_t capacity = LongWorkList::capacity;
    if (rest.size() <= capacity) return rest.size();
    std::size_t count = capacity;
    while (count > 0 && rest[count].turn == rest[count - 1].turn) --count;
    if (count > 0) return count;
    return rest[capacity].distance == rest[capacity - 1].distance ? capacity - 1 : capacity;
  }

  /// Sets the blocks of one launch's `works`, and returns how many it has.
  int assign_blocks(std::span<const Transfer> launched, Work* works, Blocks limits) {
    int sets = 0;
    for (std::size_t index = 0; index < launched.size(); ++index) {
      int& wanted = state_of(launched[index]).blocks;
      sets += wanted == 0 ? 1 : 0;
      wanted = max(wanted, works[index].slicing.channels);
    }
    keep_overlapping_receives_in_order(launched);
    // With too many queue sets, each direction deals its own to half of the blocks.
    const int each_way = sets > limits.resident ? limits.resident / 2 : 0;
    const int most = std::clamp(limits.shared / sets, 1, limits.for_one_set);
    std::array<int, 2> dealt{};
    int blocks = 0;
    for (std::size_t index = 0; index < launched.size(); ++index) {
      SetState& set = state_of(launched[index]);
      if (set.first_block < 0) {
        const int way = launched[index].task->call.sends ? 1 : 0;
        set.blocks = each_way != 0 ? 1 : min(set.blocks, most);
        set.first_block = each_way != 0 ? 2 * (item(dealt, way)++ % each_way) + way : blocks;
        blocks = max(blocks, set.first_block + set.blocks);
      }
      works[index].first_block = static_cast<std::uint16_t>(set.first_block);
      works[index].blocks = static_cast<std::uint16_t>(set.blocks);
    }
    for (const Transfer& transfer : launched) state_of(transfer) = {};
    return blocks;
  }

 private:
  /// It has these values between the calls of this class.
  struct SetState {
    int transfers = 0;
    int blocks = 0;
    int first_block = -1;
  };

  SetState& state_of(const Transfer& transfer) { return item(states_, transfer.queue_set()); }

  /// Receives from one peer into one buffer keep their order only within one block.
  void keep_overlapping_receives_in_order(std::span<const Transfer> launched) {
    for (std::size_t index = 0; index < launched.size(); ++index) {
      const Transfer& later = launched[index];
      if (later.turn == 0 || later.task->call.sends) continue;
      for (const Transfer& earlier : launched.first(index)) {
        if (earlier.queue_set() == later.queue_set() &&
            later.task->call.conflicts_with(earlier.task->call))
          state_of(later).blocks = 1;
      }
    }
  }

  int rank_;
  int size_;
  std::vector<SetState> states_;
  std::vector<Transfer> transfers_;
  std::vector<int> sets_;
};

}  // namespace ccl::inline v1::detail
