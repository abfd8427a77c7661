#pragma once

#include "../os/identity.hpp"
#include "../os/interfaces.hpp"
#include "../os/peer_user.hpp"
#include "../os/thread.hpp"
#include "../socket/acceptor.hpp"
#include "../socket/connection.hpp"
#include "root_session.hpp"

namespace ccl::inline v1::detail {

/// Which rank must come before a root takes any. Two hosts may each start a root for one job, not
/// knowing which of them the job's address leads to. The ranks meet at the one that it does lead
/// to, and that rank 0 reaches.
enum class FirstRank {
  any,
  zero,
  not_guessing,
  /// Like `not_guessing`, and with the address that rank 0 was given. A rank with another address
  /// may belong to a job whose own root is meant to be on this host.
  same_address
};

/// Where and with which token the ranks of other hosts get into a root on a local address.
struct RemoteAccess {
  Routes addresses;
  Key token{};
};

struct RootOptions {
  /// Whether ranks may join again under a name that was used before.
  bool reusable = false;
  /// How long to wait for the first rank. Zero means for ever.
  std::chrono::milliseconds idle_timeout = default_timeout;
  /// How many ranks may wait on an open connection. The others are told to retry.
  std::size_t max_connections = std::clamp<std::size_t>(descriptor_limit() / 4, 1, 4096);
  /// Whether to refuse the other users of this host, who can guess the token.
  bool same_user_only = false;
  /// The rank that has started a reusable root.
  int rank = 0;
  FirstRank first = FirstRank::any;
  /// The hash of the address that `rank` was given. A guess for any other is for another job.
  std::uint64_t address_hash = 0;
  /// Further addresses to listen on, as far as they are free.
  Routes more_addresses{};
  /// If this is set, the root calls it once it has run for `remote_delay`, and listens there too.
  Function<RemoteAccess()> remote_access{};
  std::chrono::milliseconds remote_delay{};
  /// If this is set, it may take the sockets that have a topic, and the root runs until it is
  /// destroyed.
  Function<void(Descriptor&, std::uint64_t topic)> on_topic{};
};

/// The server that collects each rank's offer and sends every rank the table, like NCCL's bootstrap
/// root. It has one session for each communicator name. Its thread frees everything and exits when
/// the last session ends.
class Root {
 public:
  [[gnu::cold]] static MaybeError start(Listener&& listener, const Key& token,
                                        const RootOptions& options) {
    Result<std::unique_ptr<EventLoop>> loop = EventLoop::create();
    if (!loop) return loop.error();
    return Thread::start_detached(
        "ccl-root", [root = std::make_shared<Root>(std::move(*loop), std::move(listener), token,
                                                   options)] { root->loop_->run(); });
  }

  /// Sends `cause` to the ranks that connect within a second. It runs on the calling thread, for a
  /// rank 0 that lacks the resources to start a root.
  [[gnu::cold]] static void refuse_all(Listener&& listener, const Key& token, const Error& cause) {
    Result<std::unique_ptr<EventLoop>> loop = EventLoop::create();
    if (!loop) return;
    const RootOptions options{.reusable = true, .idle_timeout = std::chrono::seconds{1}};
    Root root{std::move(*loop), std::move(listener), token, options};
    root.fatal_error_ = cause;
    root.loop_->run();
  }

  [[gnu::cold]] Root(std::shared_ptr<EventLoop> loop, Listener&& listener, const Key& token,
                     const RootOptions& options)
      : loop_{std::move(loop)}, token_{token}, options_{options} {
    accept_at(std::move(listener), token_);
    accept_at_each(options.more_addresses, token_);
    if (options.remote_access) {
      remote_timer_ = loop_->after(options.remote_delay, [this] {
        const RemoteAccess access = options_.remote_access();
        remote_token_ = access.token;
        accept_at_each(access.addresses, remote_token_);
      });
    }
    if (options.idle_timeout.count() > 0) {
      idle_timer_ = loop_->after(options.idle_timeout, [this] { stop(); });
    }
  }

 private:
  struct Session : RootSession {
    using RootSession::RootSession;

    Clock::time_point next_heartbeat = Clock::time_point::max();
    int announced_colocated_rank = -1;
    bool has_other_hosts = false;  ///< Whether a rank has come by `RemoteAccess`.
    std::size_t clients = 0;
    Timer timer;
  };
  enum class Stage { connected, waiting, answered };
  struct Client {
    Stage stage = Stage::connected;
    Session* session = nullptr;
    int rank = 0;
    bool colocated = false;
    bool other_user = false;
    bool has_remote_token = false;
    std::optional<Connection> connection;
  };
  using ClientIterator = std::list<Client>::iterator;

  /// Connections beyond `max_connections`, for clients that have not sent their request yet.
  static constexpr std::size_t extra_connections = 32;
  /// Bounds the copies of a large table that wait to be sent.
  static constexpr std::size_t max_queued_bytes = std::size_t{64} << 20;

  [[gnu::cold]] void accept_at_each(const Routes& addresses, const Key& token) {
    for (const SocketAddress& address : addresses) {
      if (Result<Listener> listener = listen_on(address)) accept_at(std::move(*listener), token);
    }
  }

  [[gnu::cold]] void accept_at(Listener&& listener, const Key& token) {
    if (!listener.address.is_unix()) append_listed(addresses_, listener.address.to_string());
    for (Session& session : sessions_) session.addresses = addresses_;
    acceptors_.emplace_back(
        *loop_, std::move(listener), token,
        [this, &token](Descriptor& socket, SocketHeader header) {
          on_accepted(socket, token, header.topic);
        },
        [this](const Error& cause) { on_exhausted(cause); });
  }

  [[gnu::cold]] void on_accepted(Descriptor& socket, const Key& token, std::uint64_t topic) {
    if (clients_.size() >= options_.max_connections + extra_connections) {
      return hang_up(socket.get());
    }
    const Result<PeerUser> user =
        options_.same_user_only ? peer_user(socket.get()) : PeerUser::unknown;
    const bool other_user = user && (*user == PeerUser::other || *user == PeerUser::closed);
    if (topic != 0) {
      if (options_.on_topic && user && !other_user) options_.on_topic(socket, topic);
      return;
    }
    if (!user) on_exhausted(user.error());
    if (!user && !fatal_error_) return hang_up(socket.get());
    const auto client = clients_.emplace(clients_.end());
    ++count(Stage::connected);
    client->has_remote_token = &token == &remote_token_;
    // Another user stays connected until its request, so that it can find out whose root this is.
    client->other_user = other_user;
    client->connection.emplace(
        *loop_, std::move(socket), max_rendezvous_frame,
        [this, client](ByteView frame) { on_request(client, frame); },
        [this, client] { on_closed(client); });
  }

  [[gnu::cold]] void on_exhausted(const Error& cause) {
    // Clients that have not sent their request may yet be told to retry, which frees descriptors.
    if (fatal_error_ || count(Stage::connected) > 0) return;
    fatal_error_ =
        options_.reusable
            ? rank_error(Errc::system, options_.rank, "rank {} {}", options_.rank, cause.what())
            : rank_error(Errc::system, -1, "the root, in process {} on {}, {}", ::getpid(),
                         own_host_name(), cause.what());
    // Serving a session at once could destroy the acceptor that is calling.
    for (Session& session : sessions_) serve_after(session, {});
  }

  [[gnu::cold]] bool may_enter(const JoinRequest& request) {
    const bool needs_same_address = request.guesses || options_.first == FirstRank::same_address;
    if (needs_same_address && request.address_hash != options_.address_hash) return false;
    if (options_.first == FirstRank::zero) return request.rank == 0;
    if (options_.first == FirstRank::any || !request.guesses) return true;
    // If all ranks are on this host, none may ever come by the address.
    if (index_of(guessing_, request.rank) < 0) guessing_.push_back(request.rank);
    return count_of(guessing_) >= request.size;
  }

  [[gnu::cold]] void on_request(ClientIterator client, ByteView frame) {
    Decoder in{frame};
    JoinRequest request;
    if (!unpack(in, request) || client->session != nullptr) return on_closed(client);
    if (client->other_user) {
      const Error refusal = rank_error(
          Errc::mismatch, -1,
          "the root at {} refuses a connection that another user of its host has made, as a proxy "
          "does; give every rank the same CCL_SECRET",
          addresses_);
      return reply_and_close(client, pack(RootReply::failure, MaybeError{refusal}));
    }
    if (!may_enter(request)) return reply_and_close(client, pack(RootReply::not_yet));
    options_.first = FirstRank::any;
    if (client->has_remote_token) {
      client->connection->send(
          pack(RootReply::token, mask_token(token_, remote_token_, request.nonce)));
    }
    const Clock::time_point now = loop_->now();
    idle_timer_ = {};
    Session& session = session_for(request, client->has_remote_token);
    if (session.has_other_hosts && request.assumes_one_host && !client->has_remote_token) {
      return reply_and_close(client, pack(RootReply::other_hosts));
    }
    if (fatal_error_) session.fail(*fatal_error_, now);
    client->rank = request.rank;
    client->colocated = request.process == process_;
    if (!session.add(request, client->colocated, now)) {
      return reply_and_close(client, options_.reusable
                                         ? pack(RootReply::retry, -1)
                                         : pack(RootReply::failure, MaybeError{used_up_error()}));
    }
    client->session = &session;
    ++session.clients;
    if (session.decided() || count(Stage::waiting) < options_.max_connections) {
      advance(*client, Stage::waiting);
      client->connection->send(pack(RootReply::wait, session.colocated_rank()));
    } else {
      reply_and_close(client, pack(RootReply::retry, session.colocated_rank()));
    }
    serve(session);
  }

  /// The first rank of another host starts the session anew, since the ranks that are in it have
  /// offered addresses that only their own host can dial.
  [[gnu::cold]] Session& session_for(const JoinRequest& request, bool is_remote) {
    Session* known =
        find_in(sessions_, [&](const Session& one) { return one.name == request.name; });
    if (known != nullptr) {
      if (!is_remote || known->has_other_hosts || known->decided()) return *known;
      for (Client& client : clients_) {
        if (client.session == known) client.connection->send(pack(RootReply::other_hosts));
      }
      erase(*known);
    }
    Session& session = sessions_.emplace_back(request, options_.reusable, loop_->now());
    session.addresses = addresses_;
    session.has_other_hosts = is_remote;
    return session;
  }

  [[gnu::cold]] void on_closed(ClientIterator client) {
    Session* const session = client->session;
    if (session != nullptr) session->remove(client->rank, loop_->now());
    erase(client);
    if (session != nullptr) serve(*session);
  }

  /// Sends whatever the session's state calls for, and closes the session when it is over.
  [[gnu::cold]] void serve(Session& session) {
    const Clock::time_point now = loop_->now();
    if (fatal_error_) session.fail(*fatal_error_, now);
    session.check_timeout(now);
    if (session.decided()) send_outcome(session, false, now);
    if (session.may_answer_colocated(now)) send_outcome(session, true, now);
    send_status(session, now);
    if ((session.all_answered() && session.clients == 0) || session.expired(now)) {
      erase(session);
      if (sessions_.empty()) stop();
      return;
    }
    serve_after(session, std::min(session.next_deadline(now), session.next_heartbeat) - now);
  }

  void serve_after(Session& session, Clock::duration delay) {
    session.timer = loop_->after(std::chrono::ceil<std::chrono::milliseconds>(delay),
                                 [this, &session] { serve(session); });
  }

  [[gnu::cold]] void send_outcome(Session& session, bool to_colocated, Clock::time_point now) {
    for (auto next = clients_.begin(); next != clients_.end();) {
      const auto client = next++;
      if (client->session != &session || client->colocated != to_colocated) continue;
      if (client->stage == Stage::answered) continue;
      const ByteView outcome = session.outcome_for(client->rank);
      if (count(Stage::answered) * outcome.size() >= max_queued_bytes && !to_colocated) return;
      client->connection->send(outcome);
      if (client->connection->flushed()) {
        session.remove(client->rank, now);
        erase(client);
      } else {
        advance(*client, Stage::answered);
        client->connection->close_after_sending();
      }
    }
  }

  /// Sends the waiting clients any warning, and a heartbeat once per timeout.
  [[gnu::cold]] void send_status(Session& session, Clock::time_point now) {
    const int colocated = session.colocated_rank();
    const bool heartbeat =
        std::exchange(session.announced_colocated_rank, colocated) != colocated ||
        now >= session.next_heartbeat;
    const Clock::time_point next_heartbeat =
        deadline_after(std::max(session.timeout(), std::chrono::milliseconds{100}), now);
    if (heartbeat || next_heartbeat < session.next_heartbeat)
      session.next_heartbeat = next_heartbeat;

    const std::string warning = session.take_warning(now);
    if (!heartbeat && warning.empty()) return;
    for (Client& client : clients_) {
      if (client.session != &session || client.stage != Stage::waiting) continue;
      if (heartbeat) client.connection->send(pack(RootReply::wait, colocated));
      if (!warning.empty()) client.connection->send(pack(RootReply::warning, warning));
    }
  }

  std::size_t& count(Stage stage) { return counts_[static_cast<std::size_t>(stage)]; }

  void advance(Client& client, Stage stage) {
    --count(std::exchange(client.stage, stage));
    ++count(stage);
  }

  [[gnu::cold]] void erase(ClientIterator client) {
    --count(client->stage);
    if (client->session != nullptr) --client->session->clients;
    clients_.erase(client);
  }

  /// The reply must be short, so that the kernel takes it at once and delivers it after the close.
  void reply_and_close(ClientIterator client, const Bytes& reply) {
    client->connection->send(reply);
    erase(client);
  }

  [[gnu::cold]] void erase(const Session& session) {
    for (auto next = clients_.begin(); next != clients_.end();) {
      if (const auto client = next++; client->session == &session) erase(client);
    }
    erase_where(sessions_, [&](const Session& other) { return &other == &session; });
  }

  /// A client that is still connecting retries, and finds the next root or none.
  [[gnu::cold]] void stop() {
    if (options_.on_topic) return;
    remote_timer_ = {};
    acceptors_.clear();
    clients_.clear();
    loop_->stop();
  }

  std::shared_ptr<EventLoop> loop_;
  Key token_;
  Key remote_token_{};
  RootOptions options_;
  std::uint64_t process_ = process_hash();
  MaybeError fatal_error_;     ///< Fails every session.
  std::vector<int> guessing_;  ///< The ranks that have come on a guess, and were sent away.
  std::list<Session> sessions_;
  std::list<Client> clients_;
  std::array<std::size_t, 3> counts_{};  ///< The number of clients at each Stage.
  std::list<Acceptor> acceptors_;
  std::string addresses_;  ///< The acceptors' network addresses, for messages.
  Timer remote_timer_;
  Timer idle_timer_;
};

}  // namespace ccl::inline v1::detail
