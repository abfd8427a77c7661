#pragma once

#include <poll.h>

#include "../../os/mapping.hpp"
#include "stream_reader.hpp"
#include "stream_writer.hpp"

namespace ccl::inline v1::detail {

/// A link over TCP. Each message is a frame in the link's stream: a header and then the payload.
/// The payload of a `put` is read straight into `LinkSpec::landing`.
class TcpLink final : public Link {
 public:
  static Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec) {
    Result<Mapping> memory = Mapping::anonymous((window + 1) * slot_bytes(spec));
    if (!memory) return memory.error();
    context.request_socket(spec.peer, SocketKind::network, spec.channel);
    return std::unique_ptr<Link>{new TcpLink{context, spec, std::move(*memory)}};
  }

  TcpLink(TransportContext& context, const LinkSpec& spec, Mapping memory)
      : context_{context}, spec_{spec}, errors_{context, spec.peer}, memory_{std::move(memory)} {}

  std::byte* reserve(std::size_t /*bytes*/) override {
    if (!main_.socket || queued_ == window) return nullptr;
    return outgoing(queued_) + alignment;
  }

  bool post(const Envelope& envelope, const std::byte* payload) override {
    const std::size_t bytes = envelope.payload_bytes;
    if (lend(envelope, payload)) return true;
    // The socket has taken what it can straight from the caller, so only the rest is copied.
    const int position = queued_ - 1;
    std::byte* const space = outgoing(position) + alignment;
    const std::size_t taken = position == 0 ? max(sent_, sizeof(Header)) - sizeof(Header) : 0;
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
    if (!main_.socket && !take_socket()) return false;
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
    if (!has_message_ && main_.socket && !errors_.has_failed()) has_message_ = receive();
    if (!has_message_) return {};
    return {&header_at(incoming()).envelope, incoming() + alignment};
  }

  void release() override {
    has_message_ = false;
    received_ = 0;
  }

  Wakeup arm(Need need) override {
    if (!main_.socket || errors_.has_failed()) return {};
    return need == Need::message ? Wakeup{reader_.socket(), POLLIN}
                                 : Wakeup{writer_.socket(), POLLOUT};
  }

 private:
  struct Header {
    Envelope envelope;
    /// These two describe the payload of a `put`.
    std::uint64_t put_bytes = 0;
    std::uint64_t put_offset = 0;
  };
  static_assert(sizeof(Header) <= alignment);

  /// A slot holds a header and then an aligned payload, which can be reduced where it lies.
  static std::size_t slot_bytes(const LinkSpec& spec) {
    return alignment + round_up(spec.largest_payload, alignment);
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
    return memory_.data() + (1 + slot) * slot_bytes(spec_);
  }

  bool enqueue(const Header& header, const std::byte* payload) {
    std::memcpy(outgoing(queued_), &header, sizeof header);
    payload_of(queued_++) = payload;
    // A proxy flushes after each pass over its queues, so the messages of a pass share packets.
    return (!can_put() || queued_ == window) && flush();
  }

  [[gnu::cold]] bool take_socket() {
    Socket socket = context_.take_socket(spec_.peer, spec_.channel);
    if (!socket) return false;
    main_.attach(std::move(socket), main_flow,
                 context_.self().network != context_.peer(spec_.peer).network);
    writer_.start();
    return true;
  }

  /// Returns whether the whole frame has been sent.
  bool send_oldest() {
    const Header& header = header_at(outgoing(0));
    const ByteView payload{payload_of(0), header.envelope.payload_bytes + header.put_bytes};
    sent_ = writer_.write({outgoing(0), sizeof header}, payload, sent_, queued_ > 1);
    return sent_ == sizeof header + payload.size();
  }

  /// Returns whether the whole frame has been received.
  bool receive() {
    const Header& header = header_at(incoming());
    if (received_ < sizeof header) {
      received_ += reader_.read({incoming() + received_, sizeof header - received_});
      if (received_ < sizeof header || !check_sizes(header)) return false;
    }
    const std::span<std::byte> payload =
        header.put_bytes != 0 ? spec_.landing.subspan(header.put_offset, header.put_bytes)
                              : std::span{incoming() + alignment, header.envelope.payload_bytes};
    received_ += reader_.read(payload.subspan(received_ - sizeof header));
    return received_ == sizeof header + payload.size();
  }

  bool check_sizes(const Header& header) {
    const std::size_t bytes = header.envelope.payload_bytes;
    const std::size_t space =
        spec_.landing.size() - min<std::size_t>(header.put_offset, spec_.landing.size());
    if (bytes <= spec_.largest_payload && header.put_bytes <= (bytes == 0 ? space : 0)) return true;
    errors_.failed(
        {Errc::mismatch, text("a message claims to have {} bytes", bytes + header.put_bytes)});
    return false;
  }

  TransportContext& context_;
  LinkSpec spec_;
  LinkErrorReporter errors_;
  /// The memory holds a slot to receive into, and then a send queue of `window` slots.
  Mapping memory_;
  TcpFlow main_;
  StreamReader reader_{context_, spec_, main_, errors_};
  StreamWriter writer_{context_, spec_, main_, errors_};
  int oldest_ = 0;
  int queued_ = 0;
  /// Each queued payload is in its slot unless it is lent.
  std::array<const std::byte*, window> payloads_{};
  std::size_t sent_ = 0;      ///< The number of sent bytes of the oldest queued frame.
  std::size_t received_ = 0;  ///< The number of received bytes of the next frame.
  bool has_message_ = false;
};

}  // namespace ccl::inline v1::detail
