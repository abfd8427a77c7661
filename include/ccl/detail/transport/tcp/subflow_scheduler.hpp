#pragma once

#include <array>
#include <utility>

#include "../../control/topics.hpp"
#include "../../util/deadline.hpp"

namespace ccl::inline v1::detail {

/// What the kernel has counted on a TCP connection since it was made.
struct SendCounters {
  std::uint64_t acknowledged_bytes = 0;
  /// The time during which data was queued or not yet acknowledged.
  std::uint64_t busy_us = 0;
  /// The part of that time during which the receiver had no room.
  std::uint64_t blocked_us = 0;
  /// The bytes that wait to be sent now.
  std::uint32_t unsent_bytes = 0;
  /// The kernel's latest sample, in bytes a second. Waits for the receiver do not lower it, but
  /// bursts can make it far too high.
  std::uint64_t delivery_rate = 0;
};

/// Divides a link's data among its subflows by what each is seen to carry. A reported speed cannot
/// do that, since virtual NICs report none or a fixed one, and the slowest hop may be anywhere.
///
/// A segment goes to the subflow that would have sent it soonest, given its backlog and its rate,
/// which is its bytes over its busy time. A path that is much slower than the best gets nothing,
/// apart from a trial at growing intervals.
class SubflowScheduler {
 public:
  /// Rates are evaluated after this much busy time, which the kernel counts in ticks of 1 to 10 ms.
  static constexpr std::chrono::milliseconds period{20};

  /// `reported_speed` is that of the local interface, or 0.
  [[gnu::cold]] void add(int number, int reported_speed, const SendCounters& counters) {
    Flow& flow = flows_[static_cast<std::size_t>(number)];
    flow.is_open = true;
    flow.evaluated = flow.latest = counters;
    if (number < max_paths) paths_[path_of(number)].reported_speed = reported_speed;
    end_ = std::max(end_, number + 1);
    settled_periods_ = 0;
    plan();
  }

  [[gnu::cold]] void remove(int number) {
    if (std::exchange(flows_[static_cast<std::size_t>(number)].is_open, false)) plan();
  }

  /// Call this for every subflow, and then `evaluate`.
  void observe(int number, const SendCounters& counters) {
    Flow& flow = flows_[static_cast<std::size_t>(number)];
    if (counters.acknowledged_bytes != flow.latest.acknowledged_bytes) {
      flow.lowest_sample = std::min(flow.lowest_sample, counters.delivery_rate);
    }
    flow.latest = counters;
    flow.backlog = counters.unsent_bytes;
  }

  /// Makes `evaluate` ignore what has been observed, since it says nothing about rates.
  void discard() {
    for (Flow& flow : flows_) flow.evaluated = flow.latest;
  }

  /// Revises the shares if a period has passed, and returns whether it has.
  bool evaluate(Clock::time_point now) {
    bool is_due = false;
    for (const Flow& flow : flows_) {
      is_due = is_due ||
               std::chrono::microseconds(flow.latest.busy_us - flow.evaluated.busy_us) >= period;
    }
    if (is_due) revise(now);
    return is_due;
  }

  /// Records that a subflow has been given more to send.
  void assign(int number, std::size_t bytes) {
    flows_[static_cast<std::size_t>(number)].backlog += static_cast<double>(bytes);
  }

  /// Returns the subflow that should carry the next `bytes`, or -1 if there is none.
  [[nodiscard]] int next(std::size_t bytes) const {
    int best = -1;
    double best_end = 0;
    for (int number = 0; number < end_; ++number) {
      const Flow& flow = flows_[static_cast<std::size_t>(number)];
      if (flow.weight == 0) continue;
      const double end = (flow.backlog + static_cast<double>(bytes)) / flow.weight;
      if (best < 0 || end < best_end) {
        best = number;
        best_end = end;
      }
    }
    return best;
  }

  /// Returns how much to send on one subflow at a time.
  [[nodiscard]] std::size_t segment_bytes() const { return segment_bytes_; }

  [[nodiscard]] bool has_share(int number) const {
    return number >= 0 && flows_[static_cast<std::size_t>(number)].weight != 0;
  }

  /// Returns whether a subflow's path has a share, other than for a trial.
  [[nodiscard]] bool is_preferred(int number) const {
    return has_share(number) && !paths_[path_of(number)].is_slow;
  }

  /// Returns how many subflows each preferred path should have.
  [[nodiscard]] int wanted_per_path() const { return wanted_per_path_; }

 private:
  /// A path is left out if another is this many times as fast.
  static constexpr int slow_factor = 4;
  /// One thread copies little more than this, in bytes a microsecond, so more subflows cannot help.
  static constexpr double copying_rate = 2000;
  /// A segment takes about this long, so that its system calls matter little.
  static constexpr double segment_us = 100;
  static constexpr std::size_t min_segment_bytes = 16 << 10;
  /// New subflows get some periods to reach their speed, and the link's is measured in the next.
  static constexpr int settling_periods = 3;
  static constexpr int measuring_periods = 5;
  static constexpr int trial_periods = 2;
  static constexpr std::chrono::milliseconds longest_pause{64'000};
  static constexpr std::size_t max_segment_bytes = 1 << 30;

  struct Flow {
    bool is_open = false;
    SendCounters latest;
    SendCounters evaluated;
    std::uint64_t lowest_sample = UINT64_MAX;  ///< The lowest delivery rate in this period.
    // These are sums over the recent periods.
    double bytes = 0;
    double sending_us = 0;
    /// Its rate while it has a share, and otherwise 0.
    double weight = 0;
    double backlog = 0;

    /// A subflow that waits for a slower one is not slow itself, so blocked time is left out.
    [[nodiscard]] double rate() const { return bytes / (sending_us + 1000); }
  };

  struct Path {
    int reported_speed = 0;
    bool is_slow = false;
    int trial_periods_left = 0;
    std::chrono::milliseconds pause{125};
    Clock::time_point next_trial;
  };

  static std::size_t path_of(int number) { return static_cast<std::size_t>(number % max_paths); }

  void revise(Clock::time_point now) {
    std::array<double, max_paths> rates{};
    std::array<double, max_paths> samples{};
    std::array<bool, max_paths> has_sent{};
    double best = 0;
    double all_bytes = 0;
    double longest_us = 0;
    for (int number = 0; number < end_; ++number) {
      Flow& flow = flows_[static_cast<std::size_t>(number)];
      const std::size_t path = path_of(number);
      const SendCounters before = std::exchange(flow.evaluated, flow.latest);
      const auto bytes =
          static_cast<double>(flow.latest.acknowledged_bytes - before.acknowledged_bytes);
      const auto busy = static_cast<double>(flow.latest.busy_us - before.busy_us);
      const auto blocked = static_cast<double>(flow.latest.blocked_us - before.blocked_us);
      if (bytes != 0 || busy != 0) {
        const double decay = bytes != 0 ? 0.75 : 1;
        flow.bytes = decay * flow.bytes + bytes;
        flow.sending_us = decay * flow.sending_us + std::max(busy - blocked, busy / slow_factor);
      }
      if (bytes != 0) {
        samples[path] += static_cast<double>(std::exchange(flow.lowest_sample, UINT64_MAX)) / 1e6;
        has_sent[path] = true;
      }
      if (is_usable(number)) best = std::max(best, rates[path] += flow.rate());
      all_bytes += bytes;
      longest_us = std::max(longest_us, busy);
    }
    for (std::size_t index = 0; index < paths_.size(); ++index) {
      Path& path = paths_[index];
      const bool seems_slow = rates[index] * slow_factor < best;
      if (path.is_slow && path.trial_periods_left == 0) {
        if (now >= path.next_trial || !seems_slow) begin_trial(index);
      } else if (has_sent[index]) {
        // A late receiver delays acknowledgements by up to 40 ms, which makes any path seem slow.
        // So the kernel's samples must agree before a path is left out.
        evaluate_path(path, seems_slow && (path.is_slow || 2 * samples[index] < best), now);
      }
    }
    if (!has_stopped_growing_) consider_growing(all_bytes, longest_us, best);
    plan();
  }

  static void evaluate_path(Path& path, bool is_slow, Clock::time_point now) {
    path.trial_periods_left = is_slow ? std::max(path.trial_periods_left - 1, 0) : 0;
    path.is_slow = is_slow;
    if (!is_slow || path.trial_periods_left > 0) return;
    path.pause = std::min(4 * path.pause, longest_pause);
    path.next_trial = now + path.pause;
  }

  /// Other traffic may have made the path slow, so its past is forgotten.
  void begin_trial(std::size_t index) {
    paths_[index].trial_periods_left = trial_periods;
    for (std::size_t number = index; number < flows_.size(); number += max_paths)
      flows_[number].bytes = flows_[number].sending_us = 0;
  }

  /// Doubles the subflows of each path for as long as that pays. It does where the network limits
  /// each connection or hashes it onto one of several cables, or where buffers are small.
  void consider_growing(double bytes, double busy_us, double best_path_rate) {
    if (++settled_periods_ <= settling_periods) {
      measured_bytes_ = measured_us_ = 0;
      return;
    }
    measured_bytes_ += bytes;
    measured_us_ += busy_us;
    if (settled_periods_ < settling_periods + measuring_periods) return;
    settled_periods_ = 0;
    const double rate = measured_bytes_ / measured_us_;
    if (rate > 1.3 * best_rate_) {
      best_rate_ = rate;
      best_per_path_ = wanted_per_path_;
    }
    // One doubling that does not pay proves little, since connections may hash onto one cable.
    has_stopped_growing_ = wanted_per_path_ == 4 * best_per_path_ ||
                           best_path_rate > wanted_per_path_ * copying_rate ||
                           wanted_per_path_ * max_paths == max_subflows;
    wanted_per_path_ = has_stopped_growing_ ? best_per_path_ : 2 * wanted_per_path_;
  }

  [[nodiscard]] bool is_usable(int number) const {
    if (!flows_[static_cast<std::size_t>(number)].is_open || number >= wanted_per_path_ * max_paths)
      return false;
    const int speed = paths_[path_of(number)].reported_speed;
    for (int other = 0; other < max_paths && speed != 0; ++other) {
      const auto index = static_cast<std::size_t>(other);
      if (flows_[index].is_open && paths_[index].reported_speed > slow_factor * speed) return false;
    }
    return true;
  }

  /// Sets the weights. A subflow with little to send is busy mostly waiting for acknowledgements,
  /// and seems slower than it is. So none counts as less than a third of the fastest.
  void plan() {
    double fastest = 1;
    bool has_fast_path = false;
    for (int number = 0; number < end_; ++number) {
      if (!is_usable(number)) continue;
      fastest = std::max(fastest, flows_[static_cast<std::size_t>(number)].rate());
      has_fast_path = has_fast_path || !paths_[path_of(number)].is_slow;
    }
    int sharing = 0;
    for (int number = 0; number < end_; ++number) {
      Flow& flow = flows_[static_cast<std::size_t>(number)];
      Path& path = paths_[path_of(number)];
      path.is_slow = path.is_slow && has_fast_path;
      const bool is_used = is_usable(number) && (!path.is_slow || path.trial_periods_left > 0);
      const bool is_new = flow.bytes == 0 && !path.is_slow;
      flow.weight = is_used ? std::max(is_new ? fastest : flow.rate(), fastest / 3) : 0;
      sharing += is_used ? 1 : 0;
    }
    const auto shared_bytes = static_cast<std::size_t>(fastest * segment_us);
    segment_bytes_ = std::clamp(shared_bytes, min_segment_bytes, max_segment_bytes);
    if (sharing == 1) segment_bytes_ = max_segment_bytes;
  }

  std::array<Flow, max_subflows> flows_{};
  std::array<Path, max_paths> paths_{};
  int end_ = 0;  ///< No subflow has this number or a higher one.
  /// Segments are short at first, so that the main flow is left as soon as there is a subflow.
  std::size_t segment_bytes_ = 4 * min_segment_bytes;
  int wanted_per_path_ = 1;
  int settled_periods_ = 0;
  double measured_bytes_ = 0;
  double measured_us_ = 0;
  double best_rate_ = 0;
  int best_per_path_ = 1;
  bool has_stopped_growing_ = false;
};

}  // namespace ccl::inline v1::detail
