#pragma once

#include "../bootstrap/join_address.hpp"
#include "../bootstrap/newcomer_wire.hpp"
#include "init.hpp"

namespace ccl::inline v1::detail {

/// `Communicator::join`, on the calling thread. It waits in a member's queue, and joins each
/// communicator that it gets a ticket for, until the members commit to one. See grow.hpp.
class Newcomer {
 public:
  /// Without `given`, the job is at CCL_COMM_ID.
  [[gnu::cold]] static Result<CoreSlot> run(const Result<RootContact>* given,
                                            const Config& unresolved, TransportFactory transport) {
    const Result<Config> config = resolve_settings(unresolved);
    if (!config) return config.error();
    if (given == nullptr && !config->comm_id) {
      return invalid_argument(
          "join: CCL_COMM_ID is not set; set it as the job has it, or pass an ID from invite()");
    }
    const Result<RootContact> contact = given ? *given : contact_at(*config->comm_id, *config);
    if (!contact) return contact.error();
    if (contact->kind == RootKind::generated) {
      return invalid_argument(
          "join: the ID is from UniqueId::generate(), and starts a new job; get one from invite()");
    }
    const Result<Key> key = newcomer_key(*contact);
    if (!key) return key.error();
    Result<std::unique_ptr<EventLoop>> loop = EventLoop::create();
    if (!loop) return loop.error();
    Newcomer newcomer{std::move(*loop), *contact, *key, *config, transport};
    if (MaybeError error = newcomer.make_trial_offer()) return *error;
    return newcomer.wait_and_join();
  }

 private:
  /// A fixed address may be held by another job for a moment.
  static constexpr int max_rejections = 6;
  static constexpr std::size_t max_reply =
      max_rendezvous_frame + max_rendezvous_ranks * (sizeof(int) + max_rendezvous_offer);

  Newcomer(std::unique_ptr<EventLoop> loop, const RootContact& contact, const Key& key,
           const Config& config, TransportFactory transport)
      : loop_{std::move(loop)},
        contact_{contact},
        key_{key},
        config_{config},
        transport_{transport} {}

  /// Goes through joining as far as the exchange. So a newcomer that cannot open its transports, or
  /// has other settings, finds that out before any member waits for it.
  MaybeError make_trial_offer() {
    MaybeError cause;
    const AnyBootstrap bootstrap{
        .rank = 1,
        .size = 2,
        .exchange = [this](ByteView offer, const Config&) -> Result<std::vector<Bytes>> {
          trial_offer_ = copy_bytes(offer);
          return superseded();
        },
        .withdraw = [&](const Error& error, const Config&) { cause = error; },
        .sockets = control_sockets()};
    (void)Init::run(bootstrap, {.root = contact_.address}, config_, transport_);
    return cause;
  }

  Result<CoreSlot> wait_and_join() {
    if (timeout_of(config_).count() != 0)
      timer_ = loop_->after(timeout_of(config_), [this] { time_out(); });
    address_.emplace(
        loop_, contact_, config_, JoinAddress::Role::newcomer,
        [this](Descriptor& socket) { on_connected(socket); },
        [this](const Error& error) { on_unreachable(error); });
    while (true) {
      while (!error_ && !ticket_) loop_->run();
      if (error_) return *error_;
      const Ticket ticket = *std::exchange(ticket_, std::nullopt);
      Result<CoreSlot> core = join(ticket);
      if (core) (*core)->admission.may_use_comm_id = ticket.may_use_comm_id;
      // After a failure the member sends another ticket or a refusal, or has gone.
      if (core && (*core)->membership.agreement.agree(0)) return core;
    }
  }

  Result<CoreSlot> join(const Ticket& ticket) {
    const auto exchange = [&](ByteView offer, const Config&) -> Result<std::vector<Bytes>> {
      table_.clear();
      if (connection_) connection_->send(pack(NewcomerOffer{ticket.nonce, copy_bytes(offer)}));
      while (!error_ && !ticket_ && is_queued_ && table_.empty()) loop_->run();
      if (error_ || ticket_ || table_.empty()) return superseded();
      return table_;
    };
    const AnyBootstrap bootstrap{.rank = ticket.rank,
                                 .size = ticket.size,
                                 .exchange = exchange,
                                 .sockets = control_sockets()};
    return Init::run(bootstrap, {mask_token(ticket.token, key_, ticket.nonce), ticket.root},
                     config_, transport_);
  }

  static Error superseded() { return {Errc::peer_lost, "the attempt to join was given up"}; }

  void on_connected(Descriptor& socket) {
    address_->set_paused(true);
    rejections_ = 0;
    connection_.emplace(
        *loop_, std::move(socket), max_reply, [this](ByteView frame) { on_reply(frame); },
        [this] {
          connection_.reset();
          ticket_.reset();
          is_queued_ = false;
          last_outcome_ = "its listener took no newcomers; no member may have called waiting()";
          address_->set_paused(false);
          loop_->stop();
        });
    connection_->send(pack(NewcomerOffer{trial_nonce(key_), trial_offer_}));
  }

  void on_reply(ByteView frame) {
    Decoder in{frame};
    NewcomerReply reply;
    if (!unpack(in, reply)) return fail({Errc::mismatch, "the job sent a malformed reply"});
    if (reply.refusal) return fail(*reply.refusal);
    last_outcome_ = std::exchange(is_queued_, true) ? "its members have not finished grow()"
                                                    : "its members have not called grow()";
    ticket_ = reply.ticket;
    table_.swap(reply.table);
    loop_->stop();
  }

  void on_unreachable(const Error& error) {
    last_outcome_ = error.what();
    rejections_ = error.code() == Errc::mismatch ? rejections_ + 1 : 0;
    if (rejections_ == max_rejections) fail(error);
    if (contact_.fixed() || error.code() == Errc::timeout) return;
    fail({error.code(), text("the member that made the ID has left its job, or cannot be reached "
                             "from here; {}",
                             error.what())});
  }

  void time_out() {
    const std::string place = contact_.name.empty()
                                  ? contact_.address.to_string()
                                  : text("{}:{}", contact_.name, contact_.address.port());
    fail({Errc::timeout, text("the job at {} did not let this newcomer in within {}: {}", place,
                              duration_text(timeout_of(config_)), last_outcome_)});
  }

  void fail(const Error& error) {
    if (!error_) error_ = error;
    loop_->stop();
  }

  std::shared_ptr<EventLoop> loop_;
  const RootContact& contact_;
  Key key_;
  const Config& config_;
  TransportFactory transport_;
  Bytes trial_offer_;
  bool is_queued_ = false;
  int rejections_ = 0;
  std::string last_outcome_ = "it did not answer";
  std::optional<Ticket> ticket_;  ///< The latest, until it is used.
  std::vector<Bytes> table_;
  MaybeError error_;
  std::optional<JoinAddress> address_;
  std::optional<Connection> connection_;
  Timer timer_;
};

}  // namespace ccl::inline v1::detail
