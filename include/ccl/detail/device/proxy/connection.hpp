#pragma once

#include <deque>

#include "../../membership/membership.hpp"
#include "../../transport/link_errors.hpp"
#include "../../transport/network.hpp"
#include "layout.hpp"
#include "lines.hpp"

namespace ccl::inline v1::detail {

/// Carries the queues of some channels to one peer's proxy, over one link. A message is sent only
/// when its slot at the peer is free, so no channel ever blocks another.
class ProxyConnection {
 public:
  [[gnu::cold]] ProxyConnection(TransportContext& context, const ProxyGroup& group,
                                std::vector<std::string> nics)
      : bind_thread_{context.membership().bind_thread},
        errors_{context, group.peer},
        spec_{group.peer, first_link_id + static_cast<std::uint32_t>(group.link_id),
              group.slots.simple, std::move(nics), group.simple_inboxes()},
        ll_slot_{group.slots.ll_slot()} {
    const std::uint32_t first = group.first_count;
    for (std::size_t index = 0; index < group.channels.size(); ++index) {
      Channel& added = channels_.emplace_back(Channel{group.queue(index, false), first, first});
      added.queue.remote->acknowledged = first;
      publish_forwarded(added);
    }
  }

  /// Returns whether anything moved.
  bool advance(Network& network) {
    if (!connected_) return connect(network);
    moved_ = false;
    while (!is_armed_ && !close_received_ && receive()) moved_ = true;
    // A peer that has sent its close message needs nothing more, and may have closed the link.
    if (!close_received_ && !close_sent_) forward();
    if (close_received_) send_close();
    retire();
    return moved_;
  }

  /// Prepares for a sleep. Until `disarm`, a link that has a descriptor is not polled for messages.
  /// The descriptor is negative if there is none.
  pollfd arm() {
    // A link that is armed reports a peer that has left, even one that never asked for the link.
    if (!has_received_ || close_received_) return {-1, 0, 0};
    const Wakeup wakeup = link_->arm(Need::message);
    is_armed_ = wakeup.descriptor >= 0;
    armed_descriptor_ = wakeup.descriptor;
    if (!is_armed_) link_->disarm();
    return {wakeup.descriptor, wakeup.events, 0};
  }

  /// Returns whether a message has arrived that the descriptor may not show. The poll may also read
  /// a part of one, whose rest comes through another descriptor.
  bool missed_message() {
    return is_armed_ &&
           (link_->poll() || link_->arm(Need::message).descriptor != armed_descriptor_);
  }

  void disarm() {
    if (std::exchange(is_armed_, false)) link_->disarm();
  }

  /// A link that closes with messages unread may lose those it has sent, so both ends agree on the
  /// end. Returns true once they have.
  bool close() {
    if (!connected_) return errors_.has_failed();
    send_close();
    return (close_received_ && in_flight_.empty()) || errors_.has_failed();
  }

 private:
  /// The proxy's link IDs start after all that host calls use.
  static constexpr std::uint32_t first_link_id = 1 << 16;

  /// A message's code travels in the top byte of the signature's count, which is free. It is the
  /// channel's index, with `ll_bit` for an LL message, or one of the two control codes.
  static constexpr unsigned ll_bit = 0x80;
  static constexpr unsigned ack_code = 0xfe;
  static constexpr unsigned close_code = 0xff;
  static constexpr int code_shift = 56;
  static_assert(offsetof(Signature, count) == 0);

  /// In `queue`, `sent` counts what was posted, `acknowledged` what the peer's kernel has consumed
  /// of that, and `received` what was delivered here.
  struct Channel {
    Queue queue;
    std::uint32_t forwarded;
    /// The count of consumed messages that was last sent to the peer.
    std::uint32_t last_ack;
    bool last_was_ll = false;
  };

  [[gnu::cold]] bool open(Network& network) {
    // A plugin may call CUDA on this thread, to flush what it has received.
    if (bind_thread_) bind_thread_();
    // An LL message is an acknowledgement and the words without their flags.
    spec_.largest_posted = min(8 + (ll_slot_ - header_bytes) / 2, spec_.largest_payload);
    Result<std::unique_ptr<Link>> link = network.connect(spec_);
    if (!link) return errors_.failed(link.error()), false;
    link_ = std::move(*link);
    return true;
  }

  bool connect(Network& network) {
    if (errors_.has_failed()) return false;
    if (!link_) return open(network);
    return connected_ = link_->flush();
  }

  [[nodiscard]] std::byte* ll_slot(std::byte* ring, std::uint32_t count) const {
    return ring + count % queue_slots * ll_slot_;
  }
  [[nodiscard]] std::size_t simple_offset(std::uint32_t count) const {
    return count % queue_slots * spec_.largest_payload;
  }

  void forward() {
    bool has_sent = false;
    for (std::size_t index = 0; index < channels_.size(); ++index) {
      while (send(index)) moved_ = has_sent = true;
    }
    for (std::size_t index = 0; index < channels_.size(); ++index) acknowledge(index, has_sent);
  }

  bool send(std::size_t index) {
    Queue& queue = channels_[index].queue;
    std::byte* const slot = ll_slot(queue.outbox, queue.sent);
    const std::uint32_t flag = flag_of(queue.sent);
    std::uint64_t size_and_protocol = 0;
    if (queue.sent - queue.acknowledged == queue_slots ||
        !read_line(slot, proxy_size_line, flag, size_and_protocol))
      return false;
    Envelope envelope{.payload_bytes = size_and_protocol / 2};
    for (std::size_t line = 0; line < envelope.tag.size(); ++line) {
      if (!read_line(slot, line, flag, envelope.tag[line])) return false;
    }
    const bool ll = size_and_protocol % 2 == 1;
    envelope.tag[0] |= std::uint64_t{index | (ll ? ll_bit : 0)} << code_shift;
    if (!(ll ? send_ll(channels_[index], envelope) : send_simple(index, envelope))) return false;
    ++queue.sent;
    in_flight_.push_back(&channels_[index]);
    return true;
  }

  /// Sends the words without their flags, preceded by an acknowledgement.
  bool send_ll(Channel& channel, Envelope& envelope) {
    const std::size_t words = divide_up<std::size_t>(envelope.payload_bytes, 8);
    envelope.payload_bytes = 8 * (1 + words);
    std::byte* const buffer = link_->reserve(envelope.payload_bytes);
    if (buffer == nullptr) return false;
    std::byte* const lines = ll_slot(channel.queue.outbox, channel.queue.sent) + header_bytes;
    for (std::size_t line = 0; line < words; ++line) {
      std::uint64_t word = 0;
      if (!read_line(lines, line, flag_of(channel.queue.sent), word)) return false;
      std::memcpy(buffer + 8 * (1 + line), &word, 8);
    }
    const std::uint64_t consumed = channel.last_ack = consumed_by_kernel(channel);
    std::memcpy(buffer, &consumed, 8);
    link_->post(envelope, buffer);
    return true;
  }

  bool send_simple(std::size_t index, const Envelope& envelope) {
    const Queue& queue = channels_[index].queue;
    if (link_->reserve(envelope.payload_bytes) == nullptr) return false;
    const std::byte* const payload = queue.simple_outbox + simple_offset(queue.sent);
    if (link_->can_put()) {
      link_->put(envelope, payload,
                 index * queue_slots * spec_.largest_payload + simple_offset(queue.sent));
    } else {
      link_->lend(envelope, payload);
    }
    return true;
  }

  /// Acquire: the kernel has finished with the slots that it counts.
  static std::uint32_t consumed_by_kernel(const Channel& channel) {
    return std::atomic_ref{channel.queue.remote->acknowledged}.load(std::memory_order_acquire);
  }

  /// Acknowledges several messages at once, beside data if the peer can wait for that. The slots in
  /// the peer's outbox make up for the delay.
  void acknowledge(std::size_t index, bool has_sent) {
    Channel& channel = channels_[index];
    if (channel.queue.received - channel.last_ack < (has_sent ? 2U : 3U)) return;
    const std::uint32_t consumed = consumed_by_kernel(channel);
    if (consumed - channel.last_ack >= (channel.last_was_ll ? 3U : 2U) &&
        send_control(ack_code, index, consumed))
      channel.last_ack = consumed;
  }

  void send_close() { close_sent_ = close_sent_ || send_control(close_code, 0, 0); }

  bool send_control(unsigned code, std::uint64_t first, std::uint64_t second) {
    std::byte* const buffer = link_->reserve(0);
    if (buffer == nullptr) return false;
    link_->post({{first | std::uint64_t{code} << code_shift, second, 0, 0}, 0}, buffer);
    in_flight_.push_back(nullptr);
    return moved_ = true;
  }

  /// Returns to the kernels the slots whose messages the link has finished sending.
  void retire() {
    if (in_flight_.empty()) return;
    const std::size_t unfinished = link_->flush() ? 0 : link_->unfinished();
    for (; in_flight_.size() > unfinished; in_flight_.pop_front(), moved_ = true) {
      Channel* const channel = in_flight_.front();
      if (channel == nullptr) continue;
      if (must_clear_slot(channel->forwarded))
        std::memset(ll_slot(channel->queue.outbox, channel->forwarded), 0, ll_slot_);
      ++channel->forwarded;
      publish_forwarded(*channel);
    }
  }

  /// Release: the kernel may overwrite the slots.
  static void publish_forwarded(const Channel& channel) {
    std::atomic_ref{*const_cast<std::uint32_t*>(channel.queue.forwarded)}.store(
        channel.forwarded, std::memory_order_release);
    drain_write_buffers();
  }

  bool receive() {
    const Message message = link_->poll();
    if (!message) return false;
    Envelope envelope = *message.envelope;
    const auto code = static_cast<unsigned>(envelope.tag[0] >> code_shift);
    envelope.tag[0] &= ~(std::uint64_t{0xff} << code_shift);
    const std::size_t index = code == ack_code ? envelope.tag[0] : code & ~ll_bit;
    if (code == close_code) {
      close_received_ = true;
    } else if (index >= channels_.size()) {
      return errors_.failed(
                 {Errc::mismatch, "a proxy's message names a channel that is not there"}),
             false;
    } else if (code == ack_code) {
      channels_[index].queue.acknowledged = static_cast<std::uint32_t>(envelope.tag[1]);
    } else {
      deliver(channels_[index], envelope, message.payload, (code & ll_bit) != 0);
    }
    link_->release();
    return has_received_ = true;
  }

  /// The header goes last, so that only one thread of the kernel polls across the bus.
  void deliver(Channel& channel, const Envelope& envelope, const std::byte* payload, bool ll) {
    Queue& queue = channel.queue;
    std::byte* const slot = ll_slot(queue.inbox, queue.received);
    const std::uint32_t flag = flag_of(queue.received);
    if (ll) {
      const auto word = [payload](std::size_t index) {
        std::uint64_t value = 0;
        std::memcpy(&value, payload + 8 * index, 8);
        return value;
      };
      queue.acknowledged = static_cast<std::uint32_t>(word(0));
      const std::size_t words =
          min(envelope.payload_bytes / 8 - 1, (ll_slot_ - header_bytes) / line_bytes);
      for (std::size_t line = 0; line < words; ++line)
        write_line(slot + header_bytes, line, flag, word(1 + line));
    } else if (envelope.payload_bytes == 0) {
      link_->settle();
    } else {
      std::memcpy(queue.simple_inbox + simple_offset(queue.received), payload,
                  envelope.payload_bytes);
    }
    drain_write_buffers();
    for (std::size_t line = 0; line < envelope.tag.size(); ++line)
      write_line(slot, line, flag, envelope.tag[line]);
    drain_write_buffers();
    ++queue.received;
    channel.last_was_ll = ll;
  }

  Function<void()> bind_thread_;
  LinkErrorReporter errors_;
  LinkSpec spec_;
  std::size_t ll_slot_;
  std::vector<Channel> channels_;
  std::unique_ptr<Link> link_;
  /// The channel of each message that the link has not finished, or null for a control message.
  std::deque<Channel*> in_flight_;
  int armed_descriptor_ = -1;
  bool connected_ = false;
  bool has_received_ = false;
  bool is_armed_ = false;
  bool moved_ = false;
  bool close_sent_ = false;
  bool close_received_ = false;
};

}  // namespace ccl::inline v1::detail
