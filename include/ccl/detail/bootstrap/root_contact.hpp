#pragma once

#include "../os/address.hpp"
#include "../os/listening.hpp"
#include "user_key.hpp"

namespace ccl::inline v1::detail {

enum class RootKind : std::uint8_t {
  generated = 1,       ///< The root was started with the ID, and serves one job once.
  fixed,               ///< Rank 0 listens at the address whenever it joins.
  fixed_any_interface  ///< Rank 0 listens at that port of every interface.
};

/// The contents of a UniqueId: the root's address, and the token that authenticates ranks to it.
struct RootContact {
  RootKind kind = RootKind::generated;
  Key token{};
  std::uint64_t process = 0;  ///< The `process_hash` of a generated root.
  SocketAddress address;
  /// Further addresses of the root's host, with the same port. An ID keeps as many as fit.
  Routes other_addresses{};
  /// Whether the token holds no secret. The root then refuses the other users of its host.
  bool guessable = false;

  [[nodiscard]] bool fixed() const { return kind != RootKind::generated; }

  Result<Listener> listen() const {
    return listen_on(kind == RootKind::fixed_any_interface ? address.on_any_interface() : address);
  }

  [[nodiscard, gnu::cold]] IdBytes to_id() const {
    Encoder out;
    address.encode(out.value(kind).value(token).value(process));
    out.value(static_cast<std::uint8_t>(guessable ? 1 : 0));
    Bytes payload = out.take();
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
    for (auto size = in.value<std::uint8_t>(); size != 0; size = in.value<std::uint8_t>()) {
      const SocketAddress host =
          size == sizeof(in_addr) ? SocketAddress::ipv4(in.value<in_addr>())
                                  : SocketAddress::ipv6(std::bit_cast<in6_addr>(in.value<Key>()));
      contact.other_addresses.push_back(host.with_port(contact.address.port()));
    }
    if (!in.ok() || contact.address.empty() || contact.kind < RootKind::generated ||
        contact.kind > RootKind::fixed_any_interface) {
      return invalid_argument("the ID is corrupted: it names no root");
    }
    return contact;
  }
};

[[gnu::cold]] inline Key key_from_secret(const std::optional<std::string>& secret,
                                         std::string_view purpose, std::uint32_t number,
                                         std::string_view job = {}) {
  Encoder input;
  input.string(purpose).value(number).string(job).string(secret ? std::string_view{*secret} : "");
  return derive_key({}, input.take());
}

/// Debian gives a host's own name the address 127.0.1.1, while other hosts know it by a real one.
inline bool is_own_host_name(const HostPort& written, const SocketAddress& resolved) {
  return resolved.is_loopback() && !written.name.empty() &&
         written.name.find("localhost") == std::string::npos;
}

/// Returns the contact of a root at `comm_id`. Hosts may resolve a name differently, so the token
/// depends on the port but not on the address.
[[gnu::cold]] inline Result<RootContact> contact_at(std::string_view comm_id, const Config& config,
                                                    std::string_view job = {}) {
  const Result<HostPort> written = parse_host_port(comm_id);
  const Result<SocketAddress> address = written ? resolve_address(*written) : written.error();
  if (!address) return invalid_argument("CCL_COMM_ID: {}", address.error().what());
  RootContact contact{RootKind::fixed,
                      key_from_secret(config.secret, "port token", written->port, job), 0,
                      *address};
  contact.guessable = !config.secret;
  if (is_own_host_name(*written, *address)) {
    const Result<SocketAddress> external = choose_interface(config, {});
    if (external && !external->is_loopback()) {
      contact.kind = RootKind::fixed_any_interface;
      contact.address = external->with_port(written->port);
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
    const Result<std::string> key = path ? read_user_key(*path) : path;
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
