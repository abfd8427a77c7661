#pragma once

#include "../os/event_loop.hpp"
#include "../os/socket.hpp"

namespace ccl::inline v1::detail {

/// Carries length-prefixed frames over a socket. Only the event loop calls the callbacks, and they
/// may destroy the connection. `on_closed` is called once, after every complete frame that arrived.
/// A frame longer than `max_frame` closes the connection.
class Connection {
 public:
  [[gnu::cold]] Connection(EventLoop& loop, Descriptor&& socket, std::size_t max_frame,
                           Function<void(ByteView)> on_frame, Function<void()> on_closed)
      : loop_{loop},
        socket_{std::move(socket)},
        max_frame_{max_frame},
        on_frame_{std::move(on_frame)},
        on_closed_{std::move(on_closed)} {
    update_watch();
  }
  ~Connection() {
    if (socket_ && guard_.original()) hang_up(socket_.get());
  }

  /// Does nothing once the connection is closed or closing.
  [[gnu::cold]] void send(ByteView frame) {
    if (closing_) return;
    const bool idle = flushed();
    const auto size = static_cast<std::uint32_t>(frame.size());
    append(output_, std::as_bytes(std::span{&size, 1}));
    append(output_, frame);
    if (!idle) return;
    // The kernel charges hundreds of bytes for each write. So frames for a peer that has stopped
    // reading wait here, which leaves room to write them all at once when the connection closes.
    pollfd room{socket_.get(), POLLOUT, 0};
    ++writes_ % 32 == 0 && ::poll(&room, 1, 0) == 0 ? update_watch() : flush();
  }

  void close_after_sending() {
    if (std::exchange(closing_, true)) return;
    flush();
  }

  /// Returns whether the kernel has taken all output, which it delivers even if this process exits.
  [[nodiscard]] bool flushed() const { return output_.empty(); }

  /// Returns whether the kernel holds input that has not been read.
  [[nodiscard]] bool has_input() const {
    std::byte first{};
    return ::recv(socket_.get(), &first, 1, MSG_PEEK | MSG_DONTWAIT) > 0;
  }

  /// Returns the errno value that broke the connection, or 0.
  [[nodiscard]] int failure() const { return failure_; }

 private:
  [[gnu::noinline]] static void append(Bytes& queue, ByteView more) {
    queue.insert(queue.end(), more.begin(), more.end());
  }

  void update_watch() {
    const std::uint32_t wanted = (peer_finished_ ? 0U : EPOLLIN) | (flushed() ? 0U : EPOLLOUT);
    if (std::exchange(watched_, wanted) == wanted) return;
    watch_ = loop_.watch(socket_.get(), wanted, [this](std::uint32_t events) { on_ready(events); });
  }

  [[gnu::cold]] void flush() {
    const SocketTransfer sent = send_some(socket_.get(), ByteView{output_}.subspan(sent_));
    sent_ += sent.bytes;
    if (sent.ended) {
      // The reading side reports the failure, after the frames that arrived before it.
      if (failure_ == 0) failure_ = sent.failure;
      closing_ = true;
      hang_up(socket_.get());
    }
    if (sent.ended || sent_ == output_.size()) {
      output_ = Bytes{};
      sent_ = 0;
      if (closing_) ::shutdown(socket_.get(), SHUT_WR);
    }
    update_watch();
  }

  [[gnu::cold]] void on_ready(std::uint32_t events) {
    if (!flushed()) flush();
    if (events == EPOLLOUT && !peer_finished_) return;

    std::array<std::byte, 16384> chunk{};
    const SocketTransfer received = receive_some(socket_.get(), chunk);
    if (received.bytes > 0) {
      append(input_, ByteView{chunk}.first(received.bytes));
      deliver();
    } else if (received.ended && received.failure == 0 && !flushed()) {
      // The peer is closing, and still reads.
      peer_finished_ = closing_ = true;
      update_watch();
    } else if (received.ended || (events & EPOLLERR) != 0) {
      if (failure_ == 0) failure_ = received.failure;
      close();
    }
  }

  [[gnu::cold]] void deliver() {
    // The callback may destroy the connection, so it and its frame live on the stack.
    const auto on_frame = on_frame_;
    const std::shared_ptr<void> alive = alive_;
    Bytes input = std::exchange(input_, {});
    ByteView rest = input;
    while (true) {
      Decoder decoder{rest};
      const auto size = decoder.value<std::uint32_t>();
      if (size > max_frame_) return close();
      const ByteView frame = decoder.raw(size);
      if (!decoder.ok()) break;
      rest = rest.subspan(sizeof size + size);
      on_frame(frame);
      if (alive.use_count() == 1) return;
    }
    input.erase(input.begin(), input.end() - static_cast<std::ptrdiff_t>(rest.size()));
    input_ = std::move(input);
  }

  [[gnu::cold]] void close() {
    closing_ = true;
    watch_ = {};
    hang_up(socket_.get());
    socket_ = {};
    const auto on_closed = std::move(on_closed_);
    on_closed();
  }

  EventLoop& loop_;
  Descriptor socket_;
  ForkGuard guard_;
  std::size_t max_frame_;
  Function<void(ByteView)> on_frame_;
  Function<void()> on_closed_;
  std::shared_ptr<void> alive_ = std::make_shared<char>();
  Bytes input_;
  Bytes output_;
  std::size_t sent_ = 0;  ///< The bytes of `output_` that the kernel has taken.
  unsigned writes_ = 0;
  int failure_ = 0;
  bool closing_ = false;
  bool peer_finished_ = false;
  std::uint32_t watched_ = 0;
  Watch watch_;
};

}  // namespace ccl::inline v1::detail
