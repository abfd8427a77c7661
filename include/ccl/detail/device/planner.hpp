#pragma once

#include "../tuning/chooser.hpp"
#include "interface.hpp"
#include "layout.hpp"

namespace ccl::inline v1::detail {

/// How one call is launched.
struct LaunchPlan {
  Work work;
  /// It is null for a transfer, which is always launched in a list.
  const void* kernel = nullptr;
  int threads = block_threads;
  /// The kernel that may run the call in a batch instead, or null. Ranks need not agree on
  /// batching, so that kernel must send the same messages.
  const void* batch_kernel = nullptr;
};

/// The one place where a call's kernel is chosen. The cost model picks a row of the table of
/// algorithms, and LL or simple. All ranks arrive at the same protocol and slices.
class LaunchPlanner {
 public:
  explicit LaunchPlanner(const CostModel& model) : chooser_{model}, size_{model.topology().size} {}

  [[nodiscard]] const CostModel& model() const { return chooser_.model(); }

  /// `may_share` says whether any rank's buffers can be within the others' reach.
  [[nodiscard]] LaunchPlan plan(const DeviceCall& task, bool may_share) {
    const Call& call = task.call;
    const KernelSet& kernels = *task.kernels;
    const Choice choice = chooser_.choose(call);
    const AlgorithmInfo& row = info_of(choice.algorithm);
    const SliceLimits limits{choice.channels, kernels.granule, choice.chunk};
    Work work{.signature = call.signature,
              .slicing = slice_call(call, choice.algorithm, size_, limits),
              .input = call.input,
              .output = call.output,
              .written_bytes = call.written.bytes,
              .weight = call.weight,
              .schedule = call.schedule(choice.algorithm)};
    if (!choice.ll) {
      const bool zero_copy = may_share && row.zero_copy_step >= 0 && call.parts.empty() &&
                             !call.signature.has(CallFlag::widens | CallFlag::device_counts);
      work.protocol = zero_copy ? Protocol::zero_copy : Protocol::simple;
      return {work, kernels.simple};
    }
    // A call with counts needs an upload of its own before the launch.
    const void* const batch = call.parts.empty() ? kernels.ll_batch : nullptr;
    const void* const small = kernels.ll_small[static_cast<std::size_t>(choice.algorithm)];
    if (small == nullptr || !is_small(work)) return {work, kernels.ll, ll_threads(work), batch};
    work.protocol = Protocol::ll_small;
    return {work, small, small_threads(work), is_ring(work) ? nullptr : batch};
  }

  /// Returns a thread for each word that a step handles, and at least two warps.
  [[nodiscard]] int ll_threads(const Work& work) const {
    const AlgorithmId id = work.schedule.algorithm;
    const bool scatters =
        info_of(id).kernel == KernelFamily::direct && id != algorithm_id<OneShotAllReduce>;
    const auto copies = static_cast<std::uint64_t>(scatters ? std::max(size_ - 1, 1) : 1);
    const std::uint64_t warps = divide_up<std::uint64_t>(work.slicing.slice_bytes, 32 * 8) * copies;
    return static_cast<int>(std::clamp<std::uint64_t>(32 * warps, 64, block_threads));
  }

 private:
  static bool is_ring(const Work& work) {
    return info_of(work.schedule.algorithm).links == Links::rings;
  }

  /// A small ring has one header for a whole lap, so only its data shows that all ranks have come.
  /// An empty call therefore cannot use it.
  [[nodiscard]] bool is_small(const Work& work) const {
    const Slicing& slicing = work.slicing;
    const std::uint64_t limit = model().small_slice(work.schedule.algorithm);
    return limit != 0 && slicing.slice_bytes <= limit && slicing.rounds == 1 &&
           (slicing.total != 0 || !is_ring(work));
  }

  /// Returns a thread for each word, and a warp for the connections if there is room.
  static int small_threads(const Work& work) {
    const auto words = static_cast<int>(divide_up<std::uint64_t>(work.slicing.slice_bytes, 8));
    return std::min(round_up(words, 32) + 32, max_small_threads);
  }

  Chooser chooser_;
  int size_;
};

}  // namespace ccl::inline v1::detail
