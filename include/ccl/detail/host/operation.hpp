#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "../topo/cost_model.hpp"
#include "link_table.hpp"
#include "reducer.hpp"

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
  /// Lane i runs at `places[i]`, over the links of channel `first_channel + i`. The arguments must
  /// outlive the operation.
  void start(const Call& call, const Reducer& reducer, const Choice& choice,
             std::span<const Place> places, LinkTable& links, int first_channel) {
    call_ = &call;
    reducer_ = &reducer;
    rank_ = places[0].rank;
    // Elsewhere, an element is overwritten only with what came of it having arrived.
    const bool swaps = choice.pattern == Pattern::one_shot_all_reduce ||
                       choice.pattern == Pattern::direct_all_to_all;
    may_lend_ = !swaps || call.input != call.output;
    sign(call.signature);
    const Pattern pattern = choice.pattern;
    slicing_ = slice_call(
        call, pattern, places[0].size,
        {choice.lanes, reducer.granule, larger<std::uint64_t>(choice.chunk, reducer.granule)});
    operands_.resize(static_cast<std::size_t>(places[0].size) + 1);
    lanes_.clear();
    for (const Place& place : places.first(static_cast<std::size_t>(choice.lanes))) {
      const int index = static_cast<int>(lanes_.size());
      connect(call.schedule(pattern), place, links, first_channel + index);
      lanes_.emplace_back(call.schedule(pattern), place, slicing_.rounds,
                          links.row(first_channel + index), index);
    }
  }

  /// Returns whether anything moved.
  bool advance() {
    moved_ = false;
    if (halted_) return false;
    if (!unflushed_.empty()) flush();
    for (Lane& lane : lanes_) {
      while (lane.running && run_step(lane)) {
        lane.ready = 0;
        lane.running = lane.cursor.advance();
        moved_ = true;
      }
      if (halted_) break;
    }
    return moved_;
  }

  [[nodiscard]] bool done() const {
    return unflushed_.empty() && std::none_of(lanes_.begin(), lanes_.end(),
                                              [](const Lane& lane) { return lane.running; });
  }

  /// Whether it has stopped for good, on an error or a disagreement.
  [[nodiscard]] bool halted() const { return halted_; }
  [[nodiscard]] const MaybeError& error() const { return error_; }
  [[nodiscard]] std::optional<Disagreement> take_disagreement() {
    return std::exchange(disagreement_, {});
  }

  void list_blockers(std::vector<Blocker>& out) const {
    if (halted_) return;
    for (const Lane& lane : lanes_) {
      if (lane.running) out.push_back(lane.blocker);
    }
    for (const Blocker& blocker : unflushed_) out.push_back(blocker);
  }

 private:
  /// In an envelope's tag, it follows the signature.
  static constexpr std::size_t weight_word = sizeof(Signature) / sizeof(std::uint64_t);

  /// Copying less is quicker than looking up whether it is registered.
  static constexpr std::size_t fewest_lent_bytes = 4096;

  struct Lane {
    Lane(Schedule schedule, const Place& place, std::int64_t rounds, const LinkTable::Row& row,
         int number)
        : cursor{schedule, place, rounds}, links{&row}, index{number}, running{cursor.advance()} {}

    Cursor cursor;
    const LinkTable::Row* links;
    int index;
    bool running;
    /// How many of the step's peers are dealt with, or known to be ready.
    int ready = 0;
    Blocker blocker{};
  };

  /// All at the start: a peer may need this end to connect before it can take its first step.
  void connect(Schedule schedule, const Place& place, LinkTable& links, int channel) {
    const LinkTable::Row& row = links.row(channel);
    if (!is_transfer(schedule.pattern) && row.linked == place.size - 1) return;
    for (Cursor cursor{schedule, place, 1}; cursor.advance();) {
      for (const Peers& peers : {cursor.step().from, cursor.step().to}) {
        for (int i = 0; i < peers.count() && !halted_; ++i) {
          if (row[peers[i]] != nullptr) continue;
          const Result<Link*> link = links.connect(channel, peers[i]);
          if (link) {
            unflushed_.push_back({*link, peers[i], Need::flush});
          } else {
            error_ = Error{link.error().code(), link.error().what(), rank_};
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

  bool run_step(Lane& lane) {
    const Step& step = lane.cursor.step();
    if (step.action == Action::fold) return fold(lane, step);
    return step.action == Action::scatter ? scatter(lane, step) : gather(lane, step);
  }

  bool scatter(Lane& lane, const Step& step) {
    for (; lane.ready < step.to.count(); ++lane.ready, moved_ = true) {
      const int peer = step.to[lane.ready];
      const Extent piece = slice(lane, peer);
      if (!slicing_.travels(piece, lane.cursor.round())) continue;
      if (reserve(lane, peer, piece.bytes) == nullptr) return false;
      post(lane, peer, envelope(peer, piece.bytes, call_->weight), input(piece), may_lend_);
    }
    return true;
  }

  bool gather(Lane& lane, const Step& step) {
    for (; lane.ready < step.from.count(); ++lane.ready, moved_ = true) {
      const int peer = step.from[lane.ready];
      const int part = slicing_.output_part(step, peer);
      const Extent piece = slice(lane, part);
      if (!slicing_.travels(piece, lane.cursor.round())) continue;
      const Message message = receive(lane, peer, part, piece.bytes);
      if (!message) return false;
      copy(output(piece), message.payload, piece.bytes);
      (*lane.links)[peer]->release();
    }
    return true;
  }

  bool fold(Lane& lane, const Step& step) {
    const Extent piece = step.greeting ? Extent{} : slice(lane, step.part);
    const int sources = step.from.count();
    const int known_ready = lane.ready;
    for (; lane.ready < sources; ++lane.ready, moved_ = true) {
      if (!take_operand(lane, step, lane.ready, piece)) return false;
    }
    std::byte* result = nullptr;
    for (int i = 0; i < step.to.count(); ++i) {
      result = reserve(lane, step.to[i], piece.bytes);
      if (result == nullptr) return false;
    }
    // The lanes share the list of operands, so those found in an earlier turn are fetched again.
    for (int i = 0; i < known_ready; ++i) take_operand(lane, step, i, piece);
    if (step.load) operand(step, rank_) = {input(piece), call_->weight};

    Operand sent = operand(step, step.load ? rank_ : step.from[0]);
    std::byte* const stored =
        step.store ? output(slice(lane, slicing_.output_part(step, rank_))) : nullptr;
    if (!step.only_moves()) {
      if (step.store) result = stored;
      const auto count = static_cast<std::size_t>(step.operands());
      if (piece.bytes != 0) {
        reducer_->run(reducer_->fold,
                      {{operands_.data(), count}, result, piece.bytes, step.finish});
      }
      sent = {result, 0};
    }
    const Envelope& outgoing = envelope(step.part, piece.bytes, sent.weight);
    const bool is_in_buffer = step.only_moves() ? step.load : step.store;
    for (int i = 0; i < step.to.count(); ++i)
      post(lane, step.to[i], outgoing, sent.data, may_lend_ && is_in_buffer);
    if (step.store) copy(stored, sent.data, piece.bytes);
    for (int i = 0; i < sources; ++i) (*lane.links)[step.from[i]]->release();
    return true;
  }

  bool take_operand(Lane& lane, const Step& step, int index, Extent piece) {
    const int peer = step.from[index];
    const Message message = receive(lane, peer, step.part, piece.bytes);
    if (message) operand(step, peer) = {message.payload, message.envelope->tag[weight_word]};
    return static_cast<bool>(message);
  }

  Operand& operand(const Step& step, int rank) {
    return operands_[static_cast<std::size_t>(step.position_of(rank))];
  }

  /// Changed in place: building it anew for each message would stall behind the last one's stores.
  const Envelope& envelope(int part, std::uint64_t bytes, Weight weight) {
    if (slicing_.pairwise()) sign(signature_of_part(call_->signature, slicing_, part));
    if (envelope_.payload_bytes != bytes) envelope_.payload_bytes = bytes;
    if (envelope_.tag[weight_word] != weight) envelope_.tag[weight_word] = weight;
    return envelope_;
  }

  void sign(const Signature& call) { std::memcpy(envelope_.tag.data(), &call, sizeof call); }

  /// Only a message of this very call is handed on.
  Message receive(Lane& lane, int peer, int part, std::uint64_t bytes) {
    Link* const link = (*lane.links)[peer];
    const Message message = link->poll();
    if (!message) {
      lane.blocker = {link, peer, Need::message};
      return {};
    }
    const Envelope& expected = envelope(part, bytes, envelope_.tag[weight_word]);
    const Envelope& got = *message.envelope;
    if (std::memcmp(&got, &expected, sizeof(Signature)) == 0 && got.payload_bytes == bytes) {
      return message;
    }
    const auto signature = [](const Envelope& of) {
      return load_unaligned<Signature>(reinterpret_cast<const std::byte*>(&of));
    };
    disagreement_ = {signature(expected), peer, signature(got)};
    halted_ = true;
    return {};
  }

  static std::byte* reserve(Lane& lane, int peer, std::uint64_t bytes) {
    Link* const link = (*lane.links)[peer];
    std::byte* const room = link->reserve(bytes);
    if (room == nullptr) lane.blocker = {link, peer, Need::room};
    return room;
  }

  void post(const Lane& lane, int peer, const Envelope& outgoing, const std::byte* payload,
            bool stays) {
    Link* const link = (*lane.links)[peer];
    const bool lends = stays && outgoing.payload_bytes >= fewest_lent_bytes;
    if (lends ? link->lend(outgoing, payload) : link->post(outgoing, payload)) return;
    const auto same = [link](const Blocker& blocker) { return blocker.link == link; };
    if (std::none_of(unflushed_.begin(), unflushed_.end(), same)) {
      unflushed_.push_back({link, peer, Need::flush});
    }
  }

  [[nodiscard]] Extent slice(const Lane& lane, int part) const {
    return slicing_.slice(part, lane.index, lane.cursor.round());
  }

  [[nodiscard]] const std::byte* input(Extent piece) const {
    return reinterpret_cast<const std::byte*>(call_->input + piece.offset);
  }

  [[nodiscard]] std::byte* output(Extent piece) const {
    return reinterpret_cast<std::byte*>(call_->output + piece.offset);
  }

  static void copy(std::byte* to, const std::byte* from, std::uint64_t bytes) {
    if (to != from && bytes != 0) std::memcpy(to, from, bytes);
  }

  const Call* call_ = nullptr;
  const Reducer* reducer_ = nullptr;
  int rank_ = 0;
  Slicing slicing_;
  Envelope envelope_;
  std::vector<Lane> lanes_;
  std::vector<Operand> operands_;
  /// Links that are still connecting or sending.
  std::vector<Blocker> unflushed_;
  bool may_lend_ = false;
  bool moved_ = false;
  bool halted_ = false;
  MaybeError error_;
  std::optional<Disagreement> disagreement_;
};

}  // namespace ccl::inline v1::detail
