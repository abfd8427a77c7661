#pragma once

#include <chrono>
#include <cstddef>
#include <cstring>

#include "../base/deadline.hpp"
#include "../os/copying.hpp"

namespace ccl::inline v1::detail {

/// Decides whether a link's payloads go past the caches. Between cores that share no cache that is
/// several times faster than taking each line back from the reader; between those that do it is
/// slower. A virtual machine hides which is the case, and threads move, so it keeps comparing.
class StreamingPolicy {
 public:
  enum class Turn { usual, timed, trial };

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
    const bool should_stream = streamed ? cost > margin * usual_cost_ : usual_cost_ > margin * cost;
    // One copy may have been interrupted, so it takes two votes to change over.
    votes_ = should_stream ? smaller(votes_ + 1, 3) : larger(votes_ - 1, 0);
    interval_ =
        should_stream == streamed ? smaller(2 * interval_, longest_interval) : shortest_interval;
    countdown_ = interval_;
  }

 private:
  /// The reader pays for streaming too, since it finds nothing in a cache.
  static constexpr double margin = 1.6;
  static constexpr int shortest_interval = 4;
  static constexpr int longest_interval = 64;

  int votes_ = 0;
  int interval_ = shortest_interval;
  /// The first payloads fault their pages in.
  int countdown_ = 16;
  double usual_cost_ = 0;
};

/// Copies payloads into memory that another core reads.
class SlotFiller {
 public:
  static constexpr std::size_t fewest_streamed_bytes = 4096;

  [[nodiscard]] bool streams(std::size_t bytes) const {
    return bytes >= fewest_streamed_bytes && policy_.streams();
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) {
    if (bytes >= fewest_streamed_bytes) return copy_large(to, from, bytes);
    std::memcpy(to, from, bytes);
  }

 private:
  using Turn = StreamingPolicy::Turn;

  [[gnu::noinline]] void copy_large(std::byte* to, const std::byte* from, std::size_t bytes) {
    const Turn turn = policy_.next_turn();
    const Clock::time_point start = turn == Turn::usual ? Clock::time_point{} : Clock::now();
    if (policy_.streams() != (turn == Turn::trial)) {
      copy_streaming(to, from, bytes);
    } else {
      copy_cached(to, from, bytes);
    }
    if (turn == Turn::usual) return;
    policy_.record(
        turn, static_cast<double>((Clock::now() - start).count()) / static_cast<double>(bytes));
  }

  StreamingPolicy policy_;
};

}  // namespace ccl::inline v1::detail
