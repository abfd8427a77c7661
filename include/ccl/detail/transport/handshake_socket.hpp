#pragma once

#include <cstddef>
#include <span>

#include "../os/socket.hpp"
#include "link_alarm.hpp"

namespace ccl::inline v1::detail {

/// The socket over which the two ends of a link tell each other how to connect it.
class HandshakeSocket {
 public:
  HandshakeSocket(TransportContext& context, const LinkSpec& spec, LinkAlarm& alarm)
      : context_{context}, alarm_{alarm}, peer_{spec.peer}, topic_{spec.channel} {
    context.request_socket(peer_, SocketKind::network, topic_);
  }

  /// Goes on sending `own` and filling `other`, and returns true when both are done. The next call
  /// starts another exchange.
  bool exchange(ByteView own, std::span<std::byte> other) {
    if (!socket_) socket_ = context_.take_socket(peer_, topic_);
    if (!socket_ || alarm_.raised()) return false;
    sent_ += checked(send_some(socket_.get(), own.subspan(sent_)));
    received_ += checked(receive_some(socket_.get(), other.subspan(received_)));
    if (sent_ < own.size() || received_ < other.size()) return false;
    sent_ = received_ = 0;
    return true;
  }

  [[nodiscard]] Wakeup wakeup() const {
    return alarm_.raised() ? Wakeup{} : Wakeup{socket_.get(), POLLIN};
  }

  void close() { socket_ = {}; }

 private:
  std::size_t checked(const SocketTransfer& transfer) {
    if (transfer.ended) alarm_.peer_closed();
    return transfer.bytes;
  }

  TransportContext& context_;
  LinkAlarm& alarm_;
  int peer_;
  std::uint64_t topic_;
  Socket socket_;
  std::size_t sent_ = 0;
  std::size_t received_ = 0;
};

}  // namespace ccl::inline v1::detail
