#pragma once

#include "swap_buffers.hpp"

namespace ccl::inline v1::detail {

/// A ring allocator for payloads. The larger the ring is, the likelier a cache line has left its
/// last reader's private cache, so that the writer need not take it from there.
class PayloadRing {
 public:
  /// The ring has at least `wanted_bytes`, and is large enough that `unread` payloads never
  /// overlap.
  PayloadRing(std::size_t largest_payload, std::size_t unread, std::size_t wanted_bytes)
      // A payload that does not fit before the end leaves less than its size unused.
      : bytes_{max((unread + 1) * padded(largest_payload), padded(wanted_bytes))} {}

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  [[nodiscard]] bool is_unused() const { return next_ == 0; }

  /// Returns the offset that the next payload gets if it has this size.
  [[nodiscard]] std::size_t next_offset(std::size_t payload_bytes) const {
    return next_ + payload_bytes <= bytes_ ? next_ : 0;
  }

  std::size_t allocate(std::size_t payload_bytes) {
    const std::size_t offset = next_offset(payload_bytes);
    next_ = offset + padded(payload_bytes);
    return offset;
  }

 private:
  /// CPUs fetch lines in pairs.
  static std::size_t padded(std::size_t bytes) { return round_up(bytes, 2 * cache_line); }

  std::size_t bytes_;
  std::size_t next_ = 0;
};

/// A send buffer that all peers map, so that a payload for all of them is written only once. Each
/// payload must be posted on every link that has joined. The links' limit on unread messages then
/// keeps the ring from overtaking a reader. Behind the ring lie the swap buffers for transfers.
class SharedOutbox {
 public:
  SharedOutbox(const PayloadRing& ring, int rank, int peers, SwapBuffers& swap)
      : ring_{ring}, rank_{rank}, unjoined_{peers}, swap_{swap} {}

  [[nodiscard]] std::size_t ring_bytes() const { return ring_.bytes(); }
  [[nodiscard]] std::size_t bytes() const { return ring_bytes() + swap_.area_bytes(); }

  /// `outbox` is where that rank's outbox is mapped.
  void attach_swap_area(int rank, std::byte* outbox) {
    swap_.attach(rank, outbox + ring_bytes(), rank == rank_);
  }

  /// Returns the descriptor to pass to a peer. The first call creates the memory.
  Result<int> file() {
    if (file_) return file_.get();
    Result<Descriptor> file = create_shared_memory(bytes());
    Result<Mapping> memory = Mapping::shared(file, bytes());
    if (!memory) return memory.error();
    memory_ = std::move(*memory);
    file_ = std::move(*file);
    return file_.get();
  }

  /// Each link calls this once, after it has passed the descriptor to its peer.
  void join() {
    if (--unjoined_ != 0) return;
    file_ = {};
    attach_swap_area(rank_, memory_.data());
  }

  /// Returns whether `put` is possible and worthwhile for a payload that goes to all peers.
  [[nodiscard]] bool accepts(std::size_t payload_bytes) const {
    return unjoined_ == 0 && payload_bytes >= min_bytes;
  }

  /// Copies a payload in, and returns the pointer to post. Every link must have room for the
  /// message.
  const std::byte* put(const std::byte* payload, std::size_t payload_bytes, WorkerPool* workers) {
    if (ring_.is_unused()) prefault(memory_.data(), ring_bytes());
    std::byte* const target = memory_.data() + ring_.allocate(payload_bytes);
    if (payload_bytes >= min_timed_bytes) {
      copier_.copy(target, payload, payload_bytes, workers);
    } else {
      copy_cached(target, payload, payload_bytes);
    }
    return target;
  }

  /// Call this after posting. The next payload is likely to have the size of the last. If that was
  /// short, its cache lines can be fetched back from the readers while this rank waits for an
  /// answer.
  void prefetch_next(std::size_t last_bytes) const {
    if (last_bytes <= max_prefetch_bytes)
      prefetch_for_writing(memory_.data() + ring_.next_offset(last_bytes), last_bytes);
  }

  /// Returns the offset of a payload in the ring, or at least `ring_bytes()` if it is elsewhere.
  [[nodiscard]] std::size_t offset_of(const std::byte* payload) const {
    return reinterpret_cast<std::uintptr_t>(payload) -
           reinterpret_cast<std::uintptr_t>(memory_.data());
  }

 private:
  /// A shorter payload is read faster from the message's own slot.
  static constexpr std::size_t min_bytes = 256;
  static constexpr std::size_t min_timed_bytes = 4096;
  static constexpr std::size_t max_prefetch_bytes = 4096;

  PayloadRing ring_;
  int rank_;
  int unjoined_;
  SwapBuffers& swap_;
  Descriptor file_;
  Mapping memory_;
  TimedCopier copier_ = TimedCopier::to_peer();
};

}  // namespace ccl::inline v1::detail
