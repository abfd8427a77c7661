#pragma once

#include "../os/log.hpp"
#include "name_watch.hpp"
#include "root_dialer.hpp"
#include "root_placement.hpp"

// This folder brings the ranks of a new communicator together. A UniqueId (id_bytes.hpp) holds a
// RootContact, which is the root's address and a token. The ranks of a launched job compute that
// contact from their launcher's variables instead (launcher.hpp), or get it through mpirun
// (published_root.hpp). Each rank runs a Rendezvous: it dials the Root, sends its offer, which is
// an encoded PeerInfo, and gets back the table of offers. In a large job it asks only for its
// neighbours' offers, as in NCCL's bootstrapInit, and the ranks all-gather the rest.

namespace ccl::inline v1::detail {

/// One rank's exchange with the root, on the caller's thread. The root decides when joining has
/// timed out, since only it knows who is missing. The rank only checks that the root is alive.
class Rendezvous {
 public:
  /// `advice` says which ranks this root accepts. It ends any message about a refused or missing
  /// rank.
  [[gnu::cold]] Rendezvous(EventLoop& loop, const RootContact& root, const JoinRequest& request,
                           const Config& config, const std::string& advice, bool starts_root)
      : loop_{loop},
        root_{root},
        request_{request},
        config_{config},
        advice_{advice},
        starts_root_{starts_root && root.fixed()} {}

  /// Returns an entry for each rank.
  [[gnu::cold]] Result<std::vector<Bytes>> run() {
    restart_timeout({});
    const Milliseconds delay = warning_delay(timeout_);
    warning_timer_ = loop_.after(delay, [this, delay] {
      if (!root_replied_) warn_of_absent_root(root_silent(delay).what());
    });
    known_.insert(known_.begin(), root_.address);
    if (name_.empty()) {
      root_.fixed() ? dial_known() : dialer_.race(known_);
    } else {
      if (is_wildcard(root_.address)) known_.clear();
      name_watch_.emplace(loop_, HostPort{{}, name_, root_.address.port()},
                          5 * longest_pause(request_.size),
                          [this](const Result<Routes>& answer) { on_resolved(answer); });
    }
    loop_.run();
    if (error_) return *error_;
    return std::move(table_);
  }

  [[nodiscard]] const Key& token_of_root() const { return token_of_root_; }

  /// Returns whether `run` has failed only because the request assumed one host.
  [[nodiscard]] bool found_other_hosts() const { return found_other_hosts_; }

 private:
  using Milliseconds = std::chrono::milliseconds;
  using Attempt = RootDialer::Attempt;

  /// How long whatever holds rank 0's port has to prove that it is a root of this job.
  static constexpr Milliseconds probe_time{2000};
  /// Lets the root's own timeout error arrive before this rank gives up on the root.
  static constexpr Milliseconds timeout_margin{1000};

  /// An ID has no room for a long name, which may then still be in this rank's settings.
  [[nodiscard, gnu::cold]] std::string name_of_root() const {
    if (!root_.name.empty() || root_.kind != RootKind::fixed || root_.address.is_loopback() ||
        !config_.comm_id) {
      return root_.name;
    }
    const Result<HostPort> written = parse_host_port(*config_.comm_id);
    if (!written || written->port != root_.address.port()) return {};
    // A name that would have fitted is not the one from which the ID was made.
    RootContact named = root_;
    named.name = written->name;
    return RootContact::from_id(named.to_id())->name.empty() ? named.name : "";
  }

  [[gnu::cold]] void warn(const std::string& message) const {
    if (request_.withdrawal) return;
    if (const Result<Log> log = Log::open(config_, request_.rank)) log->warn_once(message);
  }

  void warn_of_absent_root(const std::string& message) {
    if (!std::exchange(warned_, true)) warn(message);
  }

  [[gnu::cold]] void on_resolved(const Result<Routes>& answer) {
    if (root_replied_) return;
    Routes usable;
    for (std::size_t i = 0; answer && i < answer->size() && usable.size() < max_routes; ++i) {
      if (allows_family(config_, (*answer)[i])) usable.push_back((*answer)[i]);
    }
    name_problem_.clear();
    if (usable.empty()) {
      name_problem_ =
          answer ? text("the name {} has no address of the family in CCL_SOCKET_FAMILY", name_)
                 : answer.error().what();
      if (known_.empty())
        warn_of_absent_root(text("{}; it is tried again until the timeout", name_problem_));
    } else {
      if (!known_.empty() && index_of(usable, known_.front()) < 0 && placement_) {
        warn_of_absent_root(text("the root's name {} has changed from {} to {}", name_,
                                 routes_text(known_), routes_text(usable)));
      }
      known_.swap(usable);
    }
    dial_known();
  }

  /// A translated address may lead to this host, but only from others. So unless the address is
  /// this host's own, a rank also guesses that the root is here.
  [[gnu::cold]] void dial_known() {
    Routes addresses;
    for (const SocketAddress& address : known_) {
      addresses.push_back(is_wildcard(address) ? SocketAddress::loopback().with_port(address.port())
                                               : address);
    }
    placement_.emplace(root_, addresses, config_);
    const bool is_first = starts_root_ && request_.rank == 0;
    guess_ = {};
    if (placement_->is_dialled()) {
      if (is_first) addresses = Routes(1, placement_->local_route());
    } else if (root_.kind == RootKind::fixed || is_first) {
      guess_ = placement_->local_route();
      addresses.insert(is_first ? addresses.begin() : addresses.end(), guess_);
    }
    dialer_.set_addresses(addresses);
  }

  [[gnu::cold]] void before_dial() {
    if (!starts_root_ || colocated_rank_ >= 0) return;
    if (request_.rank == 0) return start_root();
    if (Clock::now() - start_ >= RootPlacement::offer_time) placement_->offer(request_.rank);
  }

  /// A port that is taken is no error yet: a root of this job may hold it, or be about to exit.
  [[gnu::cold]] void start_root() {
    Result<Listener> listener = placement_->listen();
    if (!listener) {
      if (has_started_root_) return;
      const Milliseconds time_limit = root_.shares_port ? warning_delay(timeout_) : probe_time;
      if (!listen_error_) probe_timer_ = loop_.after(time_limit, [this] { fail(*listen_error_); });
      listen_error_ = listener.error();
      return;
    }
    end_probe();
    const FirstRank first = first_rank();
    has_started_root_ = true;
    // A root that no rank enters ends, and the next one may be less strict.
    const Milliseconds idle_timeout =
        first == FirstRank::same_address
            ? std::clamp(warning_delay(timeout_), Milliseconds{1}, probe_time)
            : probe_time;
    if (const MaybeError error = placement_->start(std::move(*listener), 0, first, idle_timeout)) {
      fail(*error);
    }
  }

  /// An address that is not this host's may lead here, or to a rank that will offer a root. Such a
  /// rank gets some time, and more if a host has refused at that address.
  [[nodiscard, gnu::cold]] FirstRank first_rank() const {
    if (placement_->is_dialled()) return FirstRank::any;
    const bool may_be_elsewhere =
        !has_started_root_ || (was_refused_ && Clock::now() - start_ < warning_delay(timeout_));
    return may_be_elsewhere ? FirstRank::same_address : FirstRank::not_guessing;
  }

  void end_probe() {
    listen_error_.reset();
    probe_timer_ = {};
  }

  [[gnu::cold]] void on_connected(Attempt& attempt, Descriptor& socket,
                                  const SocketAddress& route) {
    end_probe();
    // A root takes a second connection of a rank that then ends for the loss of that rank.
    if (connection_) return;
    if (root_.guessable) {
      const Result<PeerUser> user = peer_user(socket.get());
      if (!user) return fail(user.error());
      if (*user == PeerUser::other) {
        if (route == guess_) return;
        return fail_to_reach(other_user_error(route));
      }
    }
    attempt.outcome = text("{} accepted the connection, but did not reply", route.to_string());
    connected_ = &attempt;
    route_ = route;
    told_to_wait_ = false;
    const std::size_t max_table =
        static_cast<std::size_t>(request_.size) * (2 * sizeof(int) + max_rendezvous_offer);
    connection_.emplace(
        loop_, std::move(socket), max_rendezvous_frame + max_table,
        [this](ByteView frame) { on_reply(frame); },
        [this] { (told_to_wait_ && needs_this_root()) ? fail_root_lost() : retry(); });
    JoinRequest request = request_;
    request.guesses = route == guess_;
    connection_->send(pack(request));
  }

  [[gnu::cold]] void on_unreachable(const Attempt& attempt, const Error& error, bool refused) {
    was_refused_ = was_refused_ || (refused && attempt.routes.front() != guess_);
    if (error.code() == Errc::timeout) return;
    if (error.code() == Errc::system && (!root_.fixed() || is_only_address())) {
      return fail_to_reach(error);
    }
    if (needs_this_root()) return fail_root_lost();
    if (root_.fixed()) {
      if (attempt.routes.front() != guess_ && is_rejected_for_good(attempt))
        fail_to_reach(with_advice(error));
      return;
    }
    // Only the process that generated an ID can be sure why its root is gone.
    if (root_.process == request_.process) return fail(used_up_error());
    fail(rank_error(
        error.code(), -1,
        "the ID is used up, its job has ended, or its root cannot be reached from here; {}",
        error.what()));
  }

  [[nodiscard]] bool is_only_address() const { return name_.empty() && known_.size() == 1; }

  /// Another job may hold the address only for the moment, and a name may be out of date.
  [[nodiscard, gnu::cold]] bool is_rejected_for_good(const Attempt& attempt) const {
    Milliseconds time_limit = warning_delay(timeout_);
    if (is_only_address() && !root_.shares_port) time_limit = RootPlacement::offer_time * 3 / 2;
    if (root_.is_local()) time_limit = {};
    return attempt.rejections > 1 && loop_.now() - attempt.first_rejection >= time_limit;
  }

  /// A fixed root in a process with no rank of this session may exit. Rank 0 then starts another.
  [[nodiscard]] bool needs_this_root() const {
    return root_.fixed() ? colocated_rank_ >= 0 : root_replied_;
  }

  [[gnu::cold]] void on_reply(ByteView frame) {
    Decoder in{frame};
    const auto kind = in.value<RootReply>();
    if (kind == RootReply::table) {
      table_ = std::vector<Bytes>(static_cast<std::size_t>(request_.size));
      if (read_table(in, table_)) return finish();
    } else if (kind == RootReply::failure) {
      if (MaybeError error; unpack(in, error) && error) {
        return fail(error->code() == Errc::timeout ? with_advice(*error) : *error);
      }
    } else if (kind == RootReply::warning) {
      if (std::string late; unpack(in, late)) return warn(late += advice_);
    } else if (Key masked{}; kind == RootReply::token && unpack(in, masked)) {
      token_of_root_ = mask_token(masked, connected_->token, request_.nonce);
      return;
    } else if (kind == RootReply::not_yet) {
      connected_->outcome =
          route_ == guess_
              ? text("no rank has come by that address to the root at port {} of this host",
                     route_.port())
              : text("the rank that listens at {} has not met this job's rank 0",
                     route_.to_string());
      return retry();
    } else if (kind == RootReply::other_hosts) {
      found_other_hosts_ = request_.assumes_one_host;
      return found_other_hosts_ ? fail({Errc::mismatch, "the job has other hosts"}) : retry();
    } else if ((kind == RootReply::wait || kind == RootReply::retry) &&
               unpack(in, colocated_rank_)) {
      return on_admitted(kind == RootReply::wait);
    }
    fail(rank_error(Errc::mismatch, -1, "the root at {} sent a malformed reply",
                    route_.to_string()));
  }

  [[gnu::cold]] void on_admitted(bool may_stay) {
    root_replied_ = true;
    told_to_wait_ = may_stay;
    end_probe();
    name_watch_.reset();
    dialer_.suspend();
    if (needs_this_root()) dialer_.keep_only(*connected_, route_);
    restart_timeout(timeout_margin);
    if (!may_stay) retry();
  }

  void retry() {
    connection_.reset();
    dialer_.resume();
  }

  [[gnu::cold]] void restart_timeout(Milliseconds margin) {
    if (deadline_after(timeout_) == Clock::time_point::max()) return;
    timeout_timer_ =
        loop_.after(timeout_ + margin, [this] { fail_to_reach(root_silent(timeout_)); });
  }

  /// Returns -1 if no rank is known to hold the root.
  [[nodiscard]] int root_rank() const { return std::max(colocated_rank_, root_.fixed() ? 0 : -1); }

  [[nodiscard, gnu::cold]] std::string root_name() const {
    const std::string place = root_replied_   ? route_.to_string()
                              : name_.empty() ? routes_text(known_)
                                              : text("{}:{}", name_, root_.address.port());
    if (root_rank() < 0 || root_rank() == request_.rank) return text("the root at {}", place);
    return text("rank {} (the root at {})", root_rank(), place);
  }

  [[nodiscard, gnu::cold]] Error root_silent(Milliseconds waited) const {
    std::string details;
    if (!root_replied_ && !name_problem_.empty()) details = text("; {}", name_problem_);
    if (!root_replied_ || !connection_) details += dialer_.report();
    if (!root_replied_) details += advice_;
    if (starts_root_ && request_.rank == 0 && !root_replied_ && request_.size > 1) {
      return rank_error(Errc::timeout, 1, "the other ranks did not reach {} within {}{}",
                        root_name(), duration_text(waited), details);
    }
    return rank_error(Errc::timeout, root_rank(), "{} did not answer within {}{}", root_name(),
                      duration_text(waited), details);
  }

  [[nodiscard, gnu::cold]] Error with_advice(const Error& error) const {
    return rank_error(error.code(), error.culprit().value_or(-1), "{}{}", error.what(), advice_);
  }

  [[gnu::cold]] void fail_root_lost() {
    fail(rank_error(Errc::peer_lost, root_rank(), "{} was lost while the ranks were joining",
                    root_name()));
  }

  /// If rank 0 could not listen, that is the real cause.
  void fail_to_reach(const Error& error) { fail(listen_error_ ? *listen_error_ : error); }

  [[gnu::cold, gnu::noinline]] void fail(const Error& error) {
    error_ = error;
    finish();
  }

  /// Cancels every callback, so that nothing replaces the first outcome.
  [[gnu::cold]] void finish() {
    dialer_.suspend();
    name_watch_.reset();
    connection_.reset();
    for (Timer* timer : {&probe_timer_, &timeout_timer_, &warning_timer_}) *timer = {};
    loop_.stop();
  }

  EventLoop& loop_;
  const RootContact& root_;
  const JoinRequest& request_;
  const Config& config_;
  const std::string& advice_;
  bool starts_root_;
  /// How long the root may be absent or silent. Zero means for ever.
  Milliseconds timeout_ = request_.withdrawal ? Milliseconds{500} : timeout_of(config_);
  std::string name_ = name_of_root();
  /// Why the latest lookup of the name gave no address, until one does.
  std::string name_problem_ = name_.empty() ? "" : text("the lookup of {} has not ended", name_);
  Routes known_ = root_.other_addresses;  ///< The root's addresses, by the ID or by its name.
  SocketAddress guess_;  ///< The address of a root on this host, if it is dialled on a guess.
  Key token_of_root_ = root_.token;
  Clock::time_point start_ = Clock::now();
  bool has_started_root_ = false;
  bool was_refused_ = false;  ///< At an address that was no guess.
  bool found_other_hosts_ = false;
  bool root_replied_ = false;
  bool told_to_wait_ = false;
  bool warned_ = false;
  int colocated_rank_ = -1;  ///< A rank in the root's process, as the root has reported.
  MaybeError listen_error_;
  std::vector<Bytes> table_;
  MaybeError error_;
  std::optional<RootPlacement> placement_;
  std::optional<NameWatch> name_watch_;
  RootDialer dialer_{loop_, root_, request_, [this] { before_dial(); },
                     [this](Attempt& attempt, Dialed& outcome) {
                       outcome.socket
                           ? on_connected(attempt, *outcome.socket, outcome.address)
                           : on_unreachable(attempt, outcome.socket.error(), outcome.refused);
                     }};
  /// The attempt and the address of the latest connection.
  Attempt* connected_ = nullptr;
  SocketAddress route_;
  std::optional<Connection> connection_;
  Timer probe_timer_;
  Timer timeout_timer_;
  Timer warning_timer_;
};

}  // namespace ccl::inline v1::detail
