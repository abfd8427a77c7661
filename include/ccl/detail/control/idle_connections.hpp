#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <list>
#include <utility>

#include "connector.hpp"

namespace ccl::inline v1::detail {

/// Proof that a rank on another host is gone. A firewall can refuse or reset a connection, but only
/// the peer's kernel closes one in order. That too resets a connection with unread data, so nothing
/// is ever sent on these.
class IdleConnections {
 public:
  IdleConnections(ControlPlane& control, PeerDialer& dialer, std::chrono::seconds silence_limit)
      : control_{control}, dialer_{dialer}, silence_limit_{silence_limit} {}

  /// Calls `then` whether or not that worked.
  [[gnu::cold]] void dial(int peer, Function<void()> then) {
    Entry& entry = entries_.emplace_back();
    entry.call =
        dialer_.call(peer, SocketKind::network, Connector::idle_topic,
                     [this, &entry, peer, then = std::move(then)](Result<Descriptor> socket, bool) {
                       if (socket) watch(entry, peer, std::move(*socket));
                       then();
                     });
  }

  void accept(int peer, Descriptor socket) {
    watch(entries_.emplace_back(), peer, std::move(socket));
  }

 private:
  struct Entry {
    PeerDialer::Call call;
    /// Open for as long as this rank is there, whatever happens to it.
    Descriptor socket;
    Watch watch;
  };

  [[gnu::cold]] void watch(Entry& entry, int peer, Descriptor socket) {
    keep_alive(socket.get(), silence_limit_);
    entry.socket = std::move(socket);
    entry.watch =
        control_.loop().watch(entry.socket.get(), EPOLLIN, [this, &entry, peer](std::uint32_t) {
          std::array<std::byte, 1> room{};
          const SocketTransfer received = receive_some(entry.socket.get(), room);
          entry.watch = {};
          if (received.ended && received.failure == 0) control_.note_gone(peer);
        });
  }

  ControlPlane& control_;
  PeerDialer& dialer_;
  std::chrono::seconds silence_limit_;
  std::list<Entry> entries_;
};

}  // namespace ccl::inline v1::detail
