#pragma once

#include <chrono>

#include "call_site.hpp"

// The wire format of the messages between a joining rank and the root.

namespace ccl::inline v1::detail {

inline constexpr int max_rendezvous_ranks = 16384;
inline constexpr std::size_t max_rendezvous_offer = 8192;
inline constexpr std::size_t max_rendezvous_name = 256;
inline constexpr std::size_t max_withdrawal_text = 1024;
/// Every frame but the table fits this size.
inline constexpr std::size_t max_rendezvous_frame = max_rendezvous_offer + 4096;

/// Returns how long a wait may make no progress before a warning is logged.
inline std::chrono::milliseconds warning_delay(std::chrono::milliseconds timeout) {
  constexpr std::chrono::milliseconds longest{30'000};
  return timeout.count() == 0 || timeout > 2 * longest ? longest : timeout / 2;
}

/// The only frame that a rank sends to the root.
struct JoinRequest {
  Key nonce{};  ///< Tells a rank that reconnects from another process that claims its number.
  std::uint64_t process = 0;
  std::uint64_t thread = 0;
  int rank = 0;
  int size = 0;
  std::chrono::milliseconds timeout{};
  std::string name{};
  std::string origin{};  ///< The host and process ID, for messages.
  Bytes offer{};
  MaybeError withdrawal{};  ///< Why this rank cannot take part.
  CallSite site{};

  [[gnu::cold]] void serialize(Archive& archive) {
    archive(nonce, process, thread, rank, size, timeout, name, origin, offer, withdrawal, site);
    archive.require(rank >= 0 && rank < size && size <= max_rendezvous_ranks &&
                    timeout.count() >= 0 && name.size() <= max_rendezvous_name &&
                    offer.size() <= max_rendezvous_offer);
  }
};

/// The first byte of a frame from the root.
enum class RootReply : std::uint8_t {
  wait = 1,  ///< Followed by a rank in the root's process, or -1. More frames will come.
  retry,     ///< Followed by the same. The root closes the connection.
  table,     ///< Followed by every rank's offer.
  failure,   ///< Followed by the error.
  warning    ///< Followed by a text that names the late ranks. More frames will come.
};

[[gnu::cold]] inline Error used_up_error() {
  return invalid_argument("the ID is used up: each communicator needs a new one");
}

}  // namespace ccl::inline v1::detail
