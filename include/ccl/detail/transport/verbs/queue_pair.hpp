#pragma once

#include <fcntl.h>

#include "../../util/deadline.hpp"
#include "port.hpp"

namespace ccl::inline v1::detail {

/// What the other end needs to connect to a queue pair.
struct QueuePairAddress {
  Gid gid{};
  std::uint32_t qpn = 0;
  std::uint16_t lid = 0;
  std::uint16_t mtu = 0;
};

/// An address in registered memory, with the key by which a NIC may access it.
struct RemoteAddress {
  std::uint64_t address = 0;
  std::uint32_t rkey = 0;
};

/// The depth of each queue pair's send queue and of its receive queue.
inline constexpr int queue_pair_depth = 96;

/// A completion queue, with a descriptor to sleep on.
class CompletionQueue {
 public:
  [[gnu::cold]] static Result<CompletionQueue> create(const VerbsPort& port, int queue_pairs) {
    CompletionQueue queue;
    queue.channel_.reset(ibv_create_comp_channel(port.context.get()));
    if (queue.channel_ && ::fcntl(queue.channel_->fd, F_SETFL, O_NONBLOCK) == 0) {
      queue.cq_.reset(ibv_create_cq(port.context.get(), 2 * queue_pair_depth * queue_pairs, nullptr,
                                    queue.channel_.get(), 0));
    }
    if (!queue.cq_) return verbs_error(errno, text("make a completion queue on {}", port.label()));
    return queue;
  }

  [[nodiscard]] ibv_cq* get() const { return cq_.get(); }
  [[nodiscard]] int event_descriptor() const { return channel_->fd; }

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
  CompletionQueue() = default;

  VerbsHandle<ibv_comp_channel, &ibv_destroy_comp_channel> channel_;
  VerbsHandle<ibv_cq, &ibv_destroy_cq> cq_;
};

/// One end of a reliable connection. Its port and its completion queue must outlive it.
class QueuePair {
 public:
  [[gnu::cold]] static Result<QueuePair> create(const VerbsPort& port,
                                                const CompletionQueue& completions) {
    QueuePair qp{port};
    // No query tells how much a device can inline, so this tries several sizes.
    for (const std::uint32_t max_inline : {256U, 64U, 0U}) {
      ibv_qp_init_attr init_attr{};
      init_attr.send_cq = init_attr.recv_cq = completions.get();
      init_attr.cap = {queue_pair_depth, queue_pair_depth, 2, 1, max_inline};
      init_attr.qp_type = IBV_QPT_RC;
      qp.qp_.reset(ibv_create_qp(port.pd.get(), &init_attr));
      qp.max_inline_ = max_inline;
      if (qp.qp_) return qp;
    }
    return verbs_error(errno, text("make a queue pair on {}", port.label()));
  }

  [[nodiscard]] QueuePairAddress address() const {
    return {port_->subnet.gid, qp_->qp_num, port_->port_attr.lid,
            static_cast<std::uint16_t>(port_->port_attr.active_mtu)};
  }

  /// Takes the queue pair through its states. Returns false if a step has timed out, as ARP does on
  /// a busy fabric, and the call must be repeated. Like NCCL, it tries again 34 times and waits
  /// 100 ms longer each time, but it does not wait past the deadline.
  [[gnu::cold]] Result<bool> connect(const QueuePairAddress& peer, Clock::time_point deadline) {
    constexpr int max_retries = 34;
    constexpr std::chrono::milliseconds pause{100};
    if (Clock::now() < retry_at_) return false;
    for (; step_ < steps.size(); ++step_, timeouts_ = 0) {
      ibv_qp_attr attr = attributes(peer);
      attr.qp_state = steps[step_].state;
      const int cause = std::abs(ibv_modify_qp(qp_.get(), &attr, steps[step_].mask | IBV_QP_STATE));
      if (cause == 0) continue;
      retry_at_ = Clock::now() + ++timeouts_ * pause;
      if (cause == ETIMEDOUT && timeouts_ <= max_retries && retry_at_ < deadline) return false;
      return verbs_error(cause, text("move the queue pair to {} in {} {}", steps[step_].name,
                                     timeouts_, timeouts_ == 1 ? "try" : "tries"));
    }
    return true;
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

 private:
  struct Step {
    ibv_qp_state state;
    const char* name;
    int mask;
  };

  static constexpr std::array<Step, 3> steps{
      {{IBV_QPS_INIT, "INIT", IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
       {IBV_QPS_RTR, "RTR",
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
            IBV_QP_MIN_RNR_TIMER},
       {IBV_QPS_RTS, "RTS",
        IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
            IBV_QP_MAX_QP_RD_ATOMIC}}};

  explicit QueuePair(const VerbsPort& port) : port_{&port} {}

  /// Returns the attributes of all steps. Each step's mask picks its own.
  [[nodiscard]] ibv_qp_attr attributes(const QueuePairAddress& peer) const {
    const QueuePairAddress own = address();
    const QueuePairSettings& settings = port_->settings;
    ibv_qp_attr attr{};
    attr.port_num = port_->number;
    attr.pkey_index = settings.pkey_index;
    attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    attr.path_mtu = static_cast<ibv_mtu>(std::min(own.mtu, peer.mtu));
    attr.dest_qp_num = peer.qpn;
    attr.max_dest_rd_atomic = 1;
    attr.min_rnr_timer = 12;
    attr.ah_attr.dlid = peer.lid;
    attr.ah_attr.sl = settings.service_level;
    attr.ah_attr.port_num = port_->number;
    if (port_->is_ethernet() || !port_->subnet.contains(peer.gid) ||
        (port_->port_attr.flags & IBV_QPF_GRH_REQUIRED) != 0) {
      attr.ah_attr.is_global = 1;
      attr.ah_attr.grh.dgid = std::bit_cast<ibv_gid>(peer.gid);
      attr.ah_attr.grh.sgid_index = static_cast<std::uint8_t>(port_->gid_index);
      attr.ah_attr.grh.hop_limit = 255;
      if (port_->is_ethernet()) attr.ah_attr.grh.traffic_class = settings.traffic_class;
    }
    attr.timeout = settings.timeout;
    attr.retry_cnt = settings.retry_count;
    attr.rnr_retry = 7;
    attr.max_rd_atomic = 1;
    return attr;
  }

  const VerbsPort* port_;
  VerbsHandle<ibv_qp, &ibv_destroy_qp> qp_;
  std::size_t max_inline_ = 0;
  std::size_t step_ = 0;
  int timeouts_ = 0;
  Clock::time_point retry_at_;
};

}  // namespace ccl::inline v1::detail
