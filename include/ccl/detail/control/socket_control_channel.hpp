#pragma once

#include "connector.hpp"
#include "local_connections.hpp"

namespace ccl::inline v1::detail {

/// The control plane's connections to its neighbours in other processes. Each rank requests one to
/// the ranks ahead of it, so every rank is watched by some other. A connection that ends without a
/// leave message fails the communicator. Those within a host are shared: see LocalConnections.
///
/// A neighbour on another host also gets an idle connection, whose end proves that a rank is gone.
/// A firewall can refuse or reset a connection, but only the peer's kernel closes one in order. The
/// kernel resets a connection with unread data too, so nothing is ever sent on these.
///
/// Messages to other ranks go in batches, each over a short-lived connection of its own. They may
/// be lost, so a sender that needs an answer must ask again.
class SocketControlChannel final : public ControlChannel {
 public:
  [[gnu::cold]] SocketControlChannel(ControlPlane& control, Connector& connector,
                                     LocalConnections& local, const Config& config)
      : control_{control},
        connector_{connector},
        local_{local},
        silence_limit_{silence_limit(config)} {
    const int ahead = count_of(ranks_ahead(control.rank(), control.size()));
    const std::vector<int> all = neighbours(control.rank(), control.size());
    for (int index = 0; index < count_of(all); ++index) {
      const int rank = item(all, index);
      if (is_in_process(rank)) continue;
      if (connector.is_local(rank)) {
        local_neighbours_.push_back({rank, job_rank(rank), index < ahead});
      } else if (index < ahead) {
        neighbours_.emplace_back(rank, true);
      }
    }
    start();
  }
  ~SocketControlChannel() override {
    if (!on_closed_) local_.users.erase(user_);
    if (closes_local_) local_.cancel_close();
  }

  [[nodiscard]] bool is_connected(int peer) const noexcept override {
    if (connector_.is_local(peer)) return local_.is_open(job_rank(peer));
    return find_in(neighbours_, [peer](const Entry& neighbour) {
             return neighbour.rank == peer && neighbour.connection;
           }) != nullptr;
  }

  [[nodiscard]] bool is_shared(int peer) const noexcept override {
    return connector_.is_local(peer);
  }

  [[gnu::cold]] void send(int peer, const Bytes& message) noexcept override {
    // A neighbour that has failed to connect would keep the message for ever.
    const bool may_connect = !control_.health().failed();
    for (Entry& neighbour : neighbours_) {
      if (neighbour.rank == peer && (neighbour.connection || may_connect))
        return neighbour.send(message);
    }
    const auto is_dialed = [peer](const LocalNeighbour& neighbour) {
      return neighbour.rank == peer && neighbour.is_ahead;
    };
    if (connector_.is_local(peer) &&
        (is_connected(peer) || (may_connect && find_in(local_neighbours_, is_dialed) != nullptr))) {
      return local_.send(job_rank(peer), context(), message, false);
    }
    send_in_batch(peer, message);
  }

  [[gnu::cold]] void broadcast(const Bytes& message) noexcept override {
    broadcasts_.push_back(message);
    for (Entry& neighbour : neighbours_) neighbour.send(message);
    for (const LocalNeighbour& neighbour : local_neighbours_)
      local_.send(neighbour.job_rank, context(), message, true);
  }

  [[nodiscard]] std::string addresses_of(int peer) const noexcept override {
    if (connector_.is_local(peer)) return {};
    return routes_text(connector_.info(peer).endpoints.network);
  }

  void expect_close(int peer) noexcept override {
    for (Entry& neighbour : neighbours_) neighbour.has_left |= neighbour.rank == peer;
    forget_local(peer);
  }

  [[gnu::cold]] bool close(const Bytes& last_message, Function<void()> done) noexcept override {
    on_closed_.swap(done);
    local_.users.erase(user_);
    broadcast(last_message);
    for (Entry& neighbour : neighbours_) {
      if (neighbour.connection) neighbour.connection->close_after_sending();
    }
    return continue_closing();
  }

 private:
  /// A new connection notices that the network is back sooner than TCP's own retries do.
  static constexpr std::chrono::seconds batch_timeout{8};
  /// How long a batch's connection stays open for answers, which a peer may be unable to dial with.
  static constexpr std::chrono::seconds answer_time{1};

  /// A neighbour's, an idle or a batch's connection. Two ranks that are each ahead of the other are
  /// neighbours twice.
  struct Entry {
    explicit Entry(int peer = -1, bool is_outgoing = false) : rank{peer}, outgoing{is_outgoing} {}

    void send(const Bytes& message) {
      connection ? connection->send(message) : backlog.push_back(message);
    }

    int rank;
    bool outgoing;
    bool has_left = false;
    Descriptor socket;  ///< Only an idle connection has these two.
    Watch watch;
    std::optional<Connection> connection;
    std::vector<Bytes> backlog;  ///< What was sent while connecting.
    Timer timeout;               ///< Only a batch has one.
  };
  using EntryIterator = std::list<Entry>::iterator;

  /// A neighbour on this host that has neither left nor been lost.
  struct LocalNeighbour {
    int rank;
    int job_rank;
    bool is_ahead;
  };

  [[nodiscard]] const Peer& peer_at(int rank) const { return connector_.info(rank).peer; }
  [[nodiscard]] int job_rank(int rank) const { return control_.attribution().job_rank(rank); }
  [[nodiscard]] std::uint64_t context() const { return control_.attribution().context(); }
  [[nodiscard]] bool is_in_process(int rank) const {
    return peer_at(rank).process == peer_at(control_.rank()).process;
  }

  /// It is noexcept, since the callbacks that it sets up would outlive a constructor that throws.
  [[gnu::cold]] void start() noexcept {
    user_ = local_.users.insert(
        local_.users.end(),
        {context(), [this](int peer, LocalConnections::Event event) { on_local(peer, event); }});
    connector_.on_control_socket = [this](Descriptor& socket, SocketHeader header) {
      on_accepted(socket, header);
    };
    for (const LocalNeighbour& neighbour : local_neighbours_) {
      if (neighbour.is_ahead && !local_.is_open(neighbour.job_rank)) connect_local(neighbour.rank);
    }
    for (auto neighbour = neighbours_.begin(); neighbour != neighbours_.end(); ++neighbour) {
      // Joining waits for the neighbours, so this order makes it wait for the idle connections too.
      connector_.dialer().request(neighbour->rank, SocketKind::network, idle_topic,
                                  [this, neighbour](Dialed& outcome) {
                                    if (!check_reached(outcome)) return;
                                    watch_idle(neighbour->rank, *outcome.socket);
                                    connect(neighbour);
                                  });
    }
    // No relay works before the neighbours are connected.
    for (const int rank : ranks_ahead(control_.rank(), control_.size(), -1)) {
      if (!is_in_process(rank)) connector_.dialer().offer(rank, idle_topic);
    }
  }

  /// Returns whether the channel is closed. The rank's last one closes the shared connections.
  [[gnu::cold]] bool continue_closing() noexcept {
    if (local_dials_ == 0 && local_.users.empty() && !std::exchange(closes_local_, true)) {
      awaits_local_ = !local_.close([this]() noexcept {
        awaits_local_ = false;
        check_closed();
      });
    }
    return neighbours_.empty() && local_dials_ == 0 && !awaits_local_;
  }

  void check_closed() noexcept {
    if (on_closed_ && continue_closing()) on_closed_();
  }

  void forget_local(int peer) noexcept {
    erase_where(local_neighbours_, [peer](const LocalNeighbour& one) { return one.rank == peer; });
  }

  [[gnu::cold]] void connect_local(int peer) noexcept {
    ++local_dials_;
    const auto on_dialed = [this, peer](Dialed& outcome) noexcept {
      --local_dials_;
      if (outcome.socket) {
        local_.add(job_rank(peer), context(), *outcome.socket);
      } else if (!is_connected(peer) && !control_.is_gone(peer)) {
        // Otherwise the peer has dialled first, and may even have finished.
        control_.suspect(outcome.socket.error());
      }
      check_closed();
    };
    connector_.dialer().request(peer, SocketKind::local, neighbour_topic, on_dialed);
  }

  [[gnu::cold]] void on_local(int in_job, LocalConnections::Event event) noexcept {
    using Event = LocalConnections::Event;
    const LocalNeighbour* const neighbour = find_in(
        local_neighbours_, [in_job](const LocalNeighbour& one) { return one.job_rank == in_job; });
    if (neighbour == nullptr) {
      const auto rank =
          event == Event::absent ? control_.attribution().rank_of(in_job) : std::nullopt;
      if (rank) control_.mark_gone(*rank);
      return;
    }
    const int peer = neighbour->rank;
    if (event == Event::dropped) {
      if (!is_connected(peer)) control_.suspect(connection_lost(peer, 0));
      return;
    }
    forget_local(peer);
    if (event == Event::died) {
      // News of a failure that ended the peer may be on its way through other ranks.
      control_.suspect(
          rank_error(Errc::peer_lost, peer, "{} died", describe_rank(peer_at(peer), peer)));
    } else {
      control_.fail(connection_lost(peer, 0));
    }
    control_.mark_gone(peer);
  }

  /// Returns whether the peer was reached. If it was not, the communicator will fail.
  bool check_reached(const Dialed& outcome) noexcept {
    if (!outcome.socket) control_.suspect(outcome.socket.error());
    return static_cast<bool>(outcome.socket);
  }

  [[gnu::cold]] void on_accepted(Descriptor& socket, SocketHeader header) noexcept {
    const int peer = header.from;
    if (header.topic == batch_topic)
      return attach_batch(batches_.emplace(batches_.end(), peer), socket);
    if (connector_.is_local(peer)) return local_.add(job_rank(peer), context(), socket);
    if (header.topic == neighbour_topic)
      return attach(neighbours_.emplace(neighbours_.end(), peer, false), socket);
    watch_idle(peer, socket);
    const auto is_from_peer = [peer](const Entry& neighbour) {
      return neighbour.rank == peer && !neighbour.outgoing;
    };
    if (find_in(neighbours_, is_from_peer) == nullptr)
      connector_.dialer().offer(peer, neighbour_topic);
  }

  /// The socket stays open for as long as this rank exists, even after an error.
  [[gnu::cold]] void watch_idle(int peer, Descriptor& socket) noexcept {
    limit_silence(socket.get(), silence_limit_);
    Entry& idle = idle_.emplace_back();
    idle.socket = std::move(socket);
    idle.watch =
        control_.loop().watch(idle.socket.get(), EPOLLIN, [this, &idle, peer](std::uint32_t) {
          std::byte unused{};
          const SocketTransfer received = receive_some(idle.socket.get(), {&unused, 1});
          idle.watch = {};
          if (!received.ended || received.failure != 0) return;
          control_.mark_gone(peer);
          if (index_of(reset_, peer) >= 0) control_.fail(connection_lost(peer, 0));
        });
  }

  [[gnu::cold]] void connect(EntryIterator neighbour) {
    connector_.dialer().request(neighbour->rank, SocketKind::network, neighbour_topic,
                                [this, neighbour](Dialed& outcome) noexcept {
                                  if (check_reached(outcome)) attach(neighbour, *outcome.socket);
                                });
  }

  [[gnu::cold]] void attach(EntryIterator neighbour, Descriptor& socket) noexcept {
    limit_silence(socket.get(), silence_limit_);
    if (!neighbour->outgoing) neighbour->backlog = broadcasts_;
    open(*neighbour, socket, [this, neighbour] { on_disconnected(neighbour); });
    if (on_closed_) neighbour->connection->close_after_sending();
  }

  [[nodiscard]] Error connection_lost(int peer, int failure) const noexcept {
    const std::string name = describe_rank(peer_at(peer), peer);
    // A connection that times out reports the last ICMP error, such as a firewall's rejection.
    if (is_unreachable(failure) || failure == ECONNREFUSED) {
      return rank_error(
          Errc::timeout, peer,
          "the host of {} has not answered rank {} for {}: it is down, or the network is", name,
          control_.rank(), duration_text(silence_limit_));
    }
    return rank_error(Errc::peer_lost, peer, "{} died or lost its connection to rank {}", name,
                      control_.rank());
  }

  [[gnu::cold]] void report_loss(int peer, int failure) noexcept {
    if (is_reset(failure) && !control_.is_gone(peer)) {
      // If the peer has died, the end of the idle connection will show that in a moment.
      reset_.push_back(peer);
      return control_.suspect(rank_error(
          Errc::peer_lost, peer,
          "the control connection between rank {} and {}, which listens at {}, was reset, most "
          "likely by a firewall or a proxy",
          control_.rank(), describe_rank(peer_at(peer), peer), addresses_of(peer)));
    }
    control_.fail(connection_lost(peer, failure));
  }

  [[gnu::cold]] void on_disconnected(EntryIterator neighbour) noexcept {
    if (!neighbour->has_left && !on_closed_)
      report_loss(neighbour->rank, neighbour->connection->failure());
    neighbours_.erase(neighbour);
    check_closed();
  }

  [[gnu::cold]] void send_in_batch(int peer, const Bytes& message) noexcept {
    for (Entry& batch : batches_) {
      if (batch.rank == peer && batch.connection) return batch.send(message);
    }
    for (Entry& batch : batches_) {
      if (batch.rank != peer) continue;
      if (index_of(batch.backlog, message) < 0) batch.send(message);
      return;
    }
    if (batches_.size() >= max_batches_) return;
    const auto batch = batches_.emplace(batches_.end(), peer);
    batch->send(message);
    batch->timeout = control_.loop().after(batch_timeout, [this, batch] {
      connector_.dialer().cancel(batch->rank, batch_topic);
      batches_.erase(batch);
    });
    connector_.dialer().request(
        peer, connector_.best_kind(peer), batch_topic,
        [this, batch](Dialed& outcome) { on_batch_dialed(batch, outcome); });
  }

  [[gnu::cold]] void on_batch_dialed(EntryIterator batch, Dialed& outcome) noexcept {
    if (outcome.socket) return attach_batch(batch, *outcome.socket);
    if (const int peer = batch->rank; outcome.refused) {
      // Over a network, the refusal may come from a firewall.
      connector_.is_local(peer) ? control_.mark_gone(peer) : control_.mark_refused(peer);
    }
    batches_.erase(batch);
  }

  [[gnu::cold]] void attach_batch(EntryIterator batch, Descriptor& socket) noexcept {
    open(*batch, socket, [this, batch] { batches_.erase(batch); });
    if (connector_.routes().shares_namespace(batch->rank) || batches_.size() > max_batches_ / 2)
      return end_batch(batch);
    batch->timeout = control_.loop().after(answer_time, [this, batch] { end_batch(batch); });
  }

  [[gnu::cold]] void end_batch(EntryIterator batch) noexcept {
    batch->rank = -1;
    batch->connection->close_after_sending();
    batch->timeout = control_.loop().after(batch_timeout, [this, batch] { batches_.erase(batch); });
  }

  [[gnu::cold]] void open(Entry& entry, Descriptor& socket,
                          const Function<void()>& on_closed) noexcept {
    entry.connection.emplace(
        control_.loop(), std::move(socket), control_.max_message_size(),
        [this](ByteView message) { control_.receive(message); }, on_closed);
    for (const Bytes& message : std::exchange(entry.backlog, {})) entry.send(message);
  }

  ControlPlane& control_;
  Connector& connector_;
  LocalConnections& local_;
  std::list<LocalConnections::User>::iterator user_;
  std::list<LocalNeighbour> local_neighbours_;
  int local_dials_ = 0;
  bool closes_local_ = false;
  bool awaits_local_ = false;
  std::size_t max_batches_ = std::max<std::size_t>(descriptor_limit() / 4, 4);
  std::chrono::seconds silence_limit_;
  std::list<Entry> neighbours_;  ///< Those on other hosts.
  std::list<Entry> idle_;
  std::list<Entry> batches_;
  std::vector<int> reset_;         ///< The neighbours whose connection was reset.
  std::vector<Bytes> broadcasts_;  ///< Replayed to each neighbour that connects later.
  Function<void()> on_closed_;     ///< Set once this rank is leaving.
};

}  // namespace ccl::inline v1::detail
