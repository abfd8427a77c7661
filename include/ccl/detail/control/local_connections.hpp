#pragma once

#include "../os/liveness_lock.hpp"
#include "../socket/connection.hpp"
#include "listeners.hpp"

namespace ccl::inline v1::detail {

/// A rank's control connections to other processes of its host, which a communicator shares with
/// its splits. Peers go by their job ranks here, and each frame names its communicator's context.
/// Only the control thread uses this object.
///
/// A communicator dials, and then both ends hand the socket over to this object. Each end says so
/// with a first byte, which also carries the descriptor of its robust mutex. Once that has arrived,
/// the connection is open, and it stays so until a rank has left its last communicator. So its end
/// concerns every communicator that the peer has not left. The end of a connection that was not yet
/// open concerns only the one that made it.
class LocalConnections {
 public:
  enum class Event : std::uint8_t {
    /// The peer's connections have ended, and all that it sent has been delivered.
    closed,
    /// The peer's process has died, although its sockets are still open.
    died,
    /// The peer has answered a message by saying that it is not in the communicator.
    absent,
    /// A connection that the communicator has handed over has ended before it was open.
    dropped,
  };

  /// A communicator that has started and not left.
  struct User {
    std::uint64_t context;
    Function<void(int peer, Event)> on_event;
  };

  /// `max_message` must do for every communicator.
  LocalConnections(EventLoop& loop, Listeners& listeners, std::size_t max_message)
      : loop_{loop}, listeners_{listeners}, max_frame_{max_message + 64} {}

  std::list<User> users;

  [[nodiscard]] bool is_open(int peer) noexcept {
    const Peer* const known = find(peer);
    return known != nullptr && known->sender != nullptr;
  }

  /// The message waits until a connection is open. A peer that is not in the communicator says so,
  /// unless the message `is_notice`, which needs no answer.
  [[gnu::cold]] void send(int peer, std::uint64_t context, const Bytes& message,
                          bool is_notice) noexcept {
    send_frame(get(peer), is_notice ? Frame::notice : Frame::message, context, message);
  }

  [[gnu::cold]] void add(int job_rank, std::uint64_t context, Descriptor& socket) noexcept {
    Peer& peer = get(job_rank);
    const auto stream = peer.streams.emplace(peer.streams.end());
    stream->context = context;
    stream->socket = std::move(socket);
    // The thread that takes a robust mutex must be the one that lives as long as the process does.
    stream->timer = loop_.after({}, [this, &peer, stream]() noexcept { greet(peer, stream); });
  }

  /// Ends all connections. Returns true if there are none, and otherwise calls `done` once the
  /// peers have read what was sent.
  [[gnu::cold]] bool close(Function<void()> done) noexcept {
    is_closing_ = true;
    if (!liveness_lock_ && !has_streams()) return true;
    on_closed_.swap(done);
    timer_ = loop_.after({}, [this]() noexcept {
      liveness_lock_.reset();
      for (Peer& peer : peers_) close_streams(peer);
      finish_closing();
    });
    return false;
  }

  /// Call this if the `done` of `close` must no longer be called.
  void cancel_close() noexcept { on_closed_ = {}; }

 private:
  enum class Frame : std::uint8_t { message, notice, absent };

  static constexpr std::chrono::milliseconds liveness_interval{100};

  struct Stream {
    std::uint64_t context = 0;  ///< That of the communicator which made it.
    Descriptor socket;          ///< It waits here for the first byte.
    Timer timer;
    Watch watch;
    std::optional<Connection> connection;
  };
  using StreamIterator = std::list<Stream>::iterator;

  struct Peer {
    int job_rank = 0;
    /// Two ranks that dial each other at once have two.
    std::list<Stream> streams{};
    /// The first connection that was open. All frames take it, which keeps them in order.
    Connection* sender = nullptr;
    bool is_lost = false;  ///< An open connection has ended.
    std::vector<Bytes> backlog{};
    LivenessProbe liveness{};
  };

  [[nodiscard]] Peer* find(int job_rank) noexcept {
    return find_in(peers_, [job_rank](const Peer& peer) { return peer.job_rank == job_rank; });
  }

  Peer& get(int job_rank) noexcept {
    Peer* const known = find(job_rank);
    return known != nullptr ? *known : peers_.emplace_back(Peer{job_rank});
  }

  [[nodiscard]] bool has_streams() const noexcept {
    return find_in(peers_, [](const Peer& peer) { return !peer.streams.empty(); }) != nullptr;
  }

  /// `context` is null for an event that concerns all communicators.
  void notify(int peer, Event event, const std::uint64_t* context = nullptr) const noexcept {
    for (const User& user : users) {
      if (context == nullptr || user.context == *context) user.on_event(peer, event);
    }
  }

  static void send_frame(Peer& peer, Frame kind, std::uint64_t context, ByteView body) noexcept {
    const Bytes frame = Encoder{}.value(kind).value(context).raw(body).take();
    if (peer.sender != nullptr) return peer.sender->send(frame);
    if (!peer.is_lost) peer.backlog.push_back(frame);
  }

  [[gnu::cold]] void greet(Peer& peer, StreamIterator stream) noexcept {
    const int socket = stream->socket.get();
    if (!liveness_lock_ && !is_closing_) liveness_lock_.emplace();
    const Result<bool> sent = liveness_lock_ && liveness_lock_->file()
                                  ? try_send_descriptor(socket, liveness_lock_->file().get())
                                  : false;
    const std::byte nothing{};
    if (!sent || !*sent) (void)send_some(socket, {&nothing, 1});
    stream->watch = loop_.watch(socket, EPOLLIN, [this, &peer, stream](std::uint32_t) noexcept {
      on_first_byte(peer, stream);
    });
  }

  [[gnu::cold]] void on_first_byte(Peer& peer, StreamIterator stream) noexcept {
    const Result<Descriptor> file = receive_descriptor(stream->socket.get());
    if (file && !*file) return;
    stream->watch = {};
    if (!file && file.error().code() == Errc::peer_lost) return on_end(peer, stream);
    if (file && peer.sender == nullptr) peer.liveness = LivenessProbe{*file};
    if (!liveness_timer_)
      liveness_timer_ = loop_.every(liveness_interval, [this] { check_liveness(); });
    stream->connection.emplace(
        loop_, std::move(stream->socket), max_frame_,
        [this, &peer](ByteView frame) noexcept { receive(peer, frame); },
        [this, &peer, stream]() noexcept { on_end(peer, stream); });
    if (peer.sender == nullptr && !peer.is_lost) peer.sender = &*stream->connection;
    for (const Bytes& frame : std::exchange(peer.backlog, {})) stream->connection->send(frame);
    if (is_closing_ || peer.is_lost) close_streams(peer);
  }

  [[gnu::cold]] void receive(Peer& peer, ByteView frame) noexcept {
    Decoder in{frame};
    const auto kind = in.value<Frame>();
    const auto context = in.value<std::uint64_t>();
    if (kind == Frame::absent) return notify(peer.job_rank, Event::absent, &context);
    const Listeners::User* const user = listeners_.find(context);
    if (user == nullptr) {
      if (kind == Frame::message) send_frame(peer, Frame::absent, context, {});
    } else if (ControlPlane& control = *user->control; control.loop().is_waiting()) {
      control.loop().post(
          [&control, message = copy_bytes(in.rest())] { control.receive(message); });
    } else {
      control.receive(in.rest());
    }
  }

  static void close_streams(Peer& peer) noexcept {
    for (Stream& stream : peer.streams) {
      if (stream.connection) stream.connection->close_after_sending();
    }
  }

  /// The peer's last messages may be on any of its connections, so all must have ended.
  [[gnu::cold]] void on_end(Peer& peer, StreamIterator stream) noexcept {
    const int job_rank = peer.job_rank;
    const std::uint64_t context = stream->context;
    if (stream->connection) {
      peer.is_lost = true;
      peer.sender = nullptr;
    }
    peer.streams.erase(stream);
    if (!peer.is_lost) {
      notify(job_rank, Event::dropped, &context);
    } else if (!peer.streams.empty()) {
      close_streams(peer);
    } else {
      erase_where(peers_, [&peer](const Peer& one) { return &one == &peer; });
      notify(job_rank, Event::closed);
    }
    finish_closing();
  }

  void finish_closing() noexcept {
    if (on_closed_ && !liveness_lock_ && !has_streams()) std::exchange(on_closed_, {})();
  }

  /// A dead peer's unread messages may say that it had left some communicators before.
  [[gnu::cold]] void check_liveness() noexcept {
    const auto has_input = [](const Stream& stream) {
      return stream.connection && stream.connection->has_input();
    };
    for (Peer& peer : peers_) {
      if (!peer.liveness.owner_died() || find_in(peer.streams, has_input) != nullptr) continue;
      peer.liveness = {};
      notify(peer.job_rank, Event::died);
    }
  }

  EventLoop& loop_;
  Listeners& listeners_;
  std::size_t max_frame_;
  std::optional<LivenessLock> liveness_lock_;
  Timer liveness_timer_;
  std::list<Peer> peers_;
  bool is_closing_ = false;
  Timer timer_;
  Function<void()> on_closed_;
};

}  // namespace ccl::inline v1::detail
