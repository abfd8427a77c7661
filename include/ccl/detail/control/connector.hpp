#pragma once

#include "../../socket_kind.hpp"
#include "../socket/acceptor.hpp"
#include "../socket/dial.hpp"
#include "control_plane.hpp"

namespace ccl::inline v1::detail {

/// A probe only checks that the peer listens.
inline constexpr std::uint64_t probe_topic = ~std::uint64_t{0};
// The control channel's sockets. All lower topics belong to transports.
inline constexpr std::uint64_t neighbour_topic = probe_topic - 1;
inline constexpr std::uint64_t batch_topic = probe_topic - 2;
inline constexpr std::uint64_t idle_topic = probe_topic - 3;

/// Owns a rank's listeners and makes every socket between ranks. It works on the control thread, so
/// all sockets are authenticated alike, and none waits for its rank to be in a call.
class Connector {
 public:
  /// A connection in progress. Destroying it cancels it, and `on_done` may do so.
  using Dial = std::optional<RouteRace>;

  /// `key` and `peer_infos` are first read after the bootstrap.
  Connector(ControlPlane& control, const Key& key, const std::vector<PeerInfo>& peer_infos)
      : control_{control}, key_{key}, peer_infos_{peer_infos} {}

  Endpoints endpoints;
  /// Takes the incoming sockets that have one of the control channel's topics.
  Function<void(Descriptor&, SocketHeader)> on_control_socket;

  /// Call this before the control thread starts. It does nothing if the rank has such a listener
  /// already. `root` guides the choice of interface.
  [[gnu::cold]] MaybeError listen(SocketKind kind, const Config& config,
                                  const SocketAddress& root) {
    std::optional<Acceptor>& acceptor = acceptors_[static_cast<std::size_t>(kind)];
    if (acceptor) return {};
    Listener listener{};
    if (kind == SocketKind::local) {
      Result<Listener> made = listen_on(SocketAddress::unix_name(""));
      if (!made) return made.error();
      endpoints.local = made->address;
      listener = std::move(*made);
    } else {
      Result<NetworkListener> made = listen_for_peers(config, root);
      if (!made) return made.error();
      endpoints.network.swap(made->routes);
      listener = std::move(made->listener);
    }
    acceptor.emplace(
        control_.loop(), std::move(listener), key_,
        [this](Descriptor& socket, SocketHeader header) { on_accepted(socket, header); },
        [this, rank = control_.rank()](const Error& cause) noexcept {
          control_.fail(rank_error(cause.code(), rank, "rank {} {}", rank, cause.what()));
        });
    return {};
  }

  // Any thread may call the next three functions, which serve the transports.

  /// Connects to the peer. Both ends then get their socket with `take`.
  [[gnu::cold]] void dial(int peer, SocketKind kind, std::uint64_t topic) {
    control_.loop().post([this, peer, kind, topic]() noexcept {
      connect(peer, kind, topic, [this, peer, topic](Dialed& outcome) noexcept {
        if (check_reached(peer, outcome)) deliver(peer, topic, *outcome.socket);
      });
    });
  }

  /// Declares that the peer will dial, and fails the communicator if the peer leaves instead.
  [[gnu::cold]] void expect(int peer, SocketKind kind, std::uint64_t topic) {
    const std::lock_guard lock{mutex_};
    if (find(ready_, peer, topic) != ready_.end()) return;
    expected_.push_back({peer, topic, {}, kind});
    if (!std::exchange(watching_, true)) control_.loop().post([this] { probe_expected(); });
  }

  /// Returns an empty descriptor until the socket is connected, which rings the doorbell.
  Descriptor take(int peer, std::uint64_t topic) {
    const std::lock_guard lock{mutex_};
    const auto found = find(ready_, peer, topic);
    if (found == ready_.end()) return {};
    Descriptor socket = std::move(found->socket);
    ready_.erase(found);
    return socket;
  }

  // Once the control thread runs, only that thread may call the remaining functions.

  [[nodiscard]] const PeerInfo& info(int rank) const { return item(peer_infos_, rank); }

  /// Returns whether unix sockets reach the peer.
  [[nodiscard]] bool is_local(int peer) const {
    const Peer& self = info(control_.rank()).peer;
    return self.host == info(peer).peer.host && self.network == info(peer).peer.network;
  }

  [[nodiscard]] SocketKind best_kind(int peer) const {
    return is_local(peer) ? SocketKind::local : SocketKind::network;
  }

  [[gnu::cold]] void connect(Dial& dial, int peer, SocketKind kind, std::uint64_t topic,
                             const OnDialed& on_done) {
    Routes routes = kind == SocketKind::local ? Routes(1, info(peer).endpoints.local)
                                              : network_routes(info(peer));
    // The peer must get only one socket, so several routes are first raced with probes.
    const bool probing = routes.size() > 1;
    const SocketHeader header{control_.rank(), peer, topic};
    const auto on_raced = [this, &dial, probing, header, on_done](Dialed& outcome) {
      if (!probing || !outcome.socket) return on_done(outcome);
      known_.push_back(pack(info(header.to).peer.network, outcome.address.with_port(0)));
      dial.emplace(control_.loop(), Routes(1, outcome.address), key_, header, on_done);
    };
    dial.emplace(control_.loop(), std::move(routes), key_,
                 SocketHeader{header.from, peer, probing ? probe_topic : topic}, on_raced);
  }

  /// Starts a connection that only the connector's destruction cancels.
  [[gnu::cold]] void connect(int peer, SocketKind kind, std::uint64_t topic,
                             const OnDialed& on_done) {
    const auto dial = dials_.emplace(dials_.end());
    connect(*dial, peer, kind, topic, [this, dial, on_done](Dialed& outcome) noexcept {
      on_done(outcome);
      dials_.erase(dial);
    });
  }

  /// Returns whether the peer was reached. If it was not, the communicator will fail.
  [[gnu::cold]] bool check_reached(int peer, const Dialed& outcome) noexcept {
    if (outcome.socket) return true;
    const Error& cause = outcome.socket.error();
    const bool own_fault = cause.code() == Errc::system;
    control_.suspect(
        rank_error(own_fault ? Errc::system : Errc::peer_lost, own_fault ? control_.rank() : peer,
                   "rank {} cannot reach rank {}: {}", control_.rank(), peer, cause.what()));
    return false;
  }

 private:
  /// A transport's socket that is ready to be taken, or that is expected.
  struct Entry {
    int peer;
    std::uint64_t topic;
    Descriptor socket;
    SocketKind kind{};
    bool probing = false;
  };
  using Entries = std::list<Entry>;

  static constexpr std::chrono::milliseconds probe_interval{200};

  static Entries::iterator find(Entries& entries, int peer, std::uint64_t topic) {
    auto entry = entries.begin();
    while (entry != entries.end() && (entry->peer != peer || entry->topic != topic)) ++entry;
    return entry;
  }

  [[nodiscard, gnu::cold]] Routes network_routes(const PeerInfo& other) const {
    const PeerInfo& self = info(control_.rank());
    const Routes& own = self.endpoints.network;
    if (other.endpoints.network.empty() || own.empty()) return Routes(1, SocketAddress{});
    Routes usable;
    for (const SocketAddress& offered : other.endpoints.network) {
      if (other.peer.network == self.peer.network) break;
      const SocketAddress route = offered.in_scope_of(own.front());
      const SocketAddress host = route.with_port(0);
      if (index_of(known_, pack(other.peer.network, host)) >= 0) return Routes(1, route);
      // An address that both hosts have, such as docker0's, leads back to this host.
      const auto is_same = [&](const SocketAddress& mine) { return mine.with_port(0) == host; };
      if (find_in(own, is_same) == nullptr) usable.push_back(route);
    }
    if (usable.empty()) usable.push_back(other.endpoints.network.front());
    return usable;
  }

  /// Only the earliest departure is flooded, so once there is one, any peer may have left.
  [[gnu::cold]] void probe_expected() noexcept {
    const std::lock_guard lock{mutex_};
    watching_ = !expected_.empty() && !control_.health().failed();
    if (!watching_) return;
    probe_timer_ = control_.loop().after(probe_interval, [this] { probe_expected(); });
    if (!control_.health().departures().host) return;
    for (Entry& entry : expected_) {
      if (std::exchange(entry.probing, true)) continue;
      connect(entry.peer, entry.kind, probe_topic,
              [this, peer = entry.peer, topic = entry.topic](Dialed& outcome) noexcept {
                on_probed(peer, topic, outcome.socket);
              });
    }
  }

  [[gnu::cold]] void on_probed(int peer, std::uint64_t topic, const Result<Descriptor>& result) {
    const std::lock_guard lock{mutex_};
    const auto entry = find(expected_, peer, topic);
    if (entry == expected_.end()) return;
    entry->probing = false;
    // A mismatch counts as a departure too, since another program may have the address by now.
    if (result || result.error().code() == Errc::system || result.error().code() == Errc::timeout) {
      return;
    }
    control_.suspect(rank_error(Errc::peer_lost, peer, "rank {} left while rank {} waited for it",
                                peer, control_.rank()));
  }

  void on_accepted(Descriptor& socket, SocketHeader header) noexcept {
    // One address can lead to different ranks from different hosts.
    if (header.to != control_.rank() || !control_.is_rank(header.from)) return;
    if (header.topic < idle_topic) return deliver(header.from, header.topic, socket);
    if (header.topic != probe_topic && on_control_socket) on_control_socket(socket, header);
  }

  [[gnu::cold]] void deliver(int peer, std::uint64_t topic, Descriptor& socket) noexcept {
    const std::lock_guard lock{mutex_};
    if (const auto entry = find(expected_, peer, topic); entry != expected_.end()) {
      expected_.erase(entry);
    }
    ready_.push_back({peer, topic, std::move(socket)});
    control_.doorbell().ring();
  }

  ControlPlane& control_;
  const Key& key_;
  const std::vector<PeerInfo>& peer_infos_;
  std::array<std::optional<Acceptor>, 2> acceptors_;  ///< By SocketKind.
  std::list<Dial> dials_;
  std::vector<Bytes> known_;  ///< Each network namespace that was reached, and by which address.
  Timer probe_timer_;

  std::mutex mutex_;  ///< Guards what follows.
  Entries ready_;
  Entries expected_;
  bool watching_ = false;
};

}  // namespace ccl::inline v1::detail
