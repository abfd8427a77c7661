#pragma once

#include "link_errors.hpp"

namespace ccl::inline v1::detail {

// These functions pass a descriptor between two ranks of one host, and block until that is done.
// Both ranks must have requested a local socket.

inline Result<Socket> await_socket(TransportContext& context, int peer, std::uint64_t topic) {
  Socket socket;
  const auto connected = [&] {
    socket = context.take_socket(peer, topic);
    return static_cast<bool>(socket);
  };
  if (MaybeError error = context.await(peer, connected)) return *error;
  return socket;
}

inline MaybeError pass_descriptor(TransportContext& context, int peer, const Socket& socket,
                                  const Descriptor& file) {
  return context.await(peer, [&] {
    const Result<bool> sent = try_send_descriptor(socket.get(), file.get());
    if (!sent) LinkErrorReporter{context, peer}.failed(sent.error());
    return sent && *sent;
  });
}

inline Result<Descriptor> await_descriptor(TransportContext& context, int peer,
                                           const Socket& socket) {
  Descriptor file;
  const auto arrived = [&] {
    Result<Descriptor> received = receive_descriptor(socket.get());
    if (!received) LinkErrorReporter{context, peer}.failed(received.error());
    if (received) file = std::move(*received);
    return static_cast<bool>(file);
  };
  if (MaybeError error = context.await(peer, arrived)) return *error;
  return file;
}

}  // namespace ccl::inline v1::detail
