#pragma once

#include "join_address.hpp"
#include "newcomer_wire.hpp"
#include "peer_info.hpp"

namespace ccl::inline v1::detail {

/// Holds the newcomers that have reached one member, until a `grow` lets them in. It outlives the
/// member's communicators, and so has a thread of its own. One other thread at a time may call it.
///
/// A newcomer is known by a number. Calls ignore the number of one that has gone.
class NewcomerQueue {
 public:
  /// `settings` are the job's `PeerInfo::shared_settings`.
  [[gnu::cold]] static Result<std::shared_ptr<NewcomerQueue>> start(const std::string& settings) {
    Result<std::unique_ptr<EventLoop>> loop = EventLoop::create();
    if (!loop) return loop.error();
    auto queue = std::make_shared<NewcomerQueue>(std::move(*loop), settings);
    Result<Thread> thread = Thread::start("ccl-newcomers", [own = queue->loop_] { own->run(); });
    if (!thread) return thread.error();
    queue->thread_ = std::move(*thread);
    return queue;
  }

  NewcomerQueue(std::unique_ptr<EventLoop> loop, std::string settings)
      : loop_{std::move(loop)}, settings_{std::move(settings)} {}
  NewcomerQueue(const NewcomerQueue&) = delete;
  NewcomerQueue& operator=(const NewcomerQueue&) = delete;
  ~NewcomerQueue() { loop_->stop(); }

  /// Listens on a port of its own with a random token, from the first call on.
  [[gnu::cold]] Result<RootContact> invite(const Config& config) {
    if (acceptor_) return invitation_;
    Result<NetworkListener> listener = listen_for_peers(config, {});
    if (!listener) return listener.error();
    const Result<Key> token = random_key();
    if (!token) return token.error();
    invitation_ = contact_of_listener(RootKind::invitation, *token, 0, listener->routes);
    // A newcomer that finds no descriptor here dials again.
    loop_->run_now([&] {
      acceptor_.emplace(
          *loop_, std::move(listener->listener), invitation_.token,
          [this](Descriptor& socket, SocketHeader) { add(socket, invitation_, invitation_.token); },
          [](const Error&) {});
    });
    return invitation_;
  }

  /// Takes newcomers at a fixed address too. A later call changes only the role.
  [[gnu::cold]] void serve(const RootContact& contact, const Key& key, const Config& config,
                           JoinAddress::Role role) {
    loop_->run_now([&] {
      if (address_) return address_->set_role(role);
      address_.emplace(
          loop_, contact, config, role,
          [this, contact, key](Descriptor& socket) { add(socket, contact, key); },
          [](const Error&) {});
    });
  }

  /// Relaxed: no other data depends on it.
  [[nodiscard]] int size() const { return size_.load(std::memory_order_relaxed); }

  /// Returns the newcomers, oldest first.
  [[nodiscard, gnu::cold]] std::vector<int> list() {
    std::vector<int> numbers;
    loop_->run_now([&] {
      for (const Entry& entry : entries_) {
        if (entry.is_queued) numbers.push_back(entry.number);
      }
    });
    return numbers;
  }

  /// Returns the address by which the newcomer knows the job.
  [[nodiscard, gnu::cold]] SocketAddress address_of(int newcomer) {
    SocketAddress address;
    visit(newcomer, [&](Entry& entry) { address = entry.address; });
    return address;
  }

  /// The ticket's token is not masked yet.
  [[gnu::cold]] void send_ticket(int newcomer, Ticket ticket) {
    visit(newcomer, [&](Entry& entry) {
      entry.offer = {ticket.nonce};
      ticket.token = mask_token(ticket.token, entry.key, ticket.nonce);
      entry.connection->send(pack(NewcomerReply{.ticket = ticket}));
    });
  }

  /// Gets the answer to the latest ticket. Returns false while that may still come.
  [[gnu::cold]] bool take_offer(int newcomer, Bytes& peer_info) {
    bool is_pending = false;
    visit(newcomer, [&](Entry& entry) {
      peer_info = entry.offer.peer_info;
      is_pending = peer_info.empty();
    });
    return !is_pending;
  }

  [[gnu::cold]] void send_table(int newcomer, const std::vector<Bytes>& table) {
    visit(newcomer,
          [&](Entry& entry) { entry.connection->send(pack(NewcomerReply{.table = table})); });
  }

  /// Without a refusal, a newcomer that has not become a member comes back.
  [[gnu::cold]] void remove(int newcomer, const MaybeError& refusal = {}) {
    visit(newcomer, [&](Entry& entry) { remove(entry, refusal); });
  }

 private:
  struct Entry {
    int number = 0;
    Key key{};
    SocketAddress address{};
    bool is_queued = false;  ///< Whether its trial offer has been accepted.
    NewcomerOffer offer{};
    std::optional<Connection> connection{};
  };

  [[gnu::cold]] void visit(int newcomer, const Function<void(Entry&)>& action) {
    loop_->run_now([&] {
      Entry* const entry =
          find_in(entries_, [&](const Entry& one) { return one.number == newcomer; });
      if (entry != nullptr) action(*entry);
    });
  }

  /// A newcomer for which there is no room dials again.
  [[gnu::cold]] void add(Descriptor& socket, const RootContact& contact, const Key& key) {
    if (entries_.size() >= capacity_) return;
    Entry& entry = entries_.emplace_back();
    entry.number = last_number_ = last_number_ % INT_MAX + 1;
    entry.key = key;
    entry.address = contact.address;
    entry.connection.emplace(
        *loop_, std::move(socket), max_rendezvous_frame,
        [this, &entry](ByteView frame) { on_offer(entry, frame); },
        [this, &entry] { remove(entry, {}); });
  }

  [[gnu::cold]] void on_offer(Entry& entry, ByteView frame) {
    Decoder in{frame};
    NewcomerOffer offer;
    if (!unpack(in, offer)) return remove(entry, {});
    if (entry.is_queued) {
      if (offer.nonce == entry.offer.nonce) entry.offer = std::move(offer);
      return;
    }
    if (offer.nonce != trial_nonce(entry.key)) {
      return remove(entry, Error{Errc::mismatch,
                                 "the job has another ~/.ccl.key than this newcomer; hosts that "
                                 "share no home need a copy, or the same CCL_SECRET"});
    }
    if (const MaybeError refusal = check_settings(offer.peer_info)) return remove(entry, refusal);
    entry.is_queued = true;
    size_.fetch_add(1, std::memory_order_relaxed);
    entry.connection->send(pack(NewcomerReply{}));
  }

  [[nodiscard, gnu::cold]] MaybeError check_settings(ByteView offer) const {
    const Result<PeerInfo> peer_info = decode_peer_info(offer, -1);
    if (!peer_info) {
      return Error{Errc::mismatch, text("the job speaks version {} of ccl's protocol, and this "
                                        "newcomer does not",
                                        protocol_version)};
    }
    // The last line concerns only a job whose ranks are all threads of one process.
    const auto lines = [](std::string_view all) { return all.substr(0, all.rfind('\n')); };
    const auto [own, other] = first_difference(lines(settings_), lines(peer_info->shared_settings));
    if (own == other) return {};
    return Error{Errc::mismatch, text("the job has {}, but this newcomer has {}", own, other)};
  }

  [[gnu::cold]] void remove(Entry& entry, const MaybeError& refusal) {
    if (refusal) entry.connection->send(pack(NewcomerReply{refusal}));
    if (entry.is_queued) size_.fetch_sub(1, std::memory_order_relaxed);
    erase_where(entries_, [gone = &entry](const Entry& one) { return &one == gone; });
  }

  std::shared_ptr<EventLoop> loop_;
  std::string settings_;
  std::size_t capacity_ = RootOptions{}.max_connections;
  RootContact invitation_;
  std::atomic<int> size_{0};
  // Only the loop's callbacks change these.
  int last_number_ = 0;
  std::list<Entry> entries_;
  std::optional<Acceptor> acceptor_;
  std::optional<JoinAddress> address_;
  Thread thread_;  ///< It comes last, so that it ends first.
};

}  // namespace ccl::inline v1::detail
