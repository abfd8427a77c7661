#pragma once

#include <algorithm>
#include <cstdint>

#include "../schedule/choice.hpp"
#include "arena.hpp"
#include "interface.hpp"

namespace ccl::inline v1::detail {

struct PlannedWork {
  Work work;
  int threads = bulk_threads;
};

/// Picks the algorithm, protocol, lanes and slices of a call. All but the number of threads is
/// the same on every rank.
class DeviceTuning {
 public:
  DeviceTuning(const Config& config, int size, const ArenaLayout& arena)
      : arena_{arena},
        thresholds_{.size = size,
                    .forced = config.algo.value_or(Algorithm::automatic),
                    .reproducible = config.reproducible.value_or(false),
                    .all_pairs = true,
                    .one_hop_bytes = one_hop_bytes,
                    .ring_hop_bytes = 256 << 10} {}

  [[nodiscard]] const Thresholds& thresholds() const { return thresholds_; }

  /// `may_share` says whether any rank's buffers can be within the others' reach.
  [[nodiscard]] PlannedWork plan(const DeviceJob& job, bool may_share) const {
    const Call& call = job.call;
    const int size = thresholds_.size;
    const Pattern pattern = choose_pattern(call, thresholds_);
    const std::uint64_t granule = job.kernels->granule;
    const bool pairwise = call.signature.collective == Collective::all_to_all_v;
    const bool eager = !pairwise && is_small(call);

    const std::uint64_t part = largest_part(call, pattern, size, granule);
    const auto most =
        static_cast<std::uint64_t>(call.is_transfer() ? arena_.transfer_lanes() : arena_.lanes());
    const std::uint64_t wanted = divide_up(part, eager ? eager_lane_bytes : bulk_lane_bytes);
    const int lanes =
        static_cast<int>(pairwise ? most : std::clamp<std::uint64_t>(wanted, 1, most));
    const std::uint64_t slot = eager ? arena_.eager_payload() : arena_.bulk_payload();

    PlannedWork planned{{.signature = call.signature,
                         .slicing = slice_call(call, pattern, size, {lanes, granule, slot}),
                         .input = call.input,
                         .output = call.output,
                         .weight = call.weight,
                         .schedule = call.schedule(pattern),
                         .protocol = eager ? Protocol::eager : Protocol::bulk}};
    if (eager) planned.threads = eager_threads(planned.work);
    if (!eager && may_share && has_own_part_step(pattern) && call.parts.empty()) {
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
        thresholds_.size > most_quick_ranks || threads > most_eager_threads) {
      return 0;
    }
    return std::min(static_cast<int>(threads) + 32, most_eager_threads);
  }

 private:
  /// The most that a rank sends in all under the one-shot schedule.
  static constexpr std::uint64_t one_hop_bytes = 384 << 10;
  /// The eager protocol saves two fences a hop, and doubles the traffic.
  static constexpr std::uint64_t most_eager_bytes = 384 << 10;
  static constexpr std::uint64_t most_eager_transfer = 64 << 10;
  /// A call takes one more lane for each of these in its largest part.
  static constexpr std::uint64_t eager_lane_bytes = 2048;
  static constexpr std::uint64_t bulk_lane_bytes = 8192;

  [[nodiscard]] bool is_small(const Call& call) const {
    if (call.is_transfer()) return call.signature.bytes() <= most_eager_transfer;
    const int parts = has_part_per_rank(call.signature.collective) ? thresholds_.size : 1;
    return call.signature.bytes() * static_cast<std::uint64_t>(parts) <= most_eager_bytes;
  }

  /// One for each word that a step handles, and at least one for each peer.
  [[nodiscard]] int eager_threads(const Work& work) const {
    const Pattern pattern = work.schedule.pattern;
    const bool spreads =
        algorithm_of(pattern) == Algorithm::direct && pattern != Pattern::one_shot_all_reduce;
    const auto routes = static_cast<std::uint64_t>(spreads ? std::max(thresholds_.size - 1, 1) : 1);
    const std::uint64_t warps = divide_up<std::uint64_t>(work.slicing.slice_bytes, 32 * 8) * routes;
    return static_cast<int>(
        std::clamp<std::uint64_t>(32 * warps, most_device_ranks, most_eager_threads));
  }

  const ArenaLayout& arena_;
  Thresholds thresholds_;
};

}  // namespace ccl::inline v1::detail
