#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include <ccl/detail/algorithms/call.hpp>
#include <ccl/detail/algorithms/plan.hpp>

namespace ccl::testing {

/// Returns the `_v` form of a collective, or the collective itself if it has none.
inline detail::Collective ragged_form(detail::Collective collective) {
  using enum detail::Collective;
  for (const detail::Collective ragged : {all_gather_v, reduce_scatter_v, all_to_all_v}) {
    if (base_collective(ragged) == collective) return ragged;
  }
  return collective;
}

struct ScheduleCase {
  detail::AlgorithmId algorithm{};
  const detail::Plan* plan = nullptr;
  /// In a transfer, every rank sends to the one this far ahead.
  int root = 0;
  /// Elements in each part, or the most that a ragged part has.
  std::uint64_t count = 1;
  int channels = 1;
  bool in_place = false;
  /// The `_v` form, where the collective has one.
  bool ragged = false;
  int rounds_per_pass = 1;
  /// Runs only the row's `zero_copy_step`, in the peers' buffers.
  bool zero_copy = false;
  /// Breaks a rank's steps, to show that the checker notices.
  std::function<void(int rank, detail::Step& step)> tamper{};
};

/// Runs a schedule on symbols. An element is a sum of hashes, one for each contribution and its
/// offset, each multiplied by its rank's weight, and `finish` hashes that sum. So the result
/// changes if a contribution is lost, doubled, misplaced, late or not weighted exactly once, and
/// after a second `finish`. A step runs only when all its messages have come and all its links have
/// room. No step can disable another, so one order of ranks stands for all.
class ScheduleChecker {
 public:
  static constexpr std::uint64_t largest_slice = 2;

  /// The first fault, or nothing.
  static std::string fault_in(const ScheduleCase& scenario) {
    try {
      ScheduleChecker checker{scenario};
      for (int channel = 0; channel < scenario.channels; ++channel)
        scenario.zero_copy ? checker.run_zero_copy(channel) : checker.run_channel(channel);
      checker.check_outputs();
      return {};
    } catch (const std::logic_error& fault) {
      return fault.what();
    }
  }

 private:
  using Collective = detail::Collective;
  using Extent = detail::Extent;
  using Step = detail::Step;
  using Symbol = std::uint64_t;

  /// More ranks get only the queues that they use.
  static constexpr int max_dense = 256;

  // Plain arrays and pointers, since millions of these pass through unoptimised code.
  struct Element {
    Symbol sum;
    /// Depends on the order of the operands in all the reductions so far, as rounding would.
    Symbol order;
  };
  struct Packet {
    std::uint64_t first;
    std::uint64_t count;
    Symbol weight;
  };
  struct Queue {
    int sent;
    int received;
    Packet slots[detail::schedule_window];
  };
  struct Cell {
    Element input;
    Element output;
    int stores;
  };
  struct Rank {
    std::vector<Extent> parts;
    detail::Slicing slicing;
    Extent readable;
    Extent writable;
    std::vector<Cell> memory;
    Cell* cells = nullptr;
    std::vector<Element> scratch;
    bool heard = false;
  };
  struct Walker {
    int rank;
    Rank* own;
    detail::Cursor cursor;
    bool running;
  };

  explicit ScheduleChecker(const ScheduleCase& scenario)
      : scenario_{scenario},
        size_{static_cast<int>(scenario.plan->orders[0].size())},
        collective_{collective_of(scenario)},
        parts_{part_count(scenario.algorithm, size_)},
        ranks_(static_cast<std::size_t>(size_)) {
    for (int rank = 0; rank < size_; ++rank) lay_out(rank);
  }

  static Collective collective_of(const ScheduleCase& scenario) {
    const Collective collective = info_of(scenario.algorithm).collective;
    return scenario.ragged ? ragged_form(collective) : collective;
  }

  [[gnu::always_inline]] static Symbol weight_of(int rank) {
    return 2 * static_cast<Symbol>(rank) + 3;
  }

  [[gnu::always_inline]] static Symbol hash(Symbol value) {
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9U + 1;
    value = (value ^ value >> 27) * 0x94d049bb133111ebU;
    return value ^ value >> 31;
  }

  [[gnu::always_inline]] static Symbol contribution(int rank, std::uint64_t offset) {
    return hash(static_cast<Symbol>(rank + 1) << 32 | offset);
  }

  [[noreturn]] static void fail(int rank, const char* what) {
    throw std::logic_error{"rank " + std::to_string(rank) + " " + what};
  }

  Rank& at(int rank) { return ranks_[static_cast<std::size_t>(rank)]; }

  [[nodiscard]] bool is(Collective equal, Collective ragged) const {
    return collective_ == equal || collective_ == ragged;
  }

  /// In place, a pair must send each other equally much.
  [[nodiscard]] std::uint64_t ragged_count(int from, int to) const {
    const int mixed = scenario_.in_place ? 5 * (from + to) + from * to : 5 * from + 3 * to;
    return static_cast<std::uint64_t>(mixed + 1) % (scenario_.count + 1);
  }

  /// In gather_v and scatter_v, only the root's pairs have elements.
  [[nodiscard]] std::uint64_t rooted_count(int from, int to) const {
    const bool travels = (collective_ == Collective::gather_v ? to : from) == scenario_.root;
    return travels ? ragged_count(from, to) : 0;
  }

  /// Returns their sum.
  template <class Count>
  std::uint64_t add_parts(Rank& own, const Count& count_of) const {
    std::uint64_t total = 0;
    for (int part = 0; part < size_; ++part) {
      own.parts.push_back({total, count_of(part)});
      total += own.parts.back().bytes;
    }
    return total;
  }

  /// Offsets count from the start of the whole, also in a buffer that holds one part. In place,
  /// equal offsets are then the same memory in every collective.
  void lay_out(int rank) {
    Rank& own = at(rank);
    const std::uint64_t count = scenario_.count;
    const auto copies = static_cast<std::uint64_t>(has_part_per_rank(collective_) ? size_ : 1);
    detail::Call call{.signature = {.count = count, .element_size = 1, .collective = collective_}};
    Extent own_part{count * static_cast<std::uint64_t>(rank), count};
    own.readable = own.writable = {0, count * copies};
    if (collective_ == Collective::all_to_all_v) {
      own.readable.bytes = add_parts(own, [&](int peer) { return ragged_count(rank, peer); });
      own.writable.bytes = add_parts(own, [&](int peer) { return ragged_count(peer, rank); });
      call.signature.count = own.readable.bytes;
    } else if (has_per_peer_counts(collective_)) {
      own.readable.bytes = add_parts(own, [&](int peer) { return rooted_count(rank, peer); });
      own.writable.bytes = add_parts(own, [&](int peer) { return rooted_count(peer, rank); });
    } else if (is(Collective::all_gather_v, Collective::reduce_scatter_v)) {
      call.signature.count = add_parts(own, [&](int peer) { return ragged_count(peer, 0); });
      own.readable = own.writable = {0, call.signature.count};
      own_part = own.parts[static_cast<std::size_t>(rank)];
    }
    call.parts = own.parts;
    own.slicing =
        slice_call(call, scenario_.algorithm, size_, {scenario_.channels, 1, largest_message_});

    own.memory.resize(detail::max(own.readable.bytes, own.writable.bytes));
    own.cells = own.memory.data();
    if (info_of(scenario_.algorithm).uses_scratch) own.scratch.resize(largest_message_);
    if (gathers()) own.readable = own_part;
    if (scatters()) own.writable = own_part;
    if (rank != scenario_.root) {
      if (is(Collective::broadcast, Collective::scatter)) own.readable = {};
      if (is(Collective::reduce, Collective::gather)) own.writable = {};
    }
    for (auto i = own.readable.offset; i < own.readable.offset + own.readable.bytes; ++i) {
      own.cells[i].input = {contribution(rank, i), weight_of(rank)};
    }
  }

  [[nodiscard]] bool gathers() const {
    return collective_ == Collective::gather ||
           is(Collective::all_gather, Collective::all_gather_v);
  }
  [[nodiscard]] bool scatters() const {
    return collective_ == Collective::scatter ||
           is(Collective::reduce_scatter, Collective::reduce_scatter_v);
  }

  void run_channel(int channel) {
    channel_ = channel;
    std::vector<Queue> queues(size_ <= max_dense ? ranks_.size() * ranks_.size() : 0);
    queues_ = queues.data();
    sparse_.clear();
    used_ = 0;
    std::vector<detail::Position> positions(ranks_.size());
    std::vector<Walker> walkers;
    // In the ring's order, so that one sweep takes a message all the way round.
    for (const int rank : detail::item(scenario_.plan->orders, channel % scenario_.plan->rings())) {
      detail::Position& position = positions[static_cast<std::size_t>(rank)];
      position = scenario_.plan->position(rank, channel);
      const auto start = [&](detail::AlgorithmId id, int root) {
        const detail::Cursor cursor{{id, root},
                                    position,
                                    at(rank).slicing.rounds,
                                    detail::all_passes,
                                    scenario_.rounds_per_pass};
        walkers.push_back({rank, &at(rank), cursor, {}});
        walkers.back().running = walkers.back().cursor.advance();
      };
      if (collective_ == Collective::transfer) {
        start(detail::algorithm_id<detail::Send>, (rank + scenario_.root) % size_);
        start(detail::algorithm_id<detail::Receive>, (rank + size_ - scenario_.root) % size_);
      } else {
        start(scenario_.algorithm, scenario_.root);
      }
    }
    for (bool moved = true; moved;) {
      moved = false;
      for (Walker& walker : walkers) {
        for (; walker.running && try_step(walker); moved = true) {
          walker.running = walker.cursor.advance();
        }
      }
    }
    int stuck = size_;
    for (const Walker& walker : walkers)
      stuck = walker.running ? detail::min(stuck, walker.rank) : stuck;
    if (stuck < size_) fail(stuck, "is deadlocked");
    for (int rank = 0; rank < size_; ++rank) {
      for (int peer = 0; peer < size_ && in_flight_ != 0; ++peer) {
        if (queue(peer, rank).sent != queue(peer, rank).received) fail(rank, "leaves a message");
      }
      if (size_ > 1 && !at(rank).heard) fail(rank, "hears from no one");
      at(rank).heard = false;
    }
  }

  /// Follows kernels/zero_copy.cuh. The ranks run unordered there, so one that overwrites another's
  /// input must be found out. Hence the channels take the ranks in opposite orders.
  void run_zero_copy(int channel) {
    const detail::Schedule schedule{scenario_.algorithm, scenario_.root};
    for (int turn = 0; turn < size_; ++turn) {
      const int rank = channel % 2 == 0 ? turn : size_ - 1 - turn;
      Step step =
          schedule.at({.rank = rank, .size = size_}, info_of(scenario_.algorithm).zero_copy_step)
              .step;
      if (tampered_) scenario_.tamper(rank, step);
      for (std::int64_t round = 0; round < at(rank).slicing.rounds; ++round) {
        const auto slice = [&](int part) { return at(rank).slicing.slice(part, channel, round); };
        const bool scatters_input = step.action == detail::Action::scatter;
        Packet result = scatters_input ? Packet{} : reduce_inputs(rank, step, slice(rank));
        for (int i = 0; i <= step.to.count(); ++i) {
          const int target = i < step.to.count() ? step.to[i] : rank;
          if (scatters_input) result = load(rank, slice(target));
          store(target, slice(rank), result);
        }
      }
    }
  }

  /// Runs a step whose operands are all inputs.
  Packet reduce_inputs(int rank, const Step& step, Extent piece) {
    const Packet total = new_packet(piece.bytes);
    for (int i = 0; i < step.operands(); ++i) {
      const Packet operand = load(i < step.from.count() ? step.from[i] : rank, piece);
      const Symbol factor = step.only_moves() ? 1 : operand.weight;
      for (std::uint64_t k = 0; k < piece.bytes; ++k)
        elements_[total.first + k].sum += elements_[operand.first + k].sum * factor;
    }
    if (step.finish) finish(total);
    return total;
  }

  void finish(const Packet& total) const {
    for (auto i = total.first; i < total.first + total.count; ++i)
      elements_[i].sum = hash(elements_[i].sum);
  }

  [[gnu::always_inline]] Queue& queue(int from, int to) {
    return size_ <= max_dense ? queues_[from * size_ + to]
                              : sparse_[std::int64_t{from} * size_ + to];
  }

  bool try_step(Walker& walker) {
    Step step = walker.cursor.step();
    if (tampered_) scenario_.tamper(walker.rank, step);
    const detail::Slicing& slicing = walker.own->slicing;
    const std::int64_t round = walker.cursor.round();
    const bool all_travel = step.action == detail::Action::reduce || !slicing.per_peer_counts();
    const auto has_message = [&](int part) {
      return slicing.has_message(slicing.slice(part, channel_, round), round);
    };
    for (int i = 0; i < step.from.count(); ++i) {
      const int peer = step.from[i];
      const Queue& link = queue(peer, walker.rank);
      if (link.sent != link.received) continue;
      if (all_travel || has_message(slicing.output_part(step, peer))) return false;
    }
    for (int i = 0; i < step.to.count(); ++i) {
      const Queue& link = queue(walker.rank, step.to[i]);
      if (link.sent - link.received != detail::schedule_window) continue;
      if (all_travel || has_message(step.to[i])) return false;
    }
    if (step.header_only && slicing.per_peer_counts() && size_ > 1 &&
        slicing.part(step.part).bytes != 0)
      fail(walker.rank, "gives a header a count that its peer cannot know");
    if (is_scan(collective_) && !step.header_only) {
      fold(walker, step, round);
    } else if (step.action == detail::Action::reduce) {
      reduce(walker, step, round);
    } else if (step.slots.count != 0) {
      copy_slots(walker, step, round);
    } else {
      scatter_or_gather(walker, step, round);
    }
    return true;
  }

  void reduce(Walker& walker, const Step& step, std::int64_t round) {
    const detail::Slicing& slicing = walker.own->slicing;
    const bool in_scratch = step.slots.count != 0;
    Extent piece = step.header_only ? Extent{} : slicing.slice(step.part, channel_, round);
    if (in_scratch) piece = scratch_range(walker, step, round);
    const bool moves = step.only_moves();
    Packet total = new_packet(piece.bytes);
    const auto add = [&](const Packet& operand, int rank) {
      const Symbol factor = moves ? 1 : operand.weight;
      const Symbol turn = moves ? 1 : hash(static_cast<Symbol>(step.position_of(rank))) | 1;
      for (std::uint64_t k = 0; k < piece.bytes; ++k) {
        elements_[total.first + k].sum += elements_[operand.first + k].sum * factor;
        elements_[total.first + k].order += elements_[operand.first + k].order * turn;
      }
      if (moves) total.weight = operand.weight;
    };
    if (step.load)
      add(in_scratch ? load_scratch(walker, piece, step.partial) : load(walker.rank, piece),
          walker.rank);
    for (int i = 0; i < step.from.count(); ++i)
      add(receive(walker, step.from[i], piece), step.from[i]);
    if (step.finish) finish(total);
    for (int i = 0; i < step.to.count(); ++i) send(walker, step.to[i], total);
    if (!step.store) return;
    if (in_scratch) return store_scratch(walker, piece, total);
    store(walker.rank, slicing.slice(slicing.output_part(step, walker.rank), channel_, round),
          total);
  }

  /// This op neither commutes nor associates, so only the fold from the left gives the right sum.
  [[gnu::always_inline]] static Symbol then(Symbol total, Symbol next) {
    return total == 0 ? next : hash(total) + next;
  }

  [[nodiscard]] Symbol init() const { return collective_ == Collective::exclusive_scan ? 1 : 0; }

  /// Runs a step of a scan.
  void fold(Walker& walker, const Step& step, std::int64_t round) {
    const Extent piece = walker.own->slicing.slice(0, channel_, round);
    std::vector<Packet> operands(static_cast<std::size_t>(step.operands()));
    const auto operand_of = [&](int rank) -> Packet& {
      return operands.at(static_cast<std::size_t>(step.position_of(rank)));
    };
    for (int i = 0; i < step.from.count(); ++i)
      operand_of(step.from[i]) = receive(walker, step.from[i], piece);
    if (step.load) operand_of(walker.rank) = load(walker.rank, piece);
    const Packet total = step.only_moves() ? operands.at(0) : new_packet(piece.bytes);
    for (std::uint64_t k = 0; k < piece.bytes && !step.only_moves(); ++k) {
      Symbol sum = step.finish ? init() : 0;
      for (const Packet& next : operands)
        sum = then(sum, elements_[next.first + k].sum * next.weight);
      elements_[total.first + k].sum = sum;
    }
    for (int i = 0; i < step.to.count(); ++i) send(walker, step.to[i], total);
    if (step.store) store(walker.rank, piece, total);
    if (step.stores_received) store(walker.rank, piece, operands.at(0));
  }

  [[nodiscard]] Extent slice_in_slot(const Walker& walker, const Step& step, int slot,
                                     std::int64_t round) const {
    return walker.own->slicing.slice((step.part + slot) % parts_, channel_, round);
  }

  [[nodiscard]] Extent scratch_range(const Walker& walker, const Step& step,
                                     std::int64_t round) const {
    const int end = step.slots.first + step.slots.count;
    if (walker.own->scratch.empty())
      fail(walker.rank, "uses scratch that its row does not ask for");
    if (step.slots.first < 0 || end > parts_) fail(walker.rank, "uses a slot outside its scratch");
    Extent range;
    for (int slot = 0; slot < end; ++slot) {
      (slot < step.slots.first ? range.offset : range.bytes) +=
          slice_in_slot(walker, step, slot, round).bytes;
    }
    return range;
  }

  void copy_slots(Walker& walker, const Step& step, std::int64_t round) {
    Extent in_scratch{scratch_range(walker, step, round).offset};
    for (int slot = step.slots.first; slot < step.slots.first + step.slots.count; ++slot) {
      const Extent piece = slice_in_slot(walker, step, slot, round);
      in_scratch = {in_scratch.offset + in_scratch.bytes, piece.bytes};
      if (step.action == detail::Action::to_scratch) {
        store_scratch(walker, in_scratch, load(walker.rank, piece));
      } else {
        store(walker.rank, piece, load_scratch(walker, in_scratch, false));
      }
    }
  }

  void scatter_or_gather(Walker& walker, const Step& step, std::int64_t round) {
    const detail::Slicing& slicing = walker.own->slicing;
    for (int i = 0; i < step.to.count(); ++i) {
      const int peer = step.to[i];
      const Extent piece = slicing.slice(detail::Slicing::input_part(step, peer), channel_, round);
      if (slicing.has_message(piece, round)) send(walker, peer, load(walker.rank, piece));
    }
    for (int i = 0; i < step.from.count(); ++i) {
      const int peer = step.from[i];
      const Extent piece = slicing.slice(slicing.output_part(step, peer), channel_, round);
      if (slicing.has_message(piece, round))
        store(walker.rank, piece, receive(walker, peer, piece));
    }
  }

  void send(const Walker& walker, int peer, const Packet& packet) {
    if (packet.count > largest_message_) fail(walker.rank, "sends more than a slot holds");
    Queue& link = queue(walker.rank, peer);
    link.slots[link.sent++ % detail::schedule_window] = packet;
    ++in_flight_;
  }

  const Packet& receive(Walker& walker, int peer, Extent piece) {
    Queue& link = queue(peer, walker.rank);
    const Packet& packet = link.slots[link.received++ % detail::schedule_window];
    if (packet.count != piece.bytes) fail(walker.rank, "expects a message of another size");
    --in_flight_;
    walker.own->heard = true;
    return packet;
  }

  [[gnu::always_inline]] static bool outside(Extent piece, Extent buffer) {
    return piece.bytes != 0 && (piece.offset < buffer.offset ||
                                piece.offset + piece.bytes > buffer.offset + buffer.bytes);
  }

  Packet new_packet(std::uint64_t count, Symbol weight = 1) {
    if (used_ + count > capacity_) {
      pool_.resize(capacity_ = 2 * (used_ + count));
      elements_ = pool_.data();
    }
    for (std::uint64_t k = 0; k < count; ++k) elements_[used_++] = {};
    return {used_ - count, count, weight};
  }

  Packet load(int rank, Extent piece) {
    const Rank& own = at(rank);
    if (piece.bytes > largest_slice) fail(rank, "reads more than a slot holds");
    if (outside(piece, own.readable)) fail(rank, "reads outside its input");
    const Packet packet = new_packet(piece.bytes, weight_of(rank));
    for (std::uint64_t k = 0; k < piece.bytes; ++k) {
      elements_[packet.first + k] = own.cells[piece.offset + k].input;
    }
    return packet;
  }

  Packet load_scratch(const Walker& walker, Extent range, bool partial) {
    const Packet packet = new_packet(range.bytes, partial ? 1 : weight_of(walker.rank));
    std::copy_n(walker.own->scratch.data() + range.offset, range.bytes, elements_ + packet.first);
    return packet;
  }

  void store_scratch(const Walker& walker, Extent range, const Packet& packet) const {
    std::copy_n(elements_ + packet.first, range.bytes, walker.own->scratch.data() + range.offset);
  }

  void store(int rank, Extent piece, const Packet& packet) {
    const Rank& own = at(rank);
    if (outside(piece, own.writable)) fail(rank, "writes outside its output");
    for (std::uint64_t k = 0; k < piece.bytes; ++k) {
      Cell& cell = own.cells[piece.offset + k];
      cell.output = elements_[packet.first + k];
      ++cell.stores;
      if (overwrites_input_) cell.input = cell.output;
    }
  }

  /// The whole that every rank's output is a piece of, where there is one.
  std::vector<Symbol> shared_result() {
    std::vector<Symbol> whole(at(0).memory.size());
    Symbol* const symbols = whole.data();
    const bool reduces = !is(Collective::broadcast, Collective::scatter) && !gathers();
    for (int rank = 0; rank < size_; ++rank) {
      const Extent input = at(rank).readable;
      for (auto i = input.offset; i < input.offset + input.bytes; ++i) {
        symbols[i] += contribution(rank, i) * (reduces ? weight_of(rank) : 1);
      }
    }
    if (reduces) {
      for (Symbol& symbol : whole) symbol = hash(symbol);
    }
    return whole;
  }

  void check_outputs() {
    const bool uneven = has_per_peer_counts(collective_);
    const bool pairs = uneven || collective_ == Collective::all_to_all;
    const bool transfer = collective_ == Collective::transfer;
    std::vector<Symbol> whole = pairs || transfer ? std::vector<Symbol>{} : shared_result();
    if (is_scan(collective_)) whole.assign(whole.size(), init());
    Symbol* const symbols = whole.data();
    for (int rank = 0; rank < size_; ++rank) {
      const Rank& own = at(rank);
      const auto expect = [&](std::uint64_t offset, Symbol symbol) {
        if (own.cells[offset].stores != 1) fail(rank, "does not write an element exactly once");
        if (own.cells[offset].output.sum != symbol)
          fail(rank,
               "has a wrong result: an input is lost, doubled or wrongly scaled, or `finish` is "
               "not applied once");
        if (collective_ == Collective::all_reduce &&
            own.cells[offset].output.order != at(0).cells[offset].output.order)
          fail(rank, "reduces in another order than rank 0");
      };
      // A scan's result is the one of the rank before, with one more contribution.
      const int last = collective_ == Collective::scan ? rank : rank - 1;
      for (std::uint64_t i = 0; is_scan(collective_) && last >= 0 && i < whole.size(); ++i)
        symbols[i] = then(symbols[i], contribution(last, i) * weight_of(last));
      if (!pairs) {
        const int sender = (rank + size_ - scenario_.root) % size_;
        for (auto i = own.writable.offset; i < own.writable.offset + own.writable.bytes; ++i) {
          expect(i, transfer ? contribution(sender, i) : symbols[i]);
        }
        continue;
      }
      std::uint64_t offset = 0;
      for (int peer = 0; peer < size_; ++peer) {
        const Extent source =
            uneven ? at(peer).parts[static_cast<std::size_t>(rank)]
                   : Extent{scenario_.count * static_cast<std::uint64_t>(rank), scenario_.count};
        for (std::uint64_t k = 0; k < source.bytes; ++k) {
          expect(offset++, contribution(peer, source.offset + k));
        }
      }
    }
  }

  const ScheduleCase& scenario_;
  bool tampered_ = static_cast<bool>(scenario_.tamper);
  int size_;
  Collective collective_;
  /// In gather_v and scatter_v only the root's own part can be in place, and it is never sent.
  bool overwrites_input_ = scenario_.in_place && !is(Collective::gather_v, Collective::scatter_v);
  int parts_;
  std::vector<Rank> ranks_;
  std::uint64_t largest_message_ =
      largest_slice *
      static_cast<std::uint64_t>(info_of(scenario_.algorithm).uses_scratch ? parts_ : 1);
  int channel_ = 0;
  /// The elements of all packets, which refer to them by index.
  std::vector<Element> pool_;
  Element* elements_ = nullptr;
  std::uint64_t capacity_ = 0;
  std::uint64_t used_ = 0;
  Queue* queues_ = nullptr;
  std::unordered_map<std::int64_t, Queue> sparse_;
  std::int64_t in_flight_ = 0;
};

}  // namespace ccl::testing
