#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "config.hpp"
#include "detail/bootstrap/id_bytes.hpp"
#include "detail/bootstrap/root.hpp"
#include "detail/bootstrap/root_contact.hpp"
#include "detail/os/interfaces.hpp"
#include "detail/os/process_mark.hpp"
#include "detail/os/random.hpp"
#include "detail/settings/settings.hpp"
#include "detail/util/deadline.hpp"
#include "detail/util/raise.hpp"
#include "result.hpp"

namespace ccl::inline v1 {

namespace detail {
struct IdAccess;
}  // namespace detail

/// Where the ranks of one communicator meet, and the token that lets them in. Pass it round as
/// bytes or as text, and to no one but the ranks.
class UniqueId {
 public:
  /// An empty one.
  UniqueId() = default;

  /// Starts the root in this process, which must live until all ranks have joined, and returns at
  /// once. With `comm_id` set it starts nothing and gives every caller the same ID.
  static UniqueId generate(const Config& config = {});

  /// Reads what `to_string` wrote.
  static UniqueId parse(std::string_view text);

  /// One word that needs no quoting in a shell.
  [[nodiscard]] std::string to_string() const { return detail::id_to_text(bytes_); }

  [[nodiscard]] bool empty() const noexcept { return bytes_ == detail::IdBytes{}; }
  explicit operator bool() const noexcept { return !empty(); }

  friend auto operator<=>(const UniqueId&, const UniqueId&) = default;

 private:
  friend detail::IdAccess;

  detail::IdBytes bytes_{};
};

static_assert(sizeof(UniqueId) == 128 && std::is_trivially_copyable_v<UniqueId>);

namespace detail {

struct IdAccess {
  static Result<RootContact> contact(const UniqueId& id) { return RootContact::from_id(id.bytes_); }

  [[gnu::cold]] static Result<UniqueId> make(const Result<RootContact>& contact) {
    if (!contact) return contact.error();
    UniqueId id;
    id.bytes_ = contact->to_id();
    return id;
  }

  [[gnu::cold]] static UniqueId make_or_raise(const Result<RootContact>& contact) {
    const Result<UniqueId> id = make(contact);
    if (id) return *id;
    detail::raise(id.error());
    return {};
  }
};

[[gnu::cold]] inline Result<RootContact> start_random_root(const Config& config) {
  Result<NetworkListener> listener = listen_for_peers(config.socket_ifname.value_or(""), {});
  if (!listener) return listener.error();
  const Result<Key> token = random_key();
  if (!token) return token.error();
  const Routes& routes = listener->routes;
  RootContact contact{RootKind::generated, *token, process_mark(), routes.front(),
                      Routes(routes.begin() + 1, routes.end())};

  // A short timeout is meant for joining, and should not expire the ID before anyone tries.
  RootOptions options{.patience = timeout_of(config)};
  if (options.patience.count() != 0) options.patience = std::max(options.patience, default_timeout);
  if (MaybeError error = Root::start(std::move(listener->listener), *token, options)) return *error;
  return contact;
}

[[gnu::cold]] inline Result<RootContact> generate_contact(const Config& given) {
  const Result<Config> config = resolve_settings(given);
  if (!config) return config.error();
  return config->comm_id ? contact_at(*config->comm_id, *config) : start_random_root(*config);
}

/// The ID that every rank of a launched job computes for itself: at `comm_id`, or if that is empty
/// at a unix name for `job` on this host. `config` has been completed from the environment.
[[gnu::cold]] inline Result<UniqueId> launch_id(std::string_view comm_id, std::string_view job,
                                                const Config& config) {
  if (comm_id.empty()) return IdAccess::make(contact_of_local_job(job, config));
  return IdAccess::make(contact_at(comm_id, config));
}

}  // namespace detail

inline UniqueId UniqueId::generate(const Config& config) {
  return detail::IdAccess::make_or_raise(detail::generate_contact(config));
}

inline UniqueId UniqueId::parse(std::string_view text) {
  const Result<detail::IdBytes> bytes = detail::id_from_text(text);
  return detail::IdAccess::make_or_raise(bytes ? detail::RootContact::from_id(*bytes)
                                               : bytes.error());
}

}  // namespace ccl::inline v1
