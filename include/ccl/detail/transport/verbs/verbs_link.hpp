#pragma once

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "../../util/host_device.hpp"
#include "../handshake_socket.hpp"
#include "registry.hpp"

namespace ccl::inline v1::detail {

/// Each message is one RDMA write into the next of the peer's slots. Messages take turns at the
/// rails, which are connections on different NICs. A write's immediate value tells how many
/// messages its sender has released, which is what lets the other end go on.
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
    if (MaybeError error = link->prepare(spec, ports)) return *error;
    return std::unique_ptr<Link>{std::move(link)};
  }

  VerbsLink(TransportContext& context, const LinkSpec& spec, MemoryRegistry& registry)
      : registry_{registry},
        alarm_{context, spec.peer},
        handshake_{context, spec, alarm_},
        slot_bytes_{slot_bytes(spec.largest_payload)} {}

  std::byte* reserve(std::size_t /*bytes*/) override {
    const auto is_full = [this] {
      return sent_ - credited_ >= slots || sent_ - finished_ >= slots;
    };
    if (stage_ != Stage::connected) return nullptr;
    if (is_full()) progress();
    return is_full() || failure_ ? nullptr : outgoing() + alignment;
  }

  bool post(const Envelope& envelope, const std::byte* payload) override {
    send(envelope, envelope.payload_bytes, stage(payload, envelope.payload_bytes), {});
    return false;
  }

  bool lend(const Envelope& envelope, const std::byte* payload) override {
    send(envelope, envelope.payload_bytes, borrow(payload, envelope.payload_bytes), {});
    return false;
  }

  bool put(const Envelope& envelope, const std::byte* payload, std::size_t offset) override {
    send(envelope, 0, borrow(payload, envelope.payload_bytes), offset);
    return false;
  }

  [[nodiscard]] bool can_put() const override { return peer_.landing != 0; }

  void settle() override {
    const std::size_t index = received_ % rails_.size();
    if (!rails_[index].loopback) return;
    const KeyedAddress landing{own_.landing, own_.rails[index].landing_key};
    if (const MaybeError error = rails_[index].loopback->flush(landing)) alarm_.failed(*error);
  }

  Message poll() override {
    const auto has_arrived = [this] {
      return rails_[received_ % rails_.size()].arrived > received_ / rails_.size();
    };
    if (stage_ != Stage::connected) return {};
    if (!has_arrived()) progress();
    if (!has_arrived()) return {};
    const std::byte* const slot = memory_.data() + received_ % slots * slot_bytes_;
    return {reinterpret_cast<const Envelope*>(slot), slot + alignment};
  }

  void release() override {
    // The peer may be left short by less than half the slots, which still leaves it the window.
    if (++received_ - told_ < slots / 2 || failure_) return;
    submit(rails_[0], {IBV_WR_RDMA_WRITE_WITH_IMM,
                       {},
                       {peer_.slots, peer_.rails[0].slots_key},
                       aside_id,
                       tell() | only_credit});
  }

  bool flush() override {
    if (stage_ != Stage::connected && !shake_hands()) return false;
    if (finished_ != sent_) progress();
    if (finished_ != sent_ && failure_) alarm_.failed(*failure_);
    return finished_ == sent_;
  }

  std::size_t unfinished() override { return sent_ - finished_; }

  Wakeup arm(Need need) override {
    if (stage_ != Stage::connected) return handshake_.wakeup();
    if (failure_ && lacks(*this, need)) alarm_.failed(*failure_);
    for (Rail& rail : rails_) rail.pair.arm();
    return {events_.get(), POLLIN};
  }

  void disarm() override {
    for (Rail& rail : rails_) rail.pair.disarm();
  }

 private:
  static constexpr std::uint64_t slots = 2 * window;
  /// A message takes two requests at most, and there are fewer credits than messages.
  static_assert(3 * slots <= QueuePair::depth);
  static constexpr std::uint32_t only_credit = 1U << 31;
  /// What completed, where it is not the end of a message, which has its slot's number.
  static constexpr std::uint64_t arrival_id = slots;
  static constexpr std::uint64_t aside_id = slots + 1;

  enum class Stage { greeting, confirming, connected };

  struct Greeting {
    struct RailAddress {
      QueuePairAddress pair;
      std::uint32_t slots_key = 0;
      std::uint32_t landing_key = 0;
    };

    std::uint64_t slots = 0;
    std::uint64_t landing = 0;
    std::uint64_t count = 0;
    std::array<RailAddress, max_rails> rails{};
  };

  struct Rail {
    std::shared_ptr<const VerbsPort> port;
    MemoryRegion region;
    QueuePair pair;
    std::optional<Loopback> loopback{};
    std::uint64_t arrived = 0;
  };

  struct Payload {
    ibv_sge piece;
    bool on_device = false;
  };

  static std::size_t slot_bytes(std::size_t largest_payload) {
    return alignment + round_up(largest_payload, alignment);
  }

  MaybeError prepare(const LinkSpec& spec, const VerbsPorts& ports) {
    const std::size_t bytes = memory_needed(spec.largest_payload);
    Result<Mapping> memory = Mapping::anonymous(bytes);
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
      Result<MemoryRegion> region =
          port->pin({.bytes = {memory_.data(), bytes}, .is_landing = true});
      if (!region) return region.error();
      Result<QueuePair> pair = QueuePair::create(port);
      if (!pair) return pair.error();
      Rail& rail = rails_.emplace_back(Rail{port, std::move(*region), std::move(*pair)});
      own_.rails[own_.count] = {rail.pair.address(), rail.region->rkey};
      if (MaybeError error = equip(rail, landing, own_.rails[own_.count++].landing_key))
        return error;
    }
    return {};
  }

  MaybeError equip(Rail& rail, ByteView landing, std::uint32_t& landing_key) {
    epoll_event event{EPOLLIN, {}};
    if (::epoll_ctl(events_.get(), EPOLL_CTL_ADD, rail.pair.event_descriptor(), &event) != 0) {
      return system_error(errno, "cannot watch a completion queue");
    }
    for (int posted = 0; posted < QueuePair::depth; ++posted) {
      if (const int cause = rail.pair.expect(arrival_id))
        return verbs_error(cause, "post a receive");
    }
    if (landing.empty()) return {};
    const auto keys = registry_.find(*rail.port, landing);
    landing_key = keys->remote;
    if (!keys->on_device) return {};
    Result<Loopback> loopback = Loopback::create(rail.port);
    if (!loopback) return loopback.error();
    rail.loopback.emplace(std::move(*loopback));
    return {};
  }

  /// The second exchange keeps a write from meeting a queue pair that is not ready.
  [[gnu::cold]] bool shake_hands() {
    if (stage_ == Stage::greeting) {
      if (!handshake_.exchange(std::as_bytes(std::span{&own_, 1}),
                               std::as_writable_bytes(std::span{&peer_, 1})))
        return false;
      while (rails_.size() > max<std::uint64_t>(peer_.count, 1)) rails_.pop_back();
      for (std::size_t index = 0; index < rails_.size(); ++index) {
        if (const MaybeError error = rails_[index].pair.connect(peer_.rails[index].pair))
          alarm_.failed(*error);
      }
      stage_ = Stage::confirming;
    }
    std::array<std::byte, 1> ready{};
    if (!handshake_.exchange(ready, ready)) return false;
    handshake_.close();
    stage_ = Stage::connected;
    return true;
  }

  [[nodiscard]] std::byte* outgoing() const {
    return memory_.data() + (slots + sent_ % slots) * slot_bytes_;
  }
  Rail& next_rail() { return rails_[sent_ % rails_.size()]; }

  Payload stage(const std::byte* payload, std::size_t bytes) {
    std::byte* const room = outgoing() + alignment;
    if (payload != room && bytes != 0) std::memcpy(room, payload, bytes);
    return {QueuePair::piece(room, bytes, next_rail().region->lkey)};
  }

  Payload borrow(const std::byte* payload, std::size_t bytes) {
    const auto keys =
        bytes == 0 ? std::nullopt : registry_.find(*next_rail().port, {payload, bytes});
    return keys ? Payload{QueuePair::piece(payload, bytes, keys->local), keys->on_device}
                : stage(payload, bytes);
  }

  /// The payload follows the envelope, unless it has an offset in the landing.
  void send(Envelope envelope, std::size_t bytes_in_slot, Payload payload,
            std::optional<std::size_t> offset) {
    Rail& rail = next_rail();
    const Greeting::RailAddress& remote = peer_.rails[sent_ % rails_.size()];
    if (offset && payload.piece.length != 0) {
      submit(rail, {IBV_WR_RDMA_WRITE,
                    {&payload.piece, 1},
                    {peer_.landing + *offset, remote.landing_key},
                    aside_id});
    }
    envelope.payload_bytes = bytes_in_slot;
    std::memcpy(outgoing(), &envelope, sizeof envelope);
    std::array pieces{QueuePair::piece(outgoing(), alignment, rail.region->lkey), payload.piece};
    const std::uint64_t slot = sent_++ % slots;
    submit(rail, {IBV_WR_RDMA_WRITE_WITH_IMM,
                  std::span{pieces}.first(bytes_in_slot == 0 ? 1 : 2),
                  {peer_.slots + slot * slot_bytes_, remote.slots_key},
                  slot,
                  tell(),
                  !payload.on_device});
  }

  std::uint32_t tell() { return static_cast<std::uint32_t>(told_ = received_) & ~only_credit; }

  void submit(Rail& rail, const QueuePair::Request& request) {
    const int cause = rail.pair.post(request);
    if (cause != 0 && !failure_) failure_ = verbs_error(cause, "post a write");
  }

  void progress() {
    std::array<ibv_wc, 16> completions;
    for (Rail& rail : rails_) {
      int count = 0;
      do {
        count = rail.pair.poll(completions);
        for (int index = 0; index < count; ++index) complete(rail, item(completions, index));
      } while (count == count_of(completions));
      if (count < 0 && !failure_)
        failure_ = Error{Errc::system, text("cannot poll {}", rail.port->label())};
    }
    while (finished_ != sent_ && std::exchange(written_[finished_ % slots], false)) ++finished_;
  }

  /// A failure counts only when something is missed: a peer that has finished takes no credit.
  void complete(Rail& rail, const ibv_wc& completion) {
    if (completion.status != IBV_WC_SUCCESS) {
      const bool silent = completion.status == IBV_WC_RETRY_EXC_ERR;
      if (failure_) return;
      failure_ = Error{silent ? Errc::timeout : Errc::system,
                       text("RDMA from {} with GID {}: {}", rail.port->label(),
                            rail.port->gid_index, ibv_wc_status_str(completion.status))};
    } else if (completion.wr_id < slots) {
      written_[completion.wr_id] = true;
    } else if (completion.wr_id == arrival_id) {
      const std::uint32_t immediate = ntohl(completion.imm_data);
      if ((immediate & only_credit) == 0) ++rail.arrived;
      // Another rail may have brought a later count already.
      const std::uint64_t gain = (immediate - static_cast<std::uint32_t>(credited_)) & ~only_credit;
      if (gain <= sent_ - credited_) credited_ += gain;
      const int cause = rail.pair.expect(arrival_id);
      if (cause != 0 && !failure_) failure_ = verbs_error(cause, "post a receive");
    }
  }

  MemoryRegistry& registry_;
  LinkAlarm alarm_;
  HandshakeSocket handshake_;
  std::size_t slot_bytes_;
  /// The slots that the peer writes, and then those that are sent from.
  Mapping memory_;
  std::vector<Rail> rails_;
  Descriptor events_;
  Stage stage_ = Stage::greeting;
  Greeting own_;
  Greeting peer_;
  MaybeError failure_;
  /// Messages that were posted, that have left their slots here, and that the peer has released.
  std::uint64_t sent_ = 0;
  std::uint64_t finished_ = 0;
  std::uint64_t credited_ = 0;
  std::array<bool, slots> written_{};
  /// Messages that were released, and how many of those the peer knows of.
  std::uint64_t received_ = 0;
  std::uint64_t told_ = 0;
};

}  // namespace ccl::inline v1::detail
