#pragma once

#include <array>
#include <cstdint>

#include <vector>

#include "../../link.hpp"
#include "../algorithms/call.hpp"
#include "../util/lists.hpp"
#include "link_table.hpp"

namespace ccl::inline v1::detail {

/// A peer that a beat hears from or tells.
struct StepPeer {
  Link* link = nullptr;
  int peer = -1;
  /// Of its operand in the fold.
  int position = 0;
};

/// A step of one round, or one peer's share of a scatter or a gather, with all looked up that does
/// not depend on where the buffers are.
struct ResolvedStep {
  std::uint64_t input_offset = 0;
  std::uint64_t output_offset = 0;
  std::uint64_t bytes = 0;
  /// The count in its messages' signature.
  std::uint64_t count = 0;
  /// Null unless its result goes to all peers, and their links share one.
  SharedOutbox* outbox = nullptr;
  /// Where its sources stand among the script's parties. Its targets follow them.
  int first_party = 0;
  int sources = 0;
  int targets = 0;
  int own_position = 0;
  bool load = false;
  bool store = false;
  bool reduces = false;
  bool finish = false;
};

/// Beats, in the order in which a channel runs them.
struct CachedPlan {
  std::vector<ResolvedStep> beats;
  std::vector<StepPeer> parties;

  /// Enough for one round of any schedule, in which a rank deals with `peers` others.
  void reserve(int peers) {
    beats.reserve(2 * static_cast<std::size_t>(peers) + 4);
    parties.reserve(4 * static_cast<std::size_t>(peers) + 8);
  }

  void clear() {
    beats.clear();
    parties.clear();
  }
};

/// Turns the steps of one channel into beats.
struct StepResolver {
  const Signature& call;
  const Slicing& slicing;
  const LinkTable::Row& links;
  int rank;
  int channel;

  void append(const Cursor<>& cursor, CachedPlan& script) const {
    const Step& step = cursor.step();
    if (step.action == Action::reduce) return append_reduction(step, cursor.round(), script);
    const bool scatters = step.action == Action::scatter;
    const Peers& peers = scatters ? step.to : step.from;
    for (int i = 0; i < peers.count(); ++i) {
      const int part = scatters ? peers[i] : slicing.output_part(step, peers[i]);
      const Extent piece = slicing.slice(part, channel, cursor.round());
      if (!slicing.travels(piece, cursor.round())) continue;
      ResolvedStep& beat = add_beat(part, piece, script);
      (scatters ? beat.targets : beat.sources) = 1;
      (scatters ? beat.load : beat.store) = true;
      script.parties.push_back({links[peers[i]], peers[i]});
    }
  }

  void append_reduction(const Step& step, std::int64_t round, CachedPlan& script) const {
    ResolvedStep& beat = add_beat(
        step.part, step.greeting ? Extent{} : slicing.slice(step.part, channel, round), script);
    if (step.store)
      beat.output_offset = slicing.slice(slicing.output_part(step, rank), channel, round).offset;
    beat.sources = step.from.count();
    beat.targets = step.to.count();
    if (step.to.everyone()) beat.outbox = links.outbox.get();
    beat.load = step.load;
    beat.store = step.store;
    beat.reduces = !step.only_moves();
    beat.finish = step.finish;
    beat.own_position = beat.reduces ? step.position_of(rank) : 0;
    for (int i = 0; i < beat.sources + beat.targets; ++i) {
      const int peer = i < beat.sources ? step.from[i] : step.to[i - beat.sources];
      script.parties.push_back({links[peer], peer, beat.reduces ? step.position_of(peer) : 0});
    }
  }

  ResolvedStep& add_beat(int part, Extent piece, CachedPlan& script) const {
    script.beats.push_back({piece.offset, piece.offset, piece.bytes,
                            signature_of_part(call, slicing, part).count, nullptr,
                            count_of(script.parties)});
    return script.beats.back();
  }
};

/// The scripts of the latest short calls. Programs repeat their calls, and working a short one out
/// takes as long as running it.
class PlanCache {
 public:
  struct Entry {
    Signature call{};
    int peer = -1;
    bool sends = false;
    Pattern pattern{};
    CachedPlan script{};
  };

  [[nodiscard]] const Entry* find(const Call& call) {
    for (std::size_t tried = 0; tried < used_; ++tried) {
      const Entry& entry = entries_[latest_];
      if (is_same_call(entry.call, call.signature) && entry.peer == call.peer &&
          entry.sends == call.sends)
        return &entry;
      latest_ = latest_ + 1 == used_ ? 0 : latest_ + 1;
    }
    return nullptr;
  }

  /// An empty script for a call without counts, in place of the oldest.
  CachedPlan& add(const Call& call, Pattern pattern, int peers) {
    if (used_ == 0) {
      for (Entry& entry : entries_) entry.script.reserve(peers);
    }
    latest_ = added_++ % entries_.size();
    used_ = min(added_, entries_.size());
    Entry& entry = entries_[latest_];
    entry.call = call.signature;
    entry.peer = call.peer;
    entry.sends = call.sends;
    entry.pattern = pattern;
    entry.script.clear();
    return entry.script;
  }

 private:
  std::array<Entry, 8> entries_;
  std::size_t added_ = 0;
  std::size_t used_ = 0;
  std::size_t latest_ = 0;
};

}  // namespace ccl::inline v1::detail
