#pragma once

#include "rendezvous_wire.hpp"

// The messages between a newcomer and the member in whose queue it waits:
//
//   newcomer   member
//   offer      nothing, or a refusal     a trial offer shows its settings; it is now in the queue
//              ticket                    the members are in `grow`
//   offer      table                     it joins the grown communicator
//
// If that attempt fails, the member sends another ticket or a refusal.

namespace ccl::inline v1::detail {

struct NewcomerOffer {
  Key nonce{};  ///< That of the ticket which it answers, or zero in the trial offer.
  Bytes peer_info{};

  void serialize(Archive& archive) {
    archive(nonce, peer_info);
    archive.require(peer_info.size() <= max_rendezvous_offer);
  }
};

/// A newcomer's place in the communicator that the members are about to make.
struct Ticket {
  Key nonce{};
  /// The communicator's token, masked with the nonce and the token of the newcomer's ID.
  Key token{};
  int rank = 0;
  int size = 0;
  SocketAddress root{};  ///< Guides the choice of interface.

  void serialize(Archive& archive) { archive(nonce, token, rank, size, root); }
};

/// It holds one of these at most.
struct NewcomerReply {
  MaybeError refusal{};
  std::optional<Ticket> ticket{};
  std::vector<Bytes> table{};

  void serialize(Archive& archive) { archive(refusal, ticket, table); }
};

}  // namespace ccl::inline v1::detail
