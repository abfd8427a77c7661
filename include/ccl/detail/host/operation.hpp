#pragma once

#include "cached_plan.hpp"
#include "call_workers.hpp"

namespace ccl::inline v1::detail {

/// Returns whether an output of this size is better written with non-temporal stores, if `ranks`
/// share the cache.
inline bool outgrows_cache(std::uint64_t bytes, int ranks) {
  constexpr std::uint64_t min_bytes = 4 << 20;
  if (bytes < min_bytes) return false;
  static const std::uint64_t cache = cache_bytes();
  return 2 * bytes > cache / static_cast<std::uint64_t>(ranks);
}

/// A message that belongs to another call than this rank's.
struct CallMismatch {
  Signature own;
  int peer;
  Signature other;
};

/// Runs a collective on host memory as a state machine: `advance` does what it can without waiting.
/// The object is reused from call to call, so that only the first calls allocate.
class HostOperation {
 public:
  explicit HostOperation(WorkerPool& workers) : workers_{workers} {}

  /// Starts a call from its cached plan, or returns false if there is none. The arguments must
  /// outlive the operation.
  bool start_cached(const Call& call, const Reducer& reducer) {
    const PlanCache::Entry* const cached = call.parts.empty() ? plan_cache_.find(call) : nullptr;
    if (cached == nullptr) return false;
    begin(call, reducer, cached->algorithm, 1);
    channels_[0].load(cached->plan);
    return true;
  }

  /// Starts any call. Channel i runs at `positions[i]`, over the links `first_link_id + i`.
  [[gnu::noinline]] void start(const Call& call, const Reducer& reducer, const Choice& choice,
                               std::span<const Position> positions, LinkTable& links,
                               int first_link_id) {
    rank_ = positions[0].rank;
    const int size = positions[0].size;
    while (count_of(channels_) < choice.channels) channels_.emplace_back();
    operands_.resize(static_cast<std::size_t>(size) + 1);
    begin(call, reducer, choice.algorithm, choice.channels);
    parts_ = part_count(algorithm_, size);
    slicing_ = slice_call(
        call, algorithm_, size,
        {choice.channels, reducer.granule, max<std::uint64_t>(choice.chunk, reducer.granule)});
    const Schedule schedule = call.schedule(algorithm_);
    // The swap buffers of transfers are in the outboxes, which come with the links to all peers.
    if (links.row(first_link_id).outbox && algorithm_ == algorithm_id<RecursiveDoubling>)
      connect({algorithm_id<OneShotAllReduce>}, positions[0], links, first_link_id);
    for (int index = 0; index < choice.channels; ++index) {
      const Position& position = item(positions, index);
      connect(schedule, position, links, first_link_id + index);
      Channel& channel = item(channels_, index);
      channel.cursor.emplace(schedule, position, slicing_.rounds);
      channel.links = &links.row(first_link_id + index);
      channel.index = index;
    }
    if (halted_) return;
    // An algorithm with scratch has one channel, and its reductions never go to the output.
    const bool uses_scratch = info_of(algorithm_).uses_scratch;
    uncached_output_ = !uses_scratch && links.in_memory() && !reads_output(call) &&
                       outgrows_cache(slicing_.total * reducer.growth, size);
    if (uses_scratch || uncached_output_)
      grow_scratch(slicing_.slice_bytes *
                   static_cast<std::uint64_t>(uses_scratch ? parts_ : reducer.growth));
    const bool cacheable = choice.channels == 1 && slicing_.rounds == 1 && call.parts.empty();
    for (Channel& channel : used_channels()) refill(channel, cacheable);
    if (cacheable) plan_cache_.add(call, algorithm_, channels_[0].current);
  }

  /// Returns whether anything moved.
  bool advance() {
    moved_ = false;
    if (halted_) return false;
    if (!unflushed_.empty()) flush();
    running_ = false;
    for (Channel& channel : used_channels()) {
      int steps_left = max_steps_in_turn;
      while (channel.running() && !halted_ && run(channel, *channel.step)) {
        channel.ready = 0;
        moved_ = true;
        if (++channel.step != channel.end || !channel.cursor) continue;
        refill(channel);
        if (--steps_left == 0) break;
      }
      running_ = running_ || channel.running();
    }
    return moved_;
  }

  [[nodiscard]] AlgorithmId algorithm() const { return algorithm_; }

  /// This is valid only after `advance`.
  [[nodiscard]] bool done() const { return !running_ && unflushed_.empty(); }

  /// Returns whether it has stopped for good, on an error or a mismatch.
  [[nodiscard]] bool halted() const { return halted_; }
  [[nodiscard]] const MaybeError& error() const { return error_; }
  [[nodiscard]] std::optional<CallMismatch> take_mismatch() { return std::exchange(mismatch_, {}); }

  /// Returns the first peer that `list_blockers` would give, or `Monitor::nobody`.
  [[nodiscard]] int awaited() const {
    for (const Channel& channel : std::span{channels_.data(), channel_count_}) {
      if (channel.running() && !halted_) return channel.blocker.peer;
    }
    return unflushed_.empty() ? Monitor::nobody : unflushed_.front().peer;
  }

  void list_blockers(std::vector<Blocker>& out) const {
    if (halted_) return;
    for (const Channel& channel : std::span{channels_.data(), channel_count_}) {
      if (channel.running()) out.push_back(channel.blocker);
    }
    for (const Blocker& blocker : unflushed_) out.push_back(blocker);
  }

 private:
  /// In an envelope's tag, the weight follows the signature.
  static constexpr std::size_t weight_word = sizeof(Signature) / sizeof(std::uint64_t);

  /// A long call returns now and then, so that transfers and other threads get their turn.
  static constexpr int max_steps_in_turn = 8;

  struct Channel {
    const ResolvedStep* step = nullptr;
    const ResolvedStep* end = nullptr;
    const StepPeer* peers = nullptr;
    /// How many of the step's sources are known to be ready.
    int ready = 0;
    Blocker blocker{};
    /// The cursor exists while steps are left to resolve. They go into `current` one at a time.
    std::optional<Cursor> cursor{};
    CachedPlan current{};
    const LinkTable::Row* links = nullptr;
    int index = 0;

    [[nodiscard]] bool running() const { return step != end; }

    void load(const CachedPlan& plan) {
      step = plan.steps.data();
      end = step + plan.steps.size();
      peers = plan.peers.data();
    }
  };

  std::span<Channel> used_channels() { return {channels_.data(), channel_count_}; }

  void begin(const Call& call, const Reducer& reducer, AlgorithmId algorithm, int channels) {
    call_ = &call;
    reducer_ = &reducer;
    load_base_[0] = call.input;
    store_base_[0] = call.output;
    algorithm_ = algorithm;
    channel_count_ = static_cast<std::size_t>(channels);
    uncached_output_ = false;
    std::memcpy(envelope_.tag.data(), &call.signature, sizeof call.signature);
  }

  /// Resolves the channel's next step that has any work, or all its remaining steps.
  [[gnu::noinline]] void refill(Channel& channel, bool all = false) const {
    CachedPlan& plan = channel.current;
    plan.steps.clear();
    plan.peers.clear();
    while (channel.cursor && (all || plan.steps.empty())) {
      if (channel.cursor->advance()) {
        StepResolver{call_->signature, slicing_,      *channel.links,          rank_,
                     parts_,           channel.index, channel.cursor->round(), plan}
            .append(channel.cursor->step());
      } else {
        channel.cursor.reset();
      }
    }
    channel.load(plan);
  }

  void grow_scratch(std::size_t bytes) {
    scratch_.resize(max(scratch_.size(), bytes));
    const auto address = reinterpret_cast<std::uintptr_t>(scratch_.data());
    load_base_[1] = load_base_[2] = store_base_[1] = address;
  }

  /// Non-temporal stores do not pay if the output has just been read.
  [[nodiscard]] bool reads_output(const Call& call) const {
    return call.input == call.output && (call.signature.op != OpCode::none ||
                                         info_of(algorithm_).collective == Collective::all_to_all);
  }

  /// Connects all of a schedule's links at the start, since a peer may need one for its first step.
  void connect(Schedule schedule, const Position& position, LinkTable& links, int link_id) {
    const LinkTable::Row& row = links.row(link_id);
    if (row.connected == position.size - 1) return;
    for (Cursor cursor{schedule, position, 1}; cursor.advance();) {
      for (const Peers& peers : {cursor.step().from, cursor.step().to}) {
        for (int i = 0; i < peers.count() && !halted_; ++i) {
          if (row[peers[i]] != nullptr) continue;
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

  /// Moves the bytes of one step. Returns false if a message or room in a link is missing.
  bool run(Channel& channel, const ResolvedStep& step) {
    const StepPeer* const sources = channel.peers + step.first_peer;
    const StepPeer* const targets = sources + step.sources;
    const int known_ready = channel.ready;
    for (; channel.ready < step.sources; ++channel.ready, moved_ = true) {
      if (!take_operand(channel, step, sources[channel.ready])) return false;
    }
    std::byte* room = nullptr;
    for (int i = 0; i < step.targets; ++i) {
      room = targets[i].link->reserve(step.result_bytes);
      if (room != nullptr) continue;
      channel.blocker = {targets[i].link, targets[i].peer, Need::room};
      return false;
    }
    // The channels share the list of operands, so those found in an earlier turn are fetched again.
    for (int i = 0; i < known_ready; ++i) take_operand(channel, step, sources[i]);
    if (step.load) item(operands_, step.own_position) = own_operand(step);

    // A result that is not stored is built in the link's own space.
    std::byte* const stored = step.store ? output(step) : nullptr;
    if (step.store) room = uncached_output_ ? scratch_.data() : stored;
    const std::byte* const result = step.reduces ? reduce(step, room) : operands_[0].data;
    const bool shares = step.outbox != nullptr && step.outbox->accepts(step.result_bytes);
    const std::byte* const payload =
        shares ? step.outbox->put(result, step.result_bytes, &workers_) : result;
    for (int i = 0; i < step.targets; ++i) post(step, targets[i], payload);
    if (shares) step.outbox->prefetch_next(step.result_bytes);
    if (step.store && result != stored) copy(step, stored, result);
    if (step.stores_received) copy(step, output(step), operands_[0].data);
    for (int i = 0; i < step.sources; ++i) sources[i].link->release();
    return true;
  }

  /// Returns false if the message has not arrived, or if it belongs to another call.
  bool take_operand(Channel& channel, const ResolvedStep& step, const StepPeer& source) {
    const Message message = source.link->poll();
    if (!message) {
      channel.blocker = {source.link, source.peer, Need::message};
      return false;
    }
    const Envelope& got = *message.envelope;
    if (got.tag[0] != step.count || got.tag[1] != envelope_.tag[1] ||
        got.tag[2] != envelope_.tag[2] || got.payload_bytes != step.bytes) {
      record_mismatch(step, source.peer, got);
      return false;
    }
    item(operands_, source.position) = {message.payload, got.tag[weight_word]};
    return true;
  }

  [[gnu::cold]] void record_mismatch(const ResolvedStep& step, int peer, const Envelope& got) {
    Signature own = call_->signature;
    own.count = step.count;
    mismatch_ = {own, peer, load_unaligned<Signature>(reinterpret_cast<const std::byte*>(&got))};
    halted_ = true;
  }

  const std::byte* reduce(const ResolvedStep& step, std::byte* result) {
    const std::size_t count = static_cast<std::size_t>(step.sources) + (step.load ? 1 : 0);
    const ReduceTask task{
        {operands_.data(), count}, result, step.bytes, step.finish, call_->folds_pairwise()};
    if (workers_.splits(step.bytes)) {
      reduce_in_pieces(workers_, *reducer_, task);
    } else if (step.bytes != 0) {
      reduce_on_host(*reducer_, task);
    }
    return result;
  }

  void post(const ResolvedStep& step, const StepPeer& target, const std::byte* payload) {
    envelope_.tag[0] = step.count;
    envelope_.tag[weight_word] = step.reduces ? 0 : operands_[0].weight;
    envelope_.payload_bytes = step.result_bytes;
    const bool lends = step.result_bytes >= min_lent_bytes && can_lend(step);
    if (!(lends ? target.link->lend(envelope_, payload) : target.link->post(envelope_, payload)))
      add_unflushed(target);
  }

  /// Returns whether the payload is in the user's buffers, and stays unchanged until it arrives.
  [[nodiscard]] bool can_lend(const ResolvedStep& step) const {
    if (step.loads_from != Source::input || step.stores_to_scratch) return false;
    if (info_of(algorithm_).overwrites_sent_input && call_->input == call_->output) return false;
    return step.reduces ? step.store && !uncached_output_ : step.load;
  }

  [[gnu::noinline]] void add_unflushed(const StepPeer& target) {
    for (const Blocker& blocker : unflushed_) {
      if (blocker.link == target.link) return;
    }
    unflushed_.push_back({target.link, target.peer, Need::flush});
  }

  void copy(const ResolvedStep& step, std::byte* to, const std::byte* from) {
    if (step.bytes == 0) return;
    if (uncached_output_) return output_copier_.copy(to, from, step.result_bytes, &workers_);
    copy_with(&workers_, step.sources != 0 ? &copy_uncached : &copy_cached, to, from,
              step.result_bytes);
  }

  [[nodiscard]] Operand own_operand(const ResolvedStep& step) const {
    const std::uintptr_t base = load_base_[static_cast<std::size_t>(step.loads_from)];
    return {reinterpret_cast<const std::byte*>(base + step.load_offset),
            step.loads_from == Source::scratch_partial ? 0 : call_->weight};
  }
  [[nodiscard]] std::byte* output(const ResolvedStep& step) const {
    return reinterpret_cast<std::byte*>(store_base_[step.stores_to_scratch ? 1 : 0] +
                                        step.store_offset);
  }

  WorkerPool& workers_;
  const Call* call_ = nullptr;
  const Reducer* reducer_ = nullptr;
  AlgorithmId algorithm_{};
  int rank_ = 0;
  int parts_ = 1;
  /// The addresses that offsets count from, by `Source` and by `stores_to_scratch`.
  std::array<std::uintptr_t, 3> load_base_{};
  std::array<std::uintptr_t, 2> store_base_{};
  Slicing slicing_;
  Envelope envelope_;
  PlanCache plan_cache_;
  std::vector<Channel> channels_;
  std::size_t channel_count_ = 0;
  std::vector<Operand> operands_;
  /// Holds an algorithm's scratch slots, or else a result on its way to an uncached output.
  Bytes scratch_;
  TimedCopier output_copier_ = TimedCopier::to_memory();
  /// Links that are still connecting or sending.
  std::vector<Blocker> unflushed_;
  bool uncached_output_ = false;
  bool running_ = false;
  bool moved_ = false;
  bool halted_ = false;
  MaybeError error_;
  std::optional<CallMismatch> mismatch_;
};

}  // namespace ccl::inline v1::detail
