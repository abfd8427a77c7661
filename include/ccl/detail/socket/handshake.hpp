#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "../../bytes.hpp"
#include "../os/socket.hpp"
#include "../util/codec.hpp"
#include "../util/siphash.hpp"

// How two holders of a key recognise each other:
//
//   gate -> dial   Challenge   the gate's nonce
//   dial -> gate   Claim       the dial's nonce, its greeting, and a MAC of all three
//   gate -> dial   a Key       the gate's MAC of the same, or zeros for a refusal
//
// The gate proves itself last, so a stranger who dials gets nothing to test guesses against.
// Each message has a fixed size, so neither end reads past the handshake.

namespace ccl::inline v1::detail {

inline constexpr std::uint32_t wire_magic = 0x6c6363cc;
inline constexpr std::uint32_t wire_version = 2;
inline constexpr std::size_t max_greeting = 256;

struct HandshakeChallenge {
  std::uint32_t magic = wire_magic;
  std::uint32_t version = wire_version;
  Key nonce{};
};

struct HandshakeClaim {
  HandshakeChallenge challenge;  ///< The dial's own.
  std::uint64_t greeting_size = 0;
  std::array<std::byte, max_greeting> greeting{};
  Key mac{};
};

/// Part of each MAC, so that one end's proof cannot be reflected as the other's.
enum class Prover : std::uint8_t { dial = 1, gate };

[[gnu::cold]] inline Key handshake_mac(const Key& key, Prover prover,
                                       const HandshakeChallenge& challenge,
                                       const HandshakeClaim& claim) {
  Encoder transcript;
  transcript.value(prover).value(challenge).value(claim.challenge);
  return derive_key(key, transcript.value(claim.greeting_size).value(claim.greeting).take());
}

/// A new socket has room for the whole handshake, so a short write means that it is broken.
template <WireValue Message>
bool send_whole(int socket, const Message& message) {
  return send_some(socket, std::as_bytes(std::span{&message, 1})).bytes == sizeof message;
}

/// A message that may arrive in pieces.
template <WireValue Message>
struct Arriving {
  Message message{};
  std::size_t size = 0;

  SocketTransfer read(int socket) {
    const SocketTransfer received =
        receive_some(socket, std::as_writable_bytes(std::span{&message, 1}).subspan(size));
    size += received.bytes;
    return received;
  }
  [[nodiscard]] bool whole() const { return size == sizeof message; }
};

}  // namespace ccl::inline v1::detail
