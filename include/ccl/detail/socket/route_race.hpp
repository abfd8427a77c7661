#pragma once

#include <chrono>
#include <list>
#include <optional>
#include <string>
#include <utility>

#include "../os/interfaces.hpp"
#include "client_handshake.hpp"

namespace ccl::inline v1::detail {

/// Connects to each address of an Acceptor, a moment apart, and takes the first connection that
/// succeeds, as Happy Eyeballs does. The server may accept more than one. Destroying the race
/// cancels it, and `on_done` may do so.
class RouteRace {
 public:
  /// `on_done` may move the socket out of its argument.
  [[gnu::cold]] RouteRace(EventLoop& loop, Routes routes, const Key& key, Bytes payload,
                          Function<void(Result<Descriptor>&)> on_done)
      : loop_{loop},
        routes_{std::move(routes)},
        key_{key},
        payload_{std::move(payload)},
        on_done_{std::move(on_done)} {
    start_next();
  }
  RouteRace(const RouteRace&) = delete;
  RouteRace& operator=(const RouteRace&) = delete;

  /// After a success, returns the route that worked as the only one.
  [[nodiscard, gnu::cold]] Routes winner() const { return Routes(1, *winner_); }

  /// After a failure, returns whether the server's address refused the connection. One route of
  /// several may lead to a different host, so its refusal proves nothing.
  [[nodiscard]] bool refused() const { return refused_ && routes_.size() == 1; }

 private:
  struct Client {
    std::optional<ClientHandshake> handshake;
    MaybeError failure;
  };

  static constexpr std::chrono::milliseconds attempt_delay{100};
  /// How long the other routes may stay silent once one has refused.
  static constexpr std::chrono::milliseconds timeout_after_refusal{5000};

  [[gnu::cold]] void start_next() {
    if (clients_.size() == routes_.size()) return;
    const SocketAddress& route = routes_[clients_.size()];
    Client& client = clients_.emplace_back();
    client.handshake.emplace(loop_, route, key_, payload_,
                             [this, &client, &route](Result<Descriptor>& socket) {
                               if (!socket) return on_failure(client, socket.error());
                               winner_ = &route;
                               finish(socket);
                             });
    next_attempt_ = loop_.after(attempt_delay, [this] { start_next(); });
  }

  [[gnu::cold]] void on_failure(Client& client, const Error& cause) {
    client.failure = cause;
    if (client.handshake->refused() && !std::exchange(refused_, true)) {
      deadline_ = loop_.after(timeout_after_refusal, [this] { give_up(); });
    }
    ++failures_ == routes_.size() ? give_up() : start_next();
  }

  [[gnu::cold]] void give_up() {
    std::string reasons;
    Errc code = Errc::peer_lost;
    auto route = routes_.begin();
    for (const Client& client : clients_) {
      if (!reasons.empty()) reasons += "; ";
      if (client.failure) {
        reasons += client.failure->what();
        if (code == Errc::peer_lost) code = client.failure->code();
      } else {
        reasons += text("no answer from {}", route->to_string());
      }
      ++route;
    }
    Result<Descriptor> outcome{Error{code, reasons}};
    finish(outcome);
  }

  [[gnu::noinline]] void finish(Result<Descriptor>& outcome) {
    clients_.clear();
    next_attempt_ = {};
    deadline_ = {};
    const auto on_done = std::move(on_done_);
    on_done(outcome);
  }

  EventLoop& loop_;
  Routes routes_;
  Key key_;
  Bytes payload_;
  Function<void(Result<Descriptor>&)> on_done_;
  std::list<Client> clients_;  ///< In the order of `routes_`.
  const SocketAddress* winner_ = nullptr;
  std::size_t failures_ = 0;
  bool refused_ = false;
  Timer next_attempt_;
  Timer deadline_;
};

}  // namespace ccl::inline v1::detail
