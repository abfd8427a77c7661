#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "../os/timed_copier.hpp"
#include "../reduce/host_reducer.hpp"
#include "../tuning/cost_model.hpp"
#include "cached_plan.hpp"
#include "link_table.hpp"

namespace ccl::inline v1::detail {

/// What an operation is waiting for.
struct Blocker {
  Link* link = nullptr;
  int peer = -1;
  Need need = Need::message;
};

/// A message of another call than this rank's.
struct Disagreement {
  Signature own;
  int peer;
  Signature other;
};

/// One call on host memory, as a state machine: `advance` does what it can without waiting. It is
/// reused from call to call, so that it stops allocating.
class HostOperation {
 public:
  /// Starts a call that is like one of the latest short ones, if it is. The arguments must outlive
  /// the operation.
  bool repeat(const Call& call, const Reducer& reducer) {
    const PlanCache::Entry* const known = call.parts.empty() ? plan_cache_.find(call) : nullptr;
    if (known == nullptr) return false;
    begin(call, reducer, known->pattern, 1);
    channels_[0].play(known->script);
    return true;
  }

  /// Starts any call. Channel i runs at `places[i]`, over the links of channel `first_link_id + i`.
  [[gnu::noinline]] void start(const Call& call, const Reducer& reducer, const Choice& choice,
                               std::span<const Position> places, LinkTable& links,
                               int first_link_id) {
    rank_ = places[0].rank;
    const int size = places[0].size;
    const int peers = call.is_transfer() ? 1 : size - 1;
    if (count_of(channels_) < choice.channels)
      channels_.resize(static_cast<std::size_t>(choice.channels));
    operands_.resize(static_cast<std::size_t>(peers) + 2);
    begin(call, reducer, choice.pattern, choice.channels);
    slicing_ = slice_call(
        call, pattern_, size,
        {choice.channels, reducer.granule, max<std::uint64_t>(choice.chunk, reducer.granule)});
    const Schedule schedule = call.schedule(pattern_);
    for (int index = 0; index < choice.channels; ++index) {
      const Position& place = item(places, index);
      connect(schedule, place, links, first_link_id + index);
      Channel& channel = item(channels_, index);
      channel.cursor.emplace(schedule, place, slicing_.rounds);
      channel.links = &links.row(first_link_id + index);
      channel.index = index;
      channel.current.reserve(peers);
    }
    if (halted_) return;
    uncached_output_ = links.in_memory() && outgrows_cache(call, peers);
    if (uncached_output_) draft_.resize(max<std::size_t>(draft_.size(), slicing_.slice_bytes));
    if (choice.channels == 1 && slicing_.rounds == 1 && call.parts.empty()) {
      CachedPlan& script = plan_cache_.add(call, pattern_, peers);
      while (write_step(channels_[0], script)) {
      }
      channels_[0].play(script);
    } else {
      for (Channel& channel : used_channels()) refill(channel);
    }
  }

  /// Returns whether anything moved.
  bool advance() {
    moved_ = false;
    if (halted_) return false;
    if (!unflushed_.empty()) flush();
    running_ = false;
    for (Channel& channel : used_channels()) {
      while (channel.running() && !halted_ && run(channel, *channel.beat)) {
        channel.ready = 0;
        moved_ = has_begun_ = true;
        if (++channel.beat != channel.end || !channel.cursor) continue;
        refill(channel);
        // In an exchange, the two directions take turns.
        if (is_transfer(pattern_)) break;
      }
      running_ = running_ || channel.running();
    }
    return moved_;
  }

  [[nodiscard]] Pattern pattern() const { return pattern_; }
  /// Whether it has sent or taken a message.
  [[nodiscard]] bool has_begun() const { return has_begun_ || halted_; }

  /// After `advance`.
  [[nodiscard]] bool done() const { return !running_ && unflushed_.empty(); }

  /// Whether it has stopped for good, on an error or a disagreement.
  [[nodiscard]] bool halted() const { return halted_; }
  [[nodiscard]] const MaybeError& error() const { return error_; }
  [[nodiscard]] std::optional<Disagreement> take_disagreement() {
    return std::exchange(disagreement_, {});
  }

  void list_blockers(std::vector<Blocker>& out) const {
    if (halted_) return;
    for (const Channel& channel : std::span{channels_.data(), channel_count_}) {
      if (channel.running()) out.push_back(channel.blocker);
    }
    for (const Blocker& blocker : unflushed_) out.push_back(blocker);
  }

 private:
  /// In an envelope's tag, it follows the signature.
  static constexpr std::size_t weight_word = sizeof(Signature) / sizeof(std::uint64_t);

  /// Copying less is quicker than looking up whether it is registered.
  static constexpr std::size_t min_lent_bytes = 4096;

  struct Channel {
    const ResolvedStep* beat = nullptr;
    const ResolvedStep* end = nullptr;
    const StepPeer* parties = nullptr;
    /// How many of the beat's sources are known to be ready.
    int ready = 0;
    Blocker blocker{};
    /// While there are steps that no script has yet. `current` then takes one at a time.
    std::optional<Cursor<>> cursor{};
    CachedPlan current{};
    const LinkTable::Row* links = nullptr;
    int index = 0;

    [[nodiscard]] bool running() const { return beat != end; }

    void play(const CachedPlan& script) {
      beat = script.beats.data();
      end = beat + script.beats.size();
      parties = script.parties.data();
    }
  };

  std::span<Channel> used_channels() { return {channels_.data(), channel_count_}; }

  void begin(const Call& call, const Reducer& reducer, Pattern pattern, int channels) {
    call_ = &call;
    reducer_ = &reducer;
    pattern_ = pattern;
    channel_count_ = static_cast<std::size_t>(channels);
    uncached_output_ = has_begun_ = false;
    std::memcpy(envelope_.tag.data(), &call.signature, sizeof call.signature);
  }

  bool write_step(Channel& channel, CachedPlan& script) const {
    if (!channel.cursor) return false;
    if (!channel.cursor->advance()) {
      channel.cursor.reset();
      return false;
    }
    StepResolver{call_->signature, slicing_, *channel.links, rank_, channel.index}.append(
        *channel.cursor, script);
    return true;
  }

  [[gnu::noinline]] void refill(Channel& channel) const {
    channel.current.clear();
    while (write_step(channel, channel.current) && channel.current.beats.empty()) {
    }
    channel.play(channel.current);
  }

  /// Whether writing the output past the caches could pay. In place, it has just been read.
  [[nodiscard]] bool outgrows_cache(const Call& call, int peers) const {
    constexpr std::uint64_t min_bytes = 4 << 20;
    if (slicing_.total < min_bytes) return false;
    const bool was_read =
        call.signature.op != OpCode::none || info_of(pattern_).collective == Collective::all_to_all;
    if (was_read && call.input == call.output) return false;
    static const std::uint64_t cache = cache_bytes();
    return 2 * slicing_.total > cache / static_cast<std::uint64_t>(peers + 1);
  }

  /// All at the start: a peer may need this end to connect before it can take its first step.
  void connect(Schedule schedule, const Position& place, LinkTable& links, int link_id) {
    const LinkTable::Row& row = links.row(link_id);
    if (!is_transfer(schedule.pattern) && row.linked == place.size - 1) return;
    for (Cursor cursor{schedule, place, 1}; cursor.advance();) {
      for (const Peers& peers : {cursor.step().from, cursor.step().to}) {
        for (int i = 0; i < peers.count() && !halted_; ++i) {
          if (Link* const known = row[peers[i]]) {
            // A receive that was withdrawn may have left it connecting.
            if (schedule.pattern == algorithm_id<Receive>)
              unflushed_.push_back({known, peers[i], Need::flush});
            continue;
          }
          const Result<Link*> link = links.connect(link_id, peers[i]);
          if (link) {
            unflushed_.push_back({*link, peers[i], Need::flush});
          } else {
            error_ = link.error();
            halted_ = true;
          }
        }
      }
    }
  }

  void flush() {
    const auto finished = [](const Blocker& blocker) { return blocker.link->flush(); };
    moved_ = std::erase_if(unflushed_, finished) != 0;
  }

  bool run(Channel& channel, const ResolvedStep& beat) {
    const StepPeer* const sources = channel.parties + beat.first_party;
    const StepPeer* const targets = sources + beat.sources;
    const int known_ready = channel.ready;
    for (; channel.ready < beat.sources; ++channel.ready, moved_ = true) {
      if (!take_operand(channel, beat, sources[channel.ready])) return false;
    }
    std::byte* room = nullptr;
    for (int i = 0; i < beat.targets; ++i) {
      room = targets[i].link->reserve(beat.bytes);
      if (room != nullptr) continue;
      channel.blocker = {targets[i].link, targets[i].peer, Need::room};
      return false;
    }
    // The channels share the list of operands, so those found in an earlier turn are fetched again.
    for (int i = 0; i < known_ready; ++i) take_operand(channel, beat, sources[i]);
    if (beat.load) item(operands_, beat.own_position) = {input(beat), call_->weight};

    const std::byte* const result = beat.reduces ? reduce(beat, room) : operands_[0].data;
    const bool shares = beat.outbox != nullptr && beat.outbox->suits(beat.bytes);
    const std::byte* const payload = shares ? beat.outbox->put(result, beat.bytes) : result;
    for (int i = 0; i < beat.targets; ++i) post(beat, targets[i], payload);
    if (shares) beat.outbox->claim_next(beat.bytes);
    if (beat.store) store(beat, result);
    for (int i = 0; i < beat.sources; ++i) sources[i].link->release();
    return true;
  }

  /// Only a message of this very call is taken.
  bool take_operand(Channel& channel, const ResolvedStep& beat, const StepPeer& source) {
    const Message message = source.link->poll();
    if (!message) {
      channel.blocker = {source.link, source.peer, Need::message};
      return false;
    }
    const Envelope& got = *message.envelope;
    if (got.tag[0] != beat.count || got.tag[1] != envelope_.tag[1] ||
        got.tag[2] != envelope_.tag[2] || got.payload_bytes != beat.bytes) {
      disagree(beat, source.peer, got);
      return false;
    }
    item(operands_, source.position) = {message.payload, got.tag[weight_word]};
    return true;
  }

  [[gnu::cold]] void disagree(const ResolvedStep& beat, int peer, const Envelope& got) {
    Signature own = call_->signature;
    own.count = beat.count;
    disagreement_ = {own, peer,
                     load_unaligned<Signature>(reinterpret_cast<const std::byte*>(&got))};
    halted_ = true;
  }

  /// Returns where the result is: `room` unless it is stored.
  const std::byte* reduce(const ResolvedStep& beat, std::byte* room) {
    std::byte* result = room;
    if (beat.store) result = uncached_output_ ? draft_.data() : output(beat);
    const std::size_t count = static_cast<std::size_t>(beat.sources) + (beat.load ? 1 : 0);
    if (beat.bytes != 0)
      reducer_->run(reducer_->reduction,
                    {{operands_.data(), count}, result, beat.bytes, beat.finish});
    return result;
  }

  void post(const ResolvedStep& beat, const StepPeer& target, const std::byte* payload) {
    envelope_.tag[0] = beat.count;
    envelope_.tag[weight_word] = beat.reduces ? 0 : operands_[0].weight;
    envelope_.payload_bytes = beat.bytes;
    const bool lends = beat.bytes >= min_lent_bytes && stays(beat);
    if (!(lends ? target.link->lend(envelope_, payload) : target.link->post(envelope_, payload)))
      await_flush(target);
  }

  /// Whether what a beat sends is in the user's buffers, and stays as it is until it has arrived.
  [[nodiscard]] bool stays(const ResolvedStep& beat) const {
    if (info_of(pattern_).overwrites_sent_input && call_->input == call_->output) return false;
    return beat.reduces ? beat.store && !uncached_output_ : beat.load;
  }

  [[gnu::noinline]] void await_flush(const StepPeer& target) {
    for (const Blocker& blocker : unflushed_) {
      if (blocker.link == target.link) return;
    }
    unflushed_.push_back({target.link, target.peer, Need::flush});
  }

  void store(const ResolvedStep& beat, const std::byte* result) {
    if (result == output(beat) || beat.bytes == 0) return;
    if (uncached_output_) return output_copier_.copy(output(beat), result, beat.bytes);
    if (beat.sources != 0) return copy_distant(output(beat), result, beat.bytes);
    copy_cached(output(beat), result, beat.bytes);
  }

  [[nodiscard]] const std::byte* input(const ResolvedStep& beat) const {
    return reinterpret_cast<const std::byte*>(call_->input + beat.input_offset);
  }
  [[nodiscard]] std::byte* output(const ResolvedStep& beat) const {
    return reinterpret_cast<std::byte*>(call_->output + beat.output_offset);
  }

  const Call* call_ = nullptr;
  const Reducer* reducer_ = nullptr;
  Pattern pattern_{};
  int rank_ = 0;
  Slicing slicing_;
  Envelope envelope_;
  PlanCache plan_cache_;
  std::vector<Channel> channels_;
  std::size_t channel_count_ = 0;
  std::vector<Operand> operands_;
  /// Where a result is folded that is then copied to an output that outgrows the caches.
  Bytes draft_;
  TimedCopier output_copier_ = TimedCopier::to_memory();
  /// Links that are still connecting or sending.
  std::vector<Blocker> unflushed_;
  bool uncached_output_ = false;
  bool running_ = false;
  bool has_begun_ = false;
  bool moved_ = false;
  bool halted_ = false;
  MaybeError error_;
  std::optional<Disagreement> disagreement_;
};

}  // namespace ccl::inline v1::detail
