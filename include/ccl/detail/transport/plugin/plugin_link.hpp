#pragma once

#include "../../os/mapping.hpp"
#include "../../util/host_device.hpp"
#include "connection.hpp"

namespace ccl::inline v1::detail {

/// A link over a plugin's comms. The plugin holds back a send until a receive matches it, which
/// provides the flow control.
///
/// NCCL posts a receive only for data that will come, and plugins take a comm that closes with one
/// as an abort. So this link posts one when it is polled, or when a header has announced the
/// messages that wait behind it. A link whose polls may never be answered announces each message by
/// a byte on its socket instead.
///
/// A message has two parts. The first is its header, followed by the payload if that was copied.
/// The second is a payload that goes from or to the proxy's memory, which may be on the device.
class PluginLink final : public Link {
 public:
  [[gnu::cold]] static Result<std::unique_ptr<Link>> connect(TransportContext& context,
                                                             const LinkSpec& spec,
                                                             const PluginRoute& route) {
    auto link = std::make_unique<PluginLink>(context, spec, route);
    Result<Mapping> memory = Mapping::anonymous(2 * slots * link->slot_bytes_);
    if (!memory) return memory.error();
    link->memory_ = std::move(*memory);
    if (MaybeError error = link->connection_.listen()) return *error;
    return std::unique_ptr<Link>{std::move(link)};
  }

  PluginLink(TransportContext& context, const LinkSpec& spec, const PluginRoute& route)
      : plugin_{route.plugin},
        errors_{context, spec.peer},
        landing_{spec.landing.data()},
        slot_bytes_{round_up<std::size_t>(header_bytes + spec.largest_payload, 4096)},
        uses_socket_{spec.may_never_receive},
        connection_{context, spec, errors_, route} {}

  std::byte* reserve(std::size_t /*bytes*/) override {
    if (!connected_) return nullptr;
    if (unfinished() == slots) progress();
    return unfinished() == slots ? nullptr : outgoing(send_.known) + header_bytes;
  }

  bool post(const Envelope& envelope, const std::byte* payload) override {
    copy_to_slot(envelope, payload);
    return enqueue(envelope, nullptr, {});
  }

  bool lend(const Envelope& envelope, const std::byte* payload) override {
    if (!is_shared(payload)) return post(envelope, payload);
    return enqueue(envelope, payload,
                   {in_slot, static_cast<std::uint32_t>(envelope.payload_bytes)});
  }

  [[nodiscard]] bool can_put() const override { return connection_.peer_has_landing(); }

  bool put(const Envelope& envelope, const std::byte* payload, std::size_t offset) override {
    if (!is_shared(payload)) payload = copy_to_slot(envelope, payload);
    return enqueue(
        {envelope.tag, 0}, payload,
        {static_cast<std::uint32_t>(offset), static_cast<std::uint32_t>(envelope.payload_bytes)});
  }

  Message poll() override {
    if (!connected_) return {};
    if (visible_ == released_) {
      uses_socket_ ? read_announcements() : expect(released_ + 1);
      progress();
    }
    if (visible_ == released_) return {};
    return {&header_in(incoming(released_)).envelope, incoming(released_) + header_bytes};
  }

  void release() override {
    ++released_;
    post_receives();
  }

  bool flush() override {
    if (!connected_ && !continue_connecting()) return false;
    progress();
    return unfinished() == 0;
  }

  std::size_t unfinished() override { return send_.known - send_.messages_done(); }

  /// A plugin has no descriptor to sleep on.
  Wakeup arm(Need need) override {
    if (!connected_) return connection_.wakeup();
    if (need != Need::message || poll()) return {};
    if (recv_.failure) report(*recv_.failure);
    if (!uses_socket_ || recv_.known != released_) return {};
    if (socket_ended_) return errors_.peer_closed(), Wakeup{};
    return {socket_.get(), POLLIN};
  }

 private:
  static constexpr std::uint64_t slots = 2 * window;
  static constexpr std::size_t header_bytes = 2 * alignment;
  static constexpr std::uint32_t in_slot = ~0U;

  /// Where a message's second part goes: to an offset in the landing, or behind the header. Without
  /// bytes there is no such part.
  struct Placement {
    std::uint32_t offset = 0;
    std::uint32_t bytes = 0;
  };

  struct Header {
    Envelope envelope;
    std::uint64_t number = 0;
    /// Counts this message and those that wait behind it, whose placements follow.
    std::uint64_t count = 0;
    std::array<Placement, slots> placements{};
  };
  static_assert(sizeof(Header) <= header_bytes);

  /// One direction. Message m consists of the parts 2m and 2m + 1.
  struct Side {
    /// Counts the messages that are queued for sending, or that are known to come.
    std::uint64_t known = 0;
    /// These count parts.
    std::uint64_t posted = 0;
    std::uint64_t completed = 0;
    int in_flight = 0;
    std::array<void*, 2 * slots> requests{};
    /// A header can announce a full window beyond the last slot.
    std::array<Placement, 2 * slots> placements{};
    MaybeError failure{};

    [[nodiscard]] std::uint64_t messages_done() const { return completed / 2; }
    Placement& placement(std::uint64_t message) { return placements[message % placements.size()]; }
    void*& request(std::uint64_t part) { return requests[part % requests.size()]; }
    [[nodiscard]] bool can_post() const {
      return !failure && posted / 2 < known && in_flight < max_plugin_requests;
    }

    /// Counts the next part as posted, unless the plugin has refused it.
    bool count_posted() {
      if (failure || request(posted) == nullptr) return false;
      return ++posted, ++in_flight, true;
    }
  };

  static Header& header_in(std::byte* slot) { return *reinterpret_cast<Header*>(slot); }

  [[nodiscard]] std::byte* incoming(std::uint64_t message) const {
    return memory_.data() + message % slots * slot_bytes_;
  }
  [[nodiscard]] std::byte* outgoing(std::uint64_t message) const {
    return incoming(message) + slots * slot_bytes_;
  }

  [[nodiscard]] bool is_shared(const std::byte* address) const {
    return connection_.shared() != nullptr && connection_.shared()->contains(address);
  }
  [[nodiscard]] void* mhandle(const PluginConnection::Comm& comm, const std::byte* data) const {
    return (is_shared(data) ? comm.shared : comm.slots).get();
  }

  [[gnu::cold]] bool continue_connecting() {
    const std::size_t bytes = slots * slot_bytes_;
    connected_ = connection_.advance({outgoing(0), bytes}, {incoming(0), bytes});
    if (!connected_) return false;
    socket_ = connection_.take_socket();
    if (!uses_socket_) socket_ = {};
    // Otherwise no message has a second part, so no receive needs to wait for a placement.
    if (connection_.shared() != nullptr || connection_.peer_has_landing()) placed_ = 0;
    // One request is kept free for the flush.
    if (connection_.shared() != nullptr && connection_.shared()->on_device) ++recv_.in_flight;
    return true;
  }

  const std::byte* copy_to_slot(const Envelope& envelope, const std::byte* payload) {
    std::byte* const target = outgoing(send_.known) + header_bytes;
    if (payload != target && envelope.payload_bytes != 0)
      std::memcpy(target, payload, envelope.payload_bytes);
    return target;
  }

  /// The message leaves at the next call that makes progress, so that its header can announce those
  /// that are posted until then.
  bool enqueue(const Envelope& envelope, const std::byte* second_part, Placement placement) {
    header_in(outgoing(send_.known)).envelope = envelope;
    second_parts_[send_.known % slots] = second_part;
    send_.placement(send_.known++) = placement;
    return false;
  }

  void post_sends() {
    const PluginConnection::Comm& comm = connection_.send();
    while (send_.can_post()) {
      const std::uint64_t message = send_.posted / 2;
      std::size_t bytes = send_.placement(message).bytes;
      auto* data = const_cast<std::byte*>(second_parts_[message % slots]);
      if (send_.posted % 2 == 0) {
        data = outgoing(message);
        Header& header = header_in(data);
        header.number = connection_.first_sent_number() + message;
        header.count = send_.known - message;
        for (std::uint64_t ahead = 0; ahead < header.count; ++ahead)
          header.placements[ahead] = send_.placement(message + ahead);
        bytes = header_bytes + (bytes == 0 ? header.envelope.payload_bytes : 0);
      } else if (bytes == 0) {
        ++send_.posted;
        continue;
      }
      send_.failure = plugin_.isend(comm.handle.get(), data, bytes, mhandle(comm, data),
                                    &send_.request(send_.posted));
      if (!send_.count_posted()) return;
    }
  }

  void post_receives() {
    const PluginConnection::Comm& comm = connection_.recv();
    while (recv_.can_post() && recv_.posted / 2 - released_ < slots) {
      const std::uint64_t message = recv_.posted / 2;
      std::span<std::byte> target{incoming(message), slot_bytes_};
      if (recv_.posted % 2 == 1) {
        if (message >= placed_) return;
        target = second_part_of(message);
      }
      if (target.empty()) {
        ++recv_.posted;
        continue;
      }
      recv_.failure = plugin_.irecv(comm.handle.get(), target.data(), target.size(),
                                    mhandle(comm, target.data()), &recv_.request(recv_.posted));
      if (!recv_.count_posted()) return;
    }
  }

  std::span<std::byte> second_part_of(std::uint64_t message) {
    const Placement placement = recv_.placement(message);
    return {placement.offset == in_slot ? incoming(message) + header_bytes
                                        : landing_ + placement.offset,
            placement.bytes};
  }

  void expect(std::uint64_t messages) { recv_.known = max(recv_.known, messages); }

  void read_header(std::uint64_t message) {
    const Header& header = header_in(incoming(message));
    if (header.number != connection_.first_received_number() + message) {
      recv_.failure =
          Error{Errc::system,
                text("the plugin {} delivered a message out of order or to the wrong connection",
                     plugin_.name())};
      return;
    }
    const std::uint64_t count = min(header.count, slots);
    for (std::uint64_t ahead = 0; ahead < count; ++ahead)
      recv_.placement(message + ahead) = header.placements[ahead];
    placed_ = max(placed_, message + count);
    if (!uses_socket_) expect(message + count);
  }

  void read_announcements() {
    std::array<std::byte, 64> bytes{};
    const SocketTransfer got = receive_some(socket_.get(), bytes);
    recv_.known += got.bytes;
    socket_ended_ = socket_ended_ || got.ended;
  }

  /// Returns whether all queued messages are announced.
  bool announce() {
    constexpr std::array<std::byte, slots> bytes{};
    announced_ +=
        errors_.check(send_some(socket_.get(), std::span{bytes}.first(send_.known - announced_)));
    return announced_ == send_.known;
  }

  /// Tests the parts in their order, and returns whether one has completed.
  bool complete(Side& side) {
    const std::uint64_t before = side.completed;
    for (; !side.failure && side.completed != side.posted; ++side.completed) {
      void*& request = side.request(side.completed);
      if (request == nullptr) continue;
      side.failure = plugin_.test(request);
      if (request != nullptr) break;
      --side.in_flight;
      if (&side == &recv_ && side.completed % 2 == 0) read_header(side.completed / 2);
      if (side.failure) break;
    }
    return side.completed != before;
  }

  /// Serves both directions, since a plugin may move data only while it is being called.
  void progress() {
    do {
      if (!uses_socket_ || announce()) post_sends();
    } while (complete(send_));
    do {
      post_receives();
    } while (complete(recv_));
    if (MaybeError error = errors_.has_failed() ? MaybeError{} : flush_received()) report(*error);
    if (send_.failure) report(*send_.failure);
    // A proxy polls all the time, so a peer that has left matters only once a call waits for it.
    if (recv_.failure && recv_.failure->code() != Errc::peer_lost) report(*recv_.failure);
  }

  [[gnu::cold]] void report(const Error& cause) {
    if (!errors_.has_failed()) errors_.failed(connection_.on_route(cause));
  }

  /// The GPU sees a payload only after a flush by the plugin. A flush covers all that the comm has
  /// received, so the payloads that arrive during one share the next.
  MaybeError flush_received() {
    if (flush_request_ != nullptr) {
      if (MaybeError error = plugin_.test(flush_request_)) return error;
      if (flush_request_ != nullptr) return {};
      visible_ = flushed_;
    }
    std::span<std::byte> latest;
    for (; flushed_ != recv_.messages_done(); ++flushed_) {
      const std::span<std::byte> part = second_part_of(flushed_);
      if (!part.empty() && is_shared(part.data()) && connection_.shared()->on_device) latest = part;
      if (latest.empty()) visible_ = flushed_ + 1;
    }
    if (latest.empty()) return {};
    const PluginConnection::Comm& comm = connection_.recv();
    MaybeError error = plugin_.iflush(comm.handle.get(), latest.data(), latest.size(),
                                      comm.shared.get(), &flush_request_);
    if (!error && flush_request_ == nullptr) visible_ = flushed_;
    return error;
  }

  Plugin& plugin_;
  LinkErrorReporter errors_;
  std::byte* landing_;
  std::size_t slot_bytes_;
  bool uses_socket_;
  /// The memory holds the slots of incoming messages, and then those of outgoing ones.
  Mapping memory_;
  PluginConnection connection_;
  bool connected_ = false;
  Socket socket_;
  bool socket_ended_ = false;
  Side send_;
  std::array<const std::byte*, slots> second_parts_{};
  std::uint64_t announced_ = 0;
  Side recv_;
  /// These count the incoming messages whose placement is known, whose flush has begun, whose
  /// flush has ended, and that this rank has released.
  std::uint64_t placed_ = ~std::uint64_t{0};
  std::uint64_t flushed_ = 0;
  std::uint64_t visible_ = 0;
  std::uint64_t released_ = 0;
  void* flush_request_ = nullptr;
};

}  // namespace ccl::inline v1::detail
