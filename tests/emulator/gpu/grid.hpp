#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <numeric>
#include <vector>

#include "block.hpp"
#include "scheduler.hpp"
#include "settings.hpp"

namespace ccl::emulator {

/// A running kernel. It starts its blocks in random order, as the GPU has room for them.
class Grid final : public Task {
 public:
  Grid(std::shared_ptr<const Launch> launch, Random seed, int device)
      : Task{seed}, launch_{std::move(launch)}, device_{device}, unstarted_(launch_->blocks) {
    std::iota(unstarted_.begin(), unstarted_.end(), 0U);
  }

  State take_turn() override {
    while (can_start_block()) {
      std::swap(unstarted_[random.below(unstarted_.size())], unstarted_.back());
      const unsigned index = unstarted_.back();
      unstarted_.pop_back();
      ++running_;
      occupancy() += block_size();
      Scheduler::get().spawn(
          std::make_unique<Block>(*launch_, device_, index, random.fork(index), [this] {
            --running_;
            occupancy() -= block_size();
          }));
    }
    return is_done() ? State::done : State::waiting;
  }

  bool wake() override { return is_done() || can_start_block(); }

  std::string describe() override {
    if (unstarted_.empty()) return {};
    return fmt::format("GPU {}, launch {}: {} of {} blocks wait for a free multiprocessor\n",
                       device_, launch_->number, unstarted_.size(), launch_->blocks);
  }

 private:
  /// A multiprocessor has registers for this many threads of ccl's largest kernels. Those with more
  /// threads use fewer registers, so one block always fits.
  static constexpr int multiprocessor_threads = 512;

  [[nodiscard]] int block_size() const {
    return std::min(static_cast<int>(launch_->threads), multiprocessor_threads);
  }

  /// The sum of `block_size` over the blocks that run on the GPU.
  [[nodiscard]] int& occupancy() const {
    static auto& by_device = *new std::map<int, int>;
    return by_device[device_];
  }

  [[nodiscard]] bool can_start_block() const {
    return !unstarted_.empty() &&
           occupancy() + block_size() <= Settings::get().multiprocessors * multiprocessor_threads;
  }

  [[nodiscard]] bool is_done() const { return unstarted_.empty() && running_ == 0; }

  std::shared_ptr<const Launch> launch_;
  int device_;
  std::vector<unsigned> unstarted_;
  int running_ = 0;
};

}  // namespace ccl::emulator
