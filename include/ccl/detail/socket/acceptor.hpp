#pragma once

#include "../os/event_loop.hpp"
#include "../os/listening.hpp"
#include "../os/random.hpp"
#include "handshake.hpp"

namespace ccl::inline v1::detail {

/// Bounds what an acceptor spends on clients that have not yet proved the key.
struct AcceptorLimits {
  std::size_t max_pending = std::clamp<std::size_t>(descriptor_limit() / 8, 4, 1024);
  std::chrono::milliseconds timeout = std::chrono::seconds{10};
};

/// The server side of the handshake. It passes each authenticated socket to `on_accepted`, which
/// may destroy the acceptor. `key` must outlive it, and is first read when the loop runs.
///
/// `on_exhausted` is called when the process has no descriptor for a client. The acceptor keeps a
/// spare descriptor, so that it can still accept a rank and tell it the reason.
class Acceptor {
 public:
  [[gnu::cold]] Acceptor(EventLoop& loop, Listener&& listener, const Key& key,
                         Function<void(Descriptor&, SocketHeader)> on_accepted,
                         Function<void(const Error&)> on_exhausted, AcceptorLimits limits = {})
      : loop_{loop},
        sockets_{std::move(listener.others)},
        is_unix_{listener.address.is_unix()},
        key_{key},
        limits_{limits},
        on_accepted_{std::move(on_accepted)},
        on_exhausted_{std::move(on_exhausted)} {
    sockets_.push_back(std::move(listener.socket));
    (void)restore_spare();
    listen();
  }
  ~Acceptor() {
    if (!guard_.original()) return;
    for (const Descriptor& socket : sockets_) hang_up(socket.get());
    for (const Client& client : pending_) hang_up(client.socket.get());
  }

  /// If this is set, a client whose header it rejects is refused like one without the key.
  Function<bool(const SocketHeader&)> admits;
  /// If this is set, it is called in place of `on_exhausted` for the client that took the spare.
  Function<void(const Error&, const SocketHeader&)> on_spare_taken;

 private:
  struct Client {
    Descriptor socket;
    Clock::time_point since = Clock::now();
    HandshakeChallenge challenge;
    PartialMessage<HandshakeResponse> response;
    Watch watch;
    Timer timeout;
  };
  using ClientIterator = std::list<Client>::iterator;

  static constexpr std::chrono::milliseconds backoff_time{20};
  /// How long a pending client may keep a descriptor that the next client needs.
  static constexpr std::chrono::milliseconds eviction_age{100};

  [[gnu::cold]] void listen() {
    for (const Descriptor& socket : sockets_) {
      watches_.push_back(
          loop_.watch(socket.get(), EPOLLIN, [this, listener = socket.get()](std::uint32_t events) {
            events == EPOLLIN ? accept(listener) : back_off(0);
          }));
    }
  }

  /// Accepts one client for each turn of the loop, so that during a flood of connections a rank's
  /// response is read before the rank can be evicted.
  [[gnu::cold]] void accept(int listener) {
    SocketAttempt attempt = accept_from(listener);
    if (!attempt.socket) {
      if (attempt.failure != EAGAIN && attempt.failure != ECONNABORTED) back_off(attempt.failure);
      return;
    }
    const int socket = attempt.socket.get();
    const Result<Key> nonce = random_key();
    if (!nonce) return;
    const HandshakeChallenge challenge{.nonce = *nonce};
    if (!send_whole(socket, challenge)) return;

    if (pending_.size() >= limits_.max_pending) drop(pending_.begin());
    const auto client = pending_.emplace(pending_.end());
    client->socket = std::move(attempt.socket);
    client->challenge = challenge;
    client->watch = loop_.watch(socket, EPOLLIN, [this, client](std::uint32_t) { read(client); });
    client->timeout = loop_.after(limits_.timeout, [this, client] { drop(client); });
  }

  /// Handles a lack of descriptors or memory. Watching the listener, which stays ready, would spin.
  [[gnu::cold]] void back_off(int cause) {
    if (!pending_.empty() && Clock::now() - pending_.front().since > eviction_age) {
      return drop(pending_.begin());
    }
    if (pending_.empty() && (cause == EMFILE || cause == ENFILE)) {
      if (std::exchange(spare_, {})) return;
      report_exhaustion(cause);
    }
    watches_.clear();
    backoff_ = loop_.after(backoff_time, [this] { listen(); });
  }

  /// Returns false, with errno set, if no descriptor is available.
  bool restore_spare() {
    if (!spare_) spare_ = Descriptor{::eventfd(0, EFD_CLOEXEC)};
    return static_cast<bool>(spare_);
  }

  [[gnu::cold]] void report_exhaustion(int cause, const SocketHeader* client = nullptr) const {
    const Error error = system_error(cause, "cannot accept a connection");
    client != nullptr&& on_spare_taken ? on_spare_taken(error, *client) : on_exhausted_(error);
  }

  [[gnu::cold]] void read(ClientIterator client) {
    const int socket = client->socket.get();
    const bool ended = client->response.read(socket).ended;
    // These are copies, since the client is erased before the callback, which may destroy `this`.
    const HandshakeResponse response = client->response.message;
    const auto on_accepted = on_accepted_;
    if (ended || response.challenge.magic != wire_magic ||
        response.challenge.version != wire_version) {
      return drop(client);
    }
    if (!client->response.complete()) return;

    const auto mac = [&](HandshakeRole role) {
      return handshake_mac(key_, role, client->challenge, response);
    };
    const bool valid = same_key(response.mac, mac(HandshakeRole::client)) &&
                       (!is_unix_ || peer_is_same_user(socket)) &&
                       (!admits || admits(response.header));
    const Key proof = valid ? mac(HandshakeRole::server) : Key{};
    if (!send_whole(socket, proof) || !valid) return drop(client);

    if (!restore_spare()) report_exhaustion(errno, &response.header);
    Descriptor accepted = std::move(client->socket);
    pending_.erase(client);
    on_accepted(accepted, response.header);
  }

  [[gnu::noinline]] void drop(ClientIterator client) {
    hang_up(client->socket.get());
    pending_.erase(client);
    (void)restore_spare();
  }

  EventLoop& loop_;
  std::vector<Descriptor> sockets_;
  bool is_unix_;
  ForkGuard guard_;
  const Key& key_;
  AcceptorLimits limits_;
  Function<void(Descriptor&, SocketHeader)> on_accepted_;
  Function<void(const Error&)> on_exhausted_;
  Descriptor spare_;
  std::list<Client> pending_;  ///< Oldest first.
  std::list<Watch> watches_;
  Timer backoff_;
};

}  // namespace ccl::inline v1::detail
