#pragma once

#include <sys/epoll.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <string_view>
#include <utility>

#include "../os/event_loop.hpp"
#include "../os/random.hpp"
#include "handshake.hpp"

namespace ccl::inline v1::detail {

/// Connects to an Acceptor and authenticates. It has no deadline. Destroying it cancels it, and
/// `on_done` may do so. `address` and `payload` must outlive it.
///
/// The error is `peer_lost` if nothing listens or no route leads there, `mismatch` if the listener
/// has another key, user, version or protocol, `timeout` if the listener stays too busy, and
/// `system` for a failure on this side.
class ClientHandshake {
 public:
  [[gnu::cold]] ClientHandshake(EventLoop& loop, const SocketAddress& address, const Key& key,
                                ByteView payload, Function<void(Result<Descriptor>&)> on_done)
      : loop_{loop}, address_{address}, key_{key}, payload_{payload}, on_done_{std::move(on_done)} {
    connect_after({});
  }
  ClientHandshake(const ClientHandshake&) = delete;
  ClientHandshake& operator=(const ClientHandshake&) = delete;

  /// After a failure, returns whether the address answered that no listener of this job is there.
  [[nodiscard]] bool refused() const { return refused_; }

 private:
  /// The retries take about a second in all.
  static constexpr int max_retries = 10;

  void connect_after(std::chrono::milliseconds delay) {
    timer_ = loop_.after(delay, [this] { connect(); });
  }

  [[gnu::cold]] void connect() {
    if (payload_.size() > max_handshake_payload) {
      return finish(invalid_argument("a greeting has at most {} bytes", max_handshake_payload));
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
    const bool responded = challenge_.complete();
    const SocketTransfer received =
        responded ? proof_.read(socket_.get()) : challenge_.read(socket_.get());
    if (received.ended) return on_failure(received.failure);
    if (received.bytes == 0 && (events & EPOLLERR) != 0) return on_failure(ENOMEM);
    if (challenge_.message.magic != wire_magic) return reject("is not ccl's");
    if (!responded && challenge_.complete()) return respond();
    if (!proof_.complete()) return;
    if (!same_key(proof_.message, expected_proof_)) {
      return reject("belongs to another job: its ID or CCL_SECRET differs");
    }
    watch_ = {};
    finish(std::move(socket_));
  }

  [[gnu::cold]] void respond() {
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
    HandshakeResponse response{{.nonce = *nonce}, payload_.size()};
    std::copy(payload_.begin(), payload_.end(), response.payload.begin());
    response.mac = handshake_mac(key_, HandshakeRole::client, challenge, response);
    expected_proof_ = handshake_mac(key_, HandshakeRole::server, challenge, response);
    if (!send_whole(socket_.get(), response)) retry();
  }

  [[gnu::cold]] void on_failure(int failure) {
    // The server has evicted this client, or the backlog of a unix socket is full.
    if (failure == 0 || failure == ECONNRESET || failure == EPIPE || failure == EAGAIN) {
      return retry();
    }
    refused_ = failure == ECONNREFUSED;
    // A host without the address's IP family has no route to it either.
    const bool absent =
        refused_ || is_unreachable(failure) || failure == EADDRNOTAVAIL || failure == EAFNOSUPPORT;
    const Error error = system_error(failure, "cannot connect to {}", address_.to_string());
    finish(Error{absent ? Errc::peer_lost : Errc::system, error.what()});
  }

  [[gnu::cold]] void retry() {
    if (retries_ == max_retries) return reject("keeps hanging up", Errc::timeout);
    disconnect();
    connect_after(std::chrono::milliseconds{(1 << retries_++) - 1});
  }

  [[gnu::cold]] void reject(std::string_view reason, Errc code = Errc::mismatch) {
    refused_ = code == Errc::mismatch;
    finish(Error{code, text("the listener at {} {}", address_.to_string(), reason)});
  }

  [[gnu::noinline]] void finish(Result<Descriptor> outcome) {
    disconnect();
    const auto on_done = std::move(on_done_);
    on_done(outcome);
  }

  void disconnect() {
    watch_ = {};
    socket_ = {};
  }

  EventLoop& loop_;
  const SocketAddress& address_;
  Key key_;
  ByteView payload_;
  Function<void(Result<Descriptor>&)> on_done_;
  int retries_ = 0;
  bool refused_ = false;
  PartialMessage<HandshakeChallenge> challenge_;
  PartialMessage<Key> proof_;
  Key expected_proof_{};
  Descriptor socket_;
  Watch watch_;
  Timer timer_;
};

}  // namespace ccl::inline v1::detail
