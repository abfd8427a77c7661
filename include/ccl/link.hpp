#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace ccl::inline v1 {

/// The header of each message. A link delivers it whole and reads only `payload_bytes`.
struct Envelope {
  std::array<std::uint64_t, 4> tag{};
  std::uint64_t payload_bytes = 0;
};

/// What `Link::poll` returns. It converts to false if no message has arrived.
struct Message {
  const Envelope* envelope = nullptr;
  const std::byte* payload = nullptr;

  explicit operator bool() const noexcept { return envelope != nullptr; }
};

/// What a rank that is about to sleep needs from a link.
enum class Need : std::uint8_t { message, room, flush };

/// A descriptor and the poll(2) events on it that end a sleep. Without one, the link must call
/// `TransportContext::wake`, or it is polled at intervals that grow to 50 ms.
struct Wakeup {
  int descriptor = -1;
  short events = 0;
};

/// Carries messages between two ranks, both ways and in order. No member may block, and only one
/// thread calls them at a time. A link that breaks stops delivering and tells
/// `TransportContext::suspect`.
class Link {
 public:
  /// A connected link must take this many messages before the peer releases any.
  static constexpr int window = 4;
  /// Payloads are aligned to this, or to their size rounded down to a power of two if that is less.
  static constexpr std::size_t alignment = 64;

  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  /// Returns space in which the next payload may be built, or null while the link is full or
  /// connecting.
  virtual std::byte* reserve(std::size_t bytes) = 0;

  /// Sends a message, after a `reserve` that succeeded. `payload` is the reserved space or any
  /// other memory, and may be overwritten on return. Returns false if `flush` has work left.
  virtual bool post(const Envelope& envelope, const std::byte* payload) = 0;

  /// Returns the oldest message, if it has arrived. It stays in place until `release`.
  virtual Message poll() = 0;
  /// Discards the message that `poll` has returned, which makes room for the sender.
  virtual void release() = 0;

  /// Goes on connecting and sending. Returns true when the link is connected and all that was
  /// posted will arrive without further calls, even if the link is destroyed.
  virtual bool flush() = 0;

  /// `arm` is called before the rank sleeps, and `disarm` after it. The link is polled once more
  /// after `arm`, which may then be called again to see whether the descriptor has changed.
  virtual Wakeup arm(Need need) = 0;
  virtual void disarm() {}

  // The rest is for links that can do without a copy.

  /// Like `post`, but the payload stays as it is until the message is finished.
  virtual bool lend(const Envelope& envelope, const std::byte* payload) {
    return post(envelope, payload);
  }
  /// Returns how many of the latest messages may not be finished, in the sense of `flush`.
  virtual std::size_t unfinished() { return ~std::size_t{0}; }

  /// Returns whether the link can write to the peer's `LinkSpec::landing`, once it is connected.
  [[nodiscard]] virtual bool can_put() const { return false; }
  /// Like `lend`, but the payload goes to `offset` in the peer's landing, and the message arrives
  /// after it, with no payload of its own.
  virtual bool put(const Envelope& /*envelope*/, const std::byte* /*payload*/,
                   std::size_t /*offset*/) {
    return false;
  }
  /// Makes what was put before the oldest message visible to the GPU. A link may instead
  /// hold the message back until it is.
  virtual void settle() {}
};

}  // namespace ccl::inline v1
