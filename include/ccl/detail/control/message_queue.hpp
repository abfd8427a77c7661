#pragma once

#include <algorithm>
#include <chrono>
#include <list>
#include <optional>
#include <utility>
#include <vector>

#include "../socket/connection.hpp"
#include "connector.hpp"

namespace ccl::inline v1::detail {

/// Sends control messages to ranks that are not neighbours, each batch over a connection of its
/// own. Messages may be lost, so a sender that needs an answer must ask again.
class MessageQueue {
 public:
  MessageQueue(ControlPlane& control, PeerDialer& dialer) : control_{control}, dialer_{dialer} {}

  [[gnu::cold]] void send(int peer, const Bytes& message) noexcept {
    auto batch = batches_.begin();
    while (batch != batches_.end() && (batch->dial.peer != peer || batch->connection)) ++batch;
    if (batch == batches_.end()) {
      if (batches_.size() >= max_batches_) return;
      batch = batches_.emplace(batch);
      batch->timeout =
          control_.loop().after(batch_timeout, [this, batch] { batches_.erase(batch); });
      dialer_.start(batch->dial, peer, dialer_.best_kind(peer), SocketHeader::batch_topic,
                    [this, batch](Result<Descriptor>& socket) { on_dialed(batch, socket); });
    }
    if (index_of(batch->messages, message) < 0) batch->messages.push_back(message);
  }

  void accept(Descriptor& socket) noexcept { attach(batches_.emplace(batches_.end()), socket); }

 private:
  struct Batch {
    std::vector<Bytes> messages;
    PeerDialer::Dial dial;
    std::optional<Connection> connection;
    Timer timeout;
  };
  using BatchIterator = std::list<Batch>::iterator;

  /// A new connection notices that the network is back sooner than TCP's own retries do.
  static constexpr std::chrono::seconds batch_timeout{8};

  [[gnu::cold]] void on_dialed(BatchIterator batch, Result<Descriptor>& socket) noexcept {
    if (socket) {
      attach(batch, *socket);
      for (const Bytes& message : std::exchange(batch->messages, {}))
        batch->connection->send(message);
      return batch->connection->close_after_sending();
    }
    if (const int peer = batch->dial.peer; batch->dial.race->refused()) {
      // Over a network, the refusal may come from a firewall.
      dialer_.is_local(peer) ? control_.mark_gone(peer) : control_.mark_refused(peer);
    }
    batches_.erase(batch);
  }

  [[gnu::cold]] void attach(BatchIterator batch, Descriptor& socket) noexcept {
    batch->connection.emplace(
        control_.loop(), std::move(socket), control_.max_message_size(),
        [this](ByteView message) { control_.receive(message); },
        [this, batch] { batches_.erase(batch); });
  }

  ControlPlane& control_;
  PeerDialer& dialer_;
  std::size_t max_batches_ = std::max<std::size_t>(descriptor_limit() / 4, 4);
  std::list<Batch> batches_;
};

}  // namespace ccl::inline v1::detail
