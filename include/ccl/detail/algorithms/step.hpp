#pragma once

#include <cstdint>

#include "../util/host_device.hpp"

namespace ccl::inline v1::detail {

/// Up to three named ranks, or every rank but one's own.
class Peers {
 public:
  constexpr Peers() = default;

  /// A negative rank is left out.
  CCL_HOST_DEVICE static constexpr Peers of(int rank) { return {rank < 0 ? 0 : 1, rank, false}; }

  CCL_HOST_DEVICE static constexpr Peers all_but(int rank, int size) {
    return {size - 1, rank, true};
  }

  /// Names one more rank, unless it is negative.
  constexpr void add(int rank) {
    if (rank < 0) return;
    (count_ == 0 ? first_ : (count_ == 1 ? second_ : third_)) = rank;
    ++count_;
  }

  [[nodiscard]] CCL_HOST_DEVICE constexpr int count() const { return count_; }
  [[nodiscard]] CCL_HOST_DEVICE constexpr bool everyone() const { return everyone_; }

  /// Everyone is listed from the next rank on, so that ranks do not all turn to rank 0 first.
  CCL_HOST_DEVICE constexpr int operator[](int index) const {
    if (!everyone_) return index == 0 ? first_ : (index == 1 ? second_ : third_);
    const int rank = first_ + 1 + index;
    return rank > count_ ? rank - count_ - 1 : rank;
  }

  /// The inverse of `operator[]`, or -1.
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
  /// Folds one message from each of `from` and, if `load`, the input's `part`. The result goes to
  /// each of `to` and, if `store`, to the output's `part`.
  reduce,
  /// Sends each of `to` the input's part that has its rank's number.
  scatter,
  /// Stores a message from each of `from` in the output's part that has its rank's number.
  gather,
};

/// What a rank does with one slice of the buffers. A schedule is a short list of these, repeated
/// for as many rounds as the buffers need.
struct Step {
  Peers from{};
  Peers to{};
  int part = 0;
  bool load = false;
  bool store = false;
  /// The result holds every rank's contribution.
  bool finish = false;
  /// How many rounds this step runs behind the first, so that its messages have time to arrive.
  int lag = 0;
  /// Carries the signature alone, in the first round only.
  bool greeting = false;
  Action action = Action::reduce;

  [[nodiscard]] CCL_HOST_DEVICE constexpr int operands() const {
    return from.count() + (load ? 1 : 0);
  }

  /// In a direct schedule, the least lag at which all that it receives was sent in an earlier pass.
  [[nodiscard]] CCL_HOST_DEVICE constexpr int separate_lag() const {
    return lag == 0 && from.count() > 0 ? 1 : lag;
  }

  /// Whether the bytes pass through untouched.
  [[nodiscard]] CCL_HOST_DEVICE constexpr bool only_moves() const {
    return action != Action::reduce || (operands() <= 1 && !finish);
  }

  /// Where a rank's operand stands in the fold. A fold over everyone goes in rank order, so all
  /// ranks that compute it get the same bits.
  [[nodiscard]] CCL_HOST_DEVICE constexpr int position_of(int rank) const {
    if (from.everyone()) return rank;
    const int index = from.index_of(rank);
    return index >= 0 ? index : from.count();
  }
};

/// No schedule deadlocks if each link holds this many messages.
inline constexpr int schedule_window = 4;

}  // namespace ccl::inline v1::detail
