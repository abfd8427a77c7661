#pragma once

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <list>
#include <utility>

#include "../../bytes.hpp"
#include "../os/event_loop.hpp"
#include "../os/fork_guard.hpp"
#include "../os/random.hpp"
#include "../os/socket.hpp"
#include "../util/deadline.hpp"
#include "../util/function.hpp"
#include "../util/siphash.hpp"
#include "callback.hpp"
#include "client_handshake.hpp"  // IWYU pragma: export
#include "handshake.hpp"

namespace ccl::inline v1::detail {

/// What a gate spends on callers who have not yet shown the key.
struct AcceptorLimits {
  std::size_t pending = std::clamp<std::size_t>(descriptor_limit() / 8, 4, 1024);
  std::chrono::milliseconds patience = std::chrono::seconds{10};
};

/// Accepts connections, and hands on those whose Dial holds the key. `on_admitted` may destroy
/// the gate.
///
/// `on_exhausted` hears that the process has no descriptor for a caller. The gate then keeps one in
/// reserve, so it can tell a member from a stranger, and admit the member to be told why.
class Acceptor {
 public:
  [[gnu::cold]] Acceptor(EventLoop& loop, Listener listener, Key key,
                         Function<void(Descriptor, Bytes)> on_admitted, AcceptorLimits limits = {},
                         Function<void(const Error&)> on_exhausted = {})
      : loop_{loop},
        listener_{std::move(listener)},
        key_{key},
        limits_{limits},
        on_admitted_{std::move(on_admitted)},
        on_exhausted_{std::move(on_exhausted)} {
    (void)restore_reserve();
    listen();
  }
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;
  ~Acceptor() {
    if (!guard_.original()) return;
    hang_up(listener_.socket.get());
    for (const Caller& caller : callers_) hang_up(caller.socket.get());
  }

  [[nodiscard]] const SocketAddress& address() const { return listener_.address; }

 private:
  struct Caller {
    Descriptor socket;
    Clock::time_point since;
    HandshakeChallenge challenge;
    Arriving<HandshakeClaim> claim;
    Watch watch;
    Timer timer;
  };
  using Position = std::list<Caller>::iterator;

  static constexpr std::chrono::milliseconds pause_length{20};
  /// How long a caller may keep a descriptor that the next one needs.
  static constexpr std::chrono::milliseconds scarce_patience{100};

  void listen() {
    watch_ = loop_.watch(listener_.socket.get(), EPOLLIN, [this](std::uint32_t events) {
      if (events == EPOLLIN) return accept();
      pause(0);
    });
  }

  /// One caller a turn, so that in a flood members' claims are read before they can be evicted.
  [[gnu::cold]] void accept() {
    SocketAttempt attempt = accept_from(listener_.socket.get());
    if (!attempt.socket) {
      if (attempt.failure != EAGAIN && attempt.failure != ECONNABORTED) pause(attempt.failure);
      return;
    }
    const int socket = attempt.socket.get();
    const Result<Key> nonce = random_key();
    if (!nonce) return;
    const HandshakeChallenge challenge{.nonce = *nonce};
    if (!send_whole(socket, challenge)) return;

    if (callers_.size() >= limits_.pending) dismiss(callers_.begin());
    const auto caller = callers_.emplace(callers_.end());
    caller->socket = std::move(attempt.socket);
    caller->since = Clock::now();
    caller->challenge = challenge;
    caller->watch = loop_.watch(socket, EPOLLIN, [this, caller](std::uint32_t) { read(caller); });
    caller->timer = loop_.after(limits_.patience, [this, caller] { dismiss(caller); });
  }

  /// Out of descriptors or memory. The listener stays ready, so watching it now would spin.
  [[gnu::cold]] void pause(int cause) {
    if (!callers_.empty() && Clock::now() - callers_.front().since > scarce_patience) {
      return dismiss(callers_.begin());
    }
    if (callers_.empty() && on_exhausted_ && (cause == EMFILE || cause == ENFILE)) {
      if (std::exchange(reserve_, {})) return;
      report_exhaustion(cause);
    }
    watch_ = {};
    pause_ = loop_.after(pause_length, [this] { listen(); });
  }

  /// False, with errno set, if there is no descriptor for it.
  bool restore_reserve() {
    if (reserve_ || !on_exhausted_) return true;
    reserve_ = Descriptor{::eventfd(0, EFD_CLOEXEC)};
    return static_cast<bool>(reserve_);
  }

  [[gnu::cold]] void report_exhaustion(int cause) const {
    on_exhausted_(system_error(cause, "cannot accept a connection"));
  }

  [[gnu::cold]] void read(Position caller) {
    const int socket = caller->socket.get();
    const HandshakeClaim& claim = caller->claim.message;
    if (caller->claim.read(socket).ended || claim.challenge.magic != wire_magic ||
        claim.challenge.version != wire_version) {
      return dismiss(caller);
    }
    if (!caller->claim.whole()) return;

    const bool member =
        same_key(claim.mac, handshake_mac(key_, Prover::dial, caller->challenge, claim)) &&
        claim.greeting_size <= max_greeting &&
        (!listener_.address.is_unix() || peer_is_same_user(socket));
    const Key proof = member ? handshake_mac(key_, Prover::gate, caller->challenge, claim) : Key{};
    if (!send_whole(socket, proof) || !member) return dismiss(caller);

    if (!restore_reserve()) report_exhaustion(errno);
    Bytes greeting(claim.greeting.data(), claim.greeting.data() + claim.greeting_size);
    Descriptor admitted = std::move(caller->socket);
    callers_.erase(caller);
    on_admitted_(std::move(admitted), std::move(greeting));
  }

  [[gnu::noinline]] void dismiss(Position caller) {
    hang_up(caller->socket.get());
    callers_.erase(caller);
    (void)restore_reserve();
  }

  EventLoop& loop_;
  Listener listener_;
  ForkGuard guard_;
  Key key_;
  AcceptorLimits limits_;
  Callback<Descriptor, Bytes> on_admitted_;
  Function<void(const Error&)> on_exhausted_;
  Descriptor reserve_;
  std::list<Caller> callers_;  ///< Oldest first.
  Watch watch_;
  Timer pause_;
};

}  // namespace ccl::inline v1::detail
