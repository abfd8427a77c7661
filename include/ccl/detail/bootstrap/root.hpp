#pragma once

#include "../os/identity.hpp"
#include "../os/peer_user.hpp"
#include "../os/thread.hpp"
#include "../socket/acceptor.hpp"
#include "../socket/connection.hpp"
#include "root_session.hpp"

namespace ccl::inline v1::detail {

struct RootOptions {
  /// Whether ranks may join again under a name that was used before.
  bool reusable = false;
  /// How long to wait for the first rank. Zero means for ever.
  std::chrono::milliseconds idle_timeout = default_timeout;
  /// How many ranks may wait on an open connection. The others are told to retry.
  std::size_t max_connections = std::clamp<std::size_t>(descriptor_limit() / 4, 1, 4096);
  /// Whether to refuse the other users of this host, who can guess the token.
  bool same_user_only = false;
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

  [[gnu::cold]] Root(std::unique_ptr<EventLoop> loop, Listener&& listener, const Key& token,
                     const RootOptions& options)
      : loop_{std::move(loop)}, token_{token}, options_{options} {
    acceptor_.emplace(
        *loop_, std::move(listener), token_,
        [this](Descriptor& socket, SocketHeader) { on_accepted(socket); },
        [this](const Error& cause) { on_exhausted(cause); });
    if (options.idle_timeout.count() > 0) {
      idle_timer_ = loop_->after(options.idle_timeout, [this] { stop(); });
    }
  }

 private:
  struct Session : RootSession {
    using RootSession::RootSession;

    Clock::time_point next_heartbeat = Clock::time_point::max();
    int announced_colocated_rank = -1;
    Timer timer;
  };
  enum class Stage { connected, joined, waiting, answered };
  struct Client {
    Stage stage = Stage::connected;
    Session* session = nullptr;
    int rank = 0;
    bool colocated = false;
    bool other_user = false;
    std::optional<Connection> connection;
  };
  using ClientIterator = std::list<Client>::iterator;

  /// Connections beyond `max_connections`, for clients that have not sent their request yet.
  static constexpr std::size_t extra_connections = 32;
  /// Bounds the copies of a large table that wait to be sent.
  static constexpr std::size_t max_queued_bytes = std::size_t{64} << 20;

  [[gnu::cold]] void on_accepted(Descriptor& socket) {
    if (clients_.size() >= options_.max_connections + extra_connections) {
      return hang_up(socket.get());
    }
    const Result<PeerUser> user =
        options_.same_user_only ? peer_user(socket.get()) : PeerUser::unknown;
    if (!user) on_exhausted(user.error());
    if (!user && !fatal_error_) return hang_up(socket.get());
    const auto client = clients_.emplace(clients_.end());
    // Another user stays connected until its request, so that it can find out whose root this is.
    client->other_user = user && (*user == PeerUser::other || *user == PeerUser::closed);
    client->connection.emplace(
        *loop_, std::move(socket), max_rendezvous_frame,
        [this, client](ByteView frame) { on_request(client, frame); },
        [this, client] { on_closed(client); });
  }

  [[gnu::cold]] void on_exhausted(const Error& cause) {
    // Clients that have not sent their request may yet be told to retry, which frees descriptors.
    if (fatal_error_ || count(Stage::connected) > 0) return;
    fatal_error_ = options_.reusable
                       ? rank_error(Errc::system, 0, "rank 0 {}", cause.what())
                       : rank_error(Errc::system, -1, "the root, in process {} on {}, {}",
                                    ::getpid(), own_host_name(), cause.what());
    // Serving a session at once could destroy the acceptor that is calling.
    for (Session& session : sessions_) serve_after(session, {});
  }

  [[gnu::cold]] void on_request(ClientIterator client, ByteView frame) {
    Decoder in{frame};
    JoinRequest request;
    if (!unpack(in, request) || client->session != nullptr || client->other_user) {
      return on_closed(client);
    }
    const Clock::time_point now = loop_->now();
    idle_timer_ = {};
    Session* known =
        find_in(sessions_, [&](const Session& one) { return one.name == request.name; });
    Session& session =
        known != nullptr ? *known : sessions_.emplace_back(request, options_.reusable, now);
    if (fatal_error_) session.fail(*fatal_error_, now);
    client->rank = request.rank;
    client->colocated = request.process == process_;
    if (!session.add(request, client->colocated, now)) {
      return reply_and_close(client, options_.reusable
                                         ? pack(RootReply::retry, -1)
                                         : pack(RootReply::failure, MaybeError{used_up_error()}));
    }
    client->stage = Stage::joined;
    client->session = &session;
    serve(session);
  }

  [[gnu::cold]] void on_closed(ClientIterator client) {
    Session* const session = client->session;
    if (session != nullptr) session->remove(client->rank, loop_->now());
    clients_.erase(client);
    if (session != nullptr) serve(*session);
  }

  /// Sends whatever the session's state calls for, and closes the session when it is over.
  [[gnu::cold]] void serve(Session& session) {
    const Clock::time_point now = loop_->now();
    if (fatal_error_) session.fail(*fatal_error_, now);
    session.check_timeout(now);
    if (session.decided()) send_outcome(session, false, now);
    if (session.may_answer_colocated(now)) send_outcome(session, true, now);
    const bool has_clients = send_status(session, now);
    if ((session.all_answered() && !has_clients) || session.expired(now)) return close(session);
    serve_after(session, std::min(session.next_deadline(now), session.next_heartbeat) - now);
  }

  void serve_after(Session& session, Clock::duration delay) {
    session.timer = loop_->after(std::chrono::ceil<std::chrono::milliseconds>(delay),
                                 [this, &session] { serve(session); });
  }

  [[gnu::cold]] void send_outcome(Session& session, bool to_colocated, Clock::time_point now) {
    const ByteView outcome = session.outcome();
    std::size_t queued = count(Stage::answered) * outcome.size();
    for (auto next = clients_.begin(); next != clients_.end();) {
      const auto client = next++;
      if (client->session != &session || client->colocated != to_colocated) continue;
      if (client->stage == Stage::answered) continue;
      if (queued >= max_queued_bytes && !to_colocated) return;
      client->connection->send(outcome);
      if (client->connection->flushed()) {
        session.remove(client->rank, now);
        clients_.erase(client);
      } else {
        client->stage = Stage::answered;
        client->connection->close_after_sending();
        queued += outcome.size();
      }
    }
  }

  /// Tells new clients to wait or to retry, and sends waiting clients a heartbeat once per timeout.
  /// Returns whether the session has any client left.
  [[gnu::cold]] bool send_status(Session& session, Clock::time_point now) {
    const int colocated = session.colocated_rank();
    const bool heartbeat =
        std::exchange(session.announced_colocated_rank, colocated) != colocated ||
        now >= session.next_heartbeat;
    const Clock::time_point next_heartbeat =
        deadline_after(std::max(session.timeout(), std::chrono::milliseconds{100}), now);
    if (heartbeat || next_heartbeat < session.next_heartbeat)
      session.next_heartbeat = next_heartbeat;

    const std::string warning = session.take_warning(now);
    bool has_clients = false;
    for (auto next = clients_.begin(); next != clients_.end();) {
      const auto client = next++;
      if (client->session != &session) continue;
      if (client->stage == Stage::joined && count(Stage::waiting) >= options_.max_connections) {
        reply_and_close(client, pack(RootReply::retry, colocated));
        continue;
      }
      has_clients = true;
      if (client->stage == Stage::joined || (client->stage == Stage::waiting && heartbeat)) {
        client->stage = Stage::waiting;
        client->connection->send(pack(RootReply::wait, colocated));
      }
      if (client->stage == Stage::waiting && !warning.empty()) {
        client->connection->send(pack(RootReply::warning, warning));
      }
    }
    return has_clients;
  }

  [[nodiscard]] std::size_t count(Stage stage) const {
    std::size_t total = 0;
    for (const Client& client : clients_) total += client.stage == stage ? 1 : 0;
    return total;
  }

  /// The reply must be short, so that the kernel takes it at once and delivers it after the close.
  void reply_and_close(ClientIterator client, const Bytes& reply) {
    client->connection->send(reply);
    clients_.erase(client);
  }

  [[gnu::cold]] void close(const Session& session) {
    erase_where(clients_, [&](const Client& client) { return client.session == &session; });
    erase_where(sessions_, [&](const Session& other) { return &other == &session; });
    if (sessions_.empty()) stop();
  }

  /// A client that is still connecting retries, and finds the next root or none.
  [[gnu::cold]] void stop() {
    acceptor_.reset();
    clients_.clear();
    loop_->stop();
  }

  std::unique_ptr<EventLoop> loop_;
  Key token_;
  RootOptions options_;
  std::uint64_t process_ = process_hash();
  MaybeError fatal_error_;  ///< Fails every session.
  std::list<Session> sessions_;
  std::list<Client> clients_;
  std::optional<Acceptor> acceptor_;
  Timer idle_timer_;
};

}  // namespace ccl::inline v1::detail
