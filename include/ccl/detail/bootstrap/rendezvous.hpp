#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "../../bytes.hpp"
#include "../../result.hpp"
#include "../os/event_loop.hpp"
#include "../os/peer_user.hpp"
#include "../os/socket.hpp"
#include "../socket/connection.hpp"
#include "../socket/route_race.hpp"
#include "../util/codec.hpp"
#include "../util/deadline.hpp"
#include "../util/text.hpp"
#include "rendezvous_wire.hpp"
#include "root.hpp"
#include "root_contact.hpp"

namespace ccl::inline v1::detail {

/// One rank's side of a meeting, on the caller's thread. The root decides when the meeting has
/// timed out, since only it knows who is missing; this side watches that the root is there.
class Rendezvous {
 public:
  struct Options {
    /// How long the root may be absent or silent. Zero means for ever.
    std::chrono::milliseconds patience;
    /// Who gets in at this root, as the end of a message about a rank that is refused or missing.
    std::string advice;
    Function<void(const std::string&)> warn;
  };

  /// Every rank's offer.
  [[gnu::cold]] static Result<std::vector<Bytes>> attend(const RootContact& root,
                                                         const JoinRequest& join,
                                                         const Options& options) {
    if (root.fixed() && join.rank == 0 && join.withdrawal &&
        join.withdrawal->code() == Errc::system) {
      if (Result<Listener> listener = listen_as(root)) {
        Root::turn_away(std::move(*listener), root.token, could_not_join(0, *join.withdrawal));
        return *join.withdrawal;
      }
    }
    const Result<std::unique_ptr<EventLoop>> loop = EventLoop::create();
    if (!loop) return loop.error();
    Rendezvous visit{**loop, root, join, options};
    (*loop)->run();
    if (visit.error_) return *visit.error_;
    return std::move(visit.table_);
  }

 private:
  using Milliseconds = std::chrono::milliseconds;

  /// How long whatever holds rank 0's port has to prove that it is a root of this job.
  static constexpr Milliseconds probe_time{2000};
  /// Lets the root's verdict arrive before this rank gives up on the root.
  static constexpr Milliseconds slack{1000};

  [[gnu::cold]] Rendezvous(EventLoop& loop, const RootContact& root, const JoinRequest& join,
                           const Options& options)
      : loop_{loop}, root_{root}, join_{join}, options_{options} {
    expect_word({});
    const Milliseconds quiet = quiet_time(options.patience);
    warning_ = loop_.after(quiet, [this, quiet] {
      if (!heard_) options_.warn(root_silent(quiet).what());
    });
    pause_ = loop_.after({}, [this] { dial(); });
  }

  static Result<Listener> listen_as(const RootContact& root) {
    const bool anywhere = root.kind == RootKind::fixed_any_interface;
    return listen_on(anywhere ? root.address.on_any_interface() : root.address);
  }

  [[gnu::cold]] void dial() {
    if (root_.fixed() && join_.rank == 0 && host_ < 0) {
      if (const MaybeError error = open_root()) return fail(*error);
    }
    dial_.emplace(loop_, routes_, root_.token, Bytes{},
                  [this](Result<Descriptor> socket, SocketAddress route) {
                    if (!socket) return on_unreachable(socket.error());
                    routes_ = {std::move(route)};
                    on_admitted(std::move(*socket));
                  });
  }

  /// A port that is taken is no error yet: a root of this job may hold it, or be about to let go.
  [[gnu::cold]] MaybeError open_root() {
    Result<Listener> listener = listen_as(root_);
    if (listener) {
      end_probe();
      return Root::start(std::move(*listener), root_.token,
                         {.reusable = true, .patience = probe_time, .one_user = root_.guessable});
    }
    if (!port_taken_) probe_ = loop_.after(probe_time, [this] { fail(*port_taken_); });
    port_taken_ = listener.error();
    return std::nullopt;
  }

  void end_probe() {
    port_taken_.reset();
    probe_ = {};
  }

  [[gnu::cold]] void on_admitted(Descriptor socket) {
    if (root_.guessable) {
      const Result<PeerUser> user = peer_user(socket.get());
      if (!user) return fail(user.error());
      if (*user == PeerUser::other) return fail(port_taken_.value_or(another_user()));
    }
    end_probe();
    seated_ = false;
    const std::size_t max_table =
        static_cast<std::size_t>(join_.size) * (sizeof(std::uint32_t) + max_rendezvous_offer);
    connection_.emplace(
        loop_, std::move(socket), max_rendezvous_frame + max_table,
        [this](ByteView frame) { on_reply(frame); }, [this] { on_hung_up(); });
    connection_->send(join_.encode());
  }

  [[gnu::cold]] void on_unreachable(const Error& error) {
    last_obstacle_ = error.what();
    if (error.code() == Errc::timeout) return dial_later();
    if (error.code() == Errc::system) return fail(port_taken_.value_or(error));
    if (bound_to_root()) return fail(root_lost());
    if (!root_.fixed()) return fail(no_such_root(error));
    if (error.code() == Errc::mismatch) return fail(port_taken_.value_or(advised(error)));
    dial_later();
  }

  [[gnu::cold]] void on_hung_up() {
    if (seated_ && bound_to_root()) return fail(root_lost());
    dial_later();
  }

  /// A fixed root that lives in no rank of this meeting may go, and rank 0 then opens another.
  [[nodiscard]] bool bound_to_root() const { return root_.fixed() ? host_ >= 0 : heard_; }

  [[gnu::cold]] void on_reply(ByteView frame) {
    Decoder in{frame};
    const auto kind = in.value<RootReply>();
    if (kind == RootReply::table) {
      table_ = std::vector<Bytes>(static_cast<std::size_t>(join_.size));
      for (Bytes& entry : table_) {
        const ByteView offer = in.bytes();
        entry = Bytes(offer.begin(), offer.end());
      }
      if (in.finished()) return finish();
    } else if (kind == RootReply::failure) {
      const Error error = in.error();
      if (in.finished()) return fail(error.code() == Errc::timeout ? advised(error) : error);
    } else if (kind == RootReply::warning) {
      const std::string late = in.string();
      if (in.finished()) return options_.warn(late + options_.advice);
    } else if (kind == RootReply::wait || kind == RootReply::come_back) {
      const int host = in.value<int>();
      if (in.finished()) return on_status(kind == RootReply::wait, host);
    }
    fail(
        {Errc::mismatch, text("the root at {} sent a malformed reply", root_.address.to_string())});
  }

  void on_status(bool seated, int host) {
    heard_ = true;
    seated_ = seated;
    host_ = host;
    expect_word(slack);
    if (!seated) dial_later();
  }

  /// The pause is a small part of the time waited so far, so it adds little to start-up. Its cap
  /// grows with the ranks that the root must hear, and each rank's differs to spread them out.
  [[gnu::cold]] void dial_later() {
    connection_.reset();
    const auto waited = std::chrono::duration_cast<Milliseconds>(Clock::now() - start_).count();
    const std::int64_t longest = std::min<std::int64_t>(waited / 8, 100 + join_.size / 8);
    const auto share = static_cast<std::int64_t>(128 + join_.nonce[0] % 128);
    pause_ = loop_.after(Milliseconds{1 + longest * share / 256}, [this] { dial(); });
  }

  [[gnu::cold]] void expect_word(Milliseconds extra) {
    if (deadline_after(options_.patience) == Clock::time_point::max()) return;
    silence_ = loop_.after(options_.patience + extra,
                           [this] { fail(port_taken_.value_or(root_silent(options_.patience))); });
  }

  [[nodiscard]] std::optional<int> root_rank() const {
    if (host_ >= 0) return host_;
    return root_.fixed() ? std::optional{0} : std::nullopt;
  }

  [[nodiscard, gnu::cold]] std::string root_name() const {
    const std::optional<int> rank = root_rank();
    const std::string place = text("the root at {}", routes_text(routes_));
    return rank ? text("rank {} ({})", *rank, place) : place;
  }

  [[nodiscard, gnu::cold]] Error root_lost() const {
    return {Errc::peer_lost, text("{} was lost while the ranks were joining", root_name()),
            root_rank()};
  }

  [[nodiscard, gnu::cold]] Error root_silent(Milliseconds waited) const {
    const bool explained = !connection_ && !last_obstacle_.empty();
    return {Errc::timeout,
            text("{} did not answer within {}{}{}{}", root_name(), duration_text(waited),
                 explained ? "; " : "", explained ? last_obstacle_.c_str() : "",
                 heard_ ? "" : options_.advice.c_str()),
            root_rank()};
  }

  [[nodiscard, gnu::cold]] Error advised(const Error& error) const {
    return {error.code(), error.what() + options_.advice, error.culprit()};
  }

  [[nodiscard, gnu::cold]] Error another_user() const {
    return {Errc::mismatch,
            text("the listener at {} belongs to another user of this host; pick another port, or "
                 "give the ranks of both users the same CCL_SECRET",
                 routes_text(routes_))};
  }

  /// Only the process that made an ID can be sure why its root is gone.
  [[nodiscard, gnu::cold]] Error no_such_root(const Error& cause) const {
    if (root_.maker == join_.process) return used_up_error();
    return {
        cause.code(),
        text("the ID is used up, its job has ended, or its root cannot be reached from here; {}",
             cause.what())};
  }

  [[gnu::cold, gnu::noinline]] void fail(const Error& error) {
    error_ = error;
    finish();
  }

  /// Cancels every callback, so that the first outcome stands.
  [[gnu::cold]] void finish() {
    dial_.reset();
    connection_.reset();
    pause_ = {};
    probe_ = {};
    silence_ = {};
    warning_ = {};
    loop_.stop();
  }

  EventLoop& loop_;
  const RootContact& root_;
  const JoinRequest& join_;
  const Options& options_;
  /// All of them, until one has worked.
  Routes routes_ = root_.routes();
  Clock::time_point start_ = Clock::now();
  bool heard_ = false;
  bool seated_ = false;
  int host_ = -1;
  MaybeError port_taken_;
  std::string last_obstacle_;
  std::vector<Bytes> table_;
  MaybeError error_;
  std::optional<RouteRace> dial_;
  std::optional<Connection> connection_;
  Timer pause_;
  Timer probe_;
  Timer silence_;
  Timer warning_;
};

}  // namespace ccl::inline v1::detail
