#pragma once

#include "connection.hpp"

namespace ccl::inline v1::detail {

/// A link over InfiniBand or RoCE. Each message is one RDMA write with immediate data into the next
/// of the peer's slots. Messages go round robin over the queue pairs, and so over the rails. The
/// immediate data returns credits: it says how many messages its sender has released.
///
/// Nothing polls the memory. Only a completion shows that a message has arrived, and it follows the
/// data even if the memory has relaxed ordering.
class VerbsLink final : public Link {
 public:
  static std::size_t memory_needed(std::size_t largest_payload) {
    return 2 * min_slots * slot_bytes(largest_payload);
  }

  /// The first `planned` ports are those of the plan.
  [[gnu::cold]] static Result<std::unique_ptr<Link>> connect(TransportContext& context,
                                                             const LinkSpec& spec,
                                                             const VerbsPorts& ports,
                                                             std::size_t planned,
                                                             MemoryRegistry& registry) {
    Result<Mapping> memory = Mapping::anonymous(memory_needed(spec.largest_payload));
    if (!memory) return memory.error();
    return std::unique_ptr<Link>{
        new VerbsLink{context, spec, ports, planned, registry, std::move(*memory)}};
  }

  std::byte* reserve(std::size_t /*bytes*/) override {
    const auto is_full = [this] {
      return sent_ - credits_ >= slots_ || sent_ - completed_ >= slots_;
    };
    if (!connected_) return nullptr;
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

  [[nodiscard]] bool can_put() const override {
    return connected_ && connection_.peer(0).landing != 0;
  }

  Message poll() override {
    if (!connected_) return {};
    if (!is_next_visible()) progress();
    if (!is_next_visible()) return {};
    const std::byte* const slot = memory_.data() + received_ % slots_ * slot_bytes_;
    return {reinterpret_cast<const Envelope*>(slot), slot + alignment};
  }

  void release() override {
    // Credits are returned in batches, which still leaves the peer a full window.
    if (++received_ - credits_returned_ < min_slots / 2 || failure_) return;
    submit(0, {IBV_WR_RDMA_WRITE_WITH_IMM,
               {},
               {connection_.peer(0).slots, connection_.peer(0).slots_rkey},
               other_wr_id,
               return_credits() | credit_only_flag});
  }

  bool flush() override {
    if (!connected_ && !continue_connecting()) return false;
    if (completed_ != sent_) progress();
    if (completed_ != sent_ && failure_) errors_.failed(*failure_);
    return completed_ == sent_;
  }

  std::size_t unfinished() override { return sent_ - completed_; }

  Wakeup arm(Need need) override {
    if (!connected_) return connection_.handshake_wakeup();
    if (failure_ && would_block(*this, need)) errors_.failed(*failure_);
    for (Rail& rail : connection_.rails()) {
      rail.completions.arm();
      if (rail.loopback) rail.loopback->completions().arm();
    }
    return connection_.completion_wakeup();
  }

  void disarm() override {
    for (Rail& rail : connection_.rails()) {
      rail.completions.disarm();
      if (rail.loopback) rail.loopback->completions().disarm();
    }
  }

 private:
  static constexpr std::uint64_t min_slots = 2 * window;
  static constexpr std::uint64_t max_slots = 32;
  /// A message takes at most two work requests, and there are fewer credit updates than messages.
  static_assert(3 * max_slots <= queue_pair_depth);
  /// The immediate data holds the credits and these flags.
  static constexpr std::uint32_t credit_only_flag = 1U << 31;
  static constexpr std::uint32_t put_flag = 1U << 30;
  static constexpr std::uint32_t credit_mask = put_flag - 1;
  /// The last work request of a message has its slot's number as its ID. A receive has
  /// `first_recv_id` plus the index of its queue pair.
  static constexpr std::uint64_t other_wr_id = max_slots;
  static constexpr std::uint64_t first_recv_id = max_slots + 1;

  using Rail = VerbsConnection::Rail;

  struct Payload {
    ibv_sge sge;
    bool on_device = false;
  };

  static std::size_t slot_bytes(std::size_t largest_payload) {
    return alignment + round_up(largest_payload, alignment);
  }

  VerbsLink(TransportContext& context, const LinkSpec& spec, const VerbsPorts& ports,
            std::size_t planned, MemoryRegistry& registry, Mapping memory)
      : registry_{registry},
        errors_{context, spec.peer},
        slot_bytes_{slot_bytes(spec.largest_payload)},
        largest_posted_{spec.largest_posted.value_or(spec.largest_payload)},
        memory_{std::move(memory)},
        connection_{context,
                    spec,
                    errors_,
                    ports,
                    planned,
                    registry,
                    {memory_.data(), memory_needed(spec.largest_payload)}} {}

  [[gnu::cold]] bool continue_connecting() {
    connected_ = connection_.advance(first_recv_id);
    arrived_.resize(connection_.size());
    // Puts need no room in the slots. More, smaller slots let enough of them be in flight to cover
    // the round trip and the flush.
    if (can_put() && connection_.own(0).landing != 0) {
      slots_ = std::clamp<std::uint64_t>(min_slots * slot_bytes_ / slot_bytes(largest_posted_),
                                         min_slots, max_slots);
      slot_bytes_ = slot_bytes(largest_posted_);
    }
    return connected_;
  }

  [[nodiscard]] std::byte* outgoing() const {
    return memory_.data() + (slots_ + sent_ % slots_) * slot_bytes_;
  }
  Rail& next_rail() { return connection_.rail_of(sent_); }

  /// Copies a payload into the next send slot.
  Payload copy_to_slot(const std::byte* payload, std::size_t bytes) {
    std::byte* const target = outgoing() + alignment;
    if (payload != target && bytes != 0) std::memcpy(target, payload, bytes);
    return {QueuePair::make_sge(target, bytes, next_rail().slots->lkey)};
  }

  /// Sends a payload from where it is if that memory is registered, and otherwise copies it.
  Payload in_place_or_copy(const std::byte* payload, std::size_t bytes) {
    const auto keys =
        bytes == 0 ? std::nullopt : registry_.find(*next_rail().port, {payload, bytes});
    return keys ? Payload{QueuePair::make_sge(payload, bytes, keys->lkey), keys->on_device}
                : copy_to_slot(payload, bytes);
  }

  /// The payload follows the envelope in the slot, unless it has an `offset` in the peer's landing.
  void send(Envelope envelope, std::size_t bytes_in_slot, Payload payload,
            std::optional<std::size_t> offset) {
    const std::size_t index = sent_ % connection_.size();
    const VerbsConnection::Address& remote = connection_.peer(index);
    const bool puts = offset && payload.sge.length != 0;
    if (puts) {
      submit(index, {IBV_WR_RDMA_WRITE,
                     {&payload.sge, 1},
                     {remote.landing + *offset, remote.landing_rkey},
                     other_wr_id});
    }
    envelope.payload_bytes = bytes_in_slot;
    std::memcpy(outgoing(), &envelope, sizeof envelope);
    std::array sges{QueuePair::make_sge(outgoing(), alignment, next_rail().slots->lkey),
                    payload.sge};
    const std::uint64_t slot = sent_++ % slots_;
    submit(index, {IBV_WR_RDMA_WRITE_WITH_IMM,
                   std::span{sges}.first(bytes_in_slot == 0 ? 1 : 2),
                   {remote.slots + slot * slot_bytes_, remote.slots_rkey},
                   slot,
                   return_credits() | (puts ? put_flag : 0),
                   !payload.on_device});
  }

  std::uint32_t return_credits() {
    return static_cast<std::uint32_t>(credits_returned_ = received_) & credit_mask;
  }

  void submit(std::size_t index, const QueuePair::Request& request) {
    if (const int cause = connection_.queue_pair(index).post_send(request))
      record(connection_.rail_of(index), verbs_error(cause, "post a write"));
  }

  bool is_next_visible() {
    const std::size_t index = received_ % arrived_.size();
    if (arrived_[index] <= received_ / arrived_.size()) return false;
    const std::uint64_t flush = awaited_flush_[received_ % slots_];
    return flush == 0 || connection_.rail_of(index).loopback->flushes_done() >= flush;
  }

  void progress() {
    std::array<ibv_wc, 16> completions;
    for (std::size_t number = 0; number < connection_.rails().size(); ++number) {
      Rail& rail = connection_.rail_of(number);
      int count = 0;
      do {
        count = rail.completions.poll(completions);
        for (int index = 0; index < count; ++index)
          handle_completion(rail, item(completions, index));
      } while (count == count_of(completions));
      if (count < 0) record(rail, {Errc::system, "cannot poll the completion queue"});
      if (!rail.loopback) continue;
      const VerbsConnection::Address& own = connection_.own(number);
      if (MaybeError error = rail.loopback->advance_flushes({own.landing, own.landing_rkey}))
        errors_.failed(*error);
    }
    while (completed_ != sent_ && std::exchange(slot_completed_[completed_ % slots_], false))
      ++completed_;
  }

  void handle_completion(Rail& rail, const ibv_wc& wc) {
    if (wc.status != IBV_WC_SUCCESS) {
      record(rail, completion_error(*rail.port, wc.status));
    } else if (wc.wr_id < max_slots) {
      slot_completed_[wc.wr_id] = true;
    } else if (wc.wr_id >= first_recv_id) {
      const std::size_t index = wc.wr_id - first_recv_id;
      const std::uint32_t immediate = ntohl(wc.imm_data);
      if ((immediate & credit_only_flag) == 0) {
        const std::uint64_t message = arrived_[index]++ * arrived_.size() + index;
        const bool is_on_device = (immediate & put_flag) != 0 && rail.loopback;
        awaited_flush_[message % slots_] = is_on_device ? rail.loopback->request_flush() : 0;
      }
      // Another queue pair may have brought a later count already.
      const std::uint64_t new_credits =
          (immediate - static_cast<std::uint32_t>(credits_)) & credit_mask;
      if (new_credits <= sent_ - credits_) credits_ += new_credits;
      if (const int cause = connection_.queue_pair(index).post_recv(wc.wr_id))
        record(rail, verbs_error(cause, "post a receive"));
    }
  }

  [[gnu::cold]] static Error completion_error(const VerbsPort& port, ibv_wc_status status) {
    if (status != IBV_WC_RETRY_EXC_ERR) return {Errc::system, ibv_wc_status_str(status)};
    return {Errc::timeout,
            text("{}, with CCL_IB_TIMEOUT={} and CCL_IB_RETRY_CNT={}", ibv_wc_status_str(status),
                 int{port.settings.timeout}, int{port.settings.retry_count})};
  }

  /// A failure is only recorded here, and reported once data is missed. A credit update to a peer
  /// that has finished may fail without harm.
  [[gnu::cold]] void record(const Rail& rail, const Error& cause) {
    if (!failure_) failure_ = connection_.on_rail(rail, cause);
  }

  MemoryRegistry& registry_;
  LinkErrorReporter errors_;
  std::uint64_t slots_ = min_slots;
  std::size_t slot_bytes_;
  std::size_t largest_posted_;
  /// The memory holds the slots that the peer writes, and then the slots from which this rank
  /// sends.
  Mapping memory_;
  VerbsConnection connection_;
  bool connected_ = false;
  MaybeError failure_;
  /// Counts the messages that have arrived on each queue pair.
  std::vector<std::uint64_t> arrived_;
  /// For each slot, the number of the flush on its rail that the message waits for, or 0.
  std::array<std::uint64_t, max_slots> awaited_flush_{};
  /// These count the messages that were posted, that have completed here, and that the peer has
  /// released.
  std::uint64_t sent_ = 0;
  std::uint64_t completed_ = 0;
  std::uint64_t credits_ = 0;
  std::array<bool, max_slots> slot_completed_{};
  /// These count the messages that this rank has released, and those for which it has returned
  /// credit.
  std::uint64_t received_ = 0;
  std::uint64_t credits_returned_ = 0;
};

}  // namespace ccl::inline v1::detail
