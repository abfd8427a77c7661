#pragma once

#include "../os/archive.hpp"
#include "../os/socket.hpp"
#include "../util/siphash.hpp"

// This folder makes authenticated sockets on an event loop. An Acceptor is the server, and a
// ClientHandshake is the client. A RouteRace runs one client for each address of a host. A
// Connection then carries framed messages over the socket, and an Archive encodes their fields.
//
// Both ends prove that they hold the same key:
//
//   server -> client   challenge   the server's nonce
//   client -> server   response    the client's nonce, its SocketHeader, and a MAC of all three
//   server -> client   proof       the server's MAC of the same, or zeros to refuse the client
//
// The server proves itself last, so a client without the key gets nothing to test guesses against.
// Each message has a fixed size, so neither end reads past the handshake.

namespace ccl::inline v1::detail {

inline constexpr std::uint32_t wire_magic = 0x6c6363cc;
/// Rises with any change to the handshake or to the messages between a rank and the root.
inline constexpr std::uint32_t wire_version = 5;

/// Says which ranks a socket joins, and what it is for. It is all zeros for a socket to the root.
struct SocketHeader {
  int from = 0;
  int to = 0;
  std::uint64_t topic = 0;
  /// Tells apart the communicators that share a listener.
  std::uint64_t context = 0;
};

struct HandshakeChallenge {
  std::uint32_t magic = wire_magic;
  std::uint32_t version = wire_version;
  Key nonce{};
};

struct HandshakeResponse {
  HandshakeChallenge challenge;  ///< The client's challenge to the server.
  SocketHeader header;
  Key mac{};
};

/// The role is part of each MAC, so that one end's proof cannot be replayed as the other's.
enum class HandshakeRole : std::uint8_t { client = 1, server };

[[gnu::cold]] inline Key handshake_mac(const Key& key, HandshakeRole role,
                                       const HandshakeChallenge& challenge,
                                       const HandshakeResponse& response) {
  return derive_key(key, pack(role, challenge, response.challenge, response.header));
}

/// A new socket has room for the whole handshake, so a short write means that it is broken.
template <WireValue Message>
bool send_whole(int socket, const Message& message) {
  return send_some(socket, std::as_bytes(std::span{&message, 1})).bytes == sizeof message;
}

/// Collects a fixed-size message that may arrive in pieces.
template <WireValue Message>
struct PartialMessage {
  Message message{};
  std::size_t size = 0;

  SocketTransfer read(int socket) {
    const SocketTransfer received =
        receive_some(socket, std::as_writable_bytes(std::span{&message, 1}).subspan(size));
    size += received.bytes;
    return received;
  }
  [[nodiscard]] bool complete() const { return size == sizeof message; }
};

}  // namespace ccl::inline v1::detail
