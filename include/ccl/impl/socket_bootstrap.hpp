#pragma once

#include "../bootstrap/socket.hpp"
#include "../detail/bootstrap/root_bootstrap.hpp"
#include "../detail/membership/gather.hpp"
#include "unique_id.hpp"

namespace ccl::inline v1 {

CCL_IMPL Result<std::vector<Bytes>> SocketBootstrap::exchange(ByteView offer,
                                                              const Config& config) const {
  return detail::RootBootstrap{detail::contact_of(id_), rank_, size_}.exchange(offer, config);
}

CCL_IMPL Result<std::vector<Bytes>> SocketBootstrap::exchange_with_first_peers(
    ByteView offer, const Config& config) const {
  detail::RootBootstrap bootstrap{detail::contact_of(id_), rank_, size_};
  bootstrap.wanted = detail::first_peers(rank_, size_);
  return bootstrap.exchange(offer, config);
}

CCL_IMPL void SocketBootstrap::withdraw(const Error& cause, const Config& config) const {
  detail::RootBootstrap{detail::contact_of(id_), rank_, size_}.withdraw(cause, config);
}

}  // namespace ccl::inline v1
