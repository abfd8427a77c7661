#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "../../result.hpp"
#include "../os/event_loop.hpp"
#include "../os/peer_user.hpp"
#include "../os/process_mark.hpp"
#include "../os/socket.hpp"
#include "../os/thread.hpp"
#include "../socket/acceptor.hpp"
#include "../socket/connection.hpp"
#include "../util/deadline.hpp"
#include "../util/host_name.hpp"
#include "rendezvous_wire.hpp"
#include "root_session.hpp"

namespace ccl::inline v1::detail {

struct RootOptions {
  /// Whether ranks may meet again under a name that was used before.
  bool reusable = false;
  /// How long to wait for the first rank. Zero means for ever.
  std::chrono::milliseconds patience = default_timeout;
  /// How many ranks may wait on an open connection. The others are told to come back.
  std::size_t max_connections = std::clamp<std::size_t>(descriptor_limit() / 4, 1, 4096);
  /// Whether to turn away the other users of this host, who can guess the token.
  bool one_user = false;
};

/// The server at which ranks meet. It lives on a thread of its own, which frees everything and
/// ends when the last meeting does.
class Root {
 public:
  [[gnu::cold]] static MaybeError start(Listener listener, const Key& token,
                                        const RootOptions& options) {
    Result<std::unique_ptr<EventLoop>> loop = EventLoop::create();
    if (!loop) return loop.error();
    return Thread::start_detached(
        "ccl-root", [root = std::make_shared<Root>(std::move(*loop), std::move(listener), token,
                                                   options)] { root->loop_->run(); });
  }

  /// For a rank 0 that lacks the means to start a root: on the calling thread, it tells the ranks
  /// that come within a moment why.
  [[gnu::cold]] static void turn_away(Listener listener, const Key& token, const Error& cause) {
    Result<std::unique_ptr<EventLoop>> loop = EventLoop::create();
    if (!loop) return;
    Root root{std::move(*loop),
              std::move(listener),
              token,
              {.reusable = true, .patience = std::chrono::seconds{1}}};
    root.trouble_ = cause;
    root.loop_->run();
  }

  [[gnu::cold]] Root(std::unique_ptr<EventLoop> loop, Listener listener, const Key& token,
                     const RootOptions& options)
      : loop_{std::move(loop)}, options_{options} {
    gate_.emplace(
        *loop_, std::move(listener), token,
        [this](Descriptor socket, const Bytes&) { admit(std::move(socket)); }, AcceptorLimits{},
        [this](const Error& cause) { on_exhausted(cause); });
    if (options.patience.count() > 0) unused_ = loop_->after(options.patience, [this] { end(); });
  }

 private:
  struct Room {
    std::string name;
    RootSession meeting;
    Clock::time_point next_notice = Clock::time_point::max();
    int announced_host = -1;
    Timer timer{};
  };
  struct Guest {
    enum class Stage { admitted, arrived, seated, answered };
    Stage stage = Stage::admitted;
    Room* room = nullptr;
    int rank = 0;
    bool is_host = false;
    bool is_stranger = false;
    std::optional<Connection> connection;
  };
  using Stage = Guest::Stage;
  using Position = std::list<Guest>::iterator;

  /// Room for guests who have yet to say who they are, while all max_connections are taken.
  static constexpr std::size_t standing_room = 32;
  /// Bounds the copies of a large table that wait to be sent.
  static constexpr std::size_t max_queued_bytes = std::size_t{64} << 20;

  [[gnu::cold]] void admit(Descriptor socket) {
    if (guests_.size() >= options_.max_connections + standing_room) return hang_up(socket.get());
    const Result<PeerUser> user = options_.one_user ? peer_user(socket.get()) : PeerUser::unknown;
    if (!user) on_exhausted(user.error());
    if (!user && !trouble_) return hang_up(socket.get());
    const auto guest = guests_.emplace(guests_.end());
    // It stays connected until it speaks, so that it can see for itself whose root this is.
    guest->is_stranger = user && (*user == PeerUser::other || *user == PeerUser::closed);
    guest->connection.emplace(
        *loop_, std::move(socket), max_rendezvous_frame,
        [this, guest](ByteView frame) { on_request(guest, frame); },
        [this, guest] { on_gone(guest); });
  }

  [[gnu::cold]] void on_exhausted(const Error& cause) {
    // Guests who have yet to speak may be sent away, which frees their descriptors.
    if (trouble_ || count(Stage::admitted) > 0) return;
    trouble_ = options_.reusable
                   ? Error{Errc::system, text("rank 0 {}", cause.what()), 0}
                   : Error{Errc::system, text("the root, in process {} on {}, {}", ::getpid(),
                                              own_host_name(), cause.what())};
    // Not at once, since serving a room may end the gate that is calling.
    for (Room& room : rooms_) room.timer = loop_->after({}, [this, &room] { serve(room); });
  }

  [[gnu::cold]] void on_request(Position guest, ByteView frame) {
    std::optional<JoinRequest> join = JoinRequest::decode(frame);
    if (!join || guest->room != nullptr || guest->is_stranger) return on_gone(guest);
    const Clock::time_point now = loop_->now();
    Room& room = room_for(*join, now);
    if (trouble_) room.meeting.fail(*trouble_, now);
    guest->rank = join->rank;
    guest->is_host = join->process == process_;
    if (!room.meeting.enrol(std::move(*join), guest->is_host, now)) {
      return send_away(guest, options_.reusable ? status_reply(RootReply::come_back, -1)
                                                : failure_reply(used_up_error()));
    }
    guest->stage = Stage::arrived;
    guest->room = &room;
    serve(room);
  }

  [[gnu::cold]] void on_gone(Position guest) {
    Room* const room = guest->room;
    if (room != nullptr) room->meeting.leave(guest->rank, loop_->now());
    guests_.erase(guest);
    if (room != nullptr) serve(*room);
  }

  [[gnu::cold]] Room& room_for(const JoinRequest& join, Clock::time_point now) {
    for (Room& room : rooms_) {
      if (room.name == join.name) return room;
    }
    unused_ = {};
    return rooms_.emplace_back(Room{join.name, RootSession{join, options_.reusable, now}});
  }

  /// Does whatever the state of a meeting calls for.
  [[gnu::cold]] void serve(Room& room) {
    const Clock::time_point now = loop_->now();
    RootSession& meeting = room.meeting;
    if (trouble_) meeting.fail(*trouble_, now);
    meeting.check_timeout(now);
    if (meeting.decided()) tell_outcome(room, false, now);
    if (meeting.may_tell_hosts(now)) tell_outcome(room, true, now);
    const bool occupied = keep_waiting(room, now);
    if ((meeting.all_told() && !occupied) || meeting.stale(now)) return close(room);

    const Clock::time_point next = std::min(meeting.next_change(now), room.next_notice);
    room.timer = loop_->after(std::chrono::ceil<std::chrono::milliseconds>(next - now),
                              [this, &room] { serve(room); });
  }

  void tell_outcome(Room& room, bool to_hosts, Clock::time_point now) {
    const ByteView outcome = room.meeting.outcome();
    std::size_t queued = count(Stage::answered) * outcome.size();
    for (auto next = guests_.begin(); next != guests_.end();) {
      const auto guest = next++;
      if (guest->room != &room || guest->is_host != to_hosts || guest->stage == Stage::answered) {
        continue;
      }
      if (queued >= max_queued_bytes && !to_hosts) return;
      guest->connection->send(outcome);
      if (guest->connection->flushed()) {
        room.meeting.leave(guest->rank, now);
        guests_.erase(guest);
      } else {
        guest->stage = Stage::answered;
        guest->connection->close_after_sending();
        queued += outcome.size();
      }
    }
  }

  /// Sites or sends away those who just arrived, and shows the seated once per timeout that the
  /// root is alive. False if the room is empty.
  bool keep_waiting(Room& room, Clock::time_point now) {
    const int host = room.meeting.host();
    const bool notice = std::exchange(room.announced_host, host) != host || now >= room.next_notice;
    const Clock::time_point after_timeout =
        deadline_after(std::max(room.meeting.timeout(), std::chrono::milliseconds{100}), now);
    room.next_notice = notice ? after_timeout : std::min(room.next_notice, after_timeout);

    const std::string late = room.meeting.take_warning(now);
    bool occupied = false;
    for (auto next = guests_.begin(); next != guests_.end();) {
      const auto guest = next++;
      if (guest->room != &room) continue;
      if (guest->stage == Stage::arrived && count(Stage::seated) >= options_.max_connections) {
        send_away(guest, status_reply(RootReply::come_back, host));
        continue;
      }
      occupied = true;
      if (guest->stage == Stage::arrived || (guest->stage == Stage::seated && notice)) {
        guest->stage = Stage::seated;
        guest->connection->send(status_reply(RootReply::wait, host));
      }
      if (guest->stage == Stage::seated && !late.empty()) {
        guest->connection->send(Encoder{}.value(RootReply::warning).string(late).take());
      }
    }
    return occupied;
  }

  [[nodiscard]] std::size_t count(Stage stage) const {
    std::size_t total = 0;
    for (const Guest& guest : guests_) total += guest.stage == stage ? 1 : 0;
    return total;
  }

  /// For a short reply, which the kernel takes at once and delivers after the socket is closed.
  void send_away(Position guest, const Bytes& reply) {
    guest->connection->send(reply);
    guests_.erase(guest);
  }

  [[gnu::cold]] void close(const Room& room) {
    for (auto guest = guests_.begin(); guest != guests_.end();) {
      guest = guest->room == &room ? guests_.erase(guest) : std::next(guest);
    }
    auto place = rooms_.begin();
    while (&*place != &room) ++place;
    rooms_.erase(place);
    if (rooms_.empty()) end();
  }

  /// Anyone still in the doorway dials again, and finds the next root or none.
  [[gnu::cold]] void end() {
    gate_.reset();
    guests_.clear();
    loop_->stop();
  }

  std::unique_ptr<EventLoop> loop_;
  RootOptions options_;
  std::uint64_t process_ = process_mark();
  /// Fails every meeting.
  MaybeError trouble_;
  std::list<Room> rooms_;
  std::list<Guest> guests_;
  std::optional<Acceptor> gate_;
  Timer unused_;
};

}  // namespace ccl::inline v1::detail
