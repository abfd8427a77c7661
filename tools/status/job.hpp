#pragma once

#include <algorithm>
#include <ccl/detail/status/report.hpp>
#include <chrono>
#include <optional>
#include <string>
#include <vector>

// What is known of a job at one moment.

namespace status {

using namespace ccl::detail;
using Seconds = std::chrono::duration<double>;

struct Rank {
  /// Its peer has no process if no rank of the job has answered.
  StatusMember member;
  std::optional<RankReport> report;
  Clock::time_point reported_at;
  bool is_stopped = false;
  /// How long it has waited for others, and how long they have waited for it, in all.
  Seconds waited{};
  Seconds waited_for{};

  [[nodiscard]] Seconds length_of(const RankWait& wait) const { return reported_at - wait.since; }

  [[nodiscard]] const RankWait* longest_wait() const {
    if (!report || report->waits.empty()) return nullptr;
    return &*std::ranges::min_element(report->waits, {}, &RankWait::since);
  }

  [[nodiscard]] std::string_view state() const {
    if (report && report->excluded_in_shrink) return "shrinking";
    if (report && report->failure) return "failed";
    if (report) return longest_wait() != nullptr || report->awaited ? "waiting" : "running";
    if (member.is_gone) return "gone";
    if (is_stopped) return "stopped";
    return member.peer.pid != 0 ? "silent" : "unknown";
  }

  /// Returns the call in which it waits, or else its latest.
  [[nodiscard]] const CallRecord* call() const {
    if (const RankWait* const wait = longest_wait()) return &wait->in;
    return report && report->latest_call ? &*report->latest_call : nullptr;
  }

  [[nodiscard]] std::string communicator_of_call() const {
    if (const RankWait* const wait = longest_wait()) return wait->communicator_name;
    return report ? report->latest_communicator : std::string{};
  }

  [[nodiscard]] std::optional<Seconds> waiting_time() const {
    if (const RankWait* const wait = longest_wait()) return length_of(*wait);
    if (report && report->awaited) return report->awaited_for;
    return std::nullopt;
  }
};

struct Job {
  std::int64_t family = 0;
  std::uint64_t communicator = 0;
  std::string name;
  std::vector<Rank> ranks;
  /// The time over which the ranks' totals were counted.
  Seconds span{};

  /// A shrink or a split leaves ranks with other numbers than their job ranks.
  [[nodiscard]] std::optional<int> rank_of(std::int64_t job_rank) const {
    if (job_rank < 0) return std::nullopt;
    if (job_rank < count_of(ranks) &&
        item(ranks, static_cast<int>(job_rank)).member.job_rank == job_rank)
      return static_cast<int>(job_rank);
    const Rank* const found =
        find_in(ranks, [&](const Rank& rank) { return rank.member.job_rank == job_rank; });
    return found != nullptr ? std::optional{found->member.rank} : std::nullopt;
  }

  /// The wait may be in another job, as with PyTorch's groups. Its process then tells the rank.
  [[nodiscard]] std::optional<int> awaited_in(const RankWait& wait) const {
    const auto has_process = [&](int rank) {
      return item(ranks, rank).member.peer.process == wait.awaited_process;
    };
    const std::optional<int> numbered = rank_of(wait.awaited_job_rank);
    if (numbered && has_process(*numbered)) return numbered;
    const std::vector<int> found = ranks_where(count_of(ranks), has_process);
    return found.size() == 1 ? std::optional{found.front()} : std::nullopt;
  }

  /// It is empty for a receive from any source, too.
  [[nodiscard]] std::optional<int> waits_for(const Rank& rank) const {
    if (const RankWait* const wait = rank.longest_wait())
      return wait->in.takes_any_source() ? std::nullopt : awaited_in(*wait);
    return rank.report && rank.report->awaited ? rank_of(*rank.report->awaited) : std::nullopt;
  }

  void add_up_waits() {
    for (Rank& rank : ranks) {
      if (!rank.report) continue;
      rank.waited = rank.report->waited;
      span = std::max<Seconds>(span, rank.report->span);
      for (const RankReport::Total& total : rank.report->totals) {
        if (const auto awaited = rank_of(total.job_rank))
          item(ranks, *awaited).waited_for += total.waited;
      }
    }
  }

  /// Leaves only the waits since an earlier look at the same job.
  void subtract(const Job& earlier, Seconds elapsed) {
    span = elapsed;
    for (std::size_t rank = 0; rank < std::min(ranks.size(), earlier.ranks.size()); ++rank) {
      for (const auto total : {&Rank::waited, &Rank::waited_for})
        ranks[rank].*total = std::max(ranks[rank].*total - earlier.ranks[rank].*total, Seconds{});
    }
  }
};

}  // namespace status
