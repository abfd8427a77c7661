#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "cell.hpp"
#include "random.hpp"

namespace ccl::emulator {

/// A random sample of a block's stores, which nobody outside the block sees yet. They are published
/// in random order, or by a fence. A byte has at most one entry, so its stores stay in order.
///
/// A relaxed store waits here and leaves memory alone. A plain store is done by the kernel's own
/// code, so it is in memory while the block has its turn, and is taken out again between turns.
class StoreBuffer {
 public:
  /// Who made a store, and how many barriers that thread had arrived at before.
  struct Origin {
    unsigned thread;
    unsigned barriers;
  };

  explicit StoreBuffer(Random random) : random_{random}, hold_one_in_{1U << random_.below(3)} {}

  [[nodiscard]] bool empty() const { return used_ == 0; }

  void begin_turn() { swap_plain_stores(); }
  void end_turn() { swap_plain_stores(); }

  void before_plain_store(Cell cell, Origin origin) {
    if (make_room(cell)) hold({cell, cell.read(), origin, true});
  }

  void before_plain_load(Cell cell) {
    if (holds(cell) && !entries_[slot_of(cell)].plain) publish(slot_of(cell));
  }

  void store_relaxed(Cell cell, std::uint64_t value, Origin origin) {
    make_room(cell) ? hold({cell, value, origin, false}) : cell.write(value);
  }

  void publish_overlapping(Cell cell) {
    if (holds(cell)) publish(slot_of(cell));
  }

  /// Publishes the stores whose origin a fence covers.
  template <class Covers>
  void fence(const Covers& covers) {
    for_each_slot([&](std::size_t slot) {
      if (covers(entries_[slot].origin)) publish(slot);
    });
  }

  void publish_random_half() {
    for_each_slot([&](std::size_t slot) {
      if (random_.one_in(2)) publish(slot);
    });
  }

 private:
  struct Entry {
    Cell cell;
    /// The value that is not in memory: the old one for a plain store during a turn, else the new.
    std::uint64_t other_value;
    Origin origin;
    bool plain;
  };

  static constexpr std::size_t slots = 64;

  static std::size_t slot_of(Cell cell) { return cell.word() % slots; }
  [[nodiscard]] bool is_used(std::size_t slot) const { return (used_ >> slot & 1) != 0; }

  [[nodiscard]] bool holds(Cell cell) const {
    return is_used(slot_of(cell)) && entries_[slot_of(cell)].cell.overlaps(cell);
  }

  /// Returns true if the new store is to be held, and false if it overtakes those that are.
  bool make_room(Cell cell) {
    publish_overlapping(cell);
    if (!random_.one_in(hold_one_in_)) return false;
    if (is_used(slot_of(cell)) && random_.one_in(2)) publish(slot_of(cell));
    return !is_used(slot_of(cell));
  }

  void hold(const Entry& entry) {
    entries_[slot_of(entry.cell)] = entry;
    used_ |= std::uint64_t{1} << slot_of(entry.cell);
  }

  /// Only during a turn.
  void publish(std::size_t slot) {
    const Entry& entry = entries_[slot];
    if (!entry.plain) entry.cell.write(entry.other_value);
    used_ &= ~(std::uint64_t{1} << slot);
  }

  void swap_plain_stores() {
    for_each_slot([&](std::size_t slot) {
      Entry& entry = entries_[slot];
      if (entry.plain) entry.other_value = entry.cell.replace(entry.other_value);
    });
  }

  template <class Visit>
  void for_each_slot(const Visit& visit) {
    for (std::uint64_t rest = used_; rest != 0; rest &= rest - 1)
      visit(static_cast<std::size_t>(std::countr_zero(rest)));
  }

  Random random_;
  unsigned hold_one_in_;
  /// A bit for each slot.
  std::uint64_t used_ = 0;
  std::array<Entry, slots> entries_{};
};

}  // namespace ccl::emulator
