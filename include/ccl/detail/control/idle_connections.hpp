#pragma once

#include <chrono>
#include <list>
#include <utility>

#include "connector.hpp"

namespace ccl::inline v1::detail {

/// Connections that prove that a rank on another host is gone. A firewall can refuse or reset a
/// connection, but only the peer's kernel closes one in order. The kernel resets a connection with
/// unread data too, so nothing is ever sent on these.
class IdleConnections {
 public:
  IdleConnections(ControlPlane& control, PeerDialer& dialer, std::chrono::seconds keepalive_timeout)
      : control_{control}, dialer_{dialer}, keepalive_timeout_{keepalive_timeout} {}

  /// Calls `then` whether or not the connection succeeded.
  [[gnu::cold]] void dial(int peer, Function<void()> then) {
    Entry& entry = entries_.emplace_back();
    entry.then.swap(then);
    dialer_.start(entry.dial, peer, SocketKind::network, SocketHeader::idle_topic,
                  [this, &entry, peer](Result<Descriptor>& socket) {
                    if (socket) watch(entry, peer, *socket);
                    entry.then();
                  });
  }

  void accept(int peer, Descriptor& socket) noexcept {
    watch(entries_.emplace_back(), peer, socket);
  }

 private:
  struct Entry {
    PeerDialer::Dial dial;
    Function<void()> then;
    Descriptor socket;  ///< Stays open for as long as this rank exists, even after an error.
    Watch watch;
  };

  [[gnu::cold]] void watch(Entry& entry, int peer, Descriptor& socket) noexcept {
    keep_alive(socket.get(), keepalive_timeout_);
    entry.socket = std::move(socket);
    entry.watch =
        control_.loop().watch(entry.socket.get(), EPOLLIN, [this, &entry, peer](std::uint32_t) {
          std::byte unused{};
          const SocketTransfer received = receive_some(entry.socket.get(), {&unused, 1});
          entry.watch = {};
          if (received.ended && received.failure == 0) control_.mark_gone(peer);
        });
  }

  ControlPlane& control_;
  PeerDialer& dialer_;
  std::chrono::seconds keepalive_timeout_;
  std::list<Entry> entries_;
};

}  // namespace ccl::inline v1::detail
