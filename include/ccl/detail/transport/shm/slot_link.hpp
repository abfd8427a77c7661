#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "../../../transport.hpp"
#include "../../os/timed_copier.hpp"
#include "../../util/host_device.hpp"
#include "shared_outbox.hpp"

namespace ccl::inline v1::detail {

/// A link through memory that both ranks map: a ring of slots each way, and one of the payloads
/// that are too long for a slot. Subclasses supply the memory and a way to wake the peer.
class SlotLink : public Link {
 public:
  static std::size_t memory_needed(const LinkSpec& spec) { return 2 * side_bytes(spec); }

  /// Of each way, and of the outbox that a rank's links share.
  static PayloadRing payload_ring(const LinkSpec& spec) {
    return {spec.largest_payload, slots, spec.internal.worthwhile_bytes};
  }

  /// `first_count` lets tests start the counters just short of wrapping.
  explicit SlotLink(const LinkSpec& spec, std::uint32_t first_count = 0)
      : side_bytes_{side_bytes(spec)}, payloads_{payload_ring(spec)}, first_count_{first_count} {}

  std::byte* reserve(std::size_t bytes) final {
    if (outbound_ == nullptr) return nullptr;
    if (sent_ - acknowledged_ == slots) {
      // Acquire: the peer has finished reading the slots that it counts.
      acknowledged_ = outbound_->released.load(std::memory_order_acquire) + first_count_;
      if (sent_ - acknowledged_ == slots) return nullptr;
    }
    if (bytes <= max_slot_bytes) return payload_in(slot(outbound_, sent_), bytes);
    // What is streamed is built after the ring.
    return long_payloads(outbound_) +
           (filler_.streams() ? payloads_.bytes() : payloads_.place(bytes));
  }

  bool post(const Envelope& envelope, const std::byte* payload) final {
    Slot& target = slot(outbound_, sent_);
    const std::size_t bytes = envelope.payload_bytes;
    Whereabouts where{};
    if (own_outbox_ != nullptr && own_outbox_->offset_of(payload) < own_outbox_->bytes()) {
      where = {Area::outbox, own_outbox_->offset_of(payload)};
    } else if (bytes > max_slot_bytes) {
      where = {Area::ring, fill_long(payload, bytes)};
    } else if (bytes != 0 && payload != payload_in(target, bytes)) {
      std::memcpy(payload_in(target, bytes), payload, bytes);
    }
    if (bytes > sizeof where) std::memcpy(target.small_payload.data(), &where, sizeof where);
    target.envelope = envelope;
    target.acknowledged = received_;
    // Release: publishes the message, and this rank's reading of all that it acknowledges.
    target.stamp.store(stamp_of(sent_++), std::memory_order_release);
    wake_if(outbound_->reader_asleep);
    const std::size_t trailing =
        where.area == Area::slot && bytes > sizeof target.small_payload ? bytes : 0;
    hand_over(&target, sizeof target + (trailing <= max_handed_bytes ? trailing : 0));
    claim_next_slot(trailing);
    return true;
  }

  Message poll() final {
    if (inbound_ == nullptr) return {};
    Slot& source = slot(inbound_, received_);
    // Acquire: pairs with `post`.
    if (source.stamp.load(std::memory_order_acquire) != stamp_of(received_)) return {};
    const std::size_t bytes = source.envelope.payload_bytes;
    Whereabouts where{};
    if (bytes > sizeof where) std::memcpy(&where, source.small_payload.data(), sizeof where);
    if (where.area == Area::slot) return {&source.envelope, payload_in(source, bytes)};
    return {&source.envelope,
            (where.area == Area::ring ? long_payloads(inbound_) : peer_outbox_) + where.offset};
  }

  void release() final {
    // Acknowledgements ride on messages, which saves fetching the peer's counter.
    const std::uint32_t acknowledged = slot(inbound_, received_).acknowledged;
    if (acknowledged - acknowledged_ <= sent_ - acknowledged_) acknowledged_ = acknowledged;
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
  /// `memory` is zeroed. The two ranks give opposite sides; a rank linked to itself gives one
  /// twice.
  void attach(std::byte* memory, int outbound_side, int inbound_side) {
    const auto ring = [&](int side) {
      return reinterpret_cast<Ring*>(memory + static_cast<std::size_t>(side) * side_bytes_);
    };
    outbound_ = ring(outbound_side);
    inbound_ = ring(inbound_side);
  }

  void attach_outboxes(const SharedOutbox& own, const std::byte* peers) {
    own_outbox_ = &own;
    peer_outbox_ = peers;
  }

  [[nodiscard]] bool attached() const { return outbound_ != nullptr; }

  // The flags are relaxed, and a sender looks at them without a fence, which would double the cost
  // of a small message. It may so miss a sleeper in the instant before its message becomes visible.
  // The sleeper's last poll nearly always sees that message, and its first sleep is short.
  void announce_sleep(Need need) {
    (need == Need::room ? outbound_->writer_asleep : inbound_->reader_asleep)
        .store(1, std::memory_order_relaxed);
  }

  /// Before the memory goes. Release: a peer that sees this sees every message.
  void announce_closing() { outbound_->closed.store(1, std::memory_order_release); }

  /// Whether the peer has closed its end, and what this rank needs will never come.
  bool abandoned(Need need) {
    if (inbound_->closed.load(std::memory_order_acquire) == 0) return false;
    return need == Need::room ? reserve(0) == nullptr : !poll();
  }

  virtual void wake_peer() = 0;

 private:
  static constexpr std::uint32_t slots = 8;
  static_assert(slots >= window && (slots & (slots - 1)) == 0);

  enum class Area : std::uint64_t { slot, ring, outbox };

  struct Whereabouts {
    Area area;
    std::uint64_t offset;
  };

  /// One cache line holds the stamp and, if it is small, the whole message. Of a longer payload,
  /// `small_payload` holds the whereabouts.
  struct alignas(64) Slot {
    std::atomic<std::uint32_t> stamp;
    std::uint32_t acknowledged;
    Envelope envelope;
    std::array<std::byte, sizeof(Whereabouts)> small_payload;
  };
  static_assert(sizeof(Slot) == 64);

  /// Two lines apart, since CPUs fetch lines in pairs.
  struct Ring {
    alignas(128) std::atomic<std::uint32_t> released;
    alignas(128) std::atomic<std::uint32_t> reader_asleep;
    std::atomic<std::uint32_t> writer_asleep;
    std::atomic<std::uint32_t> closed;
  };

  /// No power of two, or the stamps would compete for one set of the cache.
  static constexpr std::size_t slot_bytes = 4096 - alignof(Ring);
  static constexpr std::size_t max_slot_bytes = slot_bytes - sizeof(Slot);
  /// Handing over more costs the sender more than it saves the reader.
  static constexpr std::size_t max_handed_bytes = 1024;

  static std::size_t side_bytes(const LinkSpec& spec) {
    return sizeof(Ring) + slots * slot_bytes + payload_ring(spec).bytes() +
           round_up(spec.largest_payload, alignof(Ring));
  }

  /// Never zero, and never equal to the stamp that the slot had before.
  static std::uint32_t stamp_of(std::uint32_t count) { return count | 0x80000000U; }

  static Slot& slot(Ring* ring, std::uint32_t count) {
    return *reinterpret_cast<Slot*>(reinterpret_cast<std::byte*>(ring + 1) +
                                    count % slots * slot_bytes);
  }

  static std::byte* payload_in(Slot& slot, std::size_t bytes) {
    return bytes <= sizeof slot.small_payload ? slot.small_payload.data()
                                              : reinterpret_cast<std::byte*>(&slot + 1);
  }

  static std::byte* long_payloads(Ring* ring) {
    return reinterpret_cast<std::byte*>(ring + 1) + slots * slot_bytes;
  }

  [[gnu::noinline]] std::size_t fill_long(const std::byte* payload, std::size_t bytes) {
    const std::size_t offset = payloads_.take(bytes);
    std::byte* const room = long_payloads(outbound_) + offset;
    if (payload != room) filler_.copy(room, payload, bytes);
    return offset;
  }

  /// The next message is likely to be like the last. Its lines can come back from the reader's
  /// cache while this rank waits for an answer.
  void claim_next_slot(std::size_t trailing_bytes) const {
    if (sent_ - acknowledged_ != slots)
      prefetch_for_writing(&slot(outbound_, sent_), sizeof(Slot) + trailing_bytes);
  }

  void wake_if(std::atomic<std::uint32_t>& asleep) {
    if (asleep.load(std::memory_order_relaxed) == 0) return;
    asleep.store(0, std::memory_order_relaxed);
    wake_peer();
  }

  std::size_t side_bytes_;
  PayloadRing payloads_;
  std::uint32_t first_count_;
  Ring* outbound_ = nullptr;
  Ring* inbound_ = nullptr;
  const SharedOutbox* own_outbox_ = nullptr;
  const std::byte* peer_outbox_ = nullptr;
  std::uint32_t sent_ = first_count_;
  std::uint32_t acknowledged_ = first_count_;
  std::uint32_t received_ = first_count_;
  TimedCopier filler_ = TimedCopier::to_peer();
};

}  // namespace ccl::inline v1::detail
