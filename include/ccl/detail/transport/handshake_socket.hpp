#pragma once

#include <poll.h>

#include "link_errors.hpp"

namespace ccl::inline v1::detail {

/// The socket over which the two ends of a link exchange what they need to connect it.
class HandshakeSocket {
 public:
  HandshakeSocket(TransportContext& context, const LinkSpec& spec, LinkErrorReporter& errors)
      : context_{context}, errors_{errors}, peer_{spec.peer}, topic_{spec.channel} {
    context.request_socket(peer_, SocketKind::network, topic_);
  }

  /// Continues to send `own` and to receive `other`. Returns true when both are done, and then the
  /// next call starts another exchange.
  bool exchange(ByteView own, std::span<std::byte> other) {
    if (!socket_) socket_ = context_.take_socket(peer_, topic_);
    if (!socket_ || errors_.has_failed()) return false;
    sent_ += errors_.check(send_some(socket_.get(), own.subspan(sent_)));
    received_ += errors_.check(receive_some(socket_.get(), other.subspan(received_)));
    if (sent_ < own.size() || received_ < other.size()) return false;
    sent_ = received_ = 0;
    return true;
  }

  [[nodiscard]] Wakeup wakeup() const {
    return errors_.has_failed() ? Wakeup{} : Wakeup{socket_.get(), POLLIN};
  }

  /// Gives the socket to a link that goes on using it.
  Socket take() { return std::move(socket_); }

  void close() { socket_ = {}; }

 private:
  TransportContext& context_;
  LinkErrorReporter& errors_;
  int peer_;
  std::uint64_t topic_;
  Socket socket_;
  std::size_t sent_ = 0;
  std::size_t received_ = 0;
};

}  // namespace ccl::inline v1::detail
