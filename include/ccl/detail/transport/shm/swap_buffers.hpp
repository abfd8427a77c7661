#pragma once

#include "../../os/copying.hpp"
#include "../../os/mapping.hpp"

namespace ccl::inline v1::detail {

/// One end's view of a link's payload buffers that change hands with their message. A rank writes
/// its next payload into the buffer that it has read last, whose lines are still in its cache. A
/// payload in a ring moves between the cores twice: once to be written, and once to be read.
///
/// If more messages go one way than the other, the sender runs out and uses its ring.
class SwapBuffers {
 public:
  static constexpr std::size_t max_count = 4;

  /// Each end starts with `count` buffers.
  SwapBuffers(std::size_t largest_payload, std::size_t count)
      : buffer_bytes_{round_up(largest_payload, 2 * cache_line)}, count_{min(count, max_count)} {}

  [[nodiscard]] std::size_t bytes() const { return 2 * count_ * buffer_bytes_; }

  void attach(std::byte* memory, bool is_lower_rank) {
    memory_ = memory;
    for (held_ = 0; held_ < count_; ++held_)
      offsets_[held_] = ((is_lower_rank ? 0 : count_) + held_) * buffer_bytes_;
  }

  [[nodiscard]] bool is_unused() const { return !is_present_; }
  [[nodiscard]] bool empty() const { return held_ == 0; }

  /// Returns the buffer for the next payload.
  [[nodiscard]] std::byte* next() { return at(offsets_[held_ - 1]); }

  /// Gives that buffer to the peer, and returns its offset.
  std::size_t give() { return offsets_[--held_]; }

  /// Takes over a buffer whose message has been read.
  void keep(std::size_t offset) { offsets_[held_++] = offset; }

  [[nodiscard]] std::byte* at(std::size_t offset) {
    if (!std::exchange(is_present_, true)) prefault(memory_, bytes());
    return memory_ + offset;
  }

 private:
  std::size_t buffer_bytes_;
  std::size_t count_;
  std::byte* memory_ = nullptr;
  bool is_present_ = false;
  std::size_t held_ = 0;
  std::array<std::size_t, 2 * max_count> offsets_{};
};

}  // namespace ccl::inline v1::detail
