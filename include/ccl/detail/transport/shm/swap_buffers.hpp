#pragma once

#include "../../os/copying.hpp"
#include "../../os/mapping.hpp"

namespace ccl::inline v1::detail {

/// One rank's view of payload buffers that change hands with their message. A rank writes its next
/// payload into the buffer that it has read last, whose lines are still in its cache. A payload in
/// a ring moves between the cores twice: once to be written, and once to be read.
///
/// The buffers go round among a few ranks, each of which supplies an area of them. A rank that
/// sends more than it receives runs out, and uses its links' rings.
class SwapBuffers {
 public:
  static constexpr std::size_t max_ranks = 16;
  static constexpr std::size_t max_count = 4;

  /// Each of the ranks starts with `count` buffers. A payload of less than `min_payload` is read
  /// faster from the message's own slot.
  SwapBuffers(std::size_t largest_payload, std::size_t count, int ranks,
              std::size_t min_payload = 512)
      : min_payload_{min_payload},
        buffer_bytes_{round_up(largest_payload, 2 * cache_line)},
        count_{min(count, max_count)},
        unattached_{ranks} {}

  [[nodiscard]] bool suits(std::size_t payload_bytes) const {
    return payload_bytes >= min_payload_;
  }

  [[nodiscard]] std::size_t area_bytes() const { return count_ * buffer_bytes_; }

  void attach(int rank, std::byte* area, bool is_own) {
    item(areas_, rank).start = area;
    --unattached_;
    for (std::size_t i = 0; is_own && i < count_; ++i)
      keep(static_cast<std::size_t>(rank) * max_count + i);
  }

  /// Returns whether this rank can read every buffer.
  [[nodiscard]] bool is_complete() const { return unattached_ == 0; }
  [[nodiscard]] bool is_unused() const { return is_unused_; }
  [[nodiscard]] bool empty() const { return held_count_ == 0; }

  /// Returns the buffer for the next payload.
  [[nodiscard]] std::byte* next() { return at(held_[held_count_ - 1]); }

  /// Gives that buffer away, and returns its number.
  std::size_t give() { return held_[--held_count_]; }

  /// Takes over a buffer whose message has been read.
  void keep(std::size_t number) { held_[held_count_++] = static_cast<std::uint8_t>(number); }

  [[nodiscard]] std::byte* at(std::size_t number) {
    Area& area = areas_[number / max_count];
    if (!area.is_present) {
      prefault(area.start, area_bytes());
      area.is_present = true;
      is_unused_ = false;
    }
    return area.start + number % max_count * buffer_bytes_;
  }

 private:
  struct Area {
    std::byte* start = nullptr;
    bool is_present = false;
  };

  std::size_t held_count_ = 0;
  std::size_t min_payload_;
  std::size_t buffer_bytes_;
  std::size_t count_;
  int unattached_;
  bool is_unused_ = true;
  std::array<std::uint8_t, max_ranks * max_count> held_{};
  std::array<Area, max_ranks> areas_{};
};

}  // namespace ccl::inline v1::detail
