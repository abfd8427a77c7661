#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "../socket/acceptor.hpp"
#include "../util/function.hpp"
#include "control_plane.hpp"
#include "peer_dialer.hpp"

namespace ccl::inline v1::detail {

/// What a communicator must do with its connector, if it has one. Being an interface, it keeps
/// socket code out of programs that never ask for one.
class SocketService {
 public:
  SocketService() = default;
  SocketService(const SocketService&) = delete;
  SocketService& operator=(const SocketService&) = delete;
  virtual ~SocketService() = default;

  [[nodiscard]] virtual Endpoints endpoints() const = 0;

  /// Starts to admit callers, once the ranks have met and before the control thread runs.
  virtual void open(const Key& key, const std::vector<PeerInfo>& peer_infos) = 0;
};

/// A rank's listeners. Every socket between ranks is made here, on the control thread, so each is
/// authenticated the same way and none waits for its rank to be in a call.
class Connector final : public SocketService {
 public:
  /// The control plane's own sockets: lasting edges, those that bring a few letters, and idle ones.
  static constexpr std::uint64_t edge_topic = PeerDialer::probe_topic - 1;
  static constexpr std::uint64_t letter_topic = PeerDialer::probe_topic - 2;
  static constexpr std::uint64_t idle_topic = PeerDialer::probe_topic - 3;
  using ControlHandler =
      Function<void(int peer, std::uint64_t topic, Descriptor socket, bool dialed)>;

  explicit Connector(ControlPlane& control) : control_{control} {}

  [[nodiscard]] bool listens(SocketKind kind) const {
    return static_cast<bool>(listeners_[static_cast<std::size_t>(kind)].socket);
  }

  MaybeError listen_locally() {
    Result<Listener> listener = listen_on(SocketAddress::unix_name(""));
    if (!listener) return listener.error();
    endpoints_.local = listener->address;
    listeners_[static_cast<std::size_t>(SocketKind::local)] = std::move(*listener);
    return {};
  }

  MaybeError listen_on_network(std::string_view ifname_setting, const SocketAddress& root) {
    Result<NetworkListener> made = listen_for_peers(ifname_setting, root);
    if (!made) return made.error();
    endpoints_.network = std::move(made->routes);
    listeners_[static_cast<std::size_t>(SocketKind::network)] = std::move(made->listener);
    return {};
  }

  [[nodiscard]] Endpoints endpoints() const override { return endpoints_; }

  /// Once it is open.
  [[nodiscard]] PeerDialer& dialer() { return *dialer_; }

  void open(const Key& key, const std::vector<PeerInfo>& peer_infos) override {
    dialer_.emplace(control_.loop(), control_.rank(), key, peer_infos);
    for (Listener& listener : listeners_) {
      if (!listener.socket) continue;
      gates_.emplace_back(
          control_.loop(), std::move(listener), key,
          [this](Descriptor socket, const Bytes& greeting) { admit(std::move(socket), greeting); },
          AcceptorLimits{},
          [this](const Error& cause) {
            control_.fail(
                {cause.code(), text("rank {} {}", control_.rank(), cause.what()), control_.rank()});
          });
    }
  }

  void set_control_handler(ControlHandler handler) { on_control_ = std::move(handler); }

  /// Any thread. Both ends then find their socket with `take`.
  void dial(int peer, SocketKind kind, std::uint64_t topic) {
    control_.loop().post([this, peer, kind, topic] {
      call(peer, kind, topic, [this, peer, topic](Result<Descriptor> socket) {
        if (!socket) return control_.suspect(unreachable(peer, socket.error()));
        hand_over(peer, topic, std::move(*socket), true);
      });
    });
  }

  /// Any thread, at the end that is dialled. Fails the communicator if the peer leaves instead.
  void expect(int peer, SocketKind kind, std::uint64_t topic) {
    const std::lock_guard lock{mutex_};
    if (find(ready_, peer, topic) != ready_.end()) return;
    expected_.push_back({peer, topic, kind});
    if (!std::exchange(watching_, true)) control_.loop().post([this] { watch_expected(); });
  }

  /// Any thread. Empty until the socket is there, which rings the doorbell.
  Descriptor take(int peer, std::uint64_t topic) {
    const std::lock_guard lock{mutex_};
    const auto found = find(ready_, peer, topic);
    if (found == ready_.end()) return {};
    Descriptor socket = std::move(found->socket);
    ready_.erase(found);
    return socket;
  }

 private:
  struct Ready {
    int peer;
    std::uint64_t topic;
    Descriptor socket;
  };

  struct Expected {
    int peer;
    std::uint64_t topic;
    SocketKind kind;
    bool probing = false;
  };

  static constexpr std::chrono::milliseconds probe_interval{200};

  template <class Entry>
  static typename std::list<Entry>::iterator find(std::list<Entry>& entries, int peer,
                                                  std::uint64_t topic) {
    return std::find_if(entries.begin(), entries.end(), [&](const Entry& entry) {
      return entry.peer == peer && entry.topic == topic;
    });
  }

  void call(int peer, SocketKind kind, std::uint64_t topic,
            Function<void(Result<Descriptor>)> then) {
    const auto place = calls_.emplace(calls_.end());
    *place = dialer_->call(peer, kind, topic,
                           [this, place, then = std::move(then)](Result<Descriptor> socket, bool) {
                             then(std::move(socket));
                             calls_.erase(place);
                           });
  }

  /// Only the earliest departure is spread, so once there is one, any peer may have left.
  void watch_expected() {
    const std::lock_guard lock{mutex_};
    watching_ = !expected_.empty() && !control_.health().failed();
    if (!watching_) return;
    next_watch_ = control_.loop().after(probe_interval, [this] { watch_expected(); });
    if (!control_.health().departures().host) return;
    for (Expected& entry : expected_) {
      if (std::exchange(entry.probing, true)) continue;
      call(entry.peer, entry.kind, PeerDialer::probe_topic,
           [this, peer = entry.peer, topic = entry.topic](const Result<Descriptor>& answer) {
             probed(peer, topic, answer);
           });
    }
  }

  void probed(int peer, std::uint64_t topic, const Result<Descriptor>& answer) {
    const std::lock_guard lock{mutex_};
    const auto entry = find(expected_, peer, topic);
    if (entry == expected_.end()) return;
    entry->probing = false;
    // Another program may have the address by now, which is a mismatch.
    if (answer || answer.error().code() == Errc::system || answer.error().code() == Errc::timeout) {
      return;
    }
    control_.suspect({Errc::peer_lost,
                      text("rank {} left while rank {} waited for it", peer, control_.rank()),
                      peer});
  }

  [[nodiscard]] Error unreachable(int peer, const Error& cause) const {
    const bool own_fault = cause.code() == Errc::system;
    return {own_fault ? Errc::system : Errc::peer_lost,
            text("rank {} cannot reach rank {}: {}", control_.rank(), peer, cause.what()),
            own_fault ? control_.rank() : peer};
  }

  void admit(Descriptor socket, ByteView greeting) {
    Decoder in{greeting};
    const int caller = in.value<int>();
    const int callee = in.value<int>();
    const auto topic = in.value<std::uint64_t>();
    // One address can mean different ranks on different hosts.
    if (!in.finished() || callee != control_.rank() || topic == PeerDialer::probe_topic) return;
    if (caller >= 0 && caller < control_.size()) hand_over(caller, topic, std::move(socket), false);
  }

  void hand_over(int peer, std::uint64_t topic, Descriptor socket, bool dialed) {
    if (topic == edge_topic || topic == letter_topic || topic == idle_topic) {
      if (on_control_) on_control_(peer, topic, std::move(socket), dialed);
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
  ControlHandler on_control_;
  std::list<Acceptor> gates_;
  std::list<PeerDialer::Call> calls_;
  Timer next_watch_;

  std::mutex mutex_;  ///< Guards what follows.
  std::list<Ready> ready_;
  std::list<Expected> expected_;
  bool watching_ = false;
};

}  // namespace ccl::inline v1::detail
