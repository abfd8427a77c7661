#pragma once

#include "../socket/dial.hpp"
#include "name_watch.hpp"
#include "root_placement.hpp"

namespace ccl::inline v1::detail {

/// Connects the members of a running job with newcomers, at the address of an ID.
///
/// A fixed address outlives the rank that listens there. Any member on its host takes it over. If
/// that host has no member left, a newcomer there listens instead, and the first member dials.
/// Whoever listens runs a Root, so the job can still make other communicators at the address.
class JoinAddress {
 public:
  enum class Role : std::uint8_t { newcomer, member, first_member };

  /// The callbacks run on `loop`, and must not destroy this object. `on_error` is told why a dial
  /// has failed, which is then repeated.
  [[gnu::cold]] JoinAddress(std::shared_ptr<EventLoop> loop, RootContact contact, Config config,
                            Role role, Function<void(Descriptor&)> on_socket,
                            Function<void(const Error&)> on_error)
      : loop_{std::move(loop)},
        contact_{std::move(contact)},
        config_{std::move(config)},
        role_{role},
        on_socket_{std::move(on_socket)},
        on_error_{std::move(on_error)},
        timer_{loop_->every(retry_interval, [this] { retry(); })} {
    if (contact_.name.empty()) {
      Routes routes = contact_.other_addresses;
      routes.insert(routes.begin(), contact_.address);
      set_routes(routes);
    } else {
      name_watch_.emplace(*loop_, HostPort{{}, contact_.name, contact_.address.port()},
                          lookup_interval, [this](const Result<Routes>& answer) {
                            answer ? set_routes(*answer) : on_error_(answer.error());
                          });
    }
  }
  JoinAddress(const JoinAddress&) = delete;
  JoinAddress& operator=(const JoinAddress&) = delete;

  void set_role(Role role) { role_ = role; }

  /// While it is paused, it neither dials nor keeps the port.
  void set_paused(bool paused) { is_paused_ = paused; }

 private:
  static constexpr std::chrono::milliseconds retry_interval{100};
  static constexpr std::chrono::milliseconds lookup_interval{5000};
  /// A newcomer leaves the port to the members for this many retries.
  static constexpr int retries_before_listening = 5;
  /// A socket's topic says who has dialled.
  static constexpr std::uint64_t newcomer_topic = 1;
  static constexpr std::uint64_t member_topic = 2;

  [[nodiscard]] bool is_newcomer() const { return role_ == Role::newcomer; }

  [[gnu::cold]] void set_routes(const Routes& answer) {
    Routes routes;
    for (const SocketAddress& address : answer) {
      if (!contact_.name.empty() && !allows_family(config_, address)) continue;
      routes.push_back(is_wildcard(address) ? SocketAddress::loopback().with_port(address.port())
                                            : address);
    }
    if (routes.empty() || routes == routes_) return;
    routes_.swap(routes);
    race_.reset();
    root_.reset();
    if (contact_.fixed()) placement_.emplace(contact_, routes_, config_);
    retry();
  }

  [[gnu::cold]] void retry() {
    if (is_paused_) {
      retries_ = 0;
      race_.reset();
      return root_.reset();
    }
    if (routes_.empty()) return;
    const bool is_here = placement_ && placement_->is_dialled();
    const bool is_first = role_ == Role::first_member;
    retries_ = std::min(retries_ + 1, retries_before_listening + 1);
    // As when the job started, the first member also listens where a translated address may lead.
    const bool listens =
        is_newcomer() ? is_here && !contact_.is_local() && retries_ > retries_before_listening
                      : is_here || is_first;
    if (listens && !root_) listen();
    const bool dials = is_newcomer() || ((is_here || is_first) && !contact_.is_local());
    if (!dials || race_ || (root_ && is_here)) return;
    SocketHeader header;
    header.topic = is_newcomer() ? newcomer_topic : member_topic;
    race_.emplace(*loop_, routes_, contact_.token, header, [this](Dialed& outcome) {
      race_.reset();
      outcome.socket ? on_dialed(*outcome.socket, outcome.address)
                     : on_error_(outcome.socket.error());
    });
  }

  [[gnu::cold]] void listen() {
    Result<Listener> listener = placement_->listen();
    if (!listener) return;
    RootOptions options = placement_->options(0, FirstRank::any, {});
    options.on_topic = [this](Descriptor& socket, std::uint64_t topic) {
      if (!is_paused_ && topic == (is_newcomer() ? member_topic : newcomer_topic))
        on_socket_(socket);
    };
    root_.emplace(loop_, std::move(*listener), contact_.token, options);
  }

  [[gnu::cold]] void on_dialed(Descriptor& socket, const SocketAddress& route) {
    const Result<PeerUser> user = contact_.guessable ? peer_user(socket.get()) : PeerUser::unknown;
    if (!user) return on_error_(user.error());
    if (*user == PeerUser::other) return on_error_(other_user_error(route));
    if (!is_paused_) on_socket_(socket);
  }

  std::shared_ptr<EventLoop> loop_;
  RootContact contact_;
  Config config_;
  Role role_;
  Function<void(Descriptor&)> on_socket_;
  Function<void(const Error&)> on_error_;
  bool is_paused_ = false;
  int retries_ = 0;
  Routes routes_;
  std::optional<RootPlacement> placement_;
  std::optional<NameWatch> name_watch_;
  std::optional<Root> root_;
  std::optional<RouteRace> race_;
  Timer timer_;
};

}  // namespace ccl::inline v1::detail
