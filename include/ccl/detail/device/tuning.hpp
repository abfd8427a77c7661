#pragma once

#include <algorithm>
#include <cstdint>

#include "../topo/chooser.hpp"
#include "interface.hpp"
#include "layout.hpp"

namespace ccl::inline v1::detail {

struct PlannedWork {
  Work work;
  int threads = bulk_threads;
};

/// Turns the cost model's choice for a call into a kernel's work. All but the number of threads is
/// the same on every rank.
class DeviceTuning {
 public:
  explicit DeviceTuning(const CostModel& model) : chooser_{model}, size_{model.terrain().size} {}

  [[nodiscard]] const CostModel& model() const { return chooser_.model(); }

  /// `may_share` says whether any rank's buffers can be within the others' reach.
  [[nodiscard]] PlannedWork plan(const DeviceJob& job, bool may_share) {
    const Call& call = job.call;
    const Choice choice = chooser_.choose(call);
    const SliceLimits limits{choice.lanes, job.kernels->granule, choice.chunk};
    PlannedWork planned{{.signature = call.signature,
                         .slicing = slice_call(call, choice.pattern, size_, limits),
                         .input = call.input,
                         .output = call.output,
                         .weight = call.weight,
                         .schedule = call.schedule(choice.pattern),
                         .protocol = choice.eager ? Protocol::eager : Protocol::bulk}};
    if (choice.eager) planned.threads = eager_threads(planned.work);
    if (!choice.eager && may_share && has_own_part_step(choice.pattern) && call.parts.empty()) {
      planned.work.protocol = Protocol::zero_copy;
    }
    return planned;
  }

  /// How many threads the quick kernels need for the work, or 0 if it is not of their kind. They
  /// send what the eager kernel would, so ranks may differ in this.
  [[nodiscard]] int quick_threads(const Work& work) const {
    const Slicing& slicing = work.slicing;
    const Pattern pattern = work.schedule.pattern;
    const std::uint64_t bits = work.input | work.output | slicing.total;
    const bool aligned = (pattern == Pattern::one_shot_all_reduce && bits % 4 == 0) ||
                         (pattern == Pattern::two_shot_all_reduce && bits % 8 == 0);
    const std::uint64_t threads = round_up<std::uint64_t>(slicing.slice_bytes, 32 * 8) / 8;
    if (work.protocol != Protocol::eager || !aligned || slicing.rounds != 1 ||
        size_ > most_quick_ranks || threads > most_eager_threads) {
      return 0;
    }
    return std::min(static_cast<int>(threads) + 32, most_eager_threads);
  }

 private:
  /// One for each word that a step handles, and at least one for each peer.
  [[nodiscard]] int eager_threads(const Work& work) const {
    const Pattern pattern = work.schedule.pattern;
    const bool spreads =
        algorithm_of(pattern) == Algorithm::direct && pattern != Pattern::one_shot_all_reduce;
    const auto routes = static_cast<std::uint64_t>(spreads ? std::max(size_ - 1, 1) : 1);
    const std::uint64_t warps = divide_up<std::uint64_t>(work.slicing.slice_bytes, 32 * 8) * routes;
    return static_cast<int>(
        std::clamp<std::uint64_t>(32 * warps, most_device_ranks, most_eager_threads));
  }

  Chooser chooser_;
  int size_;
};

}  // namespace ccl::inline v1::detail
