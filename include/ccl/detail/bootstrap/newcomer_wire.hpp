#pragma once

#include "rendezvous_wire.hpp"
#include "root_contact.hpp"

// The messages between a newcomer and the member in whose queue it waits:
//
//   newcomer   member
//   offer      nothing, or a refusal     a trial offer shows its settings; it is now in the queue
//              ticket                    the members are in `grow`
//   offer      table                     it joins the grown communicator
//
// If that attempt fails, the member sends another ticket or a refusal.

namespace ccl::inline v1::detail {

/// Returns what a newcomer must share with the member. A port stays open while the job runs, so if
/// other hosts reach it and its token holds no secret, this is the user's key.
[[gnu::cold]] inline Result<Key> newcomer_key(const RootContact& contact) {
  if (!contact.guessable || contact.is_local()) return contact.token;
  Result<Key> key = token_with_user_key("newcomers", true);
  if (key) return key;
  return invalid_argument(
      "newcomers need a key that keeps strangers out, but {}; set CCL_SECRET to the same random "
      "text on every rank",
      key.error().what());
}

/// A copy of it gets a stranger no further than the queue, since tickets are masked with the key.
inline Key trial_nonce(const Key& key) { return derive_key(key, bytes_of("trial offer")); }

struct NewcomerOffer {
  Key nonce{};  ///< That of the ticket which it answers, or the `trial_nonce`.
  Bytes peer_info{};

  void serialize(Archive& archive) {
    archive(nonce, peer_info);
    archive.require(peer_info.size() <= max_rendezvous_offer);
  }
};

/// A newcomer's place in the communicator that the members are about to make.
struct Ticket {
  Key nonce{};
  /// The communicator's token, masked with the nonce and the `newcomer_key`.
  Key token{};
  int rank = 0;
  int size = 0;
  SocketAddress root{};          ///< Guides the choice of interface.
  bool may_use_comm_id = false;  ///< See `Admission`.

  void serialize(Archive& archive) { archive(nonce, token, rank, size, root, may_use_comm_id); }
};

/// It holds one of these at most.
struct NewcomerReply {
  MaybeError refusal{};
  std::optional<Ticket> ticket{};
  std::vector<Bytes> table{};

  void serialize(Archive& archive) { archive(refusal, ticket, table); }
};

}  // namespace ccl::inline v1::detail
