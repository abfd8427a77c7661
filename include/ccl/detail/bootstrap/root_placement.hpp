#pragma once

#include "../os/listening.hpp"
#include "root.hpp"
#include "root_contact.hpp"

// Decides where a root with a fixed address listens, and starts it there.

namespace ccl::inline v1::detail {

/// The addresses on which this host would run the root.
class RootPlacement {
 public:
  /// Any rank but 0 waits for rank 0 at the root's port only for this part of each second.
  static constexpr std::chrono::milliseconds offer_time{400};

  /// `known` holds the addresses that the ranks dial, as far as this rank can tell.
  [[gnu::cold]] RootPlacement(const RootContact& root, const Routes& known, const Config& config)
      : root_{root}, config_{config} {
    if (root.is_local()) {
      addresses_.push_back(root.address);
      // The ranks of one host may still differ in what "localhost" means to them.
      const SocketAddress other = root.address.family() == AF_INET
                                      ? SocketAddress::ipv6(in6addr_loopback)
                                      : SocketAddress::loopback();
      if (!root.address.is_unix() && allows_family(config, other))
        addresses_.push_back(other.with_port(root.address.port()));
      return;
    }
    const Result<std::vector<Interface>> interfaces = list_interfaces();
    for (const SocketAddress& address : known) {
      const SocketAddress host = address.with_port(0);
      const auto has_it = [&](const Interface& one) { return one.address == host; };
      if (address.is_loopback() || (interfaces && find_in(*interfaces, has_it) != nullptr)) {
        addresses_.push_back(address);
      }
    }
    is_dialled_ = !addresses_.empty();
    // Ranks may know this host by any of its addresses, or by one that is translated on the way.
    if (has_interface_filter(ifname_setting(config))) {
      const std::uint16_t port = root.address.port();
      add_interfaces(addresses_, port, config);
      if (addresses_.empty()) addresses_.push_back(SocketAddress::loopback().with_port(port));
    } else if (root.hosts != Hosts::one) {
      addresses_.clear();
    }
    if (addresses_.empty()) addresses_.push_back(root.address.on_any_interface());
  }

  /// Returns whether an address that the ranks dial is certainly this host's.
  [[nodiscard]] bool is_dialled() const { return is_dialled_; }

  /// Returns the address by which this host's ranks reach a root here.
  [[nodiscard, gnu::cold]] SocketAddress local_route() const {
    if (!is_wildcard(addresses_.front())) return addresses_.front();
    const SocketAddress usual = SocketAddress::loopback();
    return (allows_family(config_, usual) ? usual : SocketAddress::ipv6(in6addr_loopback))
        .with_port(root_.address.port());
  }

  [[nodiscard, gnu::cold]] Result<Listener> listen() const {
    const SocketAddress& first = addresses_.front();
    if (!is_wildcard(first)) return listen_on(first);
    // An address that the user has written out counts for more than CCL_SOCKET_FAMILY.
    const bool keeps_family = !root_.name.empty() || allows_family(config_, root_.address);
    return listen_on_all(first.port(), keeps_family ? config_ : Config{});
  }

  /// Starts a root in the process of `rank` that ends if no rank comes within `idle_timeout`.
  [[nodiscard, gnu::cold]] MaybeError start(Listener&& listener, int rank, FirstRank first,
                                            std::chrono::milliseconds idle_timeout) const {
    RootOptions own = options(rank, first, idle_timeout);
    if (root_.is_local() && root_.hosts == Hosts::unknown) admit_other_hosts_later(own);
    return Root::start(std::move(listener), root_.token, own);
  }

  [[nodiscard, gnu::cold]] RootOptions options(int rank, FirstRank first,
                                               std::chrono::milliseconds idle_timeout) const {
    return {.reusable = true,
            .idle_timeout = idle_timeout,
            .same_user_only = root_.guessable,
            .rank = rank,
            .first = first,
            .address_hash = root_.address_hash(),
            .more_addresses = Routes(addresses_.begin() + 1, addresses_.end())};
  }

  /// Rank 0 may not be on the host that the address names, so that host's ranks offer a root too.
  /// They all leave the port free at the same times, so that a leftover rank of an earlier run
  /// cannot keep a new rank 0 from getting it.
  [[gnu::cold]] void offer(int rank) const {
    const auto phase = std::chrono::duration_cast<std::chrono::milliseconds>(
        Clock::now().time_since_epoch() % std::chrono::seconds{1});
    const bool names_no_host =
        root_.is_local() || (root_.name.empty() && root_.address.is_loopback());
    if (root_.kind != RootKind::fixed || names_no_host || !is_dialled_ || phase >= offer_time / 2)
      return;
    if (Result<Listener> listener = listen()) {
      (void)start(std::move(*listener), rank, FirstRank::zero, offer_time - phase);
    }
  }

 private:
  /// Adds the addresses of the interfaces that the settings allow.
  [[gnu::cold]] static void add_interfaces(Routes& addresses, std::uint16_t port,
                                           const Config& config) {
    for (const Interface& one : usable_interfaces(config)) {
      const SocketAddress address = one.address.with_port(port);
      if (index_of(addresses, address) < 0 && addresses.size() < max_routes) {
        addresses.push_back(address);
      }
    }
  }

  /// A loopback address nearly always means a job on one host, which needs no open port. So the
  /// root listens for other hosts only once ranks are overdue, and there it asks for a real secret.
  [[gnu::cold]] void admit_other_hosts_later(RootOptions& options) const {
    constexpr std::chrono::milliseconds longest{5000};
    const std::uint16_t port = root_.address.is_unix() ? root_.remote_port : root_.address.port();
    if (port == 0) return;
    if (!root_.had_other_hosts)
      options.remote_delay = std::min(warning_delay(timeout_of(config_)) / 2, longest);
    options.remote_access = [port, job = root_.remote_job, config = config_] {
      RemoteAccess access;
      add_interfaces(access.addresses, port, config);
      if (access.addresses.empty()) return access;
      const Result<Key> token =
          config.secret ? network_token(config.secret, job) : token_with_user_key(job, true);
      if (!token) return RemoteAccess{};
      access.token = *token;
      return access;
    };
  }

  const RootContact& root_;
  const Config& config_;
  Routes addresses_;  ///< The root must get the first. It takes the others if it can.
  bool is_dialled_ = true;
};

}  // namespace ccl::inline v1::detail
