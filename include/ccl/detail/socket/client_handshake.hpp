#pragma once

#include <sys/epoll.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <string_view>
#include <utility>

#include "../../bytes.hpp"
#include "../../result.hpp"
#include "../os/event_loop.hpp"
#include "../os/random.hpp"
#include "../os/socket.hpp"
#include "../util/function.hpp"
#include "../util/siphash.hpp"
#include "../util/text.hpp"
#include "handshake.hpp"

namespace ccl::inline v1::detail {

/// Connects to a Gate. It has no deadline; destroying it, which `on_done` may do, cancels it.
///
/// The error is `peer_lost` if nothing listens or no route leads there, `mismatch` if something
/// else does (another key, user, version or program), `timeout` if the gate stays too busy, and
/// `system` for a failure on this side.
class ClientHandshake {
 public:
  [[gnu::cold]] ClientHandshake(EventLoop& loop, SocketAddress address, Key key, Bytes greeting,
                                Function<void(Result<Descriptor>)> on_done)
      : loop_{loop},
        address_{std::move(address)},
        key_{key},
        greeting_{std::move(greeting)},
        on_done_{std::move(on_done)},
        timer_{loop.after({}, [this] { connect(); })} {}
  ClientHandshake(const ClientHandshake&) = delete;
  ClientHandshake& operator=(const ClientHandshake&) = delete;

  /// After a failure: whether the address answered that no gate of this job is there.
  [[nodiscard]] bool refused() const { return refused_; }

 private:
  /// They take about a second in all.
  static constexpr int max_redials = 10;

  [[gnu::cold]] void connect() {
    if (greeting_.size() > max_greeting) {
      return finish(invalid_argument("a greeting has at most {} bytes", max_greeting));
    }
    SocketAttempt attempt = connect_to(address_);
    if (!attempt.socket) return on_failure(attempt.failure);
    socket_ = std::move(attempt.socket);
    challenge_ = {};
    proof_ = {};
    watch_ =
        loop_.watch(socket_.get(), EPOLLIN, [this](std::uint32_t events) { on_ready(events); });
  }

  [[gnu::cold]] void on_ready(std::uint32_t events) {
    const bool claimed = challenge_.whole();
    const SocketTransfer received =
        claimed ? proof_.read(socket_.get()) : challenge_.read(socket_.get());
    if (received.ended) return on_failure(received.failure);
    if (received.bytes == 0 && (events & EPOLLERR) != 0) return on_failure(ENOMEM);
    if (challenge_.message.magic != wire_magic) return reject("is not ccl's");
    if (!claimed && challenge_.whole()) return claim();
    if (!proof_.whole()) return;
    if (!same_key(proof_.message, expected_proof_)) {
      return reject("belongs to another job: its ID or CCL_SECRET differs");
    }
    watch_ = {};
    finish(std::move(socket_));
  }

  [[gnu::cold]] void claim() {
    const HandshakeChallenge& challenge = challenge_.message;
    if (challenge.version != wire_version) {
      return reject(text("speaks version {} of ccl's protocol, and this rank version {}",
                         challenge.version, wire_version));
    }
    if (address_.is_unix() && !peer_is_same_user(socket_.get())) {
      return reject("belongs to another user");
    }
    const Result<Key> nonce = random_key();
    if (!nonce) return finish(nonce.error());
    HandshakeClaim own;
    own.challenge.nonce = *nonce;
    own.greeting_size = greeting_.size();
    std::copy(greeting_.begin(), greeting_.end(), own.greeting.begin());
    own.mac = handshake_mac(key_, Prover::dial, challenge, own);
    expected_proof_ = handshake_mac(key_, Prover::gate, challenge, own);
    if (!send_whole(socket_.get(), own)) redial();
  }

  [[gnu::cold]] void on_failure(int failure) {
    // An eviction, or the full backlog of a unix socket.
    if (failure == 0 || failure == ECONNRESET || failure == EPIPE || failure == EAGAIN) {
      return redial();
    }
    refused_ = failure == ECONNREFUSED;
    // A host without the address's IP family has no route to it either.
    const bool absent =
        refused_ || is_unreachable(failure) || failure == EADDRNOTAVAIL || failure == EAFNOSUPPORT;
    const Error error = system_error(failure, "cannot connect to {}", address_.to_string());
    finish(absent ? Error{Errc::peer_lost, error.what()} : error);
  }

  [[gnu::cold]] void redial() {
    if (redials_ == max_redials) return reject("keeps hanging up", Errc::timeout);
    disconnect();
    timer_ = loop_.after(std::chrono::milliseconds{(1 << redials_++) - 1}, [this] { connect(); });
  }

  [[gnu::cold]] void reject(std::string_view reason, Errc code = Errc::mismatch) {
    refused_ = code == Errc::mismatch;
    finish(Error{code, text("the listener at {} {}", address_.to_string(), reason)});
  }

  [[gnu::noinline]] void finish(Result<Descriptor> outcome) {
    disconnect();
    std::exchange(on_done_, {})(std::move(outcome));
  }

  void disconnect() {
    watch_ = {};
    socket_ = {};
  }

  EventLoop& loop_;
  SocketAddress address_;
  Key key_;
  Bytes greeting_;
  Function<void(Result<Descriptor>)> on_done_;
  int redials_ = 0;
  bool refused_ = false;
  Arriving<HandshakeChallenge> challenge_;
  Arriving<Key> proof_;
  Key expected_proof_{};
  Descriptor socket_;
  Watch watch_;
  Timer timer_;
};

}  // namespace ccl::inline v1::detail
