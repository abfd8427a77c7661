#pragma once

#include "subflow_scheduler.hpp"
#include "tcp_flow.hpp"

namespace ccl::inline v1::detail {

/// Returns nothing if the connection has broken. Linux has had these counters since 4.10.
inline std::optional<SendCounters> send_counters(int socket) {
  // The C library's `tcp_info` may lack these fields, and the kernel's header conflicts with it.
  constexpr std::size_t bytes_acked = 15;
  constexpr std::size_t notsent_bytes = 18;
  constexpr std::size_t delivery_rate = 20;
  constexpr std::size_t busy_time = 21;
  constexpr std::size_t rwnd_limited = 22;
  std::array<std::uint64_t, rwnd_limited + 1> info{};
  socklen_t size = sizeof info;
  const bool is_known = ::getsockopt(socket, IPPROTO_TCP, TCP_INFO, info.data(), &size) == 0;
  if (is_known && (info[0] & 0xff) != TCP_ESTABLISHED) return {};
  return SendCounters{info[bytes_acked], info[busy_time], info[rwnd_limited],
                      static_cast<std::uint32_t>(info[notsent_bytes]), info[delivery_rate]};
}

/// Sends a link's stream. Large frames are striped over the subflows. Small ones stay on the main
/// flow, where each carries the acknowledgement of the peer's last, unless its interface is slow.
class StreamWriter {
 public:
  StreamWriter(TransportContext& context, const LinkSpec& spec, TcpFlow& main,
               LinkErrorReporter& errors)
      : context_{context}, spec_{spec}, main_{main}, errors_{errors}, flow_{&main} {}

  /// Call this once the main flow is connected.
  [[gnu::cold]] void start() {
    PeerRoutes& routes = connector().routes();
    const Interface local = routes.interface_of(main_.socket.get());
    main_.interface = local.device();
    if (connector().interfaces_to(spec_.peer).empty()) announce(main_.interface);
    // Data that the job sends through a VPN must not go round it.
    if (routes.shares_namespace(spec_.peer) || is_virtual(local)) return;
    const bool has_choice = routes.info(spec_.peer).endpoints.network.size() > 1;
    bytes_until_striping_ = has_choice ? 0 : bytes_on_one_flow;
  }

  /// Returns the socket that the next bytes go to.
  [[nodiscard]] int socket() const { return flow_->socket.get(); }

  /// Sends what the sockets take of a frame, from the offset `sent` on. Returns the new offset.
  /// `has_more` promises that another frame follows at once, so that both can share a packet.
  std::size_t write(ByteView head, ByteView body, std::size_t sent, bool has_more) {
    const std::size_t total = head.size() + body.size();
    while (sent < total && !errors_.has_failed()) {
      if (left_ == 0) begin_segment(total - sent, sent == 0 ? total : 0);
      const std::size_t header_left = left_ - min<std::size_t>(left_, header_.bytes);
      const std::size_t end = sent + left_ - header_left;
      std::array<iovec, 3> parts{
          part_of(std::as_bytes(std::span{&header_, 1}), sizeof header_ - header_left,
                  sizeof header_),
          part_of(head, sent, end),
          part_of(body, sent - min(sent, head.size()), end - min(end, head.size()))};
      const bool continues = has_more && header_.next_flow == flow_->number;
      const std::size_t taken =
          errors_.check(send_parts(flow_->socket.get(), parts, continues), flow_->ends);
      sent += taken - min(taken, header_left);
      left_ -= taken;
      if (left_ != 0) break;
      if (header_.next_flow != flow_->number)
        flow_ = find_flow(main_, subflows_, header_.next_flow);
    }
    return sent;
  }

 private:
  static constexpr std::size_t min_striped_bytes = 16 << 10;
  /// With only one path, subflows are worth their descriptors only on a link that carries much.
  static constexpr std::size_t bytes_on_one_flow = 4 << 20;
  static constexpr std::size_t never = ~std::size_t{0};

  static iovec part_of(ByteView bytes, std::size_t begin, std::size_t end) {
    end = min(end, bytes.size());
    begin = min(begin, end);
    return {const_cast<std::byte*>(bytes.data()) + begin, end - begin};
  }

  [[nodiscard]] Connector& connector() const { return context_.membership().connector(); }

  [[nodiscard]] std::uint64_t topic(int number) const {
    return subflow_topic(spec_.channel, context_.rank(), spec_.peer, number);
  }

  /// `frame_bytes` is 0 unless the segment is the first of its frame. The next segment's flow is
  /// chosen now, as if it were of this kind. If it is not, an empty segment corrects that.
  void begin_segment(std::size_t bytes, std::size_t frame_bytes) {
    if (frame_bytes != 0) is_large_ = frame_bytes >= min_striped_bytes;
    int next = small_flow_;
    if (!is_large_) {
      small_segments_ += flow_ != &main_ ? 1 : 0;
    } else if (scheduler_ || may_start_striping(bytes)) {
      review();
      const std::size_t limit = scheduler_->segment_bytes();
      if (bytes > limit + limit / 2) bytes = limit;
      const bool has_share = scheduler_->has_share(flow_->number);
      if (has_share) scheduler_->assign(flow_->number, bytes);
      next = scheduler_->next(bytes);
      if (!has_share && next != main_flow) bytes = 0;
      small_segments_ -= 2;
    }
    header_ = {static_cast<std::uint32_t>(bytes), next};
    left_ = sizeof header_ + bytes;
  }

  bool may_start_striping(std::size_t bytes) {
    if (bytes_until_striping_ == never) return false;
    if (bytes_until_striping_ > bytes) {
      bytes_until_striping_ -= bytes;
      return false;
    }
    scheduler_ = std::make_unique<SubflowScheduler>();
    for (int path = 0; path < max_paths; ++path) request(path);
    return true;
  }

  [[gnu::cold]] void request(int number) {
    const std::uint64_t bit = std::uint64_t{1} << number;
    if ((std::exchange(requested_, requested_ | bit) & bit) == 0)
      connector().dial(spec_.peer, SocketKind::network, topic(number));
  }

  /// Takes in new subflows, and has the scheduler evaluate the old ones now and then.
  void review() {
    const Clock::time_point now = Clock::now();
    if (now < next_review_ && scheduler_->has_share(flow_->number)) return;
    next_review_ = now + SubflowScheduler::period / 10;
    for (int number = 0; Socket socket = connector().take_subflow(spec_.peer, topic(0), number);)
      open_subflow(socket, number);
    bool has_changed = false;
    for (TcpFlow& flow : subflows_) {
      const std::optional<SendCounters> counters = send_counters(flow.socket.get());
      if (!counters) {
        // If the subflow has lost data, the receiver finds out.
        has_changed = has_changed || scheduler_->has_share(flow.number);
        if (flow.is_proven) scheduler_->remove(flow.number);
      } else if (flow.is_proven) {
        scheduler_->observe(flow.number, *counters);
      } else if (counters->acknowledged_bytes >= proof_bytes) {
        scheduler_->add(flow.number, flow.reported_speed, *counters);
        flow.is_proven = has_changed = true;
      }
    }
    // A flow that carries mostly small frames is busy waiting for acknowledgements, and one that
    // shares its path with the main flow's backlog is slowed by that.
    const bool is_main_busy =
        send_counters(main_.socket.get()).value_or(SendCounters{}).unsent_bytes != 0;
    if (std::exchange(small_segments_, 0) > 0 || is_main_busy) scheduler_->discard();
    if (scheduler_->evaluate(now) || has_changed) follow_scheduler();
  }

  [[gnu::cold]] void open_subflow(Socket& socket, int number) {
    if (send_some(socket.get(), Bytes(padding_bytes)).bytes != padding_bytes) return;
    const Interface local = connector().routes().interface_of(socket.get());
    TcpFlow& flow = subflows_.emplace_back();
    flow.attach(std::move(socket), number, true);
    flow.interface = local.device();
    flow.reported_speed = local.speed;
  }

  [[gnu::cold]] void follow_scheduler() {
    std::string names;
    small_flow_ = main_flow;
    bool is_main_fast = false;
    for (int path = 0; path < max_paths; ++path) {
      if (!scheduler_->is_preferred(path)) continue;
      const std::string& name = find_flow(main_, subflows_, path)->interface;
      if (names.empty()) small_flow_ = path;
      if (text(", {},", names).find(text(", {},", name)) == std::string::npos)
        append_listed(names, name);
      is_main_fast = is_main_fast || name == main_.interface;
      for (int i = 1; i < scheduler_->wanted_per_path(); ++i) request(path + i * max_paths);
    }
    if (is_main_fast) small_flow_ = main_flow;
    announce(names.empty() ? main_.interface : names);
  }

  [[gnu::cold]] void announce(const std::string& names) {
    if (std::exchange(announced_, names) == names || connector().interfaces_to(spec_.peer) == names)
      return;
    connector().set_interfaces_to(spec_.peer, names);
    context_.membership().log.info("sends to rank {} over {}", spec_.peer, names);
  }

  TransportContext& context_;
  const LinkSpec& spec_;
  TcpFlow& main_;
  LinkErrorReporter& errors_;

  TcpFlow* flow_;
  SegmentHeader header_;
  std::size_t left_ = 0;  ///< The unsent bytes of the segment, with its header.
  bool is_large_ = false;
  int small_flow_ = main_flow;
  /// The small segments on subflows since the last review, less two for each large one.
  std::int64_t small_segments_ = 0;

  std::size_t bytes_until_striping_ = never;
  std::unique_ptr<SubflowScheduler> scheduler_;
  std::list<TcpFlow> subflows_;
  std::uint64_t requested_ = 0;  ///< A bit for each subflow.
  Clock::time_point next_review_;
  std::string announced_;
};

}  // namespace ccl::inline v1::detail
