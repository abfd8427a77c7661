#pragma once

#include <chrono>
#include <cstddef>

#include "../util/deadline.hpp"
#include "copying.hpp"

namespace ccl::inline v1::detail {

/// Decides whether copies go past the caches. That is several times faster on some CPUs and between
/// some cores, and slower elsewhere. A virtual machine hides which is the case, and threads move,
/// so it keeps comparing.
class StreamingPolicy {
 public:
  enum class Turn { usual, timed, trial };

  /// It streams while that is `margin` times as fast.
  explicit StreamingPolicy(double margin) : margin_{margin} {}

  [[nodiscard]] bool streams() const { return votes_ > 1; }

  /// A trial of the other way follows each timed copy.
  Turn next_turn() {
    if (--countdown_ > 1) return Turn::usual;
    return countdown_ == 1 ? Turn::timed : Turn::trial;
  }

  /// `cost` is the time for a byte.
  void record(Turn turn, double cost) {
    if (turn == Turn::timed) {
      usual_cost_ = cost;
      return;
    }
    const bool streamed = streams();
    const bool should_stream =
        streamed ? cost > margin_ * usual_cost_ : usual_cost_ > margin_ * cost;
    // One copy may have been interrupted, so it takes two votes to change over.
    votes_ = should_stream ? min(votes_ + 1, 3) : max(votes_ - 1, 0);
    const int longest = streamed ? longest_streaming_interval : longest_cached_interval;
    interval_ = should_stream == streamed ? min(2 * interval_, longest) : shortest_interval;
    countdown_ = interval_;
  }

 private:
  static constexpr int shortest_interval = 4;
  static constexpr int longest_cached_interval = 64;
  /// Where streaming pays, a trial can cost as much as ten copies.
  static constexpr int longest_streaming_interval = 512;

  double margin_;
  int votes_ = 0;
  int interval_ = shortest_interval;
  /// The first copies fault their pages in.
  int countdown_ = 16;
  double usual_cost_ = 0;
};

/// Makes a series of long copies, through the caches or past them, whichever proves faster.
class TimedCopier {
 public:
  /// Into memory that another core reads. That pays for streaming too, since it finds nothing in a
  /// cache.
  static TimedCopier to_peer() { return {&copy_cached, 3}; }
  /// Into a buffer that no cache can hold.
  static TimedCopier to_memory() { return {&copy_distant, 1}; }

  [[nodiscard]] bool streams() const { return policy_.streams(); }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) {
    const Turn turn = policy_.next_turn();
    const Clock::time_point start = turn == Turn::usual ? Clock::time_point{} : Clock::now();
    if (policy_.streams() != (turn == Turn::trial)) {
      copy_streaming(to, from, bytes);
    } else {
      through_caches_(to, from, bytes);
    }
    if (turn == Turn::usual) return;
    policy_.record(
        turn, static_cast<double>((Clock::now() - start).count()) / static_cast<double>(bytes));
  }

 private:
  using Turn = StreamingPolicy::Turn;
  using Copy = void (*)(std::byte*, const std::byte*, std::size_t);

  TimedCopier(Copy through_caches, double margin)
      : through_caches_{through_caches}, policy_{margin} {}

  Copy through_caches_;
  StreamingPolicy policy_;
};

}  // namespace ccl::inline v1::detail
