#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "config.hpp"

#include "detail/membership/membership.hpp"
#include "link.hpp"
#include "peer.hpp"
#include "transport.hpp"

namespace ccl::inline v1 {

namespace detail {
struct ContextAccess;
}  // namespace detail

/// Owns a descriptor: `get()` is its number, and it converts to false when there is none.
using Socket = detail::Descriptor;

/// What a communicator offers its transport. A `topic` tells apart the meetings of one pair of
/// ranks: use the link's channel, with any further number in the bits from 32 to 55.
class TransportContext {
 public:
  [[nodiscard]] int rank() const { return membership_->control.rank(); }
  [[nodiscard]] int size() const { return membership_->control.size(); }
  [[nodiscard]] const Config& config() const { return membership_->config; }
  [[nodiscard]] const Peer& self() const { return membership_->self; }

  /// Not in `open`, when the ranks have not met.
  [[nodiscard]] const Peer& peer(int rank) const { return membership_->peer_info(rank).peer; }

  /// Known already in `open`, but only if the bootstrap says so.
  [[nodiscard]] bool all_in_process() const { return membership_->in_process; }

  /// In `open`, for each kind of socket that will be requested.
  MaybeError listen(SocketKind kind) { return membership_->listen(kind); }

  /// Both ranks call this to get the two ends of an authenticated, non-blocking stream socket.
  void request_socket(int peer, SocketKind kind, std::uint64_t topic) {
    if (rank() < peer) return membership_->connector().dial(peer, kind, topic);
    membership_->connector().expect(peer, kind, topic);
  }

  /// Empty until the socket is connected, which wakes this rank.
  Socket take_socket(int peer, std::uint64_t topic) {
    return membership_->connector().take(peer, topic);
  }

  /// Gives two ranks of one process the same object. Whichever asks first calls `make`, which
  /// returns a `std::shared_ptr<T>` or a Result of one.
  template <class T, class Make>
  Result<std::shared_ptr<T>> share(int peer, std::uint64_t topic, Make make) {
    const auto erased = [&]() -> Result<std::shared_ptr<void>> {
      Result<std::shared_ptr<T>> made = make();
      if (!made) return made.error();
      return std::shared_ptr<void>{std::move(*made)};
    };
    const int lower = rank() < peer ? rank() : peer;
    const auto met =
        membership_->control.mailbox_of(lower)->meet(rank() + peer - lower, topic, erased);
    if (!met) return met.error();
    return std::static_pointer_cast<T>(*met);
  }

  /// Ends the sleep of a rank in this process, this one included. Any thread.
  void wake(int rank) const { membership_->control.mailbox_of(rank)->doorbell()->ring(); }

  /// Whether a rank in this process has destroyed its communicator. If so, all that it wrote is
  /// visible.
  [[nodiscard]] bool has_left(int rank) const {
    return membership_->control.mailbox_of(rank)->closed();
  }

  /// Reports a broken link. It fails the communicator unless the cause is heard of within a moment.
  void suspect(const Error& symptom) { membership_->control.suspect(symptom); }

  /// Sleeps until `ready`, which is asked about once a millisecond, or until the communicator
  /// fails or `peer` has taken longer than the timeout. Not for links, which never block.
  template <class Ready>
  MaybeError await(int peer, Ready ready) {
    return membership_->agreement.await(
        peer, [&ready] { return ready(); }, std::chrono::milliseconds{1});
  }

 private:
  friend detail::ContextAccess;

  explicit TransportContext(detail::Membership& membership) : membership_{&membership} {}

  detail::Membership* membership_;
};

struct detail::ContextAccess {
  static TransportContext make(Membership& membership) { return TransportContext{membership}; }

  static void set_gpu(TransportContext& context, std::string pci_bus_id) {
    context.membership_->self.pci_bus_id = std::move(pci_bus_id);
  }

  static const PeerInfo& own_peer_info(const TransportContext& context) {
    return context.membership_->peer_info(context.rank());
  }
};

}  // namespace ccl::inline v1
