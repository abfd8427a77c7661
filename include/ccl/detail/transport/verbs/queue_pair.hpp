#pragma once

#include <arpa/inet.h>
#include <fcntl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "port.hpp"

namespace ccl::inline v1::detail {

/// What the other end needs to connect to a queue pair.
struct QueuePairAddress {
  std::array<std::uint8_t, 16> gid{};
  std::uint32_t number = 0;
  std::uint16_t lid = 0;
  std::uint16_t mtu = 0;
};

/// A place in registered memory, here or at the peer.
struct KeyedAddress {
  std::uint64_t address = 0;
  std::uint32_t key = 0;
};

/// One end of a reliable connection, with its own completion queue.
class QueuePair {
 public:
  /// Of each of the two work queues.
  static constexpr int depth = 32;

  [[gnu::cold]] static Result<QueuePair> create(std::shared_ptr<const VerbsPort> port) {
    QueuePair pair;
    pair.port_ = std::move(port);
    ibv_context* const context = pair.port_->context.get();
    pair.channel_.reset(ibv_create_comp_channel(context));
    if (pair.channel_ && ::fcntl(pair.channel_->fd, F_SETFL, O_NONBLOCK) == 0) {
      pair.completions_.reset(ibv_create_cq(context, 2 * depth, nullptr, pair.channel_.get(), 0));
    }
    // No query tells how much a device can inline.
    for (const std::uint32_t inlined : {256U, 64U, 0U}) {
      if (pair.pair_ || !pair.completions_) break;
      ibv_qp_init_attr wanted{};
      wanted.send_cq = wanted.recv_cq = pair.completions_.get();
      wanted.cap = {depth, depth, 2, 1, inlined};
      wanted.qp_type = IBV_QPT_RC;
      pair.pair_.reset(ibv_create_qp(pair.port_->domain.get(), &wanted));
      pair.max_inline_ = inlined;
    }
    if (!pair.pair_)
      return verbs_error(errno, text("make a queue pair on {}", pair.port_->label()));
    ibv_qp_attr change{};
    change.qp_state = IBV_QPS_INIT;
    change.port_num = pair.port_->number;
    change.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    if (MaybeError error =
            pair.modify(change, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS))
      return *error;
    return pair;
  }

  [[nodiscard]] int event_descriptor() const { return channel_->fd; }

  [[nodiscard]] QueuePairAddress address() const {
    return {std::bit_cast<std::array<std::uint8_t, 16>>(port_->gid), pair_->qp_num,
            port_->state.lid, static_cast<std::uint16_t>(port_->state.active_mtu)};
  }

  [[gnu::cold]] MaybeError connect(const QueuePairAddress& peer) {
    const QueuePairAddress own = address();
    ibv_qp_attr change{};
    change.qp_state = IBV_QPS_RTR;
    change.path_mtu = static_cast<ibv_mtu>(std::min(own.mtu, peer.mtu));
    change.dest_qp_num = peer.number;
    change.max_dest_rd_atomic = 1;
    change.min_rnr_timer = 12;
    change.ah_attr.dlid = peer.lid;
    change.ah_attr.port_num = port_->number;
    const bool same_subnet = std::equal(own.gid.begin(), own.gid.begin() + 8, peer.gid.begin());
    if (port_->is_ethernet() || !same_subnet || (port_->state.flags & IBV_QPF_GRH_REQUIRED) != 0) {
      change.ah_attr.is_global = 1;
      change.ah_attr.grh.dgid = std::bit_cast<ibv_gid>(peer.gid);
      change.ah_attr.grh.sgid_index = static_cast<std::uint8_t>(port_->gid_index);
      change.ah_attr.grh.hop_limit = 255;
    }
    if (MaybeError error =
            modify(change, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)) {
      return error;
    }
    change.qp_state = IBV_QPS_RTS;
    // Seven tries of 4.3 s. Soft-RoCE would take a count of 7 for no limit.
    change.timeout = 20;
    change.retry_cnt = 6;
    change.rnr_retry = 7;
    change.max_rd_atomic = 1;
    return modify(change, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                              IBV_QP_MAX_QP_RD_ATOMIC);
  }

  static ibv_sge piece(const std::byte* start, std::size_t bytes, std::uint32_t key) {
    return {reinterpret_cast<std::uintptr_t>(start), static_cast<std::uint32_t>(bytes), key};
  }

  struct Request {
    ibv_wr_opcode opcode;
    std::span<ibv_sge> pieces;
    KeyedAddress remote;
    std::uint64_t id = 0;
    std::uint32_t immediate = 0;
    /// The CPU can read the pieces, so small ones may go inside the request.
    bool may_inline = false;
  };

  /// Returns 0 or an errno value. Every request completes, with its `id`.
  int post(const Request& request) {
    ibv_send_wr work{};
    work.wr_id = request.id;
    work.sg_list = request.pieces.data();
    work.num_sge = static_cast<int>(request.pieces.size());
    work.opcode = request.opcode;
    work.imm_data = htonl(request.immediate);
    work.wr.rdma.remote_addr = request.remote.address;
    work.wr.rdma.rkey = request.remote.key;
    std::size_t bytes = 0;
    for (const ibv_sge& part : request.pieces) bytes += part.length;
    work.send_flags = IBV_SEND_SIGNALED;
    if (request.may_inline && bytes != 0 && bytes <= max_inline_)
      work.send_flags |= IBV_SEND_INLINE;
    ibv_send_wr* refused = nullptr;
    return ibv_post_send(pair_.get(), &work, &refused);
  }

  /// Makes room for one of the peer's writes with an immediate value.
  int expect(std::uint64_t id) {
    ibv_recv_wr work{};
    work.wr_id = id;
    ibv_recv_wr* refused = nullptr;
    return ibv_post_recv(pair_.get(), &work, &refused);
  }

  /// Negative on a failure.
  int poll(std::span<ibv_wc> room) {
    return ibv_poll_cq(completions_.get(), static_cast<int>(room.size()), room.data());
  }

  /// The next completion makes the event descriptor readable.
  void arm() { (void)ibv_req_notify_cq(completions_.get(), 0); }

  void disarm() {
    ibv_cq* queue = nullptr;
    void* unused = nullptr;
    while (ibv_get_cq_event(channel_.get(), &queue, &unused) == 0) ibv_ack_cq_events(queue, 1);
  }

 private:
  QueuePair() = default;

  MaybeError modify(ibv_qp_attr& change, int fields) {
    const int cause = ibv_modify_qp(pair_.get(), &change, fields | IBV_QP_STATE);
    if (cause == 0) return {};
    return verbs_error(cause,
                       text("connect from {} with GID {} (see CCL_IB_HCA and CCL_IB_GID_INDEX)",
                            port_->label(), port_->gid_index));
  }

  std::shared_ptr<const VerbsPort> port_;
  CompletionChannel channel_;
  CompletionQueue completions_;
  OwnedQueuePair pair_;
  std::size_t max_inline_ = 0;
};

}  // namespace ccl::inline v1::detail
