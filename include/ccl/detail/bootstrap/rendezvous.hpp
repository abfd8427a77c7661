#pragma once

#include "../os/log.hpp"
#include "../socket/dial.hpp"
#include "root.hpp"
#include "root_contact.hpp"

// This folder brings the ranks of a new communicator together. A UniqueId (id_bytes.hpp) holds a
// RootContact, which is the root's address and a token. The ranks of a launched job compute that
// contact from their launcher's variables instead (launcher.hpp). Each rank runs a Rendezvous: it
// connects to the Root, sends its offer, which is an encoded PeerInfo, and gets back the table of
// all offers. The result is that of NCCL's bootstrapInit and its all-gather of peer info.

namespace ccl::inline v1::detail {

/// One rank's exchange with the root, on the caller's thread. The root decides when joining has
/// timed out, since only it knows who is missing. The rank only checks that the root is alive.
class Rendezvous {
 public:
  /// `advice` says which ranks this root accepts. It ends any message about a refused or missing
  /// rank.
  [[gnu::cold]] Rendezvous(EventLoop& loop, const RootContact& root, const JoinRequest& request,
                           const Config& config, const std::string& advice)
      : loop_{loop}, root_{root}, request_{request}, config_{config}, advice_{advice} {}

  /// Returns every rank's offer.
  [[gnu::cold]] Result<std::vector<Bytes>> run() {
    routes_.insert(routes_.begin(), root_.address);
    restart_timeout({});
    const Milliseconds delay = warning_delay(timeout_);
    warning_timer_ = loop_.after(delay, [this, delay] {
      if (!root_replied_) warn(root_silent(delay).what());
    });
    connect_after({});
    loop_.run();
    if (error_) return *error_;
    return std::move(table_);
  }

 private:
  using Milliseconds = std::chrono::milliseconds;

  /// How long whatever holds rank 0's port has to prove that it is a root of this job.
  static constexpr Milliseconds probe_time{2000};
  /// Lets the root's own timeout error arrive before this rank gives up on the root.
  static constexpr Milliseconds timeout_margin{1000};

  [[gnu::cold]] void warn(const std::string& message) const {
    if (request_.withdrawal) return;
    if (const Result<Log> log = Log::open(config_, request_.rank)) log->warn_once(message);
  }

  void connect_after(Milliseconds delay) {
    retry_timer_ = loop_.after(delay, [this] { connect(); });
  }

  [[gnu::cold]] void connect() {
    if (root_.fixed() && request_.rank == 0 && colocated_rank_ < 0) {
      if (const MaybeError error = start_root()) return fail(*error);
    }
    race_.emplace(loop_, routes_, root_.token, SocketHeader{}, [this](Dialed& outcome) {
      outcome.socket ? on_connected(*outcome.socket, outcome.address)
                     : on_unreachable(outcome.socket.error());
    });
  }

  /// A port that is taken is no error yet: a root of this job may hold it, or be about to exit.
  [[gnu::cold]] MaybeError start_root() {
    Result<Listener> listener = root_.listen();
    if (listener) {
      end_probe();
      return Root::start(
          std::move(*listener), root_.token,
          {.reusable = true, .idle_timeout = probe_time, .same_user_only = root_.guessable});
    }
    if (!listen_error_) probe_timer_ = loop_.after(probe_time, [this] { fail(*listen_error_); });
    listen_error_ = listener.error();
    return std::nullopt;
  }

  void end_probe() {
    listen_error_.reset();
    probe_timer_ = {};
  }

  [[gnu::cold]] void on_connected(Descriptor& socket, const SocketAddress& route) {
    routes_ = Routes(1, route);
    if (root_.guessable) {
      const Result<PeerUser> user = peer_user(socket.get());
      if (!user) return fail(user.error());
      if (*user == PeerUser::other) {
        return fail_to_reach(rank_error(
            Errc::mismatch, -1,
            "the listener at {} belongs to another user of this host; pick another port, or give "
            "the ranks of both users the same CCL_SECRET",
            routes_text(routes_)));
      }
    }
    end_probe();
    told_to_wait_ = false;
    const std::size_t max_table =
        static_cast<std::size_t>(request_.size) * (sizeof(std::uint32_t) + max_rendezvous_offer);
    connection_.emplace(
        loop_, std::move(socket), max_rendezvous_frame + max_table,
        [this](ByteView frame) { on_reply(frame); },
        [this] { (told_to_wait_ && needs_this_root()) ? fail_root_lost() : retry(); });
    connection_->send(pack(request_));
  }

  [[gnu::cold]] void on_unreachable(const Error& error) {
    connect_error_ = error.what();
    if (error.code() == Errc::timeout) return retry();
    if (error.code() == Errc::system) return fail_to_reach(error);
    if (needs_this_root()) return fail_root_lost();
    if (root_.fixed()) {
      return error.code() == Errc::mismatch ? fail_to_reach(with_advice(error)) : retry();
    }
    // Only the process that generated an ID can be sure why its root is gone.
    if (root_.process == request_.process) return fail(used_up_error());
    fail(rank_error(
        error.code(), -1,
        "the ID is used up, its job has ended, or its root cannot be reached from here; {}",
        error.what()));
  }

  /// A fixed root in a process with no rank of this session may exit. Rank 0 then starts another.
  [[nodiscard]] bool needs_this_root() const {
    return root_.fixed() ? colocated_rank_ >= 0 : root_replied_;
  }

  [[gnu::cold]] void on_reply(ByteView frame) {
    Decoder in{frame};
    const auto kind = in.value<RootReply>();
    if (kind == RootReply::table) {
      if (unpack(in, table_) && count_of(table_) == request_.size) return finish();
    } else if (kind == RootReply::failure) {
      if (MaybeError error; unpack(in, error) && error) {
        return fail(error->code() == Errc::timeout ? with_advice(*error) : *error);
      }
    } else if (kind == RootReply::warning) {
      if (std::string late; unpack(in, late)) return warn(late += advice_);
    } else if ((kind == RootReply::wait || kind == RootReply::retry) &&
               unpack(in, colocated_rank_)) {
      root_replied_ = true;
      told_to_wait_ = kind == RootReply::wait;
      restart_timeout(timeout_margin);
      if (!told_to_wait_) retry();
      return;
    }
    fail(rank_error(Errc::mismatch, -1, "the root at {} sent a malformed reply",
                    root_.address.to_string()));
  }

  /// The pause is a small part of the time waited so far, so it adds little to start-up. Its cap
  /// grows with the number of ranks, and each rank has its own jitter to spread them out.
  [[gnu::cold]] void retry() {
    connection_.reset();
    const auto waited = std::chrono::duration_cast<Milliseconds>(Clock::now() - start_).count();
    const std::int64_t longest = std::min<std::int64_t>(waited / 8, 100 + request_.size / 8);
    const auto jitter = static_cast<std::int64_t>(128 + request_.nonce[0] % 128);
    connect_after(Milliseconds{1 + longest * jitter / 256});
  }

  [[gnu::cold]] void restart_timeout(Milliseconds margin) {
    if (deadline_after(timeout_) == Clock::time_point::max()) return;
    timeout_timer_ =
        loop_.after(timeout_ + margin, [this] { fail_to_reach(root_silent(timeout_)); });
  }

  /// Returns -1 if no rank is known to hold the root.
  [[nodiscard]] int root_rank() const { return std::max(colocated_rank_, root_.fixed() ? 0 : -1); }

  [[nodiscard, gnu::cold]] std::string root_name() const {
    const std::string routes = routes_text(routes_);
    if (root_rank() < 0) return text("the root at {}", routes);
    return text("rank {} (the root at {})", root_rank(), routes);
  }

  [[nodiscard, gnu::cold]] Error root_silent(Milliseconds waited) const {
    const bool explained = !connection_ && !connect_error_.empty();
    return rank_error(Errc::timeout, root_rank(), "{} did not answer within {}{}{}{}", root_name(),
                      duration_text(waited), explained ? "; " : "",
                      explained ? connect_error_.c_str() : "",
                      root_replied_ ? "" : advice_.c_str());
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
    race_.reset();
    connection_.reset();
    for (Timer* timer : {&retry_timer_, &probe_timer_, &timeout_timer_, &warning_timer_})
      *timer = {};
    loop_.stop();
  }

  EventLoop& loop_;
  const RootContact& root_;
  const JoinRequest& request_;
  const Config& config_;
  const std::string& advice_;
  /// How long the root may be absent or silent. Zero means for ever.
  Milliseconds timeout_ = request_.withdrawal ? Milliseconds{500} : timeout_of(config_);
  Routes routes_ = root_.other_addresses;  ///< All of the root's addresses, until one has worked.
  Clock::time_point start_ = Clock::now();
  bool root_replied_ = false;
  bool told_to_wait_ = false;
  int colocated_rank_ = -1;  ///< A rank in the root's process, as the root has reported.
  MaybeError listen_error_;
  std::string connect_error_;
  std::vector<Bytes> table_;
  MaybeError error_;
  std::optional<RouteRace> race_;
  std::optional<Connection> connection_;
  Timer retry_timer_;
  Timer probe_timer_;
  Timer timeout_timer_;
  Timer warning_timer_;
};

/// The bootstrap through a root, which `SocketBootstrap` and `from_environment` both use.
struct RootBootstrap {
  Result<RootContact> root;
  int own_rank = 0;
  int job_size = 1;
  /// These two are set only for ranks that derived the root's address from their launcher.
  CallSite site{};
  std::string advice{};

  [[nodiscard]] int rank() const { return own_rank; }
  [[nodiscard]] int size() const { return job_size; }

  [[nodiscard]] Result<std::vector<Bytes>> exchange(ByteView offer, const Config& config) const {
    return send(offer, std::nullopt, config);
  }

  void withdraw(const Error& cause, const Config& config) const {
    const std::string_view message = cause.what();
    const Error brief{cause.code(), std::string{message.substr(0, max_withdrawal_text)}};
    (void)send({}, brief, config);
  }

 private:
  [[nodiscard, gnu::cold]] Result<std::vector<Bytes>> send(ByteView offer,
                                                           const MaybeError& withdrawal,
                                                           const Config& config) const {
    if (!root) return root.error();
    if (size() < 1 || size() > max_rendezvous_ranks)
      return invalid_argument("the size is {}; it must be from 1 to {}", size(),
                              max_rendezvous_ranks);
    if (MaybeError error = check_rank(rank(), size())) return *error;
    if (offer.size() > max_rendezvous_offer)
      return invalid_argument("a rank offers {} bytes; the limit is {}", offer.size(),
                              max_rendezvous_offer);
    if (config.name && config.name->size() > max_rendezvous_name)
      return invalid_argument("Config::name is longer than {} bytes", max_rendezvous_name);

    const Result<Key> nonce = random_key();
    if (!nonce) return nonce.error();
    if (root->fixed() && rank() == 0 && withdrawal && withdrawal->code() == Errc::system) {
      if (Result<Listener> listener = root->listen()) {
        Root::refuse_all(std::move(*listener), root->token, could_not_join(0, *withdrawal));
        return *withdrawal;
      }
    }
    const JoinRequest request{
        .nonce = *nonce,
        .process = process_hash(),
        .thread = thread_hash(),
        .rank = rank(),
        .size = size(),
        // A rank may withdraw because its timeout is not valid.
        .timeout = std::max(timeout_of(config), std::chrono::milliseconds{0}),
        .name = config.name.value_or(""),
        .origin = text("process {} on {}", ::getpid(), own_host_name().substr(0, 64)),
        .offer = copy_bytes(offer),
        .withdrawal = withdrawal,
        .site = site};
    const Result<std::unique_ptr<EventLoop>> loop = EventLoop::create();
    if (!loop) return loop.error();
    return Rendezvous{**loop, *root, request, config, advice}.run();
  }
};

}  // namespace ccl::inline v1::detail
