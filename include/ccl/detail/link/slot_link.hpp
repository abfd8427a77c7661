#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "../../link.hpp"
#include "../base/host_device.hpp"
#include "slot_filler.hpp"

namespace ccl::inline v1::detail {

/// A link through memory that both ranks map: a ring of slots each way. Subclasses supply the
/// memory and a way to wake the peer.
class SlotLink : public Link {
 public:
  static std::size_t memory_needed(std::size_t largest_payload) {
    return 2 * ring_bytes(largest_payload);
  }

  /// `first_count` lets tests start the counters just short of wrapping.
  explicit SlotLink(std::size_t largest_payload, std::uint32_t first_count = 0)
      : slot_bytes_{slot_bytes(largest_payload)}, first_count_{first_count} {}

  std::byte* reserve(std::size_t bytes) final {
    if (outbound_ == nullptr) return nullptr;
    if (sent_ - acknowledged_ == slots) {
      // Acquire: the peer has finished reading the slots that it counts.
      acknowledged_ = outbound_->released.load(std::memory_order_acquire) + first_count_;
      if (sent_ - acknowledged_ == slots) return nullptr;
    }
    return filler_.streams(bytes) ? draft() : payload_of(slot(outbound_, sent_), bytes);
  }

  bool post(const Envelope& envelope, const std::byte* payload) final {
    Slot& target = slot(outbound_, sent_);
    std::byte* const room = payload_of(target, envelope.payload_bytes);
    if (payload != room && envelope.payload_bytes != 0) {
      filler_.copy(room, payload, envelope.payload_bytes);
    }
    target.envelope = envelope;
    target.acknowledged = received_;
    // Release: publishes the message, and this rank's reading of all that it acknowledges.
    target.stamp.store(stamp_of(sent_++), std::memory_order_release);
    wake_if(outbound_->reader_asleep);
    claim_next_slot(envelope.payload_bytes);
    return true;
  }

  Message poll() final {
    if (inbound_ == nullptr) return {};
    Slot& source = slot(inbound_, received_);
    // Acquire: pairs with `post`.
    if (source.stamp.load(std::memory_order_acquire) != stamp_of(received_)) return {};
    return {&source.envelope, payload_of(source, source.envelope.payload_bytes)};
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
      const std::size_t bytes = sizeof(Ring) + (slots + 1) * slot_bytes_;
      return reinterpret_cast<Ring*>(memory + static_cast<std::size_t>(side) * bytes);
    };
    outbound_ = ring(outbound_side);
    inbound_ = ring(inbound_side);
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

  /// One cache line holds the stamp and, if it is small, the whole message.
  struct alignas(64) Slot {
    std::atomic<std::uint32_t> stamp;
    std::uint32_t acknowledged;
    Envelope envelope;
    std::array<std::byte, 16> small_payload;
  };
  static_assert(sizeof(Slot) == 64);

  /// Two lines apart, since CPUs fetch lines in pairs.
  struct Ring {
    alignas(128) std::atomic<std::uint32_t> released;
    alignas(128) std::atomic<std::uint32_t> reader_asleep;
    std::atomic<std::uint32_t> writer_asleep;
    std::atomic<std::uint32_t> closed;
  };

  static std::size_t slot_bytes(std::size_t largest_payload) {
    return round_up(sizeof(Slot) + largest_payload, alignof(Ring));
  }
  static std::size_t ring_bytes(std::size_t largest_payload) {
    return sizeof(Ring) + (slots + 1) * slot_bytes(largest_payload);
  }

  /// Never zero, and never equal to the stamp that the slot had before.
  static std::uint32_t stamp_of(std::uint32_t count) { return count | 0x80000000U; }

  Slot& slot(Ring* ring, std::uint32_t count) const {
    return *reinterpret_cast<Slot*>(reinterpret_cast<std::byte*>(ring + 1) +
                                    count % slots * slot_bytes_);
  }

  static std::byte* payload_of(Slot& slot, std::size_t bytes) {
    return bytes <= sizeof slot.small_payload ? slot.small_payload.data()
                                              : reinterpret_cast<std::byte*>(&slot + 1);
  }

  /// After the slots: where the sender builds a payload that is then streamed into one.
  [[nodiscard]] std::byte* draft() const {
    return reinterpret_cast<std::byte*>(outbound_ + 1) + slots * slot_bytes_;
  }

  /// The next message is likely to be like the last. Its lines can come back from the reader's
  /// cache while this rank waits for an answer.
  void claim_next_slot(std::size_t bytes) const {
    if (bytes >= SlotFiller::fewest_streamed_bytes || sent_ - acknowledged_ == slots) return;
    Slot& next = slot(outbound_, sent_);
    prefetch_for_writing(&next);
    if (bytes <= sizeof next.small_payload) return;
    for (std::size_t offset = 0; offset < bytes; offset += cache_line)
      prefetch_for_writing(payload_of(next, bytes) + offset);
  }

  void wake_if(std::atomic<std::uint32_t>& asleep) {
    if (asleep.load(std::memory_order_relaxed) == 0) return;
    asleep.store(0, std::memory_order_relaxed);
    wake_peer();
  }

  std::size_t slot_bytes_;
  std::uint32_t first_count_;
  Ring* outbound_ = nullptr;
  Ring* inbound_ = nullptr;
  std::uint32_t sent_ = first_count_;
  std::uint32_t acknowledged_ = first_count_;
  std::uint32_t received_ = first_count_;
  SlotFiller filler_;
};

}  // namespace ccl::inline v1::detail
