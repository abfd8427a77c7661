#pragma once

#include "listeners.hpp"

namespace ccl::inline v1::detail {

/// Makes every socket between the ranks of a communicator. It works on the control thread, so
/// all sockets are authenticated alike, and none waits for its rank to be in a call.
class Connector {
 public:
  /// `key` and `peer_infos` are first read after the bootstrap.
  [[gnu::cold]] Connector(ControlPlane& control, Listeners& listeners, const Key& key,
                          const Config& config, const std::vector<PeerInfo>& peer_infos)
      : control_{control},
        listeners_{listeners},
        routes_{control.rank(), config, peer_infos},
        dialer_{control, routes_, key, config,
                [this](Descriptor& socket, SocketHeader header) { on_incoming(socket, header); }} {
    control.loop().run_now([this] {
      user_ = listeners_.users.insert(
          listeners_.users.end(),
          {control_.attribution().context(), &control_, &dialer_,
           [this](Descriptor& socket, SocketHeader header) { on_incoming(socket, header); }});
    });
  }
  Connector(const Connector&) = delete;
  Connector& operator=(const Connector&) = delete;
  ~Connector() {
    control_.loop().run_now([this] { listeners_.users.erase(user_); });
  }

  /// Where this rank listens.
  Endpoints endpoints;
  /// Takes the incoming sockets that have one of the control channel's topics.
  Function<void(Descriptor&, SocketHeader)> on_control_socket;

  /// Call this before the bootstrap's exchange. `root` guides the choice of interface.
  [[gnu::cold]] MaybeError listen(SocketKind kind, const Config& config,
                                  const SocketAddress& root) {
    MaybeError error;
    control_.loop().run_now([&] {
      error = listeners_.listen(kind, config, root);
      endpoints = listeners_.endpoints;
    });
    return error;
  }

  // Any thread may call the functions of this group, which serve the transports.

  [[nodiscard]] PeerRoutes& routes() { return routes_; }

  /// Connects to the peer. Both ends then get their socket with `take`. If that fails, so does the
  /// communicator, unless the socket is a subflow. With `keeps_error`, only `take` reports it.
  [[gnu::cold]] void dial(int peer, SocketKind kind, std::uint64_t topic,
                          bool keeps_error = false) {
    control_.loop().post([this, peer, kind, topic, keeps_error]() noexcept {
      dialer_.request(peer, kind, topic,
                      [this, peer, topic, keeps_error](Dialed& outcome) noexcept {
                        if (outcome.socket) return deliver(peer, topic, *outcome.socket);
                        const std::lock_guard lock{mutex_};
                        if (!is_subflow(topic))
                          give_up(peer, topic, keeps_error, outcome.socket.error());
                      });
    });
  }

  /// Declares that the peer will dial. If it leaves instead, that fails as `dial` does.
  [[gnu::cold]] void expect(int peer, SocketKind kind, std::uint64_t topic, bool keeps_error) {
    const std::lock_guard lock{mutex_};
    if (find(ready_, peer, topic) != ready_.end()) return;
    expected_.push_back({peer, topic, {}, {}, kind, keeps_error});
    if (!std::exchange(watching_, true)) control_.loop().post([this] { probe_expected(); });
  }

  /// Returns an empty descriptor until the socket is connected, which rings the doorbell.
  Result<Descriptor> take(int peer, std::uint64_t topic) {
    const std::lock_guard lock{mutex_};
    const auto found = find(ready_, peer, topic);
    if (found == ready_.end()) return Descriptor{};
    Result<Descriptor> socket = std::move(found->socket);
    if (found->error) socket = *found->error;
    ready_.erase(found);
    return socket;
  }

  /// Like `take`, for any of the subflows whose first has `topic`. Sets `number` to say which.
  Descriptor take_subflow(int peer, std::uint64_t topic, int& number) {
    const std::lock_guard lock{mutex_};
    for (auto entry = ready_.begin(); entry != ready_.end(); ++entry) {
      if (entry->peer != peer || entry->topic - topic >= max_subflows) continue;
      number = subflow_number(entry->topic);
      Descriptor socket = std::move(entry->socket);
      ready_.erase(entry);
      return socket;
    }
    return {};
  }

  /// Returns the local interfaces that carry this rank's TCP data to the peer, as in "eth1, eth2".
  /// It is empty until there is a link.
  [[nodiscard, gnu::cold]] std::string interfaces_to(int peer) {
    const std::lock_guard lock{mutex_};
    return interfaces_.empty() ? std::string{} : item(interfaces_, peer);
  }

  [[gnu::cold]] void set_interfaces_to(int peer, const std::string& names) {
    const std::lock_guard lock{mutex_};
    interfaces_.resize(static_cast<std::size_t>(control_.size()));
    item(interfaces_, peer) = names;
  }

  // Once the control thread runs, only that thread may call the remaining functions.

  [[nodiscard]] Dialer& dialer() { return dialer_; }

  [[nodiscard]] const PeerInfo& info(int rank) const { return routes_.info(rank); }

  /// Returns whether unix sockets reach the peer.
  [[nodiscard]] bool is_local(int peer) const {
    const Peer& self = info(control_.rank()).peer;
    return self.host == info(peer).peer.host && self.network == info(peer).peer.network;
  }

  [[nodiscard]] SocketKind best_kind(int peer) const {
    return is_local(peer) ? SocketKind::local : SocketKind::network;
  }

 private:
  /// A transport's socket that is ready to be taken, or that is expected.
  struct Entry {
    int peer;
    std::uint64_t topic;
    Descriptor socket;
    /// Why the socket will not come.
    MaybeError error{};
    SocketKind kind{};
    bool keeps_error = false;
    bool probing = false;
  };
  using Entries = std::list<Entry>;

  static constexpr std::chrono::milliseconds probe_interval{200};

  static Entries::iterator find(Entries& entries, int peer, std::uint64_t topic) {
    auto entry = entries.begin();
    while (entry != entries.end() && (entry->peer != peer || entry->topic != topic)) ++entry;
    return entry;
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
      // The ranks that would relay a request to call back may have left too.
      dialer_.offer(entry.peer, entry.topic);
      dialer_.request(entry.peer, entry.kind, probe_topic,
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
    if (result || result.error().code() != Errc::peer_lost || dialer_.is_arriving(peer, topic))
      return;
    give_up(peer, topic, entry->keeps_error,
            rank_error(Errc::peer_lost, peer, "rank {} left while rank {} waited for it", peer,
                       control_.rank()));
    expected_.erase(entry);
  }

  /// This needs the lock.
  [[gnu::cold]] void give_up(int peer, std::uint64_t topic, bool keeps_error,
                             const Error& error) noexcept {
    if (!keeps_error) return control_.suspect(error);
    ready_.push_back({peer, topic, {}, error});
    control_.doorbell().ring();
  }

  void on_incoming(Descriptor& socket, SocketHeader header) noexcept {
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
  Listeners& listeners_;
  std::list<Listeners::User>::iterator user_;
  PeerRoutes routes_;
  Dialer dialer_;
  Timer probe_timer_;

  std::mutex mutex_;  ///< Guards what follows.
  Entries ready_;
  Entries expected_;
  bool watching_ = false;
  std::vector<std::string> interfaces_;  ///< By rank.
};

}  // namespace ccl::inline v1::detail
