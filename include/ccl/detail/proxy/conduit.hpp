#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "../link/link_alarm.hpp"
#include "../link/network.hpp"
#include "layout.hpp"
#include "lines.hpp"

namespace ccl::inline v1::detail {

/// Carries the queues of some lanes to one peer's proxy, over one link. A message is sent only when
/// its slot at the peer is free, so no lane ever holds up another.
class Conduit {
 public:
  [[gnu::cold]] Conduit(TransportContext& context, const ProxyLayout& layout,
                        const ProxyLayout::Group& group, const ProxyMemory& memory,
                        std::vector<std::string> nics)
      : alarm_{context, group.peer},
        spec_{group.peer, first_channel + static_cast<std::uint32_t>(group.channel),
              layout.sizes().bulk_payload, std::move(nics)},
        eager_slot_{layout.eager_slot()} {
    spec_.landing = layout.bulk_inboxes(memory, group);
    const std::uint32_t first = layout.first_count();
    for (const int lane : group.lanes) {
      Lane& added =
          lanes_.emplace_back(Lane{layout.queue(memory, lane, group.peer, false), first, first});
      added.queue.remote->acknowledged = first;
      publish_forwarded(added);
    }
  }

  /// Any thread. Both ends must ask before data moves.
  void request() {
    // Relaxed: it guards no data.
    wanted_.store(true, std::memory_order_relaxed);
  }

  /// Returns whether anything moved.
  bool advance(Network& network) {
    if (!connected_) return connect(network);
    moved_ = false;
    while (!heard_goodbye_ && receive()) moved_ = true;
    // A peer that has said goodbye needs nothing more, and may have closed the link.
    for (std::size_t index = 0; index < lanes_.size() && !heard_goodbye_ && !said_goodbye_;
         ++index) {
      while (send(index)) moved_ = true;
      acknowledge(index);
    }
    if (heard_goodbye_) say_goodbye();
    retire();
    return moved_;
  }

  /// A link that closes with messages unread may lose those it has sent, so both ends agree on the
  /// end. Returns true once they have.
  bool close() {
    if (!connected_) return !wanted_.load(std::memory_order_relaxed) || alarm_.raised();
    say_goodbye();
    return (heard_goodbye_ && in_flight_.empty()) || alarm_.raised();
  }

 private:
  /// After any that host calls use.
  static constexpr std::uint32_t first_channel = 1 << 16;

  /// In the one byte that a signature leaves free. A lane's number, with this bit if the message is
  /// eager, or one of the two codes.
  static constexpr unsigned eager_bit = 0x80;
  static constexpr unsigned acknowledgement = 0xfe;
  static constexpr unsigned goodbye = 0xff;
  static constexpr int code_shift = 56;
  static_assert(offsetof(Signature, unused) == 23);

  /// In `queue`, `sent` counts what was posted, `acknowledged` what the peer's kernel has consumed
  /// of that, and `received` what was delivered here.
  struct Lane {
    Queue queue;
    std::uint32_t forwarded;
    /// What the peer knows of this rank's kernel's progress.
    std::uint32_t told;
    bool last_was_eager = false;
  };

  [[gnu::cold]] bool open(Network& network) {
    Result<std::unique_ptr<Link>> link = network.connect(spec_);
    if (!link) return alarm_.failed(link.error()), false;
    link_ = std::move(*link);
    return true;
  }

  bool connect(Network& network) {
    if (!wanted_.load(std::memory_order_relaxed) || alarm_.raised()) return false;
    if (!link_) return open(network);
    return connected_ = link_->flush();
  }

  [[nodiscard]] std::byte* eager_slot(std::byte* ring, std::uint32_t count) const {
    return ring + count % queue_slots * eager_slot_;
  }
  [[nodiscard]] std::size_t bulk_offset(std::uint32_t count) const {
    return count % queue_slots * spec_.largest_payload;
  }

  bool send(std::size_t index) {
    Queue& queue = lanes_[index].queue;
    std::byte* const slot = eager_slot(queue.outbox, queue.sent);
    const std::uint32_t flag = flag_of(queue.sent);
    std::uint64_t manifest = 0;
    if (queue.sent - queue.acknowledged == queue_slots ||
        !read_line(slot, manifest_line, flag, manifest))
      return false;
    Envelope envelope{.payload_bytes = manifest / 2};
    for (std::size_t line = 0; line < envelope.tag.size(); ++line) {
      if (!read_line(slot, line, flag, envelope.tag[line])) return false;
    }
    const bool eager = manifest % 2 == 1;
    envelope.tag[2] |= std::uint64_t{index | (eager ? eager_bit : 0)} << code_shift;
    if (!(eager ? send_eager(lanes_[index], envelope) : send_bulk(index, envelope))) return false;
    ++queue.sent;
    in_flight_.push_back(&lanes_[index]);
    return true;
  }

  /// The words lose their flags, and an acknowledgement rides before them.
  bool send_eager(Lane& lane, Envelope& envelope) {
    const std::size_t words = divide_up<std::size_t>(envelope.payload_bytes, 8);
    envelope.payload_bytes = 8 * (1 + words);
    std::byte* const room = link_->reserve(envelope.payload_bytes);
    if (room == nullptr) return false;
    std::byte* const lines = eager_slot(lane.queue.outbox, lane.queue.sent) + header_bytes;
    for (std::size_t line = 0; line < words; ++line) {
      std::uint64_t word = 0;
      if (!read_line(lines, line, flag_of(lane.queue.sent), word)) return false;
      std::memcpy(room + 8 * (1 + line), &word, 8);
    }
    const std::uint64_t consumed = lane.told = consumed_by_kernel(lane);
    std::memcpy(room, &consumed, 8);
    link_->post(envelope, room);
    return true;
  }

  bool send_bulk(std::size_t index, const Envelope& envelope) {
    const Queue& queue = lanes_[index].queue;
    if (link_->reserve(envelope.payload_bytes) == nullptr) return false;
    const std::byte* const payload = queue.bulk_outbox + bulk_offset(queue.sent);
    if (link_->can_put()) {
      link_->put(envelope, payload,
                 index * queue_slots * spec_.largest_payload + bulk_offset(queue.sent));
    } else {
      link_->lend(envelope, payload);
    }
    return true;
  }

  /// Acquire: the kernel has finished with the slots that it counts.
  static std::uint32_t consumed_by_kernel(const Lane& lane) {
    return std::atomic_ref{lane.queue.remote->acknowledged}.load(std::memory_order_acquire);
  }

  /// The slots that are withheld are made up for by those in the peer's outbox.
  void acknowledge(std::size_t index) {
    Lane& lane = lanes_[index];
    if (lane.told == lane.queue.received) return;
    const std::uint32_t consumed = consumed_by_kernel(lane);
    if (consumed - lane.told >= (lane.last_was_eager ? 3U : 2U) &&
        signal(acknowledgement, index, consumed))
      lane.told = consumed;
  }

  void say_goodbye() { said_goodbye_ = said_goodbye_ || signal(goodbye, 0, 0); }

  bool signal(unsigned code, std::uint64_t first, std::uint64_t second) {
    std::byte* const room = link_->reserve(0);
    if (room == nullptr) return false;
    link_->post({{first, second, std::uint64_t{code} << code_shift, 0}, 0}, room);
    in_flight_.push_back(nullptr);
    return moved_ = true;
  }

  /// Gives the kernels back the slots whose messages are on their way for good.
  void retire() {
    if (in_flight_.empty()) return;
    const std::size_t unfinished = link_->flush() ? 0 : link_->unfinished();
    for (; in_flight_.size() > unfinished; in_flight_.pop_front(), moved_ = true) {
      Lane* const lane = in_flight_.front();
      if (lane == nullptr) continue;
      if (is_due_for_wiping(lane->forwarded))
        std::memset(eager_slot(lane->queue.outbox, lane->forwarded), 0, eager_slot_);
      ++lane->forwarded;
      publish_forwarded(*lane);
    }
  }

  /// Release: the kernel may overwrite the slots.
  static void publish_forwarded(const Lane& lane) {
    std::atomic_ref{*const_cast<std::uint32_t*>(lane.queue.forwarded)}.store(
        lane.forwarded, std::memory_order_release);
    drain_write_buffers();
  }

  bool receive() {
    const Message message = link_->poll();
    if (!message) return false;
    Envelope envelope = *message.envelope;
    const auto code = static_cast<unsigned>(envelope.tag[2] >> code_shift);
    envelope.tag[2] &= ~(std::uint64_t{0xff} << code_shift);
    const std::size_t index = code == acknowledgement ? envelope.tag[0] : code & ~eager_bit;
    if (code == goodbye) {
      heard_goodbye_ = true;
    } else if (index >= lanes_.size()) {
      return alarm_.failed({Errc::mismatch, "a proxy's message names a lane that is not there"}),
             false;
    } else if (code == acknowledgement) {
      lanes_[index].queue.acknowledged = static_cast<std::uint32_t>(envelope.tag[1]);
    } else {
      deliver(lanes_[index], envelope, message.payload, (code & eager_bit) != 0);
    }
    link_->release();
    return true;
  }

  /// The header goes last, so that only one thread of the kernel polls across the bus.
  void deliver(Lane& lane, const Envelope& envelope, const std::byte* payload, bool eager) {
    Queue& queue = lane.queue;
    std::byte* const slot = eager_slot(queue.inbox, queue.received);
    const std::uint32_t flag = flag_of(queue.received);
    if (eager) {
      const auto word = [payload](std::size_t index) {
        std::uint64_t value = 0;
        std::memcpy(&value, payload + 8 * index, 8);
        return value;
      };
      queue.acknowledged = static_cast<std::uint32_t>(word(0));
      const std::size_t words =
          smaller(envelope.payload_bytes / 8 - 1, (eager_slot_ - header_bytes) / line_bytes);
      for (std::size_t line = 0; line < words; ++line)
        write_line(slot + header_bytes, line, flag, word(1 + line));
    } else if (envelope.payload_bytes == 0) {
      link_->settle();
    } else {
      std::memcpy(queue.bulk_inbox + bulk_offset(queue.received), payload, envelope.payload_bytes);
    }
    drain_write_buffers();
    for (std::size_t line = 0; line < envelope.tag.size(); ++line)
      write_line(slot, line, flag, envelope.tag[line]);
    drain_write_buffers();
    ++queue.received;
    lane.last_was_eager = eager;
  }

  LinkAlarm alarm_;
  LinkSpec spec_;
  std::size_t eager_slot_;
  std::vector<Lane> lanes_;
  std::unique_ptr<Link> link_;
  /// The lane of each message that the link has not finished, or null for a signal.
  std::deque<Lane*> in_flight_;
  std::atomic<bool> wanted_{false};
  bool connected_ = false;
  bool moved_ = false;
  bool said_goodbye_ = false;
  bool heard_goodbye_ = false;
};

}  // namespace ccl::inline v1::detail
