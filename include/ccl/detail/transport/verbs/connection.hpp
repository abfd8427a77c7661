#pragma once

#include <sys/epoll.h>

#include "../handshake_socket.hpp"
#include "registry.hpp"

namespace ccl::inline v1::detail {

/// The queue pairs between the two ends of a link, and the handshake that connects them. The ends
/// exchange their ports, then the addresses of their queue pairs, and then that they are ready.
class VerbsConnection {
 public:
  /// This end of a rail.
  struct Rail {
    std::shared_ptr<const VerbsPort> port;
    /// Names the ports of both ends, for messages.
    std::string route;
    MemoryRegion slots;
    CompletionQueue completions;
    /// It exists if the landing is on the device.
    std::optional<Loopback> loopback{};
  };

  /// What one end tells the other about a queue pair. The landing's address is 0 if it has none.
  struct Address {
    QueuePairAddress qp{};
    std::uint64_t slots = 0;
    std::uint64_t landing = 0;
    std::uint32_t slots_rkey = 0;
    std::uint32_t landing_rkey = 0;
  };

  /// The first `planned` ports are those of the plan. The peer may write to `slots`.
  [[gnu::cold]] VerbsConnection(TransportContext& context, const LinkSpec& spec,
                                LinkErrorReporter& errors, const VerbsPorts& ports,
                                std::size_t planned, MemoryRegistry& registry, ByteView slots)
      : errors_{errors},
        handshake_{context, spec, errors},
        registry_{registry},
        slots_{slots},
        landing_{spec.landing},
        is_first_{context.rank() < spec.peer},
        timeout_{timeout_of(context.config())} {
    own_offer_.queue_pairs = context.config().ib_qps_per_connection.value_or(1);
    bool on_device = false;
    for (const auto& port : ports) on_device = on_device || is_on_device(*port);
    for (std::size_t index = 0; index < ports.size() && ports_.size() < max_ports; ++index) {
      // Only the ports with which device memory is registered can reach it.
      if (!on_device || is_on_device(*ports[index])) offer(ports[index], index < planned);
    }
  }

  /// Goes on with the handshake, and returns true once it is done. Every queue pair then has a full
  /// queue of receives, whose IDs are `first_recv_id` plus its index.
  [[gnu::cold]] bool advance(std::uint64_t first_recv_id) {
    if (errors_.has_failed()) return false;
    if (state_ == State::offering &&
        exchange(std::span{&own_offer_, 1}, std::span{&peer_offer_, 1}))
      proceed(create(), State::addressing);
    if (state_ == State::addressing && exchange(std::span{own_}, std::span{peer_})) {
      // The error must come before the call's timeout, which would not name the ports.
      deadline_ = deadline_after(timeout_ - timeout_ / 2);
      state_ = State::starting;
    }
    if (state_ == State::starting && start())
      proceed(post_receives(first_recv_id), State::confirming);
    // The last exchange ensures that no write reaches a queue pair that is not ready.
    std::array<std::byte, 1> ready{};
    if (state_ != State::confirming || !handshake_.exchange(ready, ready)) return false;
    handshake_.close();
    return true;
  }

  /// While a step waits to be tried again, nothing comes on the socket that could be read.
  [[nodiscard]] Wakeup handshake_wakeup() const {
    return state_ == State::starting ? Wakeup{} : handshake_.wakeup();
  }
  [[nodiscard]] Wakeup completion_wakeup() const { return {events_.get(), POLLIN}; }

  /// Queue pairs take the rails in turn.
  [[nodiscard]] std::size_t size() const { return queue_pairs_.size(); }
  QueuePair& queue_pair(std::size_t index) { return queue_pairs_[index]; }
  Rail& rail_of(std::size_t index) { return rails_[index % rails_.size()]; }
  std::span<Rail> rails() { return rails_; }
  [[nodiscard]] const Address& own(std::size_t index) const { return own_[index]; }
  [[nodiscard]] const Address& peer(std::size_t index) const { return peer_[index]; }

  /// Adds the rail's ports, and why they were paired, to an error.
  [[nodiscard, gnu::cold]] Error on_rail(const Rail& rail, const Error& cause) const {
    return {cause.code(), text("RDMA from {}: {}; {} (see CCL_IB_HCA and CCL_IB_GID_INDEX)",
                               rail.route, cause.what(), pairing_reason_)};
  }

 private:
  static constexpr std::size_t max_ports = 32;

  enum class State { offering, addressing, starting, confirming };

  struct Offer {
    int queue_pairs = 1;
    std::uint32_t count = 0;
    std::array<PortOffer, max_ports> ports{};

    [[nodiscard]] std::span<const PortOffer> list() const {
      return {ports.data(), min<std::size_t>(count, max_ports)};
    }
  };

  bool is_on_device(const VerbsPort& port) {
    const auto keys = registry_.find(port, landing_);
    return keys && keys->on_device;
  }

  void offer(const std::shared_ptr<const VerbsPort>& port, bool is_planned) {
    PortOffer& added = own_offer_.ports[own_offer_.count++];
    added = {port->subnet, port->gid_index, is_planned || ports_.empty() ? 1 : 0};
    port->label().copy(added.label.data(), added.label.size());
    ports_.push_back(port);
  }

  template <class T>
  bool exchange(std::span<T> own, std::span<T> other) {
    return handshake_.exchange(std::as_bytes(own), std::as_writable_bytes(other));
  }

  void proceed(const MaybeError& error, State next) {
    if (error) return errors_.failed(*error);
    state_ = next;
  }

  MaybeError create() {
    const RailPairing pairing = is_first_ ? RailPairing{own_offer_.list(), peer_offer_.list()}
                                          : RailPairing{peer_offer_.list(), own_offer_.list()};
    pairing_reason_ = pairing.reason;
    // As in NCCL, the end that asks for more queue pairs gets them.
    const int per_rail = max(own_offer_.queue_pairs, peer_offer_.queue_pairs);
    events_ = Descriptor{::epoll_create1(EPOLL_CLOEXEC)};
    bool takes_landing = true;
    for (const auto& ends : pairing.rails) {
      const std::size_t own = ends[is_first_ ? 0 : 1];
      const std::string route = text("{} to {}", own_offer_.ports[own].to_string(),
                                     peer_offer_.ports[ends[is_first_ ? 1 : 0]].to_string());
      if (MaybeError error = add_rail(ports_[own], route, per_rail))
        return Error{error->code(), text("RDMA from {}: {}", route, error->what())};
      takes_landing = takes_landing && registry_.find(*ports_[own], landing_);
    }
    for (int round = 0; round < per_rail; ++round) {
      for (Rail& rail : rails_) {
        if (MaybeError error = add_queue_pair(rail, takes_landing)) return on_rail(rail, *error);
      }
    }
    peer_.resize(own_.size());
    return {};
  }

  MaybeError add_rail(const std::shared_ptr<const VerbsPort>& port, const std::string& route,
                      int queue_pairs) {
    Result<MemoryRegion> slots = port->register_memory({.bytes = slots_, .is_landing = true});
    if (!slots) return slots.error();
    Result<CompletionQueue> completions = CompletionQueue::create(*port, queue_pairs);
    if (!completions) return completions.error();
    if (MaybeError error = watch(*completions)) return error;
    rails_.push_back({port, route, std::move(*slots), std::move(*completions)});
    if (!is_on_device(*port)) return {};
    Result<Loopback> loopback = Loopback::create(*port);
    if (!loopback) return loopback.error();
    return watch(rails_.back().loopback.emplace(std::move(*loopback)).completions());
  }

  MaybeError watch(const CompletionQueue& completions) {
    epoll_event event{EPOLLIN, {}};
    if (::epoll_ctl(events_.get(), EPOLL_CTL_ADD, completions.event_descriptor(), &event) == 0)
      return {};
    return system_error(errno, "cannot watch a completion queue");
  }

  MaybeError add_queue_pair(const Rail& rail, bool takes_landing) {
    Result<QueuePair> qp = QueuePair::create(*rail.port, rail.completions);
    if (!qp) return qp.error();
    Address& address = own_.emplace_back(
        Address{.qp = qp->address(), .slots = address_of(slots_), .slots_rkey = rail.slots->rkey});
    if (takes_landing) {
      address.landing = address_of(landing_);
      address.landing_rkey = registry_.find(*rail.port, landing_)->rkey;
    }
    queue_pairs_.push_back(std::move(*qp));
    return {};
  }

  /// Returns true once all queue pairs are ready to send.
  bool start() {
    for (std::size_t index = 0; index < size(); ++index) {
      const Result<bool> connected = queue_pairs_[index].connect(peer_[index].qp, deadline_);
      if (!connected) errors_.failed(on_rail(rail_of(index), connected.error()));
      if (!connected || !*connected) return false;
    }
    return true;
  }

  MaybeError post_receives(std::uint64_t first_id) {
    for (std::size_t index = 0; index < size(); ++index) {
      for (int posted = 0; posted < queue_pair_depth; ++posted) {
        if (const int cause = queue_pairs_[index].post_recv(first_id + index))
          return on_rail(rail_of(index), verbs_error(cause, "post a receive"));
      }
    }
    return {};
  }

  LinkErrorReporter& errors_;
  HandshakeSocket handshake_;
  MemoryRegistry& registry_;
  ByteView slots_;
  ByteView landing_;
  bool is_first_;
  std::chrono::milliseconds timeout_;
  Clock::time_point deadline_;
  State state_ = State::offering;
  VerbsPorts ports_;
  Offer own_offer_;
  Offer peer_offer_;
  const char* pairing_reason_ = "";
  Descriptor events_;
  std::vector<Rail> rails_;
  std::vector<QueuePair> queue_pairs_;
  std::vector<Address> own_;
  std::vector<Address> peer_;
};

}  // namespace ccl::inline v1::detail
