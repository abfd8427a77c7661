#pragma once

#include <chrono>

#include "call_site.hpp"

// The wire format of the messages between a joining rank and the root.

namespace ccl::inline v1::detail {

inline constexpr int max_rendezvous_ranks = 16384;
inline constexpr std::size_t max_rendezvous_offer = 8192;
inline constexpr std::size_t max_rendezvous_name = 256;
inline constexpr std::size_t max_withdrawal_text = 1024;
inline constexpr std::size_t max_wanted_offers = 64;
/// Every frame but the table fits this size.
inline constexpr std::size_t max_rendezvous_frame = max_rendezvous_offer + 4096;

/// Returns how long a wait may make no progress before a warning is logged.
inline std::chrono::milliseconds warning_delay(std::chrono::milliseconds timeout) {
  constexpr std::chrono::milliseconds longest{30'000};
  return timeout.count() == 0 || timeout > 2 * longest ? longest : timeout / 2;
}

/// Returns the longest pause of a rank that must ask again. It grows with the job, so that all
/// ranks together ask about 8,000 times a second at most.
inline std::chrono::milliseconds longest_pause(int size) {
  return std::chrono::milliseconds{100 + size / 8};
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
  /// The ranks whose offers are enough for this one. If any rank lists none, all get every offer.
  std::vector<int> wanted{};
  std::uint64_t address_hash = 0;  ///< Of the root's address, as this rank was given it.
  /// Whether the rank has not dialled that address, but guesses that its root is on its own host.
  bool guesses = false;
  /// Whether the rank listens only on loopback, and would make another offer for other hosts.
  bool assumes_one_host = false;

  [[gnu::cold]] void serialize(Archive& archive) {
    archive(nonce, process, thread, rank, size, timeout, name, origin, offer, withdrawal, site,
            wanted, address_hash, guesses, assumes_one_host);
    archive.require(rank >= 0 && rank < size && size <= max_rendezvous_ranks &&
                    timeout.count() >= 0 && name.size() <= max_rendezvous_name &&
                    offer.size() <= max_rendezvous_offer && wanted.size() <= max_wanted_offers);
    for (const int other : wanted) archive.require(other >= 0 && other < size);
  }
};

/// The first byte of a frame from the root.
enum class RootReply : std::uint8_t {
  wait = 1,    ///< Followed by a rank in the root's process, or -1. More frames will come.
  retry,       ///< Followed by the same. The root closes the connection.
  table,       ///< Followed by ranks, each with its offer.
  failure,     ///< Followed by the error.
  warning,     ///< Followed by a text that names the late ranks. More frames will come.
  not_yet,     ///< The root does not take this rank yet, and closes the connection.
  token,       ///< Followed by the root's own token, masked, for a rank that came with another.
  other_hosts  ///< The job has ranks on other hosts. The root has dropped the offer, and closes.
};

/// Masks or unmasks `token`, for the rank that has sent `nonce` and holds `own_token`.
inline Key mask_token(const Key& token, const Key& own_token, const Key& nonce) {
  const Key mask = derive_key(own_token, std::as_bytes(std::span{nonce}));
  return {token[0] ^ mask[0], token[1] ^ mask[1]};
}

/// Reads ranks, each followed by its bytes, into a list with an entry for each rank.
[[gnu::cold]] inline bool read_table(Decoder& in, std::vector<Bytes>& table) {
  while (in.ok() && !in.finished()) {
    const int rank = in.value<int>();
    if (rank < 0 || rank >= count_of(table)) return false;
    item(table, rank) = copy_bytes(in.bytes());
  }
  return in.ok();
}

[[gnu::cold]] inline Error other_user_error(const SocketAddress& route) {
  return {Errc::mismatch,
          text("the listener at {} belongs to another user of this host; pick another port, or "
               "give the ranks of both users the same CCL_SECRET",
               route.to_string())};
}

[[gnu::cold]] inline Error used_up_error() {
  return invalid_argument("the ID is used up: each communicator needs a new one");
}

}  // namespace ccl::inline v1::detail
