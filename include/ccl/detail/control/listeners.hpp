#pragma once

#include "../socket/acceptor.hpp"
#include "dialer.hpp"

namespace ccl::inline v1::detail {

/// A rank's listeners, which a communicator shares with its splits. They pass each socket to the
/// communicator that its header names, and refuse it if that has left. Only the control thread uses
/// this object.
class Listeners {
 public:
  /// A communicator is listed from before its bootstrap's exchange, so before any peer can dial.
  struct User {
    std::uint64_t context;
    ControlPlane* control;
    Dialer* dialer;
    Function<void(Descriptor&, SocketHeader)> on_local_socket;
  };

  /// `key` is first read when the loop runs.
  Listeners(EventLoop& loop, const Key& key) : loop_{loop}, key_{key} {}

  std::list<User> users;
  Endpoints endpoints;

  /// Returns null if the communicator has left.
  [[nodiscard]] User* find(std::uint64_t context) noexcept {
    // The newest are the likeliest.
    for (auto user = users.end(); user != users.begin();) {
      if ((--user)->context == context) return user->control->loop().has_ended() ? nullptr : &*user;
    }
    return nullptr;
  }

  /// Does nothing if the rank has such a listener already. `root` guides the choice of interface.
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
        loop_, std::move(listener), key_,
        [this, kind](Descriptor& socket, SocketHeader header) { deliver(kind, socket, header); },
        // The client that cannot be accepted may belong to any communicator.
        [this](const Error& cause) noexcept {
          for (const User& user : users) fail(user, cause);
        });
    acceptor->on_spare_taken = [this](const Error& cause, const SocketHeader& header) noexcept {
      fail(*find(header.context), cause);
    };
    // One address and port can lead to different ranks from different hosts.
    acceptor->admits = [this](const SocketHeader& header) noexcept {
      const User* const user = find(header.context);
      return user != nullptr && header.to == user->control->rank() &&
             user->control->is_rank(header.from) &&
             (!is_subflow(header.topic) || user->dialer->has_room_for_subflow());
    };
    return {};
  }

 private:
  [[gnu::cold]] static void fail(const User& user, const Error& cause) noexcept {
    ControlPlane& control = *user.control;
    control.loop().post([&control, cause]() noexcept {
      control.fail(
          rank_error(cause.code(), control.rank(), "rank {} {}", control.rank(), cause.what()));
    });
  }

  /// The communicator's loop holds the socket back until the communicator has started.
  [[gnu::cold]] void deliver(SocketKind kind, Descriptor& socket, SocketHeader header) noexcept {
    User& user = *find(header.context);
    const auto pass_on = [&user, kind, header,
                          held = std::make_shared<Descriptor>(std::move(socket))]() noexcept {
      kind == SocketKind::local ? user.on_local_socket(*held, header)
                                : user.dialer->on_accepted(*held, header);
    };
    user.control->loop().is_waiting() ? user.control->loop().post(pass_on) : pass_on();
  }

  EventLoop& loop_;
  const Key& key_;
  std::array<std::optional<Acceptor>, 2> acceptors_;  ///< By SocketKind.
};

}  // namespace ccl::inline v1::detail
