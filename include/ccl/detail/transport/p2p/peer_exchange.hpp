#pragma once

#include <list>

#include "../../membership/membership.hpp"
#include "../descriptor_passing.hpp"

namespace ccl::inline v1::detail {

/// What one rank tells another of its host while they connect their GPUs.
struct PeerMessage {
  std::uint32_t code = 0;
  /// These two reach another process.
  std::array<std::byte, 64> handle{};
  Descriptor file{};
  /// This reaches only another thread.
  std::shared_ptr<void> object{};
};

/// Carries messages between the ranks of one host, in order for each pair. Threads leave them in
/// memory, and processes use a unix socket. A send does not wait for the receiver.
class PeerExchange {
 public:
  /// Each of the peers must open an exchange with this rank too. They are in ascending order.
  [[gnu::cold]] static Result<PeerExchange> open(TransportContext& context,
                                                 const std::vector<int>& peers) {
    PeerExchange exchange{context};
    for (const int peer : peers) {
      Connection& connection = exchange.connections_.emplace_back(Connection{peer});
      if (context.peer(peer).process != context.self().process) {
        context.request_socket(peer, SocketKind::local, topic);
        continue;
      }
      auto queues =
          context.share<ThreadQueues>(peer, topic, [] { return std::make_shared<ThreadQueues>(); });
      if (!queues) return queues.error();
      connection.queues = std::move(*queues);
    }
    for (Connection& connection : exchange.connections_) {
      if (connection.queues) continue;
      Result<Socket> socket = await_socket(context, connection.peer, topic);
      if (!socket) return socket.error();
      connection.socket = std::move(*socket);
    }
    return exchange;
  }

  [[nodiscard]] bool is_thread(int peer) const { return connection_to(peer).queues != nullptr; }

  [[gnu::cold]] MaybeError send(int peer, PeerMessage message) const {
    const Connection& connection = connection_to(peer);
    if (connection.queues) {
      const std::lock_guard lock{connection.queues->mutex};
      connection.queues->messages[context_->rank() < peer ? 0 : 1].push_back(std::move(message));
      context_->wake(peer);
      return {};
    }
    const Header header{message.code, message.file ? 1U : 0U, message.handle};
    ByteView rest = std::as_bytes(std::span{&header, 1});
    MaybeError error = context_->await(peer, [&] {
      rest = rest.subspan(errors(peer).check(send_some(connection.socket.get(), rest)));
      return rest.empty();
    });
    if (error || !message.file) return error;
    return pass_descriptor(*context_, peer, connection.socket, message.file);
  }

  [[gnu::cold]] Result<PeerMessage> receive(int peer) const {
    const Connection& connection = connection_to(peer);
    if (connection.queues) return receive_from_thread(connection);
    Header header{};
    std::span<std::byte> rest = std::as_writable_bytes(std::span{&header, 1});
    MaybeError error = context_->await(peer, [&] {
      rest = rest.subspan(errors(peer).check(receive_some(connection.socket.get(), rest)));
      return rest.empty();
    });
    if (error) return *error;
    if (header.has_file == 0) return PeerMessage{header.code, header.handle};
    Result<Descriptor> file = await_descriptor(*context_, peer, connection.socket);
    if (!file) return file.error();
    return PeerMessage{header.code, header.handle, std::move(*file)};
  }

  /// Keeps those of `peers` that this rank `accepts`, and that accept this rank.
  [[gnu::cold]] MaybeError keep_mutual(std::vector<int>& peers,
                                       const Function<bool(int)>& accepts) const {
    for (const int peer : peers) {
      if (MaybeError error = send(peer, {accepts(peer) ? 1U : 0U})) return error;
    }
    std::vector<int> kept;
    for (const int peer : peers) {
      const Result<PeerMessage> answer = receive(peer);
      if (!answer) return answer.error();
      if (answer->code != 0 && accepts(peer)) kept.push_back(peer);
    }
    peers.swap(kept);
    return {};
  }

 private:
  static constexpr std::uint64_t topic = std::uint64_t{1} << 56;

  struct Header {
    std::uint32_t code;
    std::uint32_t has_file;
    decltype(PeerMessage::handle) handle;
  };

  /// Where two threads leave their messages for each other. The lower rank's come first.
  struct ThreadQueues {
    std::mutex mutex;
    std::array<std::list<PeerMessage>, 2> messages;
  };

  struct Connection {
    int peer;
    std::shared_ptr<ThreadQueues> queues{};
    Socket socket{};
  };

  explicit PeerExchange(TransportContext& context) : context_{&context} {}

  [[nodiscard]] const Connection& connection_to(int peer) const {
    return *std::ranges::lower_bound(connections_, peer, {}, &Connection::peer);
  }

  [[nodiscard]] LinkErrorReporter errors(int peer) const { return {*context_, peer}; }

  [[nodiscard]] Result<PeerMessage> receive_from_thread(const Connection& connection) const {
    std::list<PeerMessage>& waiting =
        connection.queues->messages[context_->rank() < connection.peer ? 1 : 0];
    std::list<PeerMessage> taken;
    const auto has_arrived = [&] {
      const std::lock_guard lock{connection.queues->mutex};
      if (!waiting.empty()) taken.splice(taken.end(), waiting, waiting.begin());
      return !taken.empty();
    };
    // The sender wakes this rank, and many threads that polled would starve each other.
    if (MaybeError error = context_->membership().agreement.await(connection.peer, has_arrived,
                                                                  Diagnosis::stall_threshold))
      return *error;
    return std::move(taken.front());
  }

  TransportContext* context_;
  std::vector<Connection> connections_;
};

}  // namespace ccl::inline v1::detail
