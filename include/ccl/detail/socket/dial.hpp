#pragma once

#include "../os/event_loop.hpp"
#include "../os/interfaces.hpp"
#include "../os/random.hpp"
#include "handshake.hpp"

namespace ccl::inline v1::detail {

/// The outcome of an attempt to connect. A callback may move the socket out of it.
struct Dialed {
  Result<Descriptor> socket;
  SocketAddress address{};  ///< The address that worked.
  bool refused = false;     ///< Whether the address answered that no listener of this job is there.
};
using OnDialed = Function<void(Dialed&)>;

/// Connects to an Acceptor and authenticates. It has no deadline. Destroying it cancels it, and
/// `on_done` may do so. It connects from `source`, unless that is empty.
///
/// The error is `peer_lost` if nothing listens or no route leads there, `mismatch` if the listener
/// has another key, user, version or protocol, `timeout` if the listener stays too busy or
/// is a proxy with nothing behind it yet, and `system` for a failure on this side.
class ClientHandshake {
 public:
  [[gnu::cold]] ClientHandshake(EventLoop& loop, const SocketAddress& address, const Key& key,
                                SocketHeader header, OnDialed on_done,
                                const SocketAddress& source = {})
      : loop_{loop},
        address_{address},
        source_{source},
        key_{key},
        header_{header},
        on_done_{std::move(on_done)} {
    connect_after({});
  }
  ClientHandshake(const ClientHandshake&) = delete;
  ClientHandshake& operator=(const ClientHandshake&) = delete;

  /// Returns whether the address has taken a connection, on which nothing has been said yet.
  [[nodiscard]] bool is_waiting_for_listener() const {
    return socket_ && (was_taken_ || !remote_address(socket_.get()).empty());
  }

 private:
  /// The retries take about a second in all.
  static constexpr int max_retries = 10;
  static constexpr std::chrono::seconds max_greeting_time{16};

  void connect_after(std::chrono::milliseconds delay) {
    timer_ = loop_.after(delay, [this] { connect(); });
  }

  [[gnu::cold]] void connect() {
    SocketAttempt attempt = connect_to(address_, source_);
    if (!attempt.socket) return on_failure(attempt.failure);
    socket_ = std::move(attempt.socket);
    challenge_ = {};
    proof_ = {};
    watch_ =
        loop_.watch(socket_.get(), EPOLLIN, [this](std::uint32_t events) { on_ready(events); });
    if (!address_.is_unix()) timer_ = loop_.after(greeting_time_, [this] { on_silence(); });
  }

  /// A proxy that had no listener behind it may hold the connection for ever.
  [[gnu::cold]] void on_silence() {
    if (challenge_.size != 0) return;
    was_taken_ = !remote_address(socket_.get()).empty();
    greeting_time_ = std::min(2 * greeting_time_, max_greeting_time);
    disconnect();
    connect();
  }

  /// Returns whether the greeting is a proxy's report that it cannot reach its server.
  [[nodiscard]] bool is_gateway_error() const {
    const std::string_view greeting{reinterpret_cast<const char*>(&challenge_.message),
                                    sizeof challenge_.message};
    return greeting.starts_with("HTTP/1.") && greeting.substr(8, 2) == " 5";
  }

  [[gnu::cold]] void on_ready(std::uint32_t events) {
    const bool responded = challenge_.complete();
    const SocketTransfer received =
        responded ? proof_.read(socket_.get()) : challenge_.read(socket_.get());
    if (received.ended) return on_failure(received.failure);
    if (received.bytes == 0 && (events & EPOLLERR) != 0) return on_failure(ENOMEM);
    if (is_gateway_error()) return reject("is a proxy that reaches no server", Errc::timeout);
    if (challenge_.message.magic != wire_magic) return reject("is not ccl's");
    if (!responded && challenge_.complete()) return respond();
    if (!proof_.complete()) return;
    if (!same_key(proof_.message, expected_proof_)) {
      return reject(header_.from != header_.to
                        ? "belongs to another rank or job, or has left the communicator"
                        : "belongs to another job: its ID or CCL_SECRET differs");
    }
    watch_ = {};
    finish({std::move(socket_), address_});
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
    if (!nonce) return finish({nonce.error()});
    HandshakeResponse response{{.nonce = *nonce}, header_};
    response.mac = handshake_mac(key_, HandshakeRole::client, challenge, response);
    expected_proof_ = handshake_mac(key_, HandshakeRole::server, challenge, response);
    if (!send_whole(socket_.get(), response)) retry();
  }

  [[gnu::cold]] void on_failure(int failure) {
    // The server has evicted this client, or the backlog of a unix socket is full.
    if (failure == 0 || failure == ECONNRESET || failure == EPIPE || failure == EAGAIN) {
      return retry();
    }
    const bool refused = failure == ECONNREFUSED;
    // Firewalls, routes and missing IP families cause many different errors.
    const bool lacks_resources =
        failure == EMFILE || failure == ENFILE || failure == ENOMEM || failure == ENOBUFS;
    const bool absent = address_.is_unix() ? refused : !lacks_resources;
    const Error error = system_error(failure, "cannot connect to {}", address_.to_string());
    finish({Error{absent ? Errc::peer_lost : Errc::system, error.what()}, {}, refused});
  }

  [[gnu::cold]] void retry() {
    if (retries_ == max_retries) return reject("keeps hanging up", Errc::timeout);
    disconnect();
    connect_after(std::chrono::milliseconds{(1 << retries_++) - 1});
  }

  [[gnu::cold]] void reject(std::string_view reason, Errc code = Errc::mismatch) {
    const Error error{code, text("the listener at {} {}", address_.to_string(), reason)};
    finish({error, {}, code == Errc::mismatch});
  }

  [[gnu::noinline]] void finish(Dialed outcome) {
    disconnect();
    const auto on_done = std::move(on_done_);
    on_done(outcome);
  }

  void disconnect() {
    timer_ = {};
    watch_ = {};
    socket_ = {};
  }

  EventLoop& loop_;
  SocketAddress address_;
  SocketAddress source_;
  Key key_;
  SocketHeader header_;
  OnDialed on_done_;
  int retries_ = 0;
  std::chrono::seconds greeting_time_{2};
  bool was_taken_ = false;
  PartialMessage<HandshakeChallenge> challenge_;
  PartialMessage<Key> proof_;
  Key expected_proof_{};
  Descriptor socket_;
  Watch watch_;
  Timer timer_;
};

/// Connects to each address of an Acceptor, a moment apart, and takes the first connection that
/// succeeds, as Happy Eyeballs does. The server may accept more than one. Destroying the race
/// cancels it, and `on_done` may do so.
class RouteRace {
 public:
  [[gnu::cold]] RouteRace(EventLoop& loop, Routes routes, const Key& key, SocketHeader header,
                          OnDialed on_done, const SocketAddress& source = {})
      : loop_{loop},
        routes_{std::move(routes)},
        source_{source},
        key_{key},
        header_{header},
        on_done_{std::move(on_done)} {
    start_next();
  }
  RouteRace(const RouteRace&) = delete;
  RouteRace& operator=(const RouteRace&) = delete;

  /// Returns whether some address has taken a connection, so that only its process is slow.
  [[nodiscard]] bool is_waiting_for_listener() const {
    return find_in(clients_, [](const ClientHandshake& client) {
             return client.is_waiting_for_listener();
           }) != nullptr;
  }

  /// Says what has come of each address so far.
  [[nodiscard, gnu::cold]] std::string attempts_text() const {
    std::string reasons;
    for (std::size_t index = 0; index < failures_.size(); ++index) {
      const MaybeError& failure = failures_[index];
      if (index > 0) reasons += "; ";
      reasons += failure ? failure->what() : text("no answer from {}", routes_[index].to_string());
    }
    return reasons;
  }

 private:
  /// The delay shrinks for the later addresses, so that even the longest list takes under a second.
  static constexpr std::chrono::milliseconds first_delay{100};
  /// How long the other routes may stay silent once one has refused.
  static constexpr std::chrono::milliseconds timeout_after_refusal{5000};

  [[gnu::cold]] void start_next() {
    const std::size_t index = clients_.size();
    if (index == routes_.size()) return;
    failures_.emplace_back();
    clients_.emplace_back(
        loop_, routes_[index], key_, header_,
        [this, index](Dialed& outcome) {
          outcome.socket ? finish(outcome) : on_failure(index, outcome);
        },
        source_);
    next_attempt_ =
        loop_.after(first_delay / static_cast<int>(index + 1), [this] { start_next(); });
  }

  [[gnu::cold]] void on_failure(std::size_t index, const Dialed& outcome) {
    failures_[index] = outcome.socket.error();
    if (outcome.refused && !deadline_) {
      deadline_ = loop_.after(timeout_after_refusal, [this] { give_up(false); });
    }
    if (++failure_count_ < routes_.size()) return start_next();
    // One route of several may lead to a different host, so its refusal proves nothing.
    give_up(outcome.refused && routes_.size() == 1);
  }

  [[gnu::cold]] void give_up(bool refused) {
    Errc code = Errc::peer_lost;
    for (const MaybeError& failure : failures_) {
      if (failure && code == Errc::peer_lost) code = failure->code();
    }
    Dialed outcome{Error{code, attempts_text()}, {}, refused};
    finish(outcome);
  }

  [[gnu::noinline]] void finish(Dialed& outcome) {
    clients_.clear();
    next_attempt_ = {};
    deadline_ = {};
    const auto on_done = std::move(on_done_);
    on_done(outcome);
  }

  EventLoop& loop_;
  Routes routes_;
  SocketAddress source_;
  Key key_;
  SocketHeader header_;
  OnDialed on_done_;
  std::list<ClientHandshake> clients_;
  std::vector<MaybeError> failures_;  ///< One for each client, in the order of `routes_`.
  std::size_t failure_count_ = 0;
  Timer next_attempt_;
  Timer deadline_;
};

}  // namespace ccl::inline v1::detail
