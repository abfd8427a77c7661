#pragma once

#include "tcp_flow.hpp"

namespace ccl::inline v1::detail {

/// Receives the stream that the peer's StreamWriter sends.
class StreamReader {
 public:
  StreamReader(TransportContext& context, const LinkSpec& spec, TcpFlow& main,
               LinkErrorReporter& errors)
      : context_{context}, spec_{spec}, main_{main}, errors_{errors} {}

  /// Returns the socket that the next bytes come from, or -1 if it has yet to arrive.
  [[nodiscard]] int socket() const { return flow_ != nullptr ? flow_->socket.get() : -1; }

  /// Fills as much of `out` as has arrived, and returns how much that is.
  std::size_t read(std::span<std::byte> out) {
    std::size_t done = 0;
    while (done < out.size() && (segment_.bytes != 0 || begin_segment())) {
      const std::size_t wanted = min<std::size_t>(out.size() - done, segment_.bytes);
      const std::size_t received = read_flow(out.subspan(done, wanted));
      segment_.bytes -= static_cast<std::uint32_t>(received);
      done += received;
      if (received < wanted) break;
    }
    return done;
  }

 private:
  /// One system call fetches a message of 4 KiB with its headers, or several smaller ones.
  static constexpr std::size_t read_ahead = 4096 + 2 * Link::alignment;

  /// Returns false until a segment that is not empty has begun.
  bool begin_segment() {
    while (segment_.bytes == 0) {
      if ((flow_ == nullptr || flow_->number != segment_.next_flow) && !switch_flow()) return false;
      if (flow_->padding_left != 0 && !skip_padding()) return false;
      header_bytes_ +=
          read_flow(std::as_writable_bytes(std::span{&header_, 1}).subspan(header_bytes_));
      if (header_bytes_ < sizeof header_) return false;
      header_bytes_ = 0;
      segment_ = header_;
    }
    return true;
  }

  bool switch_flow() {
    flow_ = find_flow(main_, subflows_, segment_.next_flow);
    if (flow_ == nullptr) take_subflow();
    if (flow_ != nullptr && flow_->buffer.empty()) flow_->buffer.resize(read_ahead);
    return flow_ != nullptr;
  }

  [[gnu::cold]] void take_subflow() {
    Socket socket = context_.take_socket(
        spec_.peer, subflow_topic(spec_.channel, spec_.peer, context_.rank(), segment_.next_flow));
    if (!socket) return;
    // The buffer must hold what arrives while other flows are read. Raising the low-water mark for
    // a moment enlarges it, and unlike SO_RCVBUF lets the kernel go on tuning it.
    set_option(socket.get(), SOL_SOCKET, SO_RCVLOWAT, 1 << 20);
    set_option(socket.get(), SOL_SOCKET, SO_RCVLOWAT, 1);
    flow_ = &subflows_.emplace_back();
    flow_->attach(std::move(socket), segment_.next_flow, true);
    flow_->padding_left = padding_bytes;
  }

  [[gnu::cold]] bool skip_padding() {
    Bytes padding(flow_->padding_left);
    flow_->padding_left -= read_flow(padding);
    return flow_->padding_left == 0;
  }

  /// Takes what was read ahead, and receives the rest in place.
  std::size_t read_flow(std::span<std::byte> out) {
    TcpFlow& flow = *flow_;
    const std::size_t buffered = min(flow.ahead.size(), out.size());
    if (buffered != 0) std::memcpy(out.data(), flow.ahead.data(), buffered);
    flow.ahead = flow.ahead.subspan(buffered);
    out = out.subspan(buffered);
    if (out.empty()) return buffered;

    std::array<iovec, 2> parts{{{out.data(), out.size()}, {flow.buffer.data(), read_ahead}}};
    // A short read goes through the buffer, since recv is quicker than recvmsg to poll with.
    const bool is_short = out.size() <= Link::alignment;
    const int socket = flow.socket.get();
    const std::size_t received = errors_.check(
        is_short ? receive_some(socket, flow.buffer) : receive_parts(socket, parts), flow.ends);
    const std::size_t used = min(received, out.size());
    if (is_short) std::memcpy(out.data(), flow.buffer.data(), used);
    flow.ahead = std::span{flow.buffer}.subspan(is_short ? used : 0, received - used);
    return buffered + used;
  }

  TransportContext& context_;
  const LinkSpec& spec_;
  TcpFlow& main_;
  LinkErrorReporter& errors_;
  std::list<TcpFlow> subflows_;
  TcpFlow* flow_ = nullptr;
  SegmentHeader segment_;  ///< Its `bytes` are those that are left.
  SegmentHeader header_;
  std::size_t header_bytes_ = 0;
};

}  // namespace ccl::inline v1::detail
