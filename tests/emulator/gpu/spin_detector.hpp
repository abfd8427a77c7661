#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "cell.hpp"

namespace ccl::emulator {

/// Finds out that a thread is polling, and which cells, so that it need not run until one changes.
/// It looks for a cycle in the thread's atomic loads, by Brent's algorithm.
class SpinDetector {
 public:
  struct Load {
    Cell cell;
    std::uint64_t value = 0;
  };

  /// The thread has done something other than poll.
  void reset() {
    anchor_ = {};
    loads_left_ = 0;
    window_ = 4;
    cycle_.clear();
  }

  /// A polling loop may keep writing to one place, such as a copy of what it polls.
  void note_store(const void* address) {
    if (std::exchange(last_store_, address) != address) reset();
  }

  /// Returns true once a whole pass of a loop has been recorded.
  bool note_load(Load load) {
    if (load.cell.address == anchor_.cell.address && load.value == anchor_.value) {
      if (!cycle_.empty()) return true;
      loads_left_ = window_;
      cycle_.push_back(load);
    } else if (loads_left_ == 0) {
      anchor_ = load;
      loads_left_ = window_ *= 2;
      cycle_.clear();
    } else {
      --loads_left_;
      if (!cycle_.empty()) cycle_.push_back(load);
    }
    return false;
  }

  [[nodiscard]] const std::vector<Load>& cycle() const { return cycle_; }

  [[nodiscard]] bool has_memory_changed() const {
    return std::ranges::any_of(cycle_, [](Load load) { return load.cell.read() != load.value; });
  }

 private:
  const void* last_store_ = nullptr;
  Load anchor_;
  std::size_t loads_left_ = 0;
  std::size_t window_ = 4;
  std::vector<Load> cycle_;
};

}  // namespace ccl::emulator
