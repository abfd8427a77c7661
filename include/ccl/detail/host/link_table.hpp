#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "../link/network.hpp"
#include "../link/slot_link.hpp"
#include "../topo/executor_costs.hpp"

namespace ccl::inline v1::detail {

/// A communicator's links, made when first needed.
class LinkTable {
 public:
  /// The links of one channel, by peer.
  struct Row {
    /// Null unless the links share one.
    std::unique_ptr<SharedOutbox> outbox;
    std::vector<std::unique_ptr<Link>> links;
    int linked = 0;

    Link* operator[](int peer) const { return links[static_cast<std::size_t>(peer)].get(); }
  };

  /// Direct schedules use `direct_channel`, so only there can every pair have a link.
  LinkTable(int size, int channels, int direct_channel, LinkSpec usual, bool in_memory,
            Network& network)
      : size_{size},
        in_memory_{in_memory},
        usual_{std::move(usual)},
        network_{network},
        rows_(static_cast<std::size_t>(channels)) {
    if (!in_memory || size <= 2 || size > most_direct_host_ranks) return;
    item(rows_, direct_channel).outbox =
        std::make_unique<SharedOutbox>(SlotLink::payload_ring(usual_), size - 1);
  }

  /// Whether all of them are.
  [[nodiscard]] bool in_memory() const { return in_memory_; }

  Row& row(int channel) {
    Row& row = rows_[static_cast<std::size_t>(channel)];
    if (row.links.empty()) row.links.resize(static_cast<std::size_t>(size_));
    return row;
  }

  Result<Link*> connect(int channel, int peer) {
    usual_.peer = peer;
    usual_.channel = static_cast<std::uint32_t>(channel);
    usual_.internal.outbox = row(channel).outbox.get();
    auto link = network_.connect(usual_);
    if (!link) return link.error();
    ++row(channel).linked;
    return (row(channel).links[static_cast<std::size_t>(peer)] = std::move(*link)).get();
  }

 private:
  int size_;
  bool in_memory_;

  /// What the links have in common.
  LinkSpec usual_;
  Network& network_;
  std::vector<Row> rows_;
};

}  // namespace ccl::inline v1::detail
