#pragma once

#include <algorithm>
#include <cstdint>

#include "../tuning/chooser.hpp"
#include "interface.hpp"
#include "layout.hpp"

namespace ccl::inline v1::detail {

struct PlannedWork {
  Work work;
  int threads = simple_threads;
  /// Null unless the work fits one.
  const void* quick_kernel = nullptr;
};

/// Turns the cost model's choice for a call into a kernel's work. All but the number of threads is
/// the same on every rank.
class DeviceTuning {
 public:
  explicit DeviceTuning(const CostModel& model) : chooser_{model}, size_{model.topology().size} {}

  [[nodiscard]] const CostModel& model() const { return chooser_.model(); }

  /// `may_share` says whether any rank's buffers can be within the others' reach.
  [[nodiscard]] PlannedWork plan(const DeviceJob& job, bool may_share) {
    const Call& call = job.call;
    const Choice choice = chooser_.choose(call);
    const SliceLimits limits{choice.channels, job.kernels->granule, choice.chunk};
    PlannedWork planned{{.signature = call.signature,
                         .slicing = slice_call(call, choice.pattern, size_, limits),
                         .input = call.input,
                         .output = call.output,
                         .written_bytes = call.written.bytes,
                         .weight = call.weight,
                         .schedule = call.schedule(choice.pattern),
                         .protocol = choice.ll ? Protocol::ll : Protocol::simple}};
    if (choice.ll) {
      planned.threads = ll_threads(planned.work);
      if (is_quick(planned.work)) planned.quick_kernel = quick_kernel(*job.kernels, choice.pattern);
      if (planned.quick_kernel != nullptr && choice.pattern == Pattern::ring_all_reduce)
        planned.work.protocol = Protocol::packed;
    } else if (may_share && has_sole_step(choice.pattern) && call.parts.empty()) {
      planned.work.protocol = Protocol::zero_copy;
    }
    return planned;
  }

  /// One for each word, and a warp for the queues if there is room.
  static int quick_threads(const Work& work) {
    const auto words = static_cast<int>(divide_up<std::uint64_t>(work.slicing.slice_bytes, 8));
    return std::min(round_up(words, 32) + 32, max_ll_threads);
  }

 private:
  static const void* quick_kernel(const KernelSet& kernels, Pattern pattern) {
    if (pattern == Pattern::ring_all_reduce) return kernels.packed_ring;
    return pattern == Pattern::two_shot_all_reduce ? kernels.two_shot : kernels.one_hop;
  }

  /// In a packed ring only data shows that all ranks have come, so an empty call cannot use it.
  [[nodiscard]] bool is_quick(const Work& work) const {
    const Slicing& slicing = work.slicing;
    const Pattern pattern = work.schedule.pattern;
    const std::uint64_t limit = model().quick_slice(pattern);
    return limit != 0 && slicing.slice_bytes <= limit && slicing.rounds == 1 &&
           slicing.table == nullptr && (slicing.total != 0 || pattern != Pattern::ring_all_reduce);
  }

  /// One for each word that a step handles, and at least one for each peer.
  [[nodiscard]] int ll_threads(const Work& work) const {
    const Pattern pattern = work.schedule.pattern;
    const bool spreads =
        algorithm_of(pattern) == Algorithm::direct && pattern != Pattern::one_shot_all_reduce;
    const auto routes = static_cast<std::uint64_t>(spreads ? std::max(size_ - 1, 1) : 1);
    const std::uint64_t warps = divide_up<std::uint64_t>(work.slicing.slice_bytes, 32 * 8) * routes;
    return static_cast<int>(
        std::clamp<std::uint64_t>(32 * warps, max_device_ranks, max_ll_threads));
  }

  Chooser chooser_;
  int size_;
};

}  // namespace ccl::inline v1::detail
