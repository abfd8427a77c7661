#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "config.hpp"
#include "detail/os/descriptor.hpp"
#include "detail/util/function.hpp"
#include "detail/util/linkage.hpp"
#include "link.hpp"
#include "peer.hpp"
#include "socket_kind.hpp"
#include "transport.hpp"

namespace ccl::inline v1 {

namespace detail {
struct Membership;
}  // namespace detail

/// Owns a descriptor. `get()` returns its number, and it converts to false when there is none.
using Socket = detail::Descriptor;

/// What a communicator offers to its transport. A `topic` tells apart the sockets or shared objects
/// of one pair of ranks: use the link's channel, with any further number in bits 32 to 55.
class TransportContext {
 public:
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  /// Returns the settings, completed from the environment and the settings files.
  [[nodiscard]] const Config& config() const;
  /// Returns what the other ranks know of this one.
  [[nodiscard]] const Peer& self() const;

  /// Returns what is known of a rank. Do not call this in `open`, when the ranks have not met yet.
  [[nodiscard]] const Peer& peer(int rank) const;

  /// Returns whether the bootstrap promised that all ranks share this process. It works in `open`.
  [[nodiscard]] bool all_in_process() const;

  /// Call this in `open`, for each kind of socket that will be requested.
  MaybeError listen(SocketKind kind);

  /// Both ranks call this to get the two ends of an authenticated, non-blocking stream socket. It
  /// is enough that one of them can dial the other.
  void request_socket(int peer, SocketKind kind, std::uint64_t topic);

  /// Returns an empty socket until the requested one is connected, which wakes this rank.
  Socket take_socket(int peer, std::uint64_t topic);

  /// Gives two ranks of one process the same object. Whichever asks first calls `make`, which
  /// returns a `std::shared_ptr<T>` or a `Result` of one.
  template <class T, class Make>
  Result<std::shared_ptr<T>> share(int peer, std::uint64_t topic, Make make) {
    const auto shared = share_any(peer, topic, [&]() -> Result<std::shared_ptr<void>> {
      Result<std::shared_ptr<T>> made = make();
      if (!made) return made.error();
      return std::shared_ptr<void>{std::move(*made)};
    });
    if (!shared) return shared.error();
    return std::static_pointer_cast<T>(*shared);
  }

  /// Ends the sleep of a rank in this process, this one included. Any thread may call it.
  void wake(int rank) const;

  /// Returns whether a rank in this process has destroyed its communicator. If it has, all that it
  /// wrote is visible.
  [[nodiscard]] bool has_left(int rank) const;

  /// Reports a broken link. That fails the communicator, unless the control plane learns the real
  /// cause within a moment.
  void suspect(const Error& symptom);

  /// Sleeps until `ready()`, which is called about once a millisecond, or until the communicator
  /// fails or `peer` has taken longer than the timeout. Links must not use it, as they never block.
  template <class Ready>
  MaybeError await(int peer, Ready ready) {
    return await_any(peer, [&ready] { return ready(); });
  }

  /// These two are not part of the interface. If there is an `on_symptom`, `suspect` calls only
  /// that, and so does `take_socket` if the socket will not come.
  explicit TransportContext(detail::Membership& own,
                            detail::Function<void(const Error&)> on_symptom = {})
      : membership_{&own}, on_symptom_{std::move(on_symptom)} {}
  [[nodiscard]] detail::Membership& membership() const { return *membership_; }

 private:
  Result<std::shared_ptr<void>> share_any(
      int peer, std::uint64_t topic, const detail::Function<Result<std::shared_ptr<void>>()>& make);
  MaybeError await_any(int peer, const detail::Function<bool()>& ready);

  detail::Membership* membership_;
  detail::Function<void(const Error&)> on_symptom_;
};

}  // namespace ccl::inline v1

#if defined(CCL_INCLUDE_IMPL)
#include "impl/transport_context.hpp"
#endif
