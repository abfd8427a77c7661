#pragma once

#include "../detail/bootstrap/root.hpp"
#include "../detail/bootstrap/root_contact.hpp"
#include "../detail/settings/settings.hpp"
#include "../detail/util/raise.hpp"
#include "../unique_id.hpp"

namespace ccl::inline v1 {
namespace detail {

inline Result<RootContact> contact_of(const UniqueId& id) {
  return RootContact::from_id(std::bit_cast<IdBytes>(id));
}

[[gnu::cold]] inline UniqueId id_or_raise(const Result<RootContact>& contact) {
  if (contact) return std::bit_cast<UniqueId>(contact->to_id());
  raise(contact.error());
  return {};
}

[[gnu::cold]] inline Result<RootContact> start_random_root(const Config& config) {
  Result<NetworkListener> listener = listen_for_peers(config, {});
  if (!listener) return listener.error();
  const Result<Key> token = random_key();
  if (!token) return token.error();
  RootContact contact =
      contact_of_listener(RootKind::generated, *token, process_hash(), listener->routes);

  // A short timeout is meant for joining, and should not expire the ID before anyone tries.
  RootOptions options{.idle_timeout = timeout_of(config)};
  if (options.idle_timeout.count() != 0)
    options.idle_timeout = std::max(options.idle_timeout, default_timeout);
  if (MaybeError error = Root::start(std::move(listener->listener), *token, options)) return *error;
  return contact;
}

/// The ID also holds what the name stands for here, for ranks that cannot resolve it.
[[gnu::cold]] inline Result<RootContact> contact_from_setting(const Config& config) {
  Result<RootContact> contact = contact_at(*config.comm_id, config);
  if (!contact || contact->name.empty()) return contact;
  const std::uint16_t port = contact->address.port();
  Result<SocketAddress> address = resolve_address({{}, contact->name, port});
  // Debian gives a host's own name the address 127.0.1.1, while other hosts know it by a real one.
  if (address && address->is_loopback()) address = choose_interface(config, {});
  if (address) contact->address = address->with_port(port);
  return contact;
}

}  // namespace detail

CCL_IMPL UniqueId UniqueId::generate(const Config& config) {
  const Result<Config> resolved = detail::resolve_settings(config);
  if (!resolved) return detail::id_or_raise(resolved.error());
  return detail::id_or_raise(resolved->comm_id ? detail::contact_from_setting(*resolved)
                                               : detail::start_random_root(*resolved));
}

CCL_IMPL UniqueId UniqueId::parse(std::string_view text) {
  const Result<detail::IdBytes> bytes = detail::id_from_text(text);
  return detail::id_or_raise(bytes ? detail::RootContact::from_id(*bytes) : bytes.error());
}

CCL_IMPL std::string UniqueId::to_string() const { return detail::id_to_text(bytes_); }

}  // namespace ccl::inline v1
