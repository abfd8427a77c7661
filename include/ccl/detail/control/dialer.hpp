#pragma once

#include "../../socket_kind.hpp"
#include "../socket/dial.hpp"
#include "peer_routes.hpp"
#include "relay.hpp"
#include "topics.hpp"

namespace ccl::inline v1::detail {

/// Returns how long a host may be silent before it counts as down. The host of a stopped process
/// still answers.
inline std::chrono::seconds silence_limit(const Config& config) {
  constexpr std::chrono::seconds shortest{3};
  const std::chrono::milliseconds timeout = timeout_of(config);
  if (timeout.count() == 0 || timeout > max_silence) return max_silence;
  return std::max(std::chrono::ceil<std::chrono::seconds>(timeout), shortest);
}

/// Connects a pair of ranks in whichever direction works. One of them requests the socket and
/// dials. If that does not get through at once, it asks the other through the Relay to call back.
///
/// Several connections may then be authenticated, so a byte after the handshake picks one:
///
///   the requester dials   `chosen` ->
///   the peer calls back               <- `called_back`
///                         `chosen` ->
///
/// Only the control thread uses a dialer.
class Dialer {
 public:
  /// `on_incoming` takes the sockets that other ranks have requested.
  [[gnu::cold]] Dialer(ControlPlane& control, PeerRoutes& routes, const Key& key,
                       const Config& config, Function<void(Descriptor&, SocketHeader)> on_incoming)
      : control_{control},
        routes_{routes},
        key_{key},
        silence_limit_{silence_limit(config)},
        on_incoming_{std::move(on_incoming)},
        relay_{control, [this](int from, Decoder& in) noexcept { on_message(from, in); }} {}

  /// Calls `on_done` once, but not before it returns. The peer's process may take any time, but the
  /// network may not. An error names both ranks. Its code is `system` for a failure on this side,
  /// `peer_lost` if nothing of this job listens, and otherwise `timeout`.
  [[gnu::cold]] void request(int peer, SocketKind kind, std::uint64_t topic,
                             const OnDialed& on_done) noexcept {
    const auto request = add(requests_, peer, topic);
    request->kind = kind;
    request->id = ++last_id_;
    request->on_done = on_done;
    dial(request);
    if (routes_.shares_namespace(peer)) return;
    check_after(request, direction(peer) == inward ? Milliseconds{} : first_check);
  }

  void cancel(int peer, std::uint64_t topic) noexcept {
    if (const auto request = find(requests_, peer, topic); request != requests_.end())
      requests_.erase(request);
  }

  /// Calls back unasked until the peer's request has been met, for a peer that no relay reaches.
  [[gnu::cold]] void offer(int peer, std::uint64_t topic) noexcept {
    if (routes_.shares_namespace(peer) || find(offers_, peer, topic) != offers_.end()) return;
    check_after(add(offers_, peer, topic), 2 * first_check);
  }

  /// Takes an authenticated socket from the network listener.
  [[gnu::cold]] void on_accepted(Descriptor& socket, SocketHeader header) noexcept {
    await_verdict(add(accepted_, header.from, header.topic), socket);
  }

  /// Returns whether a socket from the peer is about to arrive.
  [[nodiscard]] bool is_arriving(int peer, std::uint64_t topic) noexcept {
    return find(accepted_, peer, topic) != accepted_.end();
  }

  /// Subflows must leave four descriptors for each rank, and half of the rest.
  [[nodiscard, gnu::cold]] bool has_room_for_subflow() const noexcept {
    // A new descriptor gets the lowest free number.
    const Descriptor lowest{::eventfd(0, EFD_CLOEXEC)};
    const std::size_t used =
        static_cast<std::size_t>(lowest.get()) + requests_.size() + offers_.size();
    return lowest && 2 * used + 4 * static_cast<std::size_t>(control_.size()) < descriptor_limit();
  }

 private:
  using Milliseconds = std::chrono::milliseconds;

  static constexpr std::byte chosen{1};
  static constexpr std::byte called_back{2};
  // These flags say how a peer has been connected.
  static constexpr int outward = 1;
  static constexpr int inward = 2;

  static constexpr Milliseconds first_check{100};
  static constexpr Milliseconds check_interval{500};
  /// How long a rank goes on calling back after it was last asked to.
  static constexpr Milliseconds call_back_time{2000};
  /// How long a peer that refuses has to call back. It may be slower in joining than this rank.
  static constexpr Milliseconds refusal_time{5000};
  /// The same, once ranks are known to be leaving.
  static constexpr Milliseconds refusal_time_after_departure{1000};

  /// A request, an offer to call back, or an accepted socket that waits for its byte.
  struct Attempt {
    int peer = 0;
    std::uint64_t topic = 0;
    SocketKind kind = SocketKind::network;
    /// The number of the request. It is 0 in an offer that was not asked for.
    std::uint64_t id = 0;
    Clock::time_point since;
    OnDialed on_done;  ///< Only a request has it.
    std::optional<RouteRace> race;
    MaybeError failure;  ///< That of the latest race that has ended.
    MaybeError peer_failure;
    bool refused = false;
    bool is_done = false;
    Timer check;
    Descriptor socket;
    Watch watch;
  };
  using Attempts = std::list<Attempt>;
  using Iterator = Attempts::iterator;

  [[gnu::cold]] Iterator add(Attempts& attempts, int peer, std::uint64_t topic) noexcept {
    const auto attempt = attempts.emplace(attempts.end());
    attempt->peer = peer;
    attempt->topic = topic;
    attempt->since = control_.loop().now();
    return attempt;
  }

  /// An `id` of 0 matches any.
  [[gnu::noinline]] static Iterator find(Attempts& attempts, int peer, std::uint64_t topic,
                                         std::uint64_t id = 0) noexcept {
    auto at = attempts.begin();
    while (at != attempts.end() &&
           (at->peer != peer || at->topic != topic || (id != 0 && at->id != id))) {
      ++at;
    }
    return at;
  }

  int& direction(int peer) noexcept {
    directions_.resize(static_cast<std::size_t>(control_.size()));
    return item(directions_, peer);
  }

  [[gnu::cold]] void dial(Iterator attempt) noexcept {
    const int peer = attempt->peer;
    NetworkPath path;
    if (attempt->kind == SocketKind::local) {
      path.routes.push_back(routes_.info(peer).endpoints.local);
    } else if (!is_subflow(attempt->topic)) {
      path.routes = attempt->failure ? routes_.all(peer) : routes_.likeliest(peer);
    } else if (has_room_for_subflow()) {
      path = routes_.path(peer, subflow_number(attempt->topic) % max_paths);
    }
    if (path.routes.empty()) {
      attempt->failure = rank_error(Errc::peer_lost, -1, "no way to use any of {}",
                                    routes_text(routes_.info(peer).endpoints.network));
      return;
    }
    attempt->race.emplace(
        control_.loop(), std::move(path.routes), key_,
        SocketHeader{control_.rank(), peer, attempt->topic, control_.attribution().context()},
        [this, attempt](Dialed& outcome) noexcept { on_raced(attempt, outcome); }, path.source);
  }

  [[gnu::cold]] void on_raced(Iterator attempt, Dialed& outcome) noexcept {
    const int peer = attempt->peer;
    attempt->race.reset();
    if (!outcome.socket) {
      const bool is_first = !std::exchange(attempt->failure, outcome.socket.error());
      attempt->refused = attempt->refused || outcome.refused;
      if (!attempt->on_done) return report(*attempt);
      if (routes_.shares_namespace(peer) || control_.is_gone(peer) ||
          attempt->failure->code() == Errc::system) {
        return fail_plainly(attempt);
      }
      if (is_first && !is_subflow(attempt->topic)) ask_to_call_back(*attempt);
      return;
    }
    if (attempt->kind == SocketKind::local) return finish(attempt, outcome);
    direction(peer) |= outward;
    if (!is_subflow(attempt->topic)) routes_.remember(peer, outcome.address);
    (void)send_whole(outcome.socket->get(), attempt->on_done ? chosen : called_back);
    attempt->on_done ? finish(attempt, outcome) : await_verdict(attempt, *outcome.socket, true);
  }

  [[gnu::cold]] void await_verdict(Iterator attempt, Descriptor& socket,
                                   bool is_offer = false) noexcept {
    attempt->socket = std::move(socket);
    attempt->watch = control_.loop().watch(
        attempt->socket.get(), EPOLLIN,
        [this, attempt, is_offer](std::uint32_t) noexcept { read_verdict(attempt, is_offer); });
  }

  [[gnu::cold]] void read_verdict(Iterator attempt, bool is_offer) noexcept {
    std::byte verdict{};
    const SocketTransfer received = receive_some(attempt->socket.get(), {&verdict, 1});
    if (received.bytes == 0 && !received.ended) return;
    const SocketHeader header{attempt->peer, control_.rank(), attempt->topic};
    attempt->watch = {};
    Dialed outcome{std::move(attempt->socket)};
    keep_alive(outcome.socket->get(), silence_limit_);
    // An offer that was asked for stays for a while, so that copies of the request are ignored.
    is_offer ? void(attempt->is_done = attempt->id != 0) : void(accepted_.erase(attempt));
    if (verdict == chosen) {
      erase_where(offers_, [&](const Attempt& offer) {
        return offer.peer == header.from && offer.topic == header.topic && offer.id == 0;
      });
      return on_incoming_(*outcome.socket, header);
    }
    const auto request = find(requests_, header.from, header.topic);
    if (verdict != called_back || request == requests_.end()) return;
    if (!is_waiting_for_process(*request)) direction(header.from) |= inward;
    (void)send_whole(outcome.socket->get(), chosen);
    finish(request, outcome);
  }

  static bool is_waiting_for_process(const Attempt& attempt) noexcept {
    return attempt.socket || (attempt.race && attempt.race->is_waiting_for_listener());
  }

  /// Returns what has come of this side's dialling. Its code is `timeout` if it may still succeed.
  [[gnu::cold]] static Error status_of(const Attempt& attempt) noexcept {
    if (attempt.failure) return *attempt.failure;
    return {Errc::timeout, attempt.race ? attempt.race->attempts_text() : "nothing yet"};
  }

  void check_after(Iterator attempt, Milliseconds delay) noexcept {
    attempt->check = control_.loop().after(delay, [this, attempt]() noexcept {
      attempt->on_done ? check_request(attempt) : check_offer(attempt);
    });
  }

  [[gnu::cold]] void check_request(Iterator request) noexcept {
    const int peer = request->peer;
    const Clock::time_point now = control_.loop().now();
    const Clock::duration waited = now - request->since;
    const bool is_slow = is_waiting_for_process(*request);
    if (request->failure && control_.is_gone(peer)) return fail_plainly(request);
    // A subflow is not dialled again, and is called back only by a peer that cannot be dialled.
    const bool is_optional = is_subflow(request->topic);
    const bool may_call_back = !is_optional || (direction(peer) & outward) == 0;
    if (!request->race && !may_call_back) return fail_plainly(request);

    // A refusal says nothing about a peer that has had to call back before.
    const bool is_refused = status_of(*request).code() != Errc::timeout &&
                            (request->peer_failure ? request->peer_failure->code() != Errc::timeout
                                                   : (direction(peer) & inward) == 0);
    // Half of the limit leaves time for this error to spread before the calls time out.
    Milliseconds limit = Milliseconds{silence_limit_} / 2;
    if (is_refused || is_optional) {
      const bool are_leaving = control_.health().departures().host || control_.health().failed();
      limit = std::min(limit, are_leaving ? refusal_time_after_departure : refusal_time);
    }
    if (waited >= limit && !is_slow) return fail_both_ways(request, is_refused);

    // What has taken the connection may be a proxy, but is far more likely a busy peer. Asking all
    // of those would keep them busier still.
    const bool suspects_proxy = waited >= check_interval && now >= next_suspicion_;
    if (is_slow && suspects_proxy) next_suspicion_ = now + check_interval;
    if (may_call_back && (!is_slow || suspects_proxy)) ask_to_call_back(*request);
    if (!request->race && !is_optional) dial(request);
    check_after(request, check_interval);
  }

  [[gnu::cold]] void check_offer(Iterator offer) noexcept {
    const bool has_ended = offer->id == 0
                               ? control_.health().failed() || control_.is_gone(offer->peer)
                               : control_.loop().now() - offer->since > call_back_time;
    // The peer may have chosen a socket that waits for its verdict.
    if (has_ended && !offer->socket) return void(offers_.erase(offer));
    check_after(offer, check_interval);
    if (offer->is_done || is_waiting_for_process(*offer)) return;
    if (offer->race || offer->failure) report(*offer);
    if (!offer->race && !(is_subflow(offer->topic) && offer->failure)) dial(offer);
  }

  // A relayed message is a request to call back, or a report of how that has failed so far.

  void ask_to_call_back(const Attempt& request) noexcept {
    relay_.send(
        request.peer, pack(request.topic, request.id, MaybeError{}),
        control_.loop().now() - request.since >= check_interval || control_.health().failed());
  }

  void report(const Attempt& offer) noexcept {
    if (is_subflow(offer.topic)) return;
    relay_.send(offer.peer, pack(offer.topic, offer.id, MaybeError{status_of(offer)}), true);
  }

  [[gnu::cold]] void on_message(int peer, Decoder& in) noexcept {
    std::uint64_t topic = 0;
    std::uint64_t id = 0;
    MaybeError failure;
    if (!unpack(in, topic, id, failure)) return;
    if (failure) {
      const auto request = find(requests_, peer, topic, id);
      if (request != requests_.end()) request->peer_failure = failure;
    } else if (auto offer = find(offers_, peer, topic, id); offer != offers_.end()) {
      offer->since = control_.loop().now();
    } else {
      offer = add(offers_, peer, topic);
      offer->id = id;
      check_offer(offer);
    }
  }

  /// Fails a request for a reason that has nothing to do with its direction.
  [[gnu::cold]] void fail_plainly(Iterator request) noexcept {
    const Error& cause = *request->failure;
    const bool is_own = cause.code() == Errc::system;
    // Another program may have the address of a rank that has left.
    const Errc code = cause.code() == Errc::mismatch ? Errc::peer_lost : cause.code();
    Dialed outcome{rank_error(code, is_own ? control_.rank() : request->peer,
                              "rank {} cannot reach rank {}: {}", control_.rank(), request->peer,
                              cause.what()),
                   {},
                   request->refused};
    finish(request, outcome);
  }

  [[nodiscard, gnu::cold]] std::string loopback_advice(int peer) const noexcept {
    for (const int rank : {control_.rank(), peer}) {
      const Routes& offered = routes_.info(rank).endpoints.network;
      if (offered.empty() || !offered.front().is_loopback()) continue;
      return text(
          "; rank {} listens only on loopback, so check its CCL_SOCKET_IFNAME, CCL_SOCKET_FAMILY "
          "and address of the root",
          rank);
    }
    return {};
  }

  [[gnu::cold]] void fail_both_ways(Iterator request, bool is_refused) noexcept {
    const int rank = control_.rank();
    const int peer = request->peer;
    const PeerInfo& self = routes_.info(rank);
    const std::string other_way =
        request->peer_failure
            ? text("rank {} tried too ({})", peer, request->peer_failure->what())
            : text("rank {} has not called back at {}", peer, routes_text(self.endpoints.network));
    Dialed outcome{
        rank_error(is_refused ? Errc::peer_lost : Errc::timeout, peer,
                   "{} and {} cannot connect in either direction: rank {} tried ({}), and {}{}",
                   describe_rank(self.peer, rank), describe_rank(routes_.info(peer).peer, peer),
                   rank, status_of(*request).what(), other_way, loopback_advice(peer)),
        {},
        is_refused && request->refused};
    finish(request, outcome);
  }

  [[gnu::cold]] void finish(Iterator request, Dialed& outcome) noexcept {
    if (outcome.socket && request->kind == SocketKind::network)
      keep_alive(outcome.socket->get(), silence_limit_);
    const OnDialed on_done = std::move(request->on_done);
    requests_.erase(request);
    on_done(outcome);
  }

  ControlPlane& control_;
  PeerRoutes& routes_;
  const Key& key_;
  std::chrono::seconds silence_limit_;
  Function<void(Descriptor&, SocketHeader)> on_incoming_;
  Relay relay_;
  std::uint64_t last_id_ = 0;
  Clock::time_point next_suspicion_;
  std::vector<int> directions_;  ///< By rank.
  Attempts requests_;
  Attempts offers_;
  Attempts accepted_;
};

}  // namespace ccl::inline v1::detail
