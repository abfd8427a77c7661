#pragma once

#include <poll.h>

#include "../../os/mapping.hpp"
#include "../../util/host_device.hpp"
#include "../link_errors.hpp"

namespace ccl::inline v1::detail {

/// A link over a TCP socket. Each message is a frame: a header and then the payload, both padded to
/// `alignment`, so that a payload can be reduced in the receive buffer. The payload of a `put` is
/// read straight into `LinkSpec::landing`.
class TcpLink final : public Link {
 public:
  static Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec) {
    Result<Mapping> memory = Mapping::anonymous((window + 2) * frame_bytes(spec.largest_payload));
    if (!memory) return memory.error();
    context.request_socket(spec.peer, SocketKind::network, spec.channel);
    return std::unique_ptr<Link>{new TcpLink{context, spec, std::move(*memory)}};
  }

  TcpLink(TransportContext& context, const LinkSpec& spec, Mapping memory)
      : context_{context},
        spec_{spec},
        errors_{context, spec.peer},
        max_frame_bytes_{frame_bytes(spec.largest_payload)},
        memory_{std::move(memory)} {}

  std::byte* reserve(std::size_t /*bytes*/) override {
    if (!socket_ || queued_ == window) return nullptr;
    return outgoing(queued_) + alignment;
  }

  bool post(const Envelope& envelope, const std::byte* payload) override {
    const std::size_t bytes = envelope.payload_bytes;
    if (lend(envelope, payload)) return true;
    // The socket has taken what it can straight from the caller, so only the rest is copied.
    const int position = queued_ - 1;
    std::byte* const space = outgoing(position) + alignment;
    const std::size_t taken = position == 0 ? min(max(sent_, alignment) - alignment, bytes) : 0;
    if (payload != space && bytes != taken)
      std::memcpy(space + taken, payload + taken, bytes - taken);
    payload_of(position) = space;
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
    if (!has_message() && socket_ && !errors_.has_failed()) receive();
    if (!has_message()) return {};
    return {&header_at(incoming() + begin_).envelope, incoming() + begin_ + alignment};
  }

  void release() override {
    begin_ += frame_bytes(header_at(incoming() + begin_).envelope.payload_bytes);
    put_received_ = 0;
    if (begin_ == end_) begin_ = end_ = 0;
  }

  Wakeup arm(Need need) override {
    if (!socket_ || errors_.has_failed()) return {};
    return {socket_.get(), static_cast<short>(need == Need::message ? POLLIN : POLLOUT)};
  }

 private:
  struct Header {
    Envelope envelope;
    /// These two describe the payload of a `put`, which follows without padding.
    std::uint64_t put_bytes = 0;
    std::uint64_t put_offset = 0;
  };
  static_assert(sizeof(Header) <= alignment);

  static std::size_t frame_bytes(std::size_t payload_bytes) {
    return alignment + round_up(payload_bytes, alignment);
  }

  static const Header& header_at(const std::byte* frame) {
    return *reinterpret_cast<const Header*>(frame);
  }

  const std::byte*& payload_of(int position) {
    return payloads_[static_cast<std::size_t>((oldest_ + position) % window)];
  }

  [[nodiscard]] std::byte* incoming() const { return memory_.data(); }

  [[nodiscard]] std::byte* outgoing(int position) const {
    const auto slot = static_cast<std::size_t>((oldest_ + position) % window);
    return memory_.data() + (2 + slot) * max_frame_bytes_;
  }

  bool enqueue(const Header& header, const std::byte* payload) {
    std::memcpy(outgoing(queued_), &header, sizeof header);
    payload_of(queued_++) = payload;
    return flush();
  }

  /// Returns whether the whole frame has been sent.
  bool send_oldest() {
    std::byte* const frame = outgoing(0);
    const std::size_t payload_bytes = header_at(frame).envelope.payload_bytes;
    std::array<iovec, 3> iov{
        {{frame, alignment},
         {const_cast<std::byte*>(payload_of(0)), payload_bytes + header_at(frame).put_bytes},
         {frame, round_up(payload_bytes, alignment) - payload_bytes}}};
    std::size_t total = 0;
    for (iovec& part : iov) {
      const std::size_t done = min(sent_ - min(sent_, total), part.iov_len);
      total += part.iov_len;
      part = {static_cast<std::byte*>(part.iov_base) + done, part.iov_len - done};
    }
    msghdr message{};
    message.msg_iov = iov.data();
    message.msg_iovlen = iov.size();
    sent_ += errors_.check(socket_transfer(
        [&] { return ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT); }));
    return sent_ == total;
  }

  /// Returns the size of the oldest received frame, or of a header if that is still incomplete.
  std::size_t next_frame_bytes() {
    if (end_ - begin_ < alignment) return alignment;
    const Header& header = header_at(incoming() + begin_);
    const std::size_t bytes = header.envelope.payload_bytes;
    const std::size_t space =
        spec_.landing.size() - min<std::size_t>(header.put_offset, spec_.landing.size());
    if (bytes <= spec_.largest_payload && header.put_bytes <= (bytes == 0 ? space : 0))
      return frame_bytes(bytes);
    errors_.failed(
        {Errc::mismatch, text("a message claims to have {} bytes", bytes + header.put_bytes)});
    return ~std::size_t{0};
  }

  bool has_frame() { return end_ - begin_ >= next_frame_bytes(); }
  bool has_message() {
    return has_frame() && put_received_ == header_at(incoming() + begin_).put_bytes;
  }

  /// Receives the payload of a `put`: first the part that was read ahead, and then the rest in
  /// place.
  void receive_put() {
    const Header& header = header_at(incoming() + begin_);
    const std::span<std::byte> rest =
        spec_.landing.subspan(header.put_offset, header.put_bytes).subspan(put_received_);
    std::byte* const ahead = incoming() + begin_ + alignment;
    const std::size_t buffered = end_ - begin_ - alignment;
    const std::size_t taken = min(buffered, rest.size());
    std::memcpy(rest.data(), ahead, taken);
    std::memmove(ahead, ahead + taken, buffered - taken);
    end_ -= taken;
    put_received_ += taken + errors_.check(receive_some(socket_.get(), rest.subspan(taken)));
  }

  /// Reads one frame and a little more. That fetches several small frames in one call, yet leaves
  /// little to move when the buffer starts over.
  void receive() {
    constexpr std::size_t read_ahead = 4096;
    if (begin_ != 0) {
      std::memmove(incoming(), incoming() + begin_, end_ - begin_);
      end_ -= std::exchange(begin_, 0);
    }
    while (!has_frame() && !errors_.has_failed()) {
      const std::size_t limit = min(next_frame_bytes() + read_ahead, 2 * max_frame_bytes_);
      const std::size_t wanted = limit - end_;
      const std::size_t received =
          errors_.check(receive_some(socket_.get(), {incoming() + end_, wanted}));
      end_ += received;
      if (received < wanted) break;
    }
    if (has_frame() && !has_message()) receive_put();
  }

  TransportContext& context_;
  LinkSpec spec_;
  LinkErrorReporter errors_;
  std::size_t max_frame_bytes_;
  /// The memory holds a receive buffer of two frames, and then a send queue of `window` frames.
  Mapping memory_;
  Socket socket_;
  int oldest_ = 0;
  int queued_ = 0;
  /// Each queued payload is in its frame unless it is lent.
  std::array<const std::byte*, window> payloads_{};
  std::size_t sent_ = 0;   ///< The number of sent bytes of the oldest queued frame.
  std::size_t begin_ = 0;  ///< This and `end_` bound the unreleased bytes of the receive buffer.
  std::size_t end_ = 0;
  std::size_t put_received_ = 0;  ///< The number of received bytes of the oldest `put`.
};

}  // namespace ccl::inline v1::detail
