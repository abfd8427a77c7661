#pragma once

#include "../link_errors.hpp"
#include "shared_outbox.hpp"

namespace ccl::inline v1::detail {

/// A link through memory that both ranks map. Each direction has a FIFO of slots, and a ring for
/// payloads that are too long for a slot. If the preferred size of that ring is too small for the
/// largest payloads, those get a second ring, which most links of a large job never touch. A ring's
/// pages are all made present when it is first used. Subclasses supply the memory and a way to wake
/// the peer.
class SlotLink : public Link {
 public:
  static std::size_t memory_needed(const LinkSpec& spec) {
    return 2 * (side_bytes(spec) + swap_buffers(spec).area_bytes());
  }

  /// Sizes a ring that takes payloads of every size, such as the outbox that a rank's links share.
  static PayloadRing payload_ring(const LinkSpec& spec) {
    return {spec.largest_payload, slots, spec.internal.preferred_buffer_bytes};
  }

  /// `first_count` lets tests start the counters just short of wrapping.
  SlotLink(TransportContext& context, const LinkSpec& spec, std::uint32_t first_count = 0)
      : side_bytes_{side_bytes(spec)},
        max_medium_bytes_{max_medium_bytes(spec)},
        medium_{medium_ring(spec)},
        large_{payload_ring(spec)},
        own_swap_{swap_buffers(spec)},
        swap_{spec.internal.common_swap != nullptr ? *spec.internal.common_swap : own_swap_},
        has_swap_areas_{spec.internal.swap_buffers != 0},
        workers_{spec.internal.workers},
        first_count_{first_count},
        context_{context},
        peer_{spec.peer},
        errors_{context, spec.peer} {}

  std::byte* reserve(std::size_t bytes) final {
    if (outbound_ == nullptr) return nullptr;
    if (sent_ - acknowledged_ == slots) {
      // Acquire: the peer has finished reading the slots that it counts.
      acknowledged_ = outbound_->released.load(std::memory_order_acquire) + first_count_;
      if (sent_ - acknowledged_ == slots) return nullptr;
    }
    if (can_swap(bytes)) return swap_.next();
    if (bytes <= max_slot_bytes) return payload_in(slot(outbound_, sent_), bytes);
    // A payload that will be streamed into a ring is built in a staging area behind the rings.
    if (copier_.streams()) return ring_start(outbound_, Area::large_ring) + large_.bytes();
    const Area area = area_for(bytes);
    return ring_start(outbound_, area) + ring(area).next_offset(bytes);
  }

  bool post(const Envelope& envelope, const std::byte* payload) final {
    Slot& target = slot(outbound_, sent_);
    const std::size_t bytes = envelope.payload_bytes;
    Location location{};
    if (own_outbox_ != nullptr && own_outbox_->offset_of(payload) < own_outbox_->ring_bytes()) {
      location = {Area::outbox, own_outbox_->offset_of(payload)};
    } else if (can_swap(bytes)) {
      location = copy_to_swap_buffer(payload, bytes);
    } else if (bytes > max_slot_bytes) {
      location = copy_to_ring(payload, bytes);
    } else if (bytes != 0 && payload != payload_in(target, bytes)) {
      std::memcpy(payload_in(target, bytes), payload, bytes);
    }
    if (bytes > sizeof location)
      std::memcpy(target.small_payload.data(), &location, sizeof location);
    target.envelope = envelope;
    target.acknowledged = received_;
    // Release: publishes the message, and this rank's reading of all that it acknowledges.
    target.sequence.store(sequence_of(sent_++), std::memory_order_release);
    wake_if(outbound_->reader_asleep);
    const std::size_t trailing =
        location.area == Area::slot && bytes > sizeof target.small_payload ? bytes : 0;
    demote_lines(&target, sizeof target + (trailing <= max_demoted_bytes ? trailing : 0));
    prefetch_next_slot(trailing);
    return true;
  }

  Message poll() final {
    if (inbound_ == nullptr) return {};
    Slot& source = slot(inbound_, received_);
    // Acquire: pairs with `post`.
    if (source.sequence.load(std::memory_order_acquire) != sequence_of(received_)) return {};
    const std::size_t bytes = source.envelope.payload_bytes;
    Location location{};
    if (bytes > sizeof location)
      std::memcpy(&location, source.small_payload.data(), sizeof location);
    if (location.area == Area::swap) {
      polled_swap_ = location.offset;
      return {&source.envelope, swap_.at(location.offset)};
    }
    if (swap_.suits(bytes) && !has_swap_areas_) allow_swapping();
    if (location.area == Area::slot) return {&source.envelope, payload_in(source, bytes)};
    const std::byte*& area = inbound_areas_[static_cast<std::size_t>(location.area)];
    if (area == nullptr) area = first_read_of(location.area);
    return {&source.envelope, area + location.offset};
  }

  void release() final {
    // Acknowledgements are piggybacked on messages, which saves fetching the peer's counter.
    const std::uint32_t acknowledged = slot(inbound_, received_).acknowledged;
    if (acknowledged - acknowledged_ <= sent_ - acknowledged_) acknowledged_ = acknowledged;
    if (polled_swap_) swap_.keep(*std::exchange(polled_swap_, {}));
    // Release: pairs with `reserve`.
    inbound_->released.store(++received_ - first_count_, std::memory_order_release);
    wake_if(inbound_->writer_asleep);
  }

  void disarm() override {
    if (outbound_ == nullptr) return;
    inbound_->reader_asleep.store(0, std::memory_order_relaxed);
    outbound_->writer_asleep.store(0, std::memory_order_relaxed);
  }

 protected:
  /// `memory` must be zeroed. The lower rank writes its first half, and the higher rank its second.
  /// A rank that is linked to itself reads what it writes.
  void attach(std::byte* memory) {
    outbound_ = reinterpret_cast<Fifo*>(memory + (context_.rank() < peer_ ? 0 : side_bytes_));
    inbound_ = reinterpret_cast<Fifo*>(memory + (context_.rank() > peer_ ? 0 : side_bytes_));
    if (!has_swap_areas_) return;
    swap_.attach(0, memory + 2 * side_bytes_, context_.rank() < peer_);
    swap_.attach(1, memory + 2 * side_bytes_ + swap_.area_bytes(), context_.rank() > peer_);
  }

  void attach_outboxes(SharedOutbox& own, std::byte* peers) {
    own.attach_swap_area(peer_, peers);
    own_outbox_ = &own;
    peer_outbox_ = peers;
  }

  [[nodiscard]] bool attached() const { return outbound_ != nullptr; }

  /// Two links with the same layout have their slots in the same places.
  [[nodiscard]] static std::array<std::size_t, 2> layout(const LinkSpec& spec) {
    return {memory_needed(spec), side_bytes(spec)};
  }

  /// Returns whether all payloads have fitted into the slots, so that few pages are present.
  [[nodiscard]] bool has_used_only_slots() const {
    return medium_.is_unused() && large_.is_unused() && swap_.is_unused() &&
           inbound_areas_ == decltype(inbound_areas_){};
  }

  /// Returns a function that makes this rank's half of the memory fit to be attached again.
  /// Relaxed: the ranks must meet before they use it.
  [[nodiscard]] Function<void()> make_reset() const {
    return [fifo = outbound_, used = min(sent_ - first_count_, slots)] {
      for (auto* word : {&fifo->released, &fifo->reader_asleep, &fifo->writer_asleep, &fifo->closed,
                         &fifo->reader_swaps})
        word->store(0, std::memory_order_relaxed);
      for (std::uint32_t index = 0; index < used; ++index)
        slot(fifo, index).sequence.store(0, std::memory_order_relaxed);
    };
  }

  /// Asks the peer to wake this rank, and reports a peer that has closed its end or `has_left`
  /// without providing what is needed.
  ///
  /// The flags are relaxed, and a sender reads them without a fence, which would double the cost of
  /// a small message. A sender may therefore miss a peer that falls asleep just before the message
  /// becomes visible. The peer's last poll nearly always sees that message, and its first sleep is
  /// short.
  void prepare_to_sleep(Need need, bool has_left) {
    (need == Need::room ? outbound_->writer_asleep : inbound_->reader_asleep)
        .store(1, std::memory_order_relaxed);
    const bool closed = has_left || inbound_->closed.load(std::memory_order_acquire) != 0;
    if (closed && would_block(*this, need)) errors_.peer_closed();
  }

  /// Must be called before the memory is unmapped. Release: a peer that sees the flag sees every
  /// message.
  void set_closed_flag() { outbound_->closed.store(1, std::memory_order_release); }

  virtual void wake_peer() = 0;

  [[nodiscard]] TransportContext& context() const { return context_; }
  [[nodiscard]] int peer() const { return peer_; }
  LinkErrorReporter& errors() { return errors_; }

 private:
  static constexpr std::uint32_t slots = 8;
  static_assert(slots >= window && (slots & (slots - 1)) == 0);

  enum class Area : std::uint64_t { slot, medium_ring, large_ring, outbox, swap };

  struct Location {
    Area area;
    /// For a swap buffer, this is its number.
    std::uint64_t offset;
  };

  /// One cache line holds the sequence number and, if it is small, the whole message. For a longer
  /// payload, `small_payload` holds its location.
  struct alignas(64) Slot {
    std::atomic<std::uint32_t> sequence;
    std::uint32_t acknowledged;
    Envelope envelope;
    std::array<std::byte, sizeof(Location)> small_payload;
  };
  static_assert(sizeof(Slot) == 64);

  /// The control words of one direction. They are two cache lines apart, since CPUs fetch lines in
  /// pairs.
  struct Fifo {
    alignas(128) std::atomic<std::uint32_t> released;
    alignas(128) std::atomic<std::uint32_t> reader_asleep;
    std::atomic<std::uint32_t> writer_asleep;
    std::atomic<std::uint32_t> closed;
    /// Whether the reader has mapped all swap buffers, if they are not in this link's memory. It is
    /// relaxed, since it guards no data.
    std::atomic<std::uint32_t> reader_swaps;
  };

  /// This is no power of two, or the slots' first lines would compete for one set of the cache.
  static constexpr std::size_t slot_bytes = 4096 - alignof(Fifo);
  static constexpr std::size_t max_slot_bytes = slot_bytes - sizeof(Slot);
  /// Demoting more than this costs the sender more than it saves the reader.
  static constexpr std::size_t max_demoted_bytes = 1024;

  /// Returns 0 if the link needs no ring for medium payloads.
  static std::size_t max_medium_bytes(const LinkSpec& spec) {
    const std::size_t fitting =
        spec.internal.preferred_buffer_bytes / (slots + 1) / alignof(Fifo) * alignof(Fifo);
    const bool is_useful = fitting > max_slot_bytes && fitting < spec.largest_payload;
    return is_useful ? min<std::size_t>(fitting, 32 << 10) : 0;
  }

  static PayloadRing medium_ring(const LinkSpec& spec) {
    return {max_medium_bytes(spec), slots, 0};
  }

  static SwapBuffers swap_buffers(const LinkSpec& spec) {
    return {spec.largest_payload, spec.internal.swap_buffers, 2};
  }

  static std::size_t side_bytes(const LinkSpec& spec) {
    return sizeof(Fifo) + slots * slot_bytes + medium_ring(spec).bytes() +
           payload_ring(spec).bytes() + round_up(spec.largest_payload, alignof(Fifo));
  }

  /// The result is never zero, and never equals the number that the slot had before.
  static std::uint32_t sequence_of(std::uint32_t count) { return count | 0x80000000U; }

  static Slot& slot(Fifo* fifo, std::uint32_t count) {
    return *reinterpret_cast<Slot*>(reinterpret_cast<std::byte*>(fifo + 1) +
                                    count % slots * slot_bytes);
  }

  static std::byte* payload_in(Slot& slot, std::size_t bytes) {
    return bytes <= sizeof slot.small_payload ? slot.small_payload.data()
                                              : reinterpret_cast<std::byte*>(&slot + 1);
  }

  [[nodiscard]] Area area_for(std::size_t bytes) const {
    return bytes <= max_medium_bytes_ ? Area::medium_ring : Area::large_ring;
  }

  PayloadRing& ring(Area area) { return area == Area::medium_ring ? medium_ : large_; }

  std::byte* ring_start(Fifo* fifo, Area area) const {
    return reinterpret_cast<std::byte*>(fifo + 1) + slots * slot_bytes +
           (area == Area::large_ring ? medium_.bytes() : 0);
  }

  [[nodiscard]] bool can_swap(std::size_t bytes) const {
    return swap_.suits(bytes) && !swap_.empty() &&
           (has_swap_areas_ || outbound_->reader_swaps.load(std::memory_order_relaxed) != 0);
  }

  void allow_swapping() {
    if (swap_.is_complete() && inbound_->reader_swaps.load(std::memory_order_relaxed) == 0)
      inbound_->reader_swaps.store(1, std::memory_order_relaxed);
  }

  [[gnu::noinline]] Location copy_to_swap_buffer(const std::byte* payload, std::size_t bytes) {
    std::byte* const buffer = swap_.next();
    if (payload != buffer) copy_with(workers_, &copy_cached, buffer, payload, bytes);
    return {Area::swap, swap_.give()};
  }

  [[gnu::noinline]] Location copy_to_ring(const std::byte* payload, std::size_t bytes) {
    const Area area = area_for(bytes);
    std::byte* const start = ring_start(outbound_, area);
    if (ring(area).is_unused()) prefault(start, ring(area).bytes());
    const std::size_t offset = ring(area).allocate(bytes);
    if (payload != start + offset) copier_.copy(start + offset, payload, bytes, workers_);
    return {area, offset};
  }

  [[gnu::cold]] const std::byte* first_read_of(Area area) {
    const std::byte* const start = area == Area::outbox ? peer_outbox_ : ring_start(inbound_, area);
    prefault(start, area == Area::outbox ? own_outbox_->ring_bytes() : ring(area).bytes());
    return start;
  }

  /// The next message is likely to have the size of the last. Its cache lines can be fetched back
  /// from the reader while this rank waits for an answer.
  void prefetch_next_slot(std::size_t trailing_bytes) const {
    if (sent_ - acknowledged_ != slots)
      prefetch_for_writing(&slot(outbound_, sent_), sizeof(Slot) + trailing_bytes);
  }

  void wake_if(std::atomic<std::uint32_t>& asleep) {
    if (asleep.load(std::memory_order_relaxed) == 0) return;
    asleep.store(0, std::memory_order_relaxed);
    wake_peer();
  }

  std::size_t side_bytes_;
  std::size_t max_medium_bytes_;
  PayloadRing medium_;
  PayloadRing large_;
  SwapBuffers own_swap_;
  SwapBuffers& swap_;
  bool has_swap_areas_;
  /// The number of the swap buffer in which `poll` has found the oldest message's payload.
  std::optional<std::size_t> polled_swap_;
  WorkerPool* workers_;
  std::uint32_t first_count_;
  Fifo* outbound_ = nullptr;
  Fifo* inbound_ = nullptr;
  const SharedOutbox* own_outbox_ = nullptr;
  const std::byte* peer_outbox_ = nullptr;
  /// Where each area starts, once a payload has been read from it.
  std::array<const std::byte*, 4> inbound_areas_{};
  std::uint32_t sent_ = first_count_;
  std::uint32_t acknowledged_ = first_count_;
  std::uint32_t received_ = first_count_;
  TimedCopier copier_ = TimedCopier::to_peer();
  TransportContext& context_;
  int peer_;
  LinkErrorReporter errors_;
};

}  // namespace ccl::inline v1::detail
