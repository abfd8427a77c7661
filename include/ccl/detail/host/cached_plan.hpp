#pragma once

#include "link_table.hpp"

namespace ccl::inline v1::detail {

/// A peer that a step receives from or sends to.
struct StepPeer {
  Link* link = nullptr;
  int peer = -1;
  /// The index of its message among the operands.
  int position = 0;
};

/// What a step loads from. Scratch holds either copies of the input or partial results.
enum class Source : std::uint8_t { input, scratch, scratch_partial };

/// A step of one round, with its links and offsets looked up. A step that deals with parts one by
/// one, such as a scatter, becomes one of these for each part.
struct ResolvedStep {
  std::uint64_t load_offset = 0;
  std::uint64_t store_offset = 0;
  /// The size of each operand, and that of what the step sends and stores.
  std::uint64_t bytes = 0;
  std::uint64_t result_bytes = 0;
  /// The count in its messages' signature.
  std::uint64_t count = 0;
  /// This is null unless the result goes to all peers, and their links share an outbox.
  SharedOutbox* outbox = nullptr;
  /// The index of its first source in the plan's peers. The targets follow the sources.
  int first_peer = 0;
  int sources = 0;
  int targets = 0;
  int own_position = 0;
  bool load = false;
  bool store = false;
  bool reduces = false;
  bool finish = false;
  Source loads_from = Source::input;
  bool stores_to_scratch = false;
  bool stores_received = false;
};

/// Resolved steps, in the order in which a channel runs them. They do not depend on the addresses
/// of the buffers.
struct CachedPlan {
  std::vector<ResolvedStep> steps;
  std::vector<StepPeer> peers;
};

/// Appends a schedule's step, for one channel and round, to a plan.
struct StepResolver {
  const Signature& call;
  const Slicing& slicing;
  const LinkTable::Row& links;
  int rank;
  int parts;
  int channel;
  std::int64_t round;
  CachedPlan& plan;

  void append(const Step& step) const {
    if (step.action == Action::reduce) return append_reduction(step);
    if (step.slots.count != 0) return append_copies(step);
    const bool scatters = step.action == Action::scatter;
    const Peers& peers = scatters ? step.to : step.from;
    for (int i = 0; i < peers.count(); ++i) {
      const int part = scatters ? peers[i] : slicing.output_part(step, peers[i]);
      const Extent piece = slice(part);
      if (!slicing.has_message(piece, round)) continue;
      // What is gathered has been reduced already.
      ResolvedStep& out = add(part, scatters ? piece : grown(piece, call.growth()));
      (scatters ? out.targets : out.sources) = 1;
      (scatters ? out.load : out.store) = true;
      plan.peers.push_back({links[peers[i]], peers[i]});
    }
  }

  void append_reduction(const Step& step) const {
    const bool in_scratch = step.slots.count != 0;
    const Extent piece = in_scratch ? scratch_range(step) : slice(step.part);
    ResolvedStep& out = add(step.part, step.header_only ? Extent{} : piece);
    if (in_scratch) {
      out.loads_from = step.partial ? Source::scratch_partial : Source::scratch;
      out.stores_to_scratch = true;
    } else if (step.store) {
      out.store_offset = slice(slicing.output_part(step, rank)).offset * call.growth();
    }
    out.sources = step.from.count();
    out.targets = step.to.count();
    if (step.to.everyone()) out.outbox = links.outbox.get();
    out.load = step.load;
    out.store = step.store;
    out.stores_received = step.stores_received;
    out.reduces = !step.only_moves();
    if (out.reduces) out.result_bytes *= call.growth();
    out.finish = step.finish;
    out.own_position = out.reduces ? step.position_of(rank) : 0;
    for (int i = 0; i < out.sources + out.targets; ++i) {
      const int peer = i < out.sources ? step.from[i] : step.to[i - out.sources];
      plan.peers.push_back({links[peer], peer, out.reduces ? step.position_of(peer) : 0});
    }
  }

  void append_copies(const Step& step) const {
    std::uint64_t offset = scratch_range(step).offset;
    for (int slot = step.slots.first; slot < step.slots.first + step.slots.count; ++slot) {
      const Extent piece = slice((step.part + slot) % parts);
      if (piece.bytes == 0) continue;
      ResolvedStep& out = add(0, piece);
      out.load = out.store = true;
      out.stores_to_scratch = step.action == Action::to_scratch;
      out.loads_from = out.stores_to_scratch ? Source::input : Source::scratch;
      (out.stores_to_scratch ? out.store_offset : out.load_offset) = offset;
      offset += piece.bytes;
    }
  }

  /// Slots are packed without gaps, so a range of them is one message and holds only real elements.
  [[nodiscard]] Extent scratch_range(const Step& step) const {
    Extent range;
    for (int slot = 0; slot < step.slots.first + step.slots.count; ++slot) {
      (slot < step.slots.first ? range.offset : range.bytes) +=
          slice((step.part + slot) % parts).bytes;
    }
    return range;
  }

  [[nodiscard]] Extent slice(int part) const { return slicing.slice(part, channel, round); }

  [[nodiscard]] ResolvedStep& add(int part, Extent piece) const {
    plan.steps.push_back({piece.offset, piece.offset, piece.bytes, piece.bytes,
                          signature_of_part(call, slicing, part).count, nullptr,
                          count_of(plan.peers)});
    return plan.steps.back();
  }
};

/// Keeps the plans of the latest short calls. Programs repeat their calls, and resolving a short
/// call takes as long as running it.
class PlanCache {
 public:
  /// A call's signature without its number, in whole words. The members are only ever compared.
  struct Key {
    std::uint64_t count = 0;
    std::uint64_t root_and_digest = 0;
    std::uint64_t types = 0;

    static Key of(const Call& call) {
      const auto words = same_bits<std::array<std::uint64_t, 3>>(call.signature);
      return {words[0], words[1] >> 32, words[2]};
    }
    bool operator==(const Key&) const = default;
  };

  struct Entry {
    Key key{};
    AlgorithmId algorithm{};
    CachedPlan plan{};
  };

  [[nodiscard]] const Entry* find(const Call& call) {
    const Key key = Key::of(call);
    for (std::size_t tried = 0; tried < used_; ++tried) {
      if (entries_[latest_].key == key) return &entries_[latest_];
      latest_ = latest_ + 1 == used_ ? 0 : latest_ + 1;
    }
    return nullptr;
  }

  /// Copies the plan of a call without counts over the oldest entry.
  void add(const Call& call, AlgorithmId algorithm, const CachedPlan& plan) {
    // The same call may later come to any entry, and must not allocate again then.
    for (Entry& entry : entries_) {
      entry.plan.steps.reserve(plan.steps.size());
      entry.plan.peers.reserve(plan.peers.size());
    }
    latest_ = added_++ % entries_.size();
    used_ = min(added_, entries_.size());
    Entry& entry = entries_[latest_];
    entry.key = Key::of(call);
    entry.algorithm = algorithm;
    entry.plan = plan;
  }

 private:
  std::array<Entry, 8> entries_;
  std::size_t added_ = 0;
  std::size_t used_ = 0;
  std::size_t latest_ = 0;
};

}  // namespace ccl::inline v1::detail
