#pragma once

#include <cstddef>

#include "../util/deadline.hpp"
#include "copying.hpp"

namespace ccl::inline v1::detail {

/// Decides whether copies use non-temporal (streaming) stores. These are several times faster on
/// some CPUs and between some cores, and slower elsewhere. A virtual machine hides which is the
/// case, and threads migrate, so the policy keeps measuring both ways.
class StreamingPolicy {
 public:
  enum class Mode { usual, timed, trial };

  /// The policy streams while that is `margin` times as fast as a cached copy.
  explicit StreamingPolicy(double margin) : margin_{margin} {}

  [[nodiscard]] bool streams() const { return votes_ > 1; }

  /// Says how to make the next copy. Each timed copy is followed by a trial of the other way.
  Mode next_mode() {
    if (--countdown_ > 1) return Mode::usual;
    return countdown_ == 1 ? Mode::timed : Mode::trial;
  }

  /// `cost` is the time per byte.
  void record(Mode mode, double cost) {
    if (mode == Mode::timed) {
      usual_cost_ = cost;
      return;
    }
    const bool streamed = streams();
    const bool should_stream =
        streamed ? cost > margin_ * usual_cost_ : usual_cost_ > margin_ * cost;
    // One copy may have been interrupted, so it takes two votes to change over.
    votes_ = should_stream ? min(votes_ + 1, 3) : max(votes_ - 1, 0);
    const int max_interval = streamed ? max_streaming_interval : max_cached_interval;
    interval_ = should_stream == streamed ? min(2 * interval_, max_interval) : min_interval;
    countdown_ = interval_;
  }

 private:
  static constexpr int min_interval = 4;
  static constexpr int max_cached_interval = 64;
  /// Where streaming pays, a trial can cost as much as ten copies.
  static constexpr int max_streaming_interval = 512;

  double margin_;
  int votes_ = 0;
  int interval_ = min_interval;
  /// The first copies are not timed, since they take page faults.
  int countdown_ = 16;
  double usual_cost_ = 0;
};

/// Makes a series of long copies, through the caches or past them, whichever proves faster.
class TimedCopier {
 public:
  /// Copies into memory that another core reads. Streaming must win by a wide margin, since it also
  /// costs the reader cache misses.
  static TimedCopier to_peer() { return {&copy_cached, 3}; }
  /// Copies into a buffer that no cache can hold.
  static TimedCopier to_memory() { return {&copy_distant, 1}; }

  [[nodiscard]] bool streams() const { return policy_.streams(); }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) {
    const Mode mode = policy_.next_mode();
    const Clock::time_point start = mode == Mode::usual ? Clock::time_point{} : Clock::now();
    if (policy_.streams() != (mode == Mode::trial)) {
      copy_streaming(to, from, bytes);
    } else {
      cached_copy_(to, from, bytes);
    }
    if (mode == Mode::usual) return;
    policy_.record(
        mode, static_cast<double>((Clock::now() - start).count()) / static_cast<double>(bytes));
  }

 private:
  using Mode = StreamingPolicy::Mode;
  using Copy = void (*)(std::byte*, const std::byte*, std::size_t);

  TimedCopier(Copy cached_copy, double margin) : cached_copy_{cached_copy}, policy_{margin} {}

  Copy cached_copy_;
  StreamingPolicy policy_;
};

}  // namespace ccl::inline v1::detail
