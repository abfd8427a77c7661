#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "cell.hpp"

namespace ccl::emulator {

/// Stands for a block's cache. If another block has stored to a cell since this one began or last
/// acquired, a plain load gets the value from before that store.
class StaleReads {
 public:
  /// At an acquire load or a fence.
  void acquire() { acquired_at_ = store_count; }

  void before_plain_store(Cell cell) {
    if (replaced_ && replaced_->cell.overlaps(cell)) restore();
    recent_stores[cell.word() % recent_stores.size()] = {cell, cell.read(), this, ++store_count};
  }

  /// The kernel's own code does the load, so the old value is put into memory until `restore`.
  void before_plain_load(Cell cell) {
    const Store& store = recent_stores[cell.word() % recent_stores.size()];
    if (store.number <= acquired_at_ || store.block == this || !store.cell.overlaps(cell)) return;
    restore();
    replaced_ = {store.cell, store.cell.replace(store.old_value)};
  }

  /// Must be called before an atomic access, and before any other thread runs.
  void restore() {
    if (replaced_) replaced_->cell.write(replaced_->value);
    replaced_.reset();
  }

 private:
  struct Store {
    Cell cell;
    std::uint64_t old_value;
    const StaleReads* block;
    std::uint64_t number;
  };

  struct Replaced {
    Cell cell;
    std::uint64_t value;
  };

  /// Of all blocks. It covers one page, so a run does not depend on where the pages are mapped.
  static inline std::array<Store, 512> recent_stores{};
  static inline std::uint64_t store_count = 0;

  std::uint64_t acquired_at_ = store_count;
  std::optional<Replaced> replaced_;
};

}  // namespace ccl::emulator
