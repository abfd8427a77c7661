#pragma once

#include <cstdint>

#include "../util/host_device.hpp"

namespace ccl::inline v1::detail {

/// The peers of a step: up to three ranks, all ranks but the own, or all lower ranks.
class Peers {
 public:
  constexpr Peers() = default;

  /// Returns one peer, or none if `rank` is negative.
  CCL_HOST_DEVICE static constexpr Peers of(int rank) { return {rank < 0 ? 0 : 1, rank, false}; }

  /// Returns those of the two that are not negative, in this order.
  CCL_HOST_DEVICE static constexpr Peers of(int first, int second) {
    Peers peers = of(first < 0 ? second : first);
    if (first < 0 || second < 0) return peers;
    peers.second_ = second;
    peers.count_ = 2;
    return peers;
  }

  CCL_HOST_DEVICE static constexpr Peers all_but(int rank, int size) {
    return {size - 1, rank, true};
  }

  /// Returns the ranks below `rank`, which are all the others of the first `rank + 1`. Only a
  /// step's `from` may be this.
  static constexpr Peers below(int rank) { return all_but(rank, rank + 1); }

  /// Adds a rank, unless it is negative. There is room for three.
  constexpr void add(int rank) {
    if (rank < 0) return;
    if (count_ == 3) __builtin_trap();
    (count_ == 0 ? first_ : (count_ == 1 ? second_ : third_)) = rank;
    ++count_;
  }

  [[nodiscard]] CCL_HOST_DEVICE constexpr int count() const { return count_; }
  [[nodiscard]] CCL_HOST_DEVICE constexpr bool everyone() const { return everyone_; }

  /// All ranks are listed from the next one on, so that not every rank sends to rank 0 first.
  CCL_HOST_DEVICE constexpr int operator[](int index) const {
    if (!everyone_) return index == 0 ? first_ : (index == 1 ? second_ : third_);
    const int rank = first_ + 1 + index;
    return rank > count_ ? rank - count_ - 1 : rank;
  }

  /// Returns the index of a rank, or -1 if it is not listed.
  [[nodiscard]] CCL_HOST_DEVICE constexpr int index_of(int rank) const {
    if (!everyone_) return rank == first_ ? 0 : (rank == second_ ? 1 : (rank == third_ ? 2 : -1));
    if (rank > count_) return -1;
    return rank < first_ ? rank + count_ - first_ : rank - first_ - 1;
  }

 private:
  CCL_HOST_DEVICE constexpr Peers(int count, int first, bool everyone)
      : count_{count}, first_{first}, everyone_{everyone} {}

  int count_ = 0;
  int first_ = -1;
  int second_ = -1;
  int third_ = -1;
  bool everyone_ = false;
};

enum class Action : std::uint8_t {
  /// Reduces one message from each of `from` and, if `load`, the input's `part`. The result goes to
  /// each of `to` and, if `store`, to the output's `part`. A single operand is just passed on.
  reduce,
  /// Sends each of `to` the input's part that has its rank's number.
  scatter,
  /// Stores a message from each of `from` in the output's part that has its rank's number.
  gather,
  /// Copies parts of the input to their `slots` in scratch, and from there to the output.
  to_scratch,
  from_scratch,
};

/// A range of slots in scratch, which scratch.hpp explains.
struct Slots {
  int first = 0;
  int count = 0;
};

/// What a rank does with one slice of the buffers. A schedule is a short list of these, repeated
/// for as many rounds as the buffers need.
struct Step {
  Peers from{};
  Peers to{};
  int part = 0;
  bool load = false;
  bool store = false;
  /// The result holds every rank's contribution, so `avg` divides here. It is NCCL's `postOp`.
  /// In an exclusive scan, it makes `init` the first operand, and there need be no other.
  bool finish = false;
  /// How many rounds this step runs behind the first, so that its messages have time to arrive.
  int lag = 0;
  /// The step sends or receives only the call's signature, and only in the first round.
  bool header_only = false;
  Action action = Action::reduce;
  /// If there are any, `load` and `store` refer to them, and each message holds them all.
  Slots slots{};
  /// The slots that it loads hold results, not input. Only input carries its rank's weight.
  bool partial = false;
  /// What it loads is the first operand, not the last. Two ranks that reduce the same operands get
  /// the same bits only if they take them in the same order.
  bool own_first = false;
  /// It writes the message that it receives to the output's `part`, and only sends the result.
  bool stores_received = false;

  [[nodiscard]] CCL_HOST_DEVICE constexpr int operands() const {
    return from.count() + (load ? 1 : 0);
  }

  /// In a direct schedule, returns the least lag at which its messages were sent in an earlier
  /// pass.
  [[nodiscard]] CCL_HOST_DEVICE constexpr int separate_lag() const {
    return lag == 0 && from.count() > 0 ? 1 : lag;
  }

  /// Returns whether the step only copies bytes.
  [[nodiscard]] CCL_HOST_DEVICE constexpr bool only_moves() const {
    return action != Action::reduce || (operands() <= 1 && !finish);
  }

  /// Returns the index of a rank's operand. A reduction over all ranks goes in rank order, so all
  /// ranks that compute it get the same bits.
  [[nodiscard]] CCL_HOST_DEVICE constexpr int position_of(int rank) const {
    if (from.everyone()) return rank;
    const int index = from.index_of(rank);
    return own_first ? index + 1 : (index >= 0 ? index : from.count());
  }
};

/// No schedule deadlocks if each link holds this many messages.
inline constexpr int schedule_window = 4;

}  // namespace ccl::inline v1::detail
