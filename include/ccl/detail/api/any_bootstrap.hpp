#pragma once

#include "../../bootstrap.hpp"
#include "../util/function.hpp"

namespace ccl::inline v1 {

class SocketBootstrap;
class UniqueId;

namespace detail {

/// How the control plane reaches other processes. A bootstrap whose ranks share one process never
/// refers to it, which keeps socket code out of such a program.
struct ControlSockets;
const ControlSockets* control_sockets();

/// A `Bootstrap` with its type erased. It refers to the original.
struct AnyBootstrap {
  int rank = 0;
  int size = 1;
  Function<Result<std::vector<Bytes>>(ByteView, const Config&)> exchange{};
  /// Empty if the bootstrap has no such member.
  Function<void(const Error&, const Config&)> withdraw{};
  const ControlSockets* sockets = nullptr;
  /// The ID, if the ranks meet at the root of one.
  const UniqueId* id = nullptr;

  template <Bootstrap B>
  static AnyBootstrap of(B& bootstrap) {
    AnyBootstrap erased{.rank = bootstrap.rank(), .size = bootstrap.size()};
    constexpr bool has_id = std::same_as<std::remove_const_t<B>, SocketBootstrap>;
    erased.exchange = [&bootstrap](ByteView offer, const Config& config) {
      if constexpr (has_id) {
        return bootstrap.exchange_with_first_peers(offer, config);
      } else {
        return bootstrap.exchange(offer, config);
      }
    };
    if constexpr (requires(const Error& cause) { bootstrap.withdraw(cause, Config{}); }) {
      erased.withdraw = [&bootstrap](const Error& cause, const Config& config) {
        bootstrap.withdraw(cause, config);
      };
    }
    if constexpr (has_id) erased.id = &bootstrap.id_;
    if constexpr (!requires { requires B::in_process; }) erased.sockets = control_sockets();
    return erased;
  }
};

}  // namespace detail
}  // namespace ccl::inline v1
