#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "card.hpp"
#include "control_plane.hpp"
#include "dial.hpp"
#include "gate.hpp"

namespace ccl::inline v1 {

enum class SocketKind {
  /// TCP, over the chosen interface.
  network,
  /// An abstract unix socket, for peers with the same `Peer::network`. It can pass descriptors.
  local,
};

namespace detail {

/// What a communicator must do with its switchboard, if it has one. Being an interface, it keeps
/// socket code out of programs that never ask for one.
class SocketService {
 public:
  SocketService() = default;
  SocketService(const SocketService&) = delete;
  SocketService& operator=(const SocketService&) = delete;
  virtual ~SocketService() = default;

  [[nodiscard]] virtual Endpoints endpoints() const = 0;

  /// Starts to admit callers, once the ranks have met and before the control thread runs.
  virtual void open(const Key& key, const std::vector<Card>& cards) = 0;
};

/// A rank's listeners. Every socket between ranks is made here, on the control thread, so each is
/// authenticated the same way and none waits for its rank to be in a call.
class Switchboard final : public SocketService {
 public:
  /// The control plane's own sockets.
  static constexpr std::uint64_t control_topic = ~std::uint64_t{0};
  using ControlHandler = std::function<void(int peer, Descriptor socket, bool dialled)>;

  explicit Switchboard(ControlPlane& control) : control_{control} {}

  [[nodiscard]] bool listens(SocketKind kind) const {
    return static_cast<bool>(listeners_[static_cast<std::size_t>(kind)].socket);
  }

  MaybeError listen(SocketKind kind, const SocketAddress& address) {
    Result<Listener> listener = listen_on(address);
    if (!listener) return listener.error();
    listeners_[static_cast<std::size_t>(kind)] = std::move(*listener);
    return {};
  }

  [[nodiscard]] Endpoints endpoints() const override {
    return {listeners_[0].address, listeners_[1].address};
  }

  void open(const Key& key, const std::vector<Card>& cards) override {
    key_ = key;
    cards_ = &cards;
    for (Listener& listener : listeners_) {
      if (!listener.socket) continue;
      gates_.emplace_back(
          control_.loop(), std::move(listener), key,
          [this](Descriptor socket, const Bytes& greeting) { admit(std::move(socket), greeting); });
    }
  }

  void set_control_handler(ControlHandler handler) { on_control_ = std::move(handler); }

  /// Any thread. Both ends then find their socket with `take`.
  void dial(int peer, SocketKind kind, std::uint64_t topic) {
    control_.loop().post([this, peer, kind, topic] {
      const Endpoints& endpoints = (*cards_)[static_cast<std::size_t>(peer)].endpoints;
      const auto dial = dials_.emplace(dials_.end());
      *dial = std::make_unique<Dial>(
          control_.loop(), kind == SocketKind::local ? endpoints.local : endpoints.network, key_,
          Encoder{}.value(control_.rank()).value(peer).value(topic).take(),
          [this, dial, peer, topic](Result<Descriptor> socket) {
            if (socket) {
              hand_over(peer, topic, std::move(*socket), true);
            } else {
              control_.suspect(unreachable(peer, socket.error()));
            }
            dials_.erase(dial);
          });
    });
  }

  /// Any thread. Empty until the socket is there, which rings the doorbell.
  Descriptor take(int peer, std::uint64_t topic) {
    const std::lock_guard lock{mutex_};
    const auto found = std::find_if(ready_.begin(), ready_.end(), [&](const Ready& entry) {
      return entry.peer == peer && entry.topic == topic;
    });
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

  [[nodiscard]] Error unreachable(int peer, const Error& cause) const {
    const bool own_fault = cause.code() == Errc::system;
    return {own_fault ? Errc::system : Errc::peer_lost,
            text("rank ", control_.rank(), " cannot reach rank ", peer, ": ", cause.what()),
            own_fault ? control_.rank() : peer};
  }

  void admit(Descriptor socket, ByteView greeting) {
    Decoder in{greeting};
    const int caller = in.value<int>();
    const int callee = in.value<int>();
    const auto topic = in.value<std::uint64_t>();
    // One address can mean different ranks on different hosts.
    if (!in.finished() || callee != control_.rank()) return;
    if (caller >= 0 && caller < control_.size()) hand_over(caller, topic, std::move(socket), false);
  }

  void hand_over(int peer, std::uint64_t topic, Descriptor socket, bool dialled) {
    if (topic == control_topic) {
      if (on_control_) on_control_(peer, std::move(socket), dialled);
      return;
    }
    const std::lock_guard lock{mutex_};
    ready_.push_back({peer, topic, std::move(socket)});
    control_.doorbell().ring();
  }

  ControlPlane& control_;
  std::array<Listener, 2> listeners_;
  Key key_{};
  const std::vector<Card>* cards_ = nullptr;
  ControlHandler on_control_;
  std::list<Gate> gates_;
  std::list<std::unique_ptr<Dial>> dials_;
  std::mutex mutex_;
  std::list<Ready> ready_;
};

}  // namespace detail
}  // namespace ccl::inline v1
