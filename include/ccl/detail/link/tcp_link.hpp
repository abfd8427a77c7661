#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <memory>
#include <utility>

#include "../base/host_device.hpp"
#include "../os/mapping.hpp"
#include "../os/socket.hpp"
#include "link_alarm.hpp"

namespace ccl::inline v1::detail {

/// On the wire a message is its envelope and then its payload, each padded to `alignment`, so that
/// payloads can be reduced where they land.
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
    std::byte* const frame = outgoing(queued_);
    const std::size_t bytes = envelope.payload_bytes;
    std::memcpy(frame, &envelope, sizeof envelope);
    if (payload != frame + alignment && bytes != 0) {
      // The socket takes what it can straight from the caller, and only the rest is kept.
      if (queued_ == 0) sent_ = send_from(frame, payload, bytes);
      const std::size_t taken = smaller(larger(sent_, alignment) - alignment, bytes);
      const std::size_t skip = queued_ == 0 ? taken : 0;
      std::memcpy(frame + alignment + skip, payload + skip, bytes - skip);
    }
    ++queued_;
    return flush();
  }

  bool flush() override {
    if (!socket_) socket_ = context_.take_socket(spec_.peer, spec_.channel);
    if (!socket_) return false;
    while (queued_ > 0) {
      const ByteView frame{outgoing(0), frame_bytes(envelope_at(outgoing(0)).payload_bytes)};
      sent_ += checked(send_some(socket_.get(), frame.subspan(sent_)));
      if (sent_ < frame.size()) return false;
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
    return {&envelope_at(incoming() + begin_), incoming() + begin_ + alignment};
  }

  void release() override {
    begin_ += frame_bytes(envelope_at(incoming() + begin_).payload_bytes);
    if (begin_ == end_) begin_ = end_ = 0;
  }

  Wakeup arm(Need need) override {
    if (!socket_ || alarm_.raised()) return {};
    return {socket_.get(), static_cast<short>(need == Need::message ? POLLIN : POLLOUT)};
  }

 private:
  static std::size_t frame_bytes(std::size_t payload_bytes) {
    return alignment + round_up(payload_bytes, alignment);
  }

  static const Envelope& envelope_at(const std::byte* frame) {
    return *reinterpret_cast<const Envelope*>(frame);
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

  std::size_t send_from(std::byte* frame, const std::byte* payload, std::size_t bytes) {
    std::array<iovec, 3> pieces{{{frame, alignment},
                                 {const_cast<std::byte*>(payload), bytes},
                                 {frame + alignment, round_up(bytes, alignment) - bytes}}};
    msghdr message{};
    message.msg_iov = pieces.data();
    message.msg_iovlen = pieces.size();
    return checked(socket_transfer(
        [&] { return ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT); }));
  }

  /// How long the oldest frame is, as far as what has arrived tells.
  std::size_t next_frame_bytes() {
    if (end_ - begin_ < alignment) return alignment;
    const std::size_t bytes = envelope_at(incoming() + begin_).payload_bytes;
    if (bytes <= spec_.largest_payload) return frame_bytes(bytes);
    alarm_.failed({Errc::mismatch, text("a message claims to have ", bytes, " bytes")});
    return ~std::size_t{0};
  }

  bool has_message() { return end_ - begin_ >= next_frame_bytes(); }

  /// Reads one frame and a little more: enough for several small ones in one call, and little to
  /// move when the buffer starts over.
  void receive() {
    constexpr std::size_t read_ahead = 4096;
    if (begin_ != 0) {
      std::memmove(incoming(), incoming() + begin_, end_ - begin_);
      end_ -= std::exchange(begin_, 0);
    }
    while (!has_message() && !alarm_.raised()) {
      const std::size_t limit = smaller(next_frame_bytes() + read_ahead, 2 * largest_frame_);
      const std::size_t wanted = limit - end_;
      const std::size_t got = checked(receive_some(socket_.get(), {incoming() + end_, wanted}));
      end_ += got;
      if (got < wanted) return;
    }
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
  /// Of the oldest frame.
  std::size_t sent_ = 0;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
};

}  // namespace ccl::inline v1::detail
