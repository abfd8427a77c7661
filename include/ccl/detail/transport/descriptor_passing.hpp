#pragma once

#include <cstdint>

#include "../../transport_context.hpp"
#include "link_alarm.hpp"

namespace ccl::inline v1::detail {

// How processes of one host hand each other a descriptor, once both have requested a local socket.

inline Result<Socket> await_socket(TransportContext& context, int peer, std::uint64_t topic) {
  Socket socket;
  const auto connected = [&] {
    socket = context.take_socket(peer, topic);
    return static_cast<bool>(socket);
  };
  if (MaybeError error = context.await(peer, connected)) return *error;
  return socket;
}

inline MaybeError hand_over(TransportContext& context, int peer, const Socket& socket,
                            const Descriptor& file) {
  return context.await(peer, [&] {
    const Result<bool> sent = try_send_descriptor(socket.get(), file.get());
    if (!sent) LinkAlarm{context, peer}.failed(sent.error());
    return sent && *sent;
  });
}

inline Result<Descriptor> take_over(TransportContext& context, int peer, const Socket& socket) {
  Descriptor file;
  const auto arrived = [&] {
    Result<Descriptor> received = receive_descriptor(socket.get());
    if (received)
      file = std::move(*received);
    else
      LinkAlarm{context, peer}.failed(received.error());
    return static_cast<bool>(file);
  };
  if (MaybeError error = context.await(peer, arrived)) return *error;
  return file;
}

}  // namespace ccl::inline v1::detail
