#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "../../os/mapping.hpp"
#include "../../os/timed_copier.hpp"
#include "payload_ring.hpp"

namespace ccl::inline v1::detail {

/// Memory of one process that all its peers read, so that a payload for all is written only once.
/// Each payload must be posted on every link that has joined. Their limit on unread messages is
/// then what keeps the ring from overtaking a reader.
class SharedOutbox {
 public:
  SharedOutbox(const PayloadRing& ring, int peers) : ring_{ring}, missing_{peers} {}

  [[nodiscard]] std::size_t bytes() const { return ring_.bytes(); }

  /// What to pass to a peer. The memory is made for the first that asks.
  Result<int> file() {
    if (file_) return file_.get();
    Result<Descriptor> file = create_shared_memory(bytes());
    if (!file) return file.error();
    Result<Mapping> memory = Mapping::shared(*file, bytes());
    if (!memory) return memory.error();
    memory_ = std::move(*memory);
    file_ = std::move(*file);
    return file_.get();
  }

  /// Once for each link that has passed the file on.
  void join() {
    if (--missing_ == 0) file_ = {};
  }

  /// Whether `put` pays for a payload to all peers.
  [[nodiscard]] bool suits(std::size_t payload_bytes) const {
    return missing_ == 0 && payload_bytes >= min_bytes;
  }

  /// Only when every link has room for the message. Returns what to post.
  const std::byte* put(const std::byte* payload, std::size_t payload_bytes) {
    std::byte* const room = memory_.data() + ring_.take(payload_bytes);
    if (payload_bytes >= min_timed_bytes) {
      filler_.copy(room, payload, payload_bytes);
    } else {
      copy_cached(room, payload, payload_bytes);
    }
    return room;
  }

  /// After posting. The next payload is likely to be like the last. If that was short, its lines
  /// can come back from the readers' caches while this rank waits for an answer.
  void claim_next(std::size_t last_bytes) const {
    if (last_bytes <= max_claimed_bytes)
      prefetch_for_writing(memory_.data() + ring_.place(last_bytes), last_bytes);
  }

  /// Where a payload is in this memory, or `bytes()` and more if it is elsewhere.
  [[nodiscard]] std::size_t offset_of(const std::byte* payload) const {
    return reinterpret_cast<std::uintptr_t>(payload) -
           reinterpret_cast<std::uintptr_t>(memory_.data());
  }

 private:
  /// A few lines are quicker read from beside the message's own.
  static constexpr std::size_t min_bytes = 256;
  static constexpr std::size_t min_timed_bytes = 4096;
  static constexpr std::size_t max_claimed_bytes = 4096;

  PayloadRing ring_;
  int missing_;
  Descriptor file_;
  Mapping memory_;
  TimedCopier filler_ = TimedCopier::to_peer();
};

}  // namespace ccl::inline v1::detail
