#pragma once

#include "../os/address.hpp"
#include "../os/interfaces.hpp"
#include "launcher_variables.hpp"
#include "user_key.hpp"

namespace ccl::inline v1::detail {

enum class RootKind : std::uint8_t {
  generated = 1,  ///< The root was started with the ID, and serves one job once.
  fixed,          ///< A rank starts the root at the address whenever the ranks join.
  published,      ///< Like `fixed`, but rank 0 has picked the address among its own.
  invitation      ///< There is no root, but a member of a running job that takes newcomers.
};

/// The contents of a UniqueId: the root's address, and the token that authenticates ranks to it.
struct RootContact {
  RootKind kind = RootKind::generated;
  Key token{};
  std::uint64_t process = 0;  ///< The `process_hash` of a generated root.
  /// If `name` has not been resolved, this is the wildcard address with the root's port.
  SocketAddress address;
  /// Further addresses of the root's host, with the same port. An ID keeps as many as fit.
  Routes other_addresses{};
  /// Whether the token holds no secret. The root then refuses the other users of its host.
  bool guessable = false;

  /// The root's host name, which each rank resolves while it joins. An ID keeps it if it fits.
  std::string name{};

  // Only a launcher can tell the rest, so it is not part of an ID.
  Hosts hosts = Hosts::unknown;
  /// The port and the job by which other hosts' ranks, if there are any, know a unix root.
  std::uint16_t remote_port = 0;
  std::string remote_job{};
  /// Whether the root is on a local address, and ranks of other hosts have come to it before.
  bool had_other_hosts = false;
  /// Whether the port is from CCL_PORT_RANGE, where other jobs' roots are likely to hold it at
  /// times.
  bool shares_port = false;

  [[nodiscard]] bool fixed() const {
    return kind == RootKind::fixed || kind == RootKind::published;
  }

  /// Returns whether the address is for this host only, and no launcher speaks of other hosts.
  [[nodiscard]] bool is_local() const {
    return address.is_unix() || (name.empty() && address.is_loopback() && hosts != Hosts::several);
  }

  /// It is equal for ranks that were given the same address.
  [[nodiscard, gnu::cold]] std::uint64_t address_hash() const {
    return siphash({address.port(), 0}, name.empty() ? address.host_bytes() : bytes_of(name));
  }

  [[nodiscard, gnu::cold]] IdBytes to_id() const {
    Encoder out;
    address.encode(out.value(kind).value(token).value(process));
    out.value(static_cast<std::uint8_t>(guessable ? 1 : 0));
    Bytes payload = out.take();
    const bool fits = payload.size() + name.size() + 2 <= max_id_payload;
    const ByteView kept = bytes_of(name).first(fits ? name.size() : 0);
    payload = Encoder{}.raw(payload).value(static_cast<std::uint8_t>(kept.size())).raw(kept).take();
    for (const SocketAddress& other : other_addresses) {
      const ByteView host = other.host_bytes();
      if (payload.size() + 1 + host.size() >= max_id_payload) continue;
      const auto size = static_cast<std::uint8_t>(host.size());
      payload = Encoder{}.raw(payload).value(size).raw(host).take();
    }
    return encode_id(payload);
  }

  [[gnu::cold]] static Result<RootContact> from_id(const IdBytes& id) {
    const Result<ByteView> payload = decode_id(id);
    if (!payload) return payload.error();
    Decoder in{*payload};
    RootContact contact{in.value<RootKind>(), in.value<Key>(), in.value<std::uint64_t>(),
                        SocketAddress::decode(in)};
    contact.guessable = in.value<std::uint8_t>() != 0;
    for (const std::byte one : in.raw(in.value<std::uint8_t>())) {
      contact.name += std::to_integer<char>(one);
    }
    for (auto size = in.value<std::uint8_t>(); size != 0; size = in.value<std::uint8_t>()) {
      const SocketAddress host =
          size == sizeof(in_addr) ? SocketAddress::ipv4(in.value<in_addr>())
                                  : SocketAddress::ipv6(std::bit_cast<in6_addr>(in.value<Key>()));
      contact.other_addresses.push_back(host.with_port(contact.address.port()));
    }
    if (!in.ok() || contact.address.empty() || contact.kind < RootKind::generated ||
        contact.kind > RootKind::invitation) {
      return invalid_argument("the ID is corrupted: it names no root");
    }
    return contact;
  }
};

/// Returns the contact of a root that listens at `routes`. An ID may have room for only four, and
/// the fastest are often on networks that few hosts share. So the default route's is kept too.
[[gnu::cold]] inline RootContact contact_of_listener(RootKind kind, const Key& token,
                                                     std::uint64_t process, Routes routes) {
  constexpr std::size_t always_fit = 4;
  // These addresses are reserved for documentation, so only a default route covers them.
  for (const char* elsewhere : {"[2001:db8::1]:9", "192.0.2.1:9"}) {
    if (routes.size() <= always_fit) break;
    const HostPort target = *parse_host_port(elsewhere);
    const SocketAddress source = route_to(target.numeric.with_port(target.port));
    const int index = index_of(routes, source.with_port(routes.front().port()));
    if (index > 1) std::rotate(&routes[1], &item(routes, index), &item(routes, index) + 1);
  }
  return {kind, token, process, routes.front(), Routes(routes.begin() + 1, routes.end())};
}

[[gnu::cold]] inline Key key_from_secret(const std::optional<std::string>& secret,
                                         std::string_view purpose, std::uint32_t number,
                                         std::string_view job = {}) {
  Encoder input;
  input.string(purpose).value(number).string(job).string(secret ? std::string_view{*secret} : "");
  return derive_key({}, input.take());
}

/// Ranks may know the root by different hosts and even ports, so its token depends on neither.
inline Key network_token(const std::optional<std::string>& secret, std::string_view job) {
  return key_from_secret(secret, "network token", 0, job);
}

/// Like `network_token`, with ~/.ccl.key as the secret.
[[gnu::cold]] inline Result<Key> token_with_user_key(std::string_view job, bool may_create) {
  const Result<std::string> path = user_key_path(read_environment());
  const Result<std::string> key = path ? read_user_key(*path, may_create) : path;
  if (!key) return key.error();
  return network_token(*key, job);
}

/// Returns the contact of a root at `comm_id`. It does not wait for a name to resolve.
[[gnu::cold]] inline Result<RootContact> contact_at(std::string_view comm_id, const Config& config,
                                                    std::string_view job = {}) {
  const Result<HostPort> written = parse_host_port(comm_id);
  if (!written) return invalid_argument("CCL_COMM_ID: {}", written.error().what());
  RootContact contact{RootKind::fixed, network_token(config.secret, job), 0,
                      SocketAddress::ipv4({}).with_port(written->port)};
  contact.guessable = !config.secret;
  contact.name = written->name;
  // The meaning of these addresses and names does not change.
  if (contact.name.empty() || contact.name.find("localhost") != std::string::npos ||
      is_invalid_name(contact.name)) {
    const Result<SocketAddress> address = resolve_address(*written);
    if (is_invalid_name(contact.name)) {
      return invalid_argument("CCL_COMM_ID: {}", address.error().what());
    }
    if (address && (contact.name.empty() || address->is_loopback())) {
      contact.address = *address;
      contact.name.clear();
    }
  }
  return contact;
}

/// Returns the contact of a root at an address derived from a launcher's variables. Other runs and
/// other users are likely to derive the same address, so the token needs a real secret.
[[gnu::cold]] inline Result<RootContact> contact_of_launched_job(std::string_view address,
                                                                 std::string_view job,
                                                                 Config config,
                                                                 const Variables& environment) {
  if (!config.secret) {
    const Result<std::string> path = user_key_path(environment);
    const Result<std::string> key = path ? read_user_key(*path, true) : path;
    if (!key) {
      return invalid_argument(
          "ranks on several hosts need a key that keeps other users out, but {}; set CCL_SECRET to "
          "the same random text on every rank",
          key.error().what());
    }
    config.secret = *key;
  }
  return contact_at(address, config, job);
}

/// Returns the contact of a job on one host, which needs no port. Anyone can list the names of unix
/// sockets, so the name and the token are separate hashes.
[[gnu::cold]] inline RootContact contact_of_local_job(std::string_view job, const Config& config) {
  const Key name = key_from_secret(config.secret, "job name", ::geteuid(), job);
  return {RootKind::fixed, key_from_secret(config.secret, "job token", ::geteuid(), job), 0,
          SocketAddress::unix_name(text("ccl-{}", hex_digits_of(std::as_bytes(std::span{name}))))};
}

}  // namespace ccl::inline v1::detail
