#pragma once

#include <sys/epoll.h>

#include "../../util/host_device.hpp"
#include "../handshake_socket.hpp"
#include "registry.hpp"

namespace ccl::inline v1::detail {

/// A link over InfiniBand or RoCE. Each message is one RDMA write with immediate data into the next
/// of the peer's slots. Messages go round robin over the rails, which are queue pairs on different
/// NICs. The immediate data returns credits: it says how many messages its sender has released.
class VerbsLink final : public Link {
 public:
  static constexpr std::size_t max_rails = 4;

  static std::size_t memory_needed(std::size_t largest_payload) {
    return 2 * slots * slot_bytes(largest_payload);
  }

  [[gnu::cold]] static Result<std::unique_ptr<Link>> connect(TransportContext& context,
                                                             const LinkSpec& spec,
                                                             const VerbsPorts& ports,
                                                             MemoryRegistry& registry) {
    auto link = std::make_unique<VerbsLink>(context, spec, registry);
    if (MaybeError error = link->init(spec, ports)) return *error;
    return std::unique_ptr<Link>{std::move(link)};
  }

  VerbsLink(TransportContext& context, const LinkSpec& spec, MemoryRegistry& registry)
      : registry_{registry},
        errors_{context, spec.peer},
        handshake_{context, spec, errors_},
        slot_bytes_{slot_bytes(spec.largest_payload)} {}

  std::byte* reserve(std::size_t /*bytes*/) override {
    const auto is_full = [this] {
      return sent_ - credits_ >= slots || sent_ - completed_ >= slots;
    };
    if (state_ != State::connected) return nullptr;
    if (is_full()) progress();
    return is_full() || failure_ ? nullptr : outgoing() + alignment;
  }

  bool post(const Envelope& envelope, const std::byte* payload) override {
    send(envelope, envelope.payload_bytes, copy_to_slot(payload, envelope.payload_bytes), {});
    return false;
  }

  bool lend(const Envelope& envelope, const std::byte* payload) override {
    send(envelope, envelope.payload_bytes, in_place_or_copy(payload, envelope.payload_bytes), {});
    return false;
  }

  bool put(const Envelope& envelope, const std::byte* payload, std::size_t offset) override {
    send(envelope, 0, in_place_or_copy(payload, envelope.payload_bytes), offset);
    return false;
  }

  [[nodiscard]] bool can_put() const override { return peer_.landing != 0; }

  void settle() override {
    const std::size_t index = received_ % rails_.size();
    if (!rails_[index].loopback) return;
    const RemoteAddress landing{own_.landing, own_.rails[index].landing_rkey};
    if (const MaybeError error = rails_[index].loopback->flush(landing)) errors_.failed(*error);
  }

  Message poll() override {
    const auto has_arrived = [this] {
      return rails_[received_ % rails_.size()].arrived > received_ / rails_.size();
    };
    if (state_ != State::connected) return {};
    if (!has_arrived()) progress();
    if (!has_arrived()) return {};
    const std::byte* const slot = memory_.data() + received_ % slots * slot_bytes_;
    return {reinterpret_cast<const Envelope*>(slot), slot + alignment};
  }

  void release() override {
    // Credits are returned in batches of half the slots, which still leaves the peer a full window.
    if (++received_ - credits_returned_ < slots / 2 || failure_) return;
    submit(rails_[0], {IBV_WR_RDMA_WRITE_WITH_IMM,
                       {},
                       {peer_.slots, peer_.rails[0].slots_rkey},
                       other_wr_id,
                       return_credits() | credit_only_flag});
  }

  bool flush() override {
    if (state_ != State::connected && !continue_connecting()) return false;
    if (completed_ != sent_) progress();
    if (completed_ != sent_ && failure_) errors_.failed(*failure_);
    return completed_ == sent_;
  }

  std::size_t unfinished() override { return sent_ - completed_; }

  Wakeup arm(Need need) override {
    if (state_ != State::connected) return handshake_.wakeup();
    if (failure_ && would_block(*this, need)) errors_.failed(*failure_);
    for (Rail& rail : rails_) rail.qp.arm();
    return {events_.get(), POLLIN};
  }

  void disarm() override {
    for (Rail& rail : rails_) rail.qp.disarm();
  }

 private:
  static constexpr std::uint64_t slots = 2 * window;
  /// A message takes at most two work requests, and there are fewer credit updates than messages.
  static_assert(3 * slots <= QueuePair::depth);
  static constexpr std::uint32_t credit_only_flag = 1U << 31;
  /// The last work request of a message has its slot's number as its ID. All others have one of
  /// these.
  static constexpr std::uint64_t recv_wr_id = slots;
  static constexpr std::uint64_t other_wr_id = slots + 1;

  enum class State { exchanging, confirming, connected };

  struct ConnectInfo {
    struct RailAddress {
      QueuePairAddress qp;
      std::uint32_t slots_rkey = 0;
      std::uint32_t landing_rkey = 0;
    };

    std::uint64_t slots = 0;
    std::uint64_t landing = 0;
    std::uint64_t count = 0;
    std::array<RailAddress, max_rails> rails{};
  };

  struct Rail {
    QueuePair qp;
    std::optional<Loopback> loopback{};
    std::uint64_t arrived = 0;
  };

  struct Payload {
    ibv_sge sge;
    bool on_device = false;
  };

  static std::size_t slot_bytes(std::size_t largest_payload) {
    return alignment + round_up(largest_payload, alignment);
  }

  MaybeError init(const LinkSpec& spec, const VerbsPorts& ports) {
    Result<Mapping> memory = Mapping::anonymous(memory_needed(spec.largest_payload));
    if (!memory) return memory.error();
    memory_ = std::move(*memory);
    own_.slots = reinterpret_cast<std::uintptr_t>(memory_.data());
    const auto takes_landing = [&](const auto& port) {
      return registry_.find(*port, spec.landing).has_value();
    };
    const ByteView landing =
        std::all_of(ports.begin(), ports.end(), takes_landing) ? spec.landing : ByteView{};
    own_.landing = reinterpret_cast<std::uintptr_t>(landing.data());
    events_ = Descriptor{::epoll_create1(EPOLL_CLOEXEC)};
    for (const auto& port : ports) {
      if (rails_.size() == max_rails) break;
      if (MaybeError error = add_rail(port, landing)) return error;
    }
    return {};
  }

  MaybeError add_rail(const std::shared_ptr<const VerbsPort>& port, ByteView landing) {
    Result<QueuePair> qp = QueuePair::create(port, {memory_.data(), 2 * slots * slot_bytes_});
    if (!qp) return qp.error();
    Rail& rail = rails_.emplace_back(Rail{std::move(*qp)});
    ConnectInfo::RailAddress& address = own_.rails[own_.count++];
    address = {rail.qp.address(), rail.qp.buffer().rkey};
    epoll_event event{EPOLLIN, {}};
    if (::epoll_ctl(events_.get(), EPOLL_CTL_ADD, rail.qp.event_descriptor(), &event) != 0) {
      return system_error(errno, "cannot watch a completion queue");
    }
    for (int posted = 0; posted < QueuePair::depth; ++posted) {
      if (const int cause = rail.qp.post_recv(recv_wr_id))
        return verbs_error(cause, "post a receive");
    }
    if (landing.empty()) return {};
    const auto keys = registry_.find(*port, landing);
    address.landing_rkey = keys->rkey;
    if (!keys->on_device) return {};
    Result<Loopback> loopback = Loopback::create(port);
    if (!loopback) return loopback.error();
    rail.loopback.emplace(std::move(*loopback));
    return {};
  }

  /// The second exchange ensures that no write reaches a queue pair that is not ready.
  [[gnu::cold]] bool continue_connecting() {
    if (state_ == State::exchanging) {
      if (!handshake_.exchange(std::as_bytes(std::span{&own_, 1}),
                               std::as_writable_bytes(std::span{&peer_, 1})))
        return false;
      while (rails_.size() > max<std::uint64_t>(peer_.count, 1)) rails_.pop_back();
      for (std::size_t index = 0; index < rails_.size(); ++index) {
        if (const MaybeError error = rails_[index].qp.connect(peer_.rails[index].qp))
          errors_.failed(*error);
      }
      state_ = State::confirming;
    }
    std::array<std::byte, 1> ready{};
    if (!handshake_.exchange(ready, ready)) return false;
    handshake_.close();
    state_ = State::connected;
    return true;
  }

  [[nodiscard]] std::byte* outgoing() const {
    return memory_.data() + (slots + sent_ % slots) * slot_bytes_;
  }
  Rail& next_rail() { return rails_[sent_ % rails_.size()]; }

  /// Copies a payload into the next send slot.
  Payload copy_to_slot(const std::byte* payload, std::size_t bytes) {
    std::byte* const target = outgoing() + alignment;
    if (payload != target && bytes != 0) std::memcpy(target, payload, bytes);
    return {QueuePair::make_sge(target, bytes, next_rail().qp.buffer().lkey)};
  }

  /// Sends a payload from where it is if that memory is registered, and otherwise copies it.
  Payload in_place_or_copy(const std::byte* payload, std::size_t bytes) {
    const auto keys =
        bytes == 0 ? std::nullopt : registry_.find(next_rail().qp.port(), {payload, bytes});
    return keys ? Payload{QueuePair::make_sge(payload, bytes, keys->lkey), keys->on_device}
                : copy_to_slot(payload, bytes);
  }

  /// The payload follows the envelope in the slot, unless it has an `offset` in the peer's landing.
  void send(Envelope envelope, std::size_t bytes_in_slot, Payload payload,
            std::optional<std::size_t> offset) {
    Rail& rail = next_rail();
    const ConnectInfo::RailAddress& remote = peer_.rails[sent_ % rails_.size()];
    if (offset && payload.sge.length != 0) {
      submit(rail, {IBV_WR_RDMA_WRITE,
                    {&payload.sge, 1},
                    {peer_.landing + *offset, remote.landing_rkey},
                    other_wr_id});
    }
    envelope.payload_bytes = bytes_in_slot;
    std::memcpy(outgoing(), &envelope, sizeof envelope);
    std::array sges{QueuePair::make_sge(outgoing(), alignment, rail.qp.buffer().lkey), payload.sge};
    const std::uint64_t slot = sent_++ % slots;
    submit(rail, {IBV_WR_RDMA_WRITE_WITH_IMM,
                  std::span{sges}.first(bytes_in_slot == 0 ? 1 : 2),
                  {peer_.slots + slot * slot_bytes_, remote.slots_rkey},
                  slot,
                  return_credits(),
                  !payload.on_device});
  }

  std::uint32_t return_credits() {
    return static_cast<std::uint32_t>(credits_returned_ = received_) & ~credit_only_flag;
  }

  void submit(Rail& rail, const QueuePair::Request& request) {
    const int cause = rail.qp.post_send(request);
    if (cause != 0 && !failure_) failure_ = verbs_error(cause, "post a write");
  }

  void progress() {
    std::array<ibv_wc, 16> completions;
    for (Rail& rail : rails_) {
      int count = 0;
      do {
        count = rail.qp.poll(completions);
        for (int index = 0; index < count; ++index)
          handle_completion(rail, item(completions, index));
      } while (count == count_of(completions));
      if (count < 0 && !failure_)
        failure_ = Error{Errc::system, text("cannot poll {}", rail.qp.port().label())};
    }
    while (completed_ != sent_ && std::exchange(slot_completed_[completed_ % slots], false))
      ++completed_;
  }

  /// A failure is only recorded here, and reported once data is missed. A credit update to a peer
  /// that has finished may fail without harm.
  void handle_completion(Rail& rail, const ibv_wc& wc) {
    if (wc.status != IBV_WC_SUCCESS) {
      const bool no_answer = wc.status == IBV_WC_RETRY_EXC_ERR;
      if (failure_) return;
      failure_ = Error{no_answer ? Errc::timeout : Errc::system,
                       text("RDMA from {} with GID {}: {}", rail.qp.port().label(),
                            rail.qp.port().gid_index, ibv_wc_status_str(wc.status))};
    } else if (wc.wr_id < slots) {
      slot_completed_[wc.wr_id] = true;
    } else if (wc.wr_id == recv_wr_id) {
      const std::uint32_t immediate = ntohl(wc.imm_data);
      if ((immediate & credit_only_flag) == 0) ++rail.arrived;
      // Another rail may have brought a later count already.
      const std::uint64_t new_credits =
          (immediate - static_cast<std::uint32_t>(credits_)) & ~credit_only_flag;
      if (new_credits <= sent_ - credits_) credits_ += new_credits;
      const int cause = rail.qp.post_recv(recv_wr_id);
      if (cause != 0 && !failure_) failure_ = verbs_error(cause, "post a receive");
    }
  }

  MemoryRegistry& registry_;
  LinkErrorReporter errors_;
  HandshakeSocket handshake_;
  std::size_t slot_bytes_;
  /// The memory holds the slots that the peer writes, and then the slots from which this rank
  /// sends.
  Mapping memory_;
  std::vector<Rail> rails_;
  Descriptor events_;
  State state_ = State::exchanging;
  ConnectInfo own_;
  ConnectInfo peer_;
  MaybeError failure_;
  /// These count the messages that were posted, that have completed here, and that the peer has
  /// released.
  std::uint64_t sent_ = 0;
  std::uint64_t completed_ = 0;
  std::uint64_t credits_ = 0;
  std::array<bool, slots> slot_completed_{};
  /// These count the messages that this rank has released, and those for which it has returned
  /// credit.
  std::uint64_t received_ = 0;
  std::uint64_t credits_returned_ = 0;
};

}  // namespace ccl::inline v1::detail
