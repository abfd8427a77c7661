#pragma once

#include <chrono>
#include <cstddef>
#include <list>
#include <optional>
#include <string>
#include <utility>

#include "../os/interfaces.hpp"
#include "../util/function.hpp"
#include "client_handshake.hpp"

namespace ccl::inline v1::detail {

/// Dials a gate by each of its routes, a moment apart, and takes the first that leads there. The
/// gate may admit more than one. Destroying it, which `on_done` may do, cancels it.
class RouteRace {
 public:
  using Done = Function<void(Result<Descriptor>, SocketAddress route)>;

  [[gnu::cold]] RouteRace(EventLoop& loop, Routes routes, Key key, Bytes greeting, Done on_done)
      : loop_{loop},
        routes_{std::move(routes)},
        key_{key},
        greeting_{std::move(greeting)},
        on_done_{std::move(on_done)} {
    start_next();
  }
  RouteRace(const RouteRace&) = delete;
  RouteRace& operator=(const RouteRace&) = delete;

  /// After a failure: whether the gate's address refused. One route of several may lead to another
  /// host altogether, so its refusal proves nothing.
  [[nodiscard]] bool refused() const { return refused_ && routes_.size() == 1; }

 private:
  struct Runner {
    std::optional<ClientHandshake> dial;
    MaybeError failure;
  };

  static constexpr std::chrono::milliseconds head_start{100};
  /// How long the other routes may stay silent once one is refused.
  static constexpr std::chrono::milliseconds last_chance{5000};

  [[gnu::cold]] void start_next() {
    if (runners_.size() == routes_.size()) return;
    const SocketAddress& route = routes_[runners_.size()];
    Runner& runner = runners_.emplace_back();
    runner.dial.emplace(loop_, route, key_, greeting_,
                        [this, &runner, &route](Result<Descriptor> socket) {
                          if (socket) return finish(std::move(socket), route);
                          lose(runner, socket.error());
                        });
    next_ = loop_.after(head_start, [this] { start_next(); });
  }

  [[gnu::cold]] void lose(Runner& runner, const Error& cause) {
    runner.failure = cause;
    if (runner.dial->refused() && !std::exchange(refused_, true)) {
      deadline_ = loop_.after(last_chance, [this] { give_up(); });
    }
    if (++failures_ == routes_.size()) return give_up();
    start_next();
  }

  [[gnu::cold]] void give_up() {
    std::string tried;
    Errc code = Errc::peer_lost;
    auto route = routes_.begin();
    for (const Runner& runner : runners_) {
      tried += tried.empty() ? "" : "; ";
      tried +=
          runner.failure ? runner.failure->what() : text("no answer from {}", route->to_string());
      if (runner.failure && code == Errc::peer_lost) code = runner.failure->code();
      ++route;
    }
    finish(Error{code, tried}, {});
  }

  /// `route` is a copy, since the callback may destroy the race.
  [[gnu::noinline]] void finish(Result<Descriptor> outcome, SocketAddress route) {
    runners_.clear();
    next_ = {};
    deadline_ = {};
    std::exchange(on_done_, {})(std::move(outcome), std::move(route));
  }

  EventLoop& loop_;
  Routes routes_;
  Key key_;
  Bytes greeting_;
  Done on_done_;
  std::list<Runner> runners_;
  std::size_t failures_ = 0;
  bool refused_ = false;
  Timer next_;
  Timer deadline_;
};

}  // namespace ccl::inline v1::detail
