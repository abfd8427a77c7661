#pragma once

#include <arpa/inet.h>

#include <bit>

#include "../../os/mapping.hpp"
#include "../../util/deadline.hpp"
#include "port.hpp"

namespace ccl::inline v1::detail {

/// What the other end needs to connect to a queue pair.
struct QueuePairAddress {
  std::array<std::uint8_t, 16> gid{};
  std::uint32_t qpn = 0;
  std::uint16_t lid = 0;
  std::uint16_t mtu = 0;
};

/// An address in registered memory, with the key by which a NIC may access it.
struct RemoteAddress {
  std::uint64_t address = 0;
  std::uint32_t rkey = 0;
};

/// One end of a reliable connection, with its own completion queue.
class QueuePair {
 public:
  /// The depth of the send queue and of the receive queue.
  static constexpr int depth = 32;

  /// `buffer` stays registered for reading and writing as long as the queue pair exists.
  [[gnu::cold]] static Result<QueuePair> create(std::shared_ptr<const VerbsPort> port,
                                                ByteView buffer = {}) {
    Result<MemoryRegion> mr = buffer.empty()
                                  ? MemoryRegion{}
                                  : port->register_memory({.bytes = buffer, .is_landing = true});
    if (!mr) return mr.error();
    QueuePair qp;
    qp.mr_ = std::move(*mr);
    qp.port_ = std::move(port);
    ibv_context* const context = qp.port_->context.get();
    qp.channel_.reset(ibv_create_comp_channel(context));
    if (qp.channel_ && ::fcntl(qp.channel_->fd, F_SETFL, O_NONBLOCK) == 0) {
      qp.cq_.reset(ibv_create_cq(context, 2 * depth, nullptr, qp.channel_.get(), 0));
    }
    // No query tells how much a device can inline, so this tries several sizes.
    for (const std::uint32_t max_inline : {256U, 64U, 0U}) {
      if (qp.qp_ || !qp.cq_) break;
      ibv_qp_init_attr init_attr{};
      init_attr.send_cq = init_attr.recv_cq = qp.cq_.get();
      init_attr.cap = {depth, depth, 2, 1, max_inline};
      init_attr.qp_type = IBV_QPT_RC;
      qp.qp_.reset(ibv_create_qp(qp.port_->pd.get(), &init_attr));
      qp.max_inline_ = max_inline;
    }
    if (!qp.qp_) return verbs_error(errno, text("make a queue pair on {}", qp.port_->label()));
    ibv_qp_attr attr{};
    attr.qp_state = IBV_QPS_INIT;
    attr.port_num = qp.port_->number;
    attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    if (MaybeError error = qp.modify(attr, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS))
      return *error;
    return qp;
  }

  [[nodiscard]] const VerbsPort& port() const { return *port_; }
  [[nodiscard]] const ibv_mr& buffer() const { return *mr_; }
  [[nodiscard]] int event_descriptor() const { return channel_->fd; }

  [[nodiscard]] QueuePairAddress address() const {
    return {std::bit_cast<std::array<std::uint8_t, 16>>(port_->gid), qp_->qp_num,
            port_->port_attr.lid, static_cast<std::uint16_t>(port_->port_attr.active_mtu)};
  }

  [[gnu::cold]] MaybeError connect(const QueuePairAddress& peer) {
    const QueuePairAddress own = address();
    ibv_qp_attr attr{};
    attr.qp_state = IBV_QPS_RTR;
    attr.path_mtu = static_cast<ibv_mtu>(std::min(own.mtu, peer.mtu));
    attr.dest_qp_num = peer.qpn;
    attr.max_dest_rd_atomic = 1;
    attr.min_rnr_timer = 12;
    attr.ah_attr.dlid = peer.lid;
    attr.ah_attr.port_num = port_->number;
    const bool same_subnet = std::equal(own.gid.begin(), own.gid.begin() + 8, peer.gid.begin());
    if (port_->is_ethernet() || !same_subnet ||
        (port_->port_attr.flags & IBV_QPF_GRH_REQUIRED) != 0) {
      attr.ah_attr.is_global = 1;
      attr.ah_attr.grh.dgid = std::bit_cast<ibv_gid>(peer.gid);
      attr.ah_attr.grh.sgid_index = static_cast<std::uint8_t>(port_->gid_index);
      attr.ah_attr.grh.hop_limit = 255;
    }
    if (MaybeError error =
            modify(attr, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)) {
      return error;
    }
    attr.qp_state = IBV_QPS_RTS;
    // This allows seven tries of 4.3 s. Soft-RoCE would take a retry count of 7 as unlimited.
    attr.timeout = 20;
    attr.retry_cnt = 6;
    attr.rnr_retry = 7;
    attr.max_rd_atomic = 1;
    return modify(attr, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                            IBV_QP_MAX_QP_RD_ATOMIC);
  }

  static ibv_sge make_sge(const std::byte* start, std::size_t bytes, std::uint32_t lkey) {
    return {reinterpret_cast<std::uintptr_t>(start), static_cast<std::uint32_t>(bytes), lkey};
  }

  struct Request {
    ibv_wr_opcode opcode;
    std::span<ibv_sge> sges;
    RemoteAddress remote;
    std::uint64_t id = 0;
    std::uint32_t immediate = 0;
    /// True if the CPU can read the data, so that a small message may be sent inline.
    bool may_inline = false;
  };

  /// Returns 0 or an errno value. Every request is signalled, and completes with its `id`.
  int post_send(const Request& request) {
    ibv_send_wr wr{};
    wr.wr_id = request.id;
    wr.sg_list = request.sges.data();
    wr.num_sge = static_cast<int>(request.sges.size());
    wr.opcode = request.opcode;
    wr.imm_data = htonl(request.immediate);
    wr.wr.rdma.remote_addr = request.remote.address;
    wr.wr.rdma.rkey = request.remote.rkey;
    std::size_t bytes = 0;
    for (const ibv_sge& sge : request.sges) bytes += sge.length;
    wr.send_flags = IBV_SEND_SIGNALED;
    if (request.may_inline && bytes != 0 && bytes <= max_inline_) wr.send_flags |= IBV_SEND_INLINE;
    ibv_send_wr* bad_wr = nullptr;
    return ibv_post_send(qp_.get(), &wr, &bad_wr);
  }

  /// Posts an empty receive, which one of the peer's writes with immediate data consumes.
  int post_recv(std::uint64_t id) {
    ibv_recv_wr wr{.wr_id = id, .next = nullptr, .sg_list = nullptr, .num_sge = 0};
    ibv_recv_wr* bad_wr = nullptr;
    return ibv_post_recv(qp_.get(), &wr, &bad_wr);
  }

  /// Returns the number of completions, or a negative number on failure.
  int poll(std::span<ibv_wc> completions) {
    return ibv_poll_cq(cq_.get(), static_cast<int>(completions.size()), completions.data());
  }

  /// Asks that the next completion make the event descriptor readable.
  void arm() { (void)ibv_req_notify_cq(cq_.get(), 0); }

  void disarm() {
    ibv_cq* cq = nullptr;
    void* unused = nullptr;
    while (ibv_get_cq_event(channel_.get(), &cq, &unused) == 0) ibv_ack_cq_events(cq, 1);
  }

 private:
  QueuePair() = default;

  MaybeError modify(ibv_qp_attr& attr, int mask) {
    const int cause = ibv_modify_qp(qp_.get(), &attr, mask | IBV_QP_STATE);
    if (cause == 0) return {};
    return verbs_error(cause,
                       text("connect from {} with GID {} (see CCL_IB_HCA and CCL_IB_GID_INDEX)",
                            port_->label(), port_->gid_index));
  }

  std::shared_ptr<const VerbsPort> port_;
  MemoryRegion mr_;
  VerbsHandle<ibv_comp_channel, &ibv_destroy_comp_channel> channel_;
  VerbsHandle<ibv_cq, &ibv_destroy_cq> cq_;
  VerbsHandle<ibv_qp, &ibv_destroy_qp> qp_;
  std::size_t max_inline_ = 0;
};

/// A queue pair that is connected to itself. With it, the NIC reads and writes memory that the CPU
/// may be unable to access.
class Loopback {
 public:
  [[gnu::cold]] static Result<Loopback> create(const std::shared_ptr<const VerbsPort>& port) {
    Result<Mapping> scratch = Mapping::anonymous(2 * probe_bytes);
    if (!scratch) return scratch.error();
    Result<QueuePair> qp = QueuePair::create(port, {scratch->data(), 2 * probe_bytes});
    if (!qp) return qp.error();
    if (MaybeError error = qp->connect(qp->address())) return *error;
    return Loopback{std::move(*scratch), std::move(*qp)};
  }

  /// Makes earlier RDMA writes visible to the GPU, which their completion does not guarantee. A
  /// read from the same memory cannot pass a write on PCIe, so its completion does.
  MaybeError flush(RemoteAddress memory) { return execute(IBV_WR_RDMA_READ, 0, 1, memory); }

  /// Writes a pattern to the start of the memory, and reads it back.
  [[gnu::cold]] MaybeError test(RemoteAddress memory) {
    std::byte* const own = scratch_.data();
    for (std::size_t i = 0; i < probe_bytes; ++i) own[i] = static_cast<std::byte>(i + 1);
    if (MaybeError error = execute(IBV_WR_RDMA_WRITE, 0, probe_bytes, memory)) return error;
    if (MaybeError error = execute(IBV_WR_RDMA_READ, probe_bytes, probe_bytes, memory))
      return error;
    if (std::memcmp(own, own + probe_bytes, probe_bytes) == 0) return {};
    return Error{Errc::system,
                 text("what {} writes to the memory does not arrive", qp_.port().device)};
  }

 private:
  static constexpr std::size_t probe_bytes = 128;

  Loopback(Mapping scratch, QueuePair qp) : scratch_{std::move(scratch)}, qp_{std::move(qp)} {}

  /// Posts one request and polls for it. That takes microseconds, unless the device is broken.
  MaybeError execute(ibv_wr_opcode opcode, std::size_t offset, std::size_t bytes,
                     RemoteAddress memory) {
    ibv_sge sge = QueuePair::make_sge(scratch_.data() + offset, bytes, qp_.buffer().lkey);
    if (const int cause = qp_.post_send({opcode, {&sge, 1}, memory}))
      return verbs_error(cause, "post a request");
    const Clock::time_point deadline = Clock::now() + std::chrono::seconds{5};
    ibv_wc wc{};
    wc.status = IBV_WC_RESP_TIMEOUT_ERR;
    while (qp_.poll({&wc, 1}) == 0 && Clock::now() < deadline) {
    }
    if (wc.status == IBV_WC_SUCCESS) return {};
    return Error{Errc::system, text("{} cannot reach the memory: {}", qp_.port().device,
                                    ibv_wc_status_str(wc.status))};
  }

  Mapping scratch_;
  QueuePair qp_;
};

}  // namespace ccl::inline v1::detail
