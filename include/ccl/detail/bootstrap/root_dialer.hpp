#pragma once

#include "../socket/dial.hpp"
#include "rendezvous_wire.hpp"
#include "root_contact.hpp"

namespace ccl::inline v1::detail {

/// Dials the addresses at which the root may be, each again and again at its own pace, so that one
/// which is silent or leads elsewhere does not delay the others. It remembers what each answered.
class RootDialer {
 public:
  /// The dialling of one address, or of all addresses of a generated root at once.
  struct Attempt {
    Routes routes;
    /// Whether it is still dialled. Otherwise it is kept only for `report`.
    bool is_current = true;
    std::string outcome{};
    /// The token of the latest handshake.
    Key token{};
    /// How many times in a row the address has led to another job or could not be used at all.
    int rejections = 0;
    Clock::time_point first_rejection{};
    std::optional<RouteRace> race{};
    Timer timer{};
  };

  /// Either callback may call any member function. After a failure the address is dialled again.
  /// After a success it rests until `resume`.
  RootDialer(EventLoop& loop, const RootContact& root, const JoinRequest& request,
             Function<void()> before_dial, Function<void(Attempt&, Dialed&)> on_dialed)
      : loop_{loop},
        root_{root},
        request_{request},
        before_dial_{std::move(before_dial)},
        on_dialed_{std::move(on_dialed)} {}

  /// Dials these addresses and no others. The first gets a head start over the next.
  [[gnu::cold]] void set_addresses(const Routes& addresses) {
    for (Attempt& attempt : attempts_) {
      if (index_of(addresses, attempt.routes.front()) >= 0) continue;
      attempt.is_current = false;
      cancel(attempt);
    }
    Milliseconds delay{};
    for (const SocketAddress& address : addresses) {
      Attempt* attempt =
          find_in(attempts_, [&](const Attempt& one) { return one.routes.front() == address; });
      if (attempt != nullptr && attempt->is_current) continue;
      if (attempt == nullptr) attempt = &attempts_.emplace_back();
      attempt->routes = Routes(1, address);
      attempt->is_current = true;
      dial_after(*attempt, delay);
      delay += head_start;
    }
  }

  /// Dials the addresses of a generated root, which fail together.
  [[gnu::cold]] void race(const Routes& routes) {
    attempts_.emplace_back().routes = routes;
    dial_after(attempts_.back(), {});
  }

  /// Dials only this address from now on, once `resume` is called.
  [[gnu::cold]] void keep_only(Attempt& kept, const SocketAddress& address) {
    for (Attempt& attempt : attempts_) attempt.is_current = &attempt == &kept;
    kept.routes = Routes(1, address);
  }

  [[gnu::cold]] void suspend() {
    is_suspended_ = true;
    for (Attempt& attempt : attempts_) cancel(attempt);
  }

  [[gnu::cold]] void resume() {
    is_suspended_ = false;
    for (Attempt& attempt : attempts_) {
      if (attempt.is_current && !attempt.timer && !attempt.race) dial_after(attempt, pause());
    }
  }

  /// Says what happened at each address, with "; " before each.
  [[nodiscard, gnu::cold]] std::string report() const {
    std::string all;
    for (const Attempt& attempt : attempts_) {
      if (!attempt.outcome.empty()) {
        all += text("; {}", attempt.outcome);
      } else if (attempt.race && attempt.race->is_waiting_for_listener()) {
        all += text("; {} accepts connections, but says nothing", routes_text(attempt.routes));
      } else {
        all += text("; no answer from {}", routes_text(attempt.routes));
      }
    }
    return all;
  }

 private:
  using Milliseconds = std::chrono::milliseconds;

  static constexpr Milliseconds head_start{100};

  static void cancel(Attempt& attempt) {
    attempt.race.reset();
    attempt.timer = {};
  }

  /// The pause is a small part of the time waited so far, so it adds little to start-up. Its cap
  /// grows with the number of ranks, and each rank has its own jitter to spread them out.
  [[nodiscard]] Milliseconds pause() const {
    const auto waited = std::chrono::duration_cast<Milliseconds>(Clock::now() - start_);
    const auto jitter = static_cast<std::int64_t>(128 + request_.nonce[0] % 128);
    return Milliseconds{1} + std::min(waited / 8, longest_pause(request_.size)) * jitter / 256;
  }

  [[gnu::cold]] void dial_after(Attempt& attempt, Milliseconds delay) {
    if (!is_suspended_) attempt.timer = loop_.after(delay, [this, &attempt] { dial(attempt); });
  }

  [[gnu::cold]] void dial(Attempt& attempt) {
    before_dial_();
    if (is_suspended_) return;
    // A root that was told a loopback address takes other hosts' ranks only with the user's key.
    if (attempt.rejections % 2 == 1 && root_.guessable) {
      const Result<Key> keyed = token_with_user_key({}, false);
      attempt.token = keyed ? *keyed : root_.token;
    } else {
      attempt.token = root_.token;
    }
    attempt.race.emplace(loop_, attempt.routes, attempt.token, SocketHeader{},
                         [this, &attempt](Dialed& outcome) { on_done(attempt, outcome); });
  }

  [[gnu::cold]] void on_done(Attempt& attempt, Dialed& outcome) {
    cancel(attempt);
    if (!outcome.socket) {
      const Error& error = outcome.socket.error();
      attempt.outcome = error.what();
      if (error.code() != Errc::mismatch && error.code() != Errc::system) {
        attempt.rejections = 0;
      } else if (attempt.rejections++ == 0) {
        attempt.first_rejection = loop_.now();
      }
      dial_after(attempt, pause());
    }
    on_dialed_(attempt, outcome);
  }

  EventLoop& loop_;
  const RootContact& root_;
  const JoinRequest& request_;
  Function<void()> before_dial_;
  Function<void(Attempt&, Dialed&)> on_dialed_;
  Clock::time_point start_ = Clock::now();
  bool is_suspended_ = false;
  std::list<Attempt> attempts_;
};

}  // namespace ccl::inline v1::detail
