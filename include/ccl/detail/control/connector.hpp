#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <list>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "../socket/acceptor.hpp"
#include "control_plane.hpp"
#include "peer_dialer.hpp"

namespace ccl::inline v1::detail {

/// The part of a Connector that every communicator needs. It is an interface so that programs that
/// never ask for a socket contain no socket code.
class SocketService {
 public:
  SocketService() = default;
  SocketService(const SocketService&) = delete;
  SocketService& operator=(const SocketService&) = delete;
  virtual ~SocketService() = default;

  [[nodiscard]] virtual const Endpoints& endpoints() const = 0;

  /// Starts to accept connections. Call it after the bootstrap, before the control thread runs.
  virtual void open(const Key& key, const std::vector<PeerInfo>& peer_infos) = 0;
};

/// Owns a rank's listeners and makes every socket between ranks. It works on the control thread, so
/// all sockets are authenticated alike, and none waits for its rank to be in a call.
class Connector final : public SocketService {
 public:
  /// Takes the sockets with one of the control channel's topics.
  using ControlHandler =
      Function<void(int peer, std::uint64_t topic, Descriptor& socket, bool outgoing)>;

  explicit Connector(ControlPlane& control) : control_{control} {}

  /// Does nothing if the rank has such a listener already. `root` guides the choice of interface.
  [[gnu::cold]] MaybeError listen(SocketKind kind, std::string_view ifname_setting,
                                  const SocketAddress& root) {
    Listener& listener = listeners_[static_cast<std::size_t>(kind)];
    if (listener.socket) return {};
    if (kind == SocketKind::local) {
      Result<Listener> made = listen_on(SocketAddress::unix_name(""));
      if (!made) return made.error();
      endpoints_.local = made->address;
      listener = std::move(*made);
    } else {
      Result<NetworkListener> made = listen_for_peers(ifname_setting, root);
      if (!made) return made.error();
      endpoints_.network.swap(made->routes);
      listener = std::move(made->listener);
    }
    return {};
  }

  [[nodiscard]] const Endpoints& endpoints() const override { return endpoints_; }

  /// Only valid after `open`.
  [[nodiscard]] PeerDialer& dialer() { return *dialer_; }

  [[gnu::cold]] void open(const Key& key, const std::vector<PeerInfo>& peer_infos) override {
    dialer_.emplace(control_.loop(), control_.rank(), key, peer_infos);
    for (Listener& listener : listeners_) {
      if (!listener.socket) continue;
      acceptors_.emplace_back(
          control_.loop(), std::move(listener), key,
          [this](Descriptor socket, ByteView header) noexcept { on_accepted(socket, header); },
          AcceptorLimits{},
          [this](const Error& cause) noexcept {
            const int rank = control_.rank();
            control_.fail(rank_error(cause.code(), rank, "rank {} {}", rank, cause.what()));
          });
    }
  }

  void set_control_handler(ControlHandler handler) { control_handler_ = std::move(handler); }

  /// Connects to the peer. Both ends then get their socket with `take`. Any thread may call it.
  [[gnu::cold]] void dial(int peer, SocketKind kind, std::uint64_t topic) {
    control_.loop().post([this, peer, kind, topic]() noexcept {
      const auto dial = dials_.emplace(dials_.end());
      dialer_->start(*dial, peer, kind, topic, [this, dial](Result<Descriptor>& socket) noexcept {
        socket ? deliver(dial->peer, dial->topic, *socket, true)
               : on_unreachable(dial->peer, socket.error());
        dials_.erase(dial);
      });
    });
  }

  /// Declares that the peer will dial, and fails the communicator if the peer leaves instead. Any
  /// thread may call it.
  [[gnu::cold]] void expect(int peer, SocketKind kind, std::uint64_t topic) {
    const std::lock_guard lock{mutex_};
    if (find(ready_, peer, topic) != ready_.end()) return;
    expected_.push_back({peer, topic, {}, kind});
    if (!std::exchange(watching_, true)) control_.loop().post([this] { probe_expected(); });
  }

  /// Returns an empty descriptor until the socket is connected, which rings the doorbell. Any
  /// thread may call it.
  Descriptor take(int peer, std::uint64_t topic) {
    const std::lock_guard lock{mutex_};
    const auto found = find(ready_, peer, topic);
    if (found == ready_.end()) return {};
    Descriptor socket = std::move(found->socket);
    ready_.erase(found);
    return socket;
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

  /// Only the earliest departure is flooded, so once there is one, any peer may have left.
  [[gnu::cold]] void probe_expected() noexcept {
    const std::lock_guard lock{mutex_};
    watching_ = !expected_.empty() && !control_.health().failed();
    if (!watching_) return;
    probe_timer_ = control_.loop().after(probe_interval, [this] { probe_expected(); });
    if (!control_.health().departures().host) return;
    for (Entry& entry : expected_) {
      if (std::exchange(entry.probing, true)) continue;
      const auto dial = dials_.emplace(dials_.end());
      dialer_->start(*dial, entry.peer, entry.kind, SocketHeader::probe_topic,
                     [this, dial, topic = entry.topic](Result<Descriptor>& result) noexcept {
                       on_probed(dial->peer, topic, result);
                       dials_.erase(dial);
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

  [[gnu::cold]] void on_unreachable(int peer, const Error& cause) noexcept {
    const bool own_fault = cause.code() == Errc::system;
    control_.suspect(
        rank_error(own_fault ? Errc::system : Errc::peer_lost, own_fault ? control_.rank() : peer,
                   "rank {} cannot reach rank {}: {}", control_.rank(), peer, cause.what()));
  }

  void on_accepted(Descriptor& socket, ByteView payload) noexcept {
    Decoder in{payload};
    const auto [from, to, topic] = in.value<SocketHeader>();
    // One address can lead to different ranks from different hosts.
    if (!in.finished() || to != control_.rank() || topic == SocketHeader::probe_topic) return;
    if (control_.is_rank(from)) deliver(from, topic, socket, false);
  }

  [[gnu::cold]] void deliver(int peer, std::uint64_t topic, Descriptor& socket,
                             bool outgoing) noexcept {
    if (topic >= SocketHeader::idle_topic) {
      if (control_handler_) control_handler_(peer, topic, socket, outgoing);
      return;
    }
    const std::lock_guard lock{mutex_};
    if (const auto entry = find(expected_, peer, topic); entry != expected_.end()) {
      expected_.erase(entry);
    }
    ready_.push_back({peer, topic, std::move(socket)});
    control_.doorbell().ring();
  }

  ControlPlane& control_;
  std::array<Listener, 2> listeners_;
  Endpoints endpoints_;
  std::optional<PeerDialer> dialer_;
  ControlHandler control_handler_;
  std::list<Acceptor> acceptors_;
  std::list<PeerDialer::Dial> dials_;
  Timer probe_timer_;

  std::mutex mutex_;  ///< Guards what follows.
  Entries ready_;
  Entries expected_;
  bool watching_ = false;
};

}  // namespace ccl::inline v1::detail
