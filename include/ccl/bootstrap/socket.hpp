#pragma once

#include <vector>

#include "../bootstrap.hpp"
#include "../unique_id.hpp"

namespace ccl::inline v1 {

namespace detail {
struct AnyBootstrap;
}  // namespace detail

/// A `Bootstrap` whose ranks meet at the root that an ID names, over IPv4, IPv6 or a unix socket.
class SocketBootstrap {
 public:
  /// The arguments are checked by `exchange`.
  SocketBootstrap(const UniqueId& id, int rank, int size) noexcept
      : id_{id}, rank_{rank}, size_{size} {}

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }

  Result<std::vector<Bytes>> exchange(ByteView offer, const Config& config) const;

  /// Tells the ranks that are joining why this one will not. It gives up on a root that does not
  /// answer within half a second.
  void withdraw(const Error& cause, const Config& config) const;

 private:
  friend detail::AnyBootstrap;

  /// Like `exchange`, but in a large job it gets only the offers that start the control plane.
  Result<std::vector<Bytes>> exchange_with_first_peers(ByteView offer, const Config& config) const;

  UniqueId id_;
  int rank_;
  int size_;
};

}  // namespace ccl::inline v1

#if defined(CCL_INCLUDE_IMPL)
#include "../impl/socket_bootstrap.hpp"
#endif
