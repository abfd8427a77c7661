#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "../../os/mapping.hpp"
#include "../../os/socket.hpp"
#include "../../util/host_device.hpp"
#include "../link_alarm.hpp"

namespace ccl::inline v1::detail {

/// On the wire a message is its envelope and then its payload, each padded to `alignment`, so that
/// payloads can be reduced where they land. One that is put is read straight into the landing.
class TcpLink final : public Link {
 public:
  static Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec) {
    Result<Mapping> memory = Mapping::anonymous((window + 2) * frame_bytes(spec.largest_payload));
    if (!memory) return memory.error();
    context.request_socket(spec.peer, SocketKind::network, spec.channel);
    return std::unique_ptr<Link>{std::make_unique<TcpLink>(context, spec, std::move(*memory))};
  }

  TcpLink(TransportContext& context, const LinkSpec& spec, Mapping memory)
      : context_{context},
        spec_{spec},
        alarm_{context, spec.peer},
        largest_frame_{frame_bytes(spec.largest_payload)},
        memory_{std::move(memory)} {}

  std::byte* reserve(std::size_t /*bytes*/) override {
    if (!socket_ || queued_ == window) return nullptr;
    return outgoing(queued_) + alignment;
  }

  bool post(const Envelope& envelope, const std::byte* payload) override {
    const std::size_t bytes = envelope.payload_bytes;
    if (lend(envelope, payload)) return true;
    // The socket has taken what it can straight from the caller, and only the rest is kept.
    const int place = queued_ - 1;
    std::byte* const room = outgoing(place) + alignment;
    const std::size_t taken = place == 0 ? min(max(sent_, alignment) - alignment, bytes) : 0;
    if (payload != room && bytes != taken)
      std::memcpy(room + taken, payload + taken, bytes - taken);
    payload_of(place) = room;
    return false;
  }

  bool lend(const Envelope& envelope, const std::byte* payload) override {
    return enqueue({envelope}, payload);
  }

  [[nodiscard]] bool can_put() const override { return !spec_.landing.empty(); }

  bool put(const Envelope& envelope, const std::byte* payload, std::size_t offset) override {
    return enqueue({{envelope.tag, 0}, envelope.payload_bytes, offset}, payload);
  }

  bool flush() override {
    if (!socket_) socket_ = context_.take_socket(spec_.peer, spec_.channel);
    if (!socket_) return false;
    while (queued_ > 0) {
      if (!send_oldest()) return false;
      sent_ = 0;
      // An empty queue starts over, so that the same few pages stay in the cache.
      oldest_ = --queued_ == 0 ? 0 : (oldest_ + 1) % window;
    }
    return true;
  }

  std::size_t unfinished() override { return static_cast<std::size_t>(queued_); }

  Message poll() override {
    if (!has_message() && socket_ && !alarm_.raised()) receive();
    if (!has_message()) return {};
    return {&head_at(incoming() + begin_).envelope, incoming() + begin_ + alignment};
  }

  void release() override {
    begin_ += frame_bytes(head_at(incoming() + begin_).envelope.payload_bytes);
    landed_ = 0;
    if (begin_ == end_) begin_ = end_ = 0;
  }

  Wakeup arm(Need need) override {
    if (!socket_ || alarm_.raised()) return {};
    return {socket_.get(), static_cast<short>(need == Need::message ? POLLIN : POLLOUT)};
  }

 private:
  struct Head {
    Envelope envelope;
    /// Of a payload that is put, which follows without padding.
    std::uint64_t put_bytes = 0;
    std::uint64_t put_offset = 0;
  };
  static_assert(sizeof(Head) <= alignment);

  static std::size_t frame_bytes(std::size_t payload_bytes) {
    return alignment + round_up(payload_bytes, alignment);
  }

  static const Head& head_at(const std::byte* frame) {
    return *reinterpret_cast<const Head*>(frame);
  }

  const std::byte*& payload_of(int position) {
    return payloads_[static_cast<std::size_t>((oldest_ + position) % window)];
  }

  [[nodiscard]] std::byte* incoming() const { return memory_.data(); }

  [[nodiscard]] std::byte* outgoing(int position) const {
    const auto slot = static_cast<std::size_t>((oldest_ + position) % window);
    return memory_.data() + (2 + slot) * largest_frame_;
  }

  std::size_t checked(const SocketTransfer& transfer) {
    if (transfer.ended) alarm_.peer_closed();
    return transfer.bytes;
  }

  bool enqueue(const Head& head, const std::byte* payload) {
    std::memcpy(outgoing(queued_), &head, sizeof head);
    payload_of(queued_++) = payload;
    return flush();
  }

  /// Returns whether all of it has gone.
  bool send_oldest() {
    std::byte* const frame = outgoing(0);
    const std::size_t carried = head_at(frame).envelope.payload_bytes;
    std::array<iovec, 3> pieces{
        {{frame, alignment},
         {const_cast<std::byte*>(payload_of(0)), carried + head_at(frame).put_bytes},
         {frame, round_up(carried, alignment) - carried}}};
    std::size_t whole = 0;
    for (iovec& piece : pieces) {
      const std::size_t gone = min(sent_ - min(sent_, whole), piece.iov_len);
      whole += piece.iov_len;
      piece = {static_cast<std::byte*>(piece.iov_base) + gone, piece.iov_len - gone};
    }
    msghdr message{};
    message.msg_iov = pieces.data();
    message.msg_iovlen = pieces.size();
    sent_ += checked(socket_transfer(
        [&] { return ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT); }));
    return sent_ == whole;
  }

  /// How long the oldest frame is, as far as what has arrived tells.
  std::size_t next_frame_bytes() {
    if (end_ - begin_ < alignment) return alignment;
    const Head& head = head_at(incoming() + begin_);
    const std::size_t bytes = head.envelope.payload_bytes;
    const std::size_t room =
        spec_.landing.size() - min<std::size_t>(head.put_offset, spec_.landing.size());
    if (bytes <= spec_.largest_payload && head.put_bytes <= (bytes == 0 ? room : 0))
      return frame_bytes(bytes);
    alarm_.failed(
        {Errc::mismatch, text("a message claims to have {} bytes", bytes + head.put_bytes)});
    return ~std::size_t{0};
  }

  bool has_frame() { return end_ - begin_ >= next_frame_bytes(); }
  bool has_message() { return has_frame() && landed_ == head_at(incoming() + begin_).put_bytes; }

  /// Takes what was read ahead of a payload that is put, and then reads the rest in place.
  void land() {
    const Head& head = head_at(incoming() + begin_);
    const std::span<std::byte> rest =
        spec_.landing.subspan(head.put_offset, head.put_bytes).subspan(landed_);
    std::byte* const ahead = incoming() + begin_ + alignment;
    const std::size_t buffered = end_ - begin_ - alignment;
    const std::size_t taken = min(buffered, rest.size());
    std::memcpy(rest.data(), ahead, taken);
    std::memmove(ahead, ahead + taken, buffered - taken);
    end_ -= taken;
    landed_ += taken + checked(receive_some(socket_.get(), rest.subspan(taken)));
  }

  /// Reads one frame and a little more: enough for several small ones in one call, and little to
  /// move when the buffer starts over.
  void receive() {
    constexpr std::size_t read_ahead = 4096;
    if (begin_ != 0) {
      std::memmove(incoming(), incoming() + begin_, end_ - begin_);
      end_ -= std::exchange(begin_, 0);
    }
    while (!has_frame() && !alarm_.raised()) {
      const std::size_t limit = min(next_frame_bytes() + read_ahead, 2 * largest_frame_);
      const std::size_t wanted = limit - end_;
      const std::size_t got = checked(receive_some(socket_.get(), {incoming() + end_, wanted}));
      end_ += got;
      if (got < wanted) break;
    }
    if (has_frame() && !has_message()) land();
  }

  TransportContext& context_;
  LinkSpec spec_;
  LinkAlarm alarm_;
  std::size_t largest_frame_;
  /// Two frames' worth for what arrives, and then a queue of `window` frames to send.
  Mapping memory_;
  Socket socket_;
  int oldest_ = 0;
  int queued_ = 0;
  /// In their frames, unless they are lent.
  std::array<const std::byte*, window> payloads_{};
  /// Of the oldest frame.
  std::size_t sent_ = 0;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  /// Of the oldest message, if it is put.
  std::size_t landed_ = 0;
};

}  // namespace ccl::inline v1::detail
