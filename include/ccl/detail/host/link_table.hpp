#pragma once

#include "../transport/network.hpp"
#include "../transport/shm/slot_link.hpp"
#include "../tuning/host_costs.hpp"

namespace ccl::inline v1::detail {

/// Copying a smaller payload is faster than looking up whether its memory is registered.
inline constexpr std::size_t min_lent_bytes = 4096;

static_assert(max_direct_host_ranks <= SwapBuffers::max_ranks);

class HostNetwork : public Network {
 public:
  /// Like `connect`, for a link that reports its faults to a context of its own.
  virtual Result<std::unique_ptr<Link>> connect_with(TransportContext& own,
                                                     const LinkSpec& spec) = 0;
};

/// Holds a communicator's host links, and connects each when it is first needed.
class LinkTable {
 public:
  /// The links of one channel, by peer.
  struct Row {
    /// This is null unless the links share an outbox.
    std::unique_ptr<SharedOutbox> outbox;
    std::vector<std::unique_ptr<Link>> links;
    int connected = 0;

    Link* operator[](int peer) const { return links[static_cast<std::size_t>(peer)].get(); }
  };

  /// Direct schedules use `direct_link_id`, so only there can every pair have a link.
  LinkTable(int rank, int size, int link_ids, int direct_link_id, LinkSpec spec, bool in_memory,
            const Routing& routing, HostNetwork& network)
      : rank_{rank},
        size_{size},
        direct_link_id_{direct_link_id},
        in_memory_{in_memory},
        swap_buffers_{in_memory ? spec.internal.swap_buffers : 0},
        spec_{std::move(spec)},
        common_swap_{
            spec_.largest_payload, swap_buffers_ != 0 ? SwapBuffers::max_count : 0, size,
            // With one peer, a slot's lines are fetched back while the rank waits for the answer.
            size == 2 ? 2048U : 512U},
        routing_{routing},
        network_{network},
        rows_(static_cast<std::size_t>(link_ids)) {
    if (!in_memory || size <= 2 || size > max_direct_host_ranks) return;
    item(rows_, direct_link_id).outbox =
        std::make_unique<SharedOutbox>(SlotLink::payload_ring(spec_), rank, size - 1, common_swap_);
  }

  /// Returns whether all links are in memory.
  [[nodiscard]] bool in_memory() const { return in_memory_; }

  Row& row(int link_id) {
    Row& row = rows_[static_cast<std::size_t>(link_id)];
    if (row.links.empty()) row.links.resize(static_cast<std::size_t>(size_));
    return row;
  }

  /// Returns the link, which is made if there is none yet.
  Result<Link*> connect(int link_id, int peer, TransportContext* context = nullptr) {
    if (Link* const known = row(link_id)[peer]) return known;
    spec_.peer = peer;
    spec_.channel = static_cast<std::uint32_t>(link_id);
    spec_.nics = routing_.nics_to(peer);
    spec_.internal.is_host_link = true;
    spec_.internal.outbox = row(link_id).outbox.get();
    const bool is_direct = link_id == direct_link_id_;
    spec_.internal.swap_buffers = is_direct ? swap_buffers_ : 0;
    const bool shares_swap = link_id < direct_link_id_ || (is_direct && size_ == 2);
    spec_.internal.common_swap = shares_swap && peer != rank_ ? &common_swap_ : nullptr;
    // The links before that one carry transfers, whose receives may be for any source.
    spec_.may_never_receive = link_id < direct_link_id_;
    auto link =
        context != nullptr ? network_.connect_with(*context, spec_) : network_.connect(spec_);
    if (!link) return link.error();
    ++row(link_id).connected;
    return (row(link_id).links[static_cast<std::size_t>(peer)] = std::move(*link)).get();
  }

 private:
  int rank_;
  int size_;
  int direct_link_id_;
  bool in_memory_;
  std::size_t swap_buffers_;
  /// The settings that all links share.
  LinkSpec spec_;
  /// A link for transfers carries data one way, so these share their swap buffers. They are in the
  /// outboxes or, for two ranks, in the direct link, and so exist from the first collective on.
  SwapBuffers common_swap_;
  const Routing& routing_;
  HostNetwork& network_;
  std::vector<Row> rows_;
};

}  // namespace ccl::inline v1::detail
