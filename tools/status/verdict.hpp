#pragma once

#include <cmath>

#include "job.hpp"

namespace status {

inline std::string seconds_text(Seconds time) {
  if (time.count() < 1) return text("{:.0f} ms", time.count() * 1000);
  return time.count() < 100 ? text("{:.1f} s", time.count()) : text("{:.0f} s", time.count());
}

/// Says who holds a job up. It follows the wait-for graph, as a rank's WaitChain does, but it has
/// all ranks' waits at once.
class Verdict {
 public:
  explicit Verdict(const Job& job) : job_{job}, waiters_(job.ranks.size()) {
    for (const Rank& rank : job.ranks) {
      if (!rank.report) continue;
      for (const RankWait& wait : rank.report->waits) {
        const std::optional<int> awaited = job.awaited_in(wait);
        if (!awaited) continue;
        item(waiters_, *awaited).push_back({rank.member.rank, *awaited, &wait});
        Edge& longest = item(longest_, rank.member.rank);
        if (longest.wait == nullptr || wait.since < longest.wait->since)
          longest = item(waiters_, *awaited).back();
      }
    }
    const std::string on_straggler = find_straggler();
    if (find_failure() || find_late_rank() || find_deadlock() || find_absent_rank()) return;
    sentence = straggler ? on_straggler : "Nothing holds the job up.";
  }

  std::optional<int> culprit;
  std::optional<int> straggler;
  std::string sentence;

 private:
  struct Edge {
    int from = 0;
    int to = 0;
    const RankWait* wait = nullptr;
  };

  /// Healthy jobs have shorter waits all the time.
  static constexpr Seconds min_wait{0.25};
  /// A straggler costs the others at least this much of their time.
  static constexpr double min_share = 0.015;
  static constexpr Seconds min_lead{0.02};
  /// It must also stand out from the others by this many median absolute deviations. Among 16
  /// ranks, normal noise passes 4 in a quarter of all cases, and 7 in 3%.
  static constexpr double min_deviations = 7;

  [[nodiscard]] const Rank& rank(int number) const { return item(job_.ranks, number); }
  [[nodiscard]] Seconds length_of(const Edge& edge) const {
    return rank(edge.from).length_of(*edge.wait);
  }

  [[nodiscard]] std::string name_of(int number) const {
    return "R" + describe_rank(rank(number).member.peer, number).substr(1);
  }

  [[nodiscard]] std::string latest_call_of(int number) const {
    const RankReport& report = *rank(number).report;
    if (!report.latest_call) return "it has made no call in this job yet";
    return "its latest call is " + report.latest_call->to_string();
  }

  [[nodiscard]] std::string condition_of(int number) const {
    const Rank& own = rank(number);
    if (const RankWait* const wait = own.longest_wait(); wait != nullptr && own.report->is_blocked)
      return text("it waits for {} of another job in {}", wait->awaited_name, wait->in.to_string());
    if (own.report) return latest_call_of(number);
    if (own.member.is_gone) return "it has died or left";
    return own.is_stopped ? "it is stopped"
                          : "it does not answer, so it is stopped, cut off or overloaded";
  }

  bool find_failure() {
    const Rank* const failed =
        find_in(job_.ranks, [](const Rank& one) { return one.report && one.report->failure; });
    if (failed == nullptr) return false;
    const ccl::Error& failure = *failed->report->failure;
    culprit = job_.rank_of(failure.culprit_in_job().value_or(-1));
    sentence = text("The job has failed: {}.", failure.what());
    find_rank_missing_from_shrink(failure);
    return true;
  }

  /// The shrink may leave out the rank that the failure blames, so any other comes first.
  void find_rank_missing_from_shrink(const ccl::Error& failure) {
    const Rank* const waiter =
        find_in(job_.ranks, [](const Rank& one) { return one.state() == "shrinking"; });
    if (waiter == nullptr) return;
    const auto is_missing = [waiter](const Rank& one) {
      return one.state() != "shrinking" && one.state() != "gone" &&
             index_of(*waiter->report->excluded_in_shrink, one.member.rank) < 0;
    };
    const Rank* missing = find_in(
        job_.ranks, [&](const Rank& one) { return is_missing(one) && one.member.rank != culprit; });
    if (missing == nullptr) missing = find_in(job_.ranks, is_missing);
    if (missing == nullptr) return;
    culprit = missing->member.rank;
    sentence = text(
        "{} holds the job up: {}, and rank {} waits for it in shrink() after this failure: {}.",
        name_of(*culprit), condition_of(*culprit), waiter->member.rank, failure.what());
  }

  /// Counts the ranks that wait for this one, directly or through others.
  [[nodiscard]] int count_behind(int number) const {
    std::vector<bool> seen(job_.ranks.size());
    std::vector<int> found{number};
    for (std::size_t next = 0; next < found.size(); ++next) {
      for (const Edge& edge : item(waiters_, found[next])) {
        if (seen[static_cast<std::size_t>(edge.from)]) continue;
        seen[static_cast<std::size_t>(edge.from)] = true;
        found.push_back(edge.from);
      }
    }
    return count_of(found) - 1;
  }

  /// Of the ranks at the ends of long waits, it takes the one that most ranks are behind.
  bool find_late_rank() {
    const Edge* blamed = nullptr;
    int most_behind = 0;
    for (const std::vector<Edge>& edges : waiters_) {
      if (edges.empty() || item(longest_, edges.front().to).wait != nullptr) continue;
      const Edge& edge =
          *std::ranges::max_element(edges, {}, [this](const Edge& one) { return length_of(one); });
      const bool counts = length_of(edge) >= min_wait || !rank(edge.to).report;
      const int behind = counts ? count_behind(edge.to) : 0;
      if (behind <= most_behind) continue;
      most_behind = behind;
      blamed = &edge;
    }
    if (blamed != nullptr) blame_awaited(*blamed);
    return blamed != nullptr;
  }

  void blame_awaited(const Edge& edge) {
    culprit = edge.to;
    sentence = text("{} holds the job up: {}, and rank {} has waited {} for it in {}.",
                    name_of(edge.to), condition_of(edge.to), edge.from,
                    seconds_text(length_of(edge)), edge.wait->in.to_string());
  }

  [[nodiscard]] int count_in_same_call(const Edge& edge) const {
    return static_cast<int>(std::ranges::count_if(longest_, [&](const Edge& other) {
      return other.wait != nullptr && other.wait->communicator == edge.wait->communicator &&
             other.wait->in.activity == edge.wait->in.activity &&
             other.wait->in.call.sequence == edge.wait->in.call.sequence &&
             is_same_call(other.wait->in.call, edge.wait->in.call);
    }));
  }

  /// Returns a circle of long waits, if there is one.
  [[nodiscard]] std::vector<Edge> find_cycle() const {
    std::vector<int> reached_from(job_.ranks.size(), -1);
    const auto is_long = [this](const Edge& edge) {
      return edge.wait != nullptr && length_of(edge) >= min_wait;
    };
    for (int start = 0; start < count_of(job_.ranks); ++start) {
      int at = start;
      for (; item(reached_from, at) < 0 && is_long(item(longest_, at)); at = item(longest_, at).to)
        item(reached_from, at) = start;
      if (item(reached_from, at) != start) continue;
      std::vector<Edge> cycle{item(longest_, at)};
      while (cycle.back().to != at) cycle.push_back(item(longest_, cycle.back().to));
      return cycle;
    }
    return {};
  }

  /// It blames the rank of the cycle whose call the fewest ranks share.
  bool find_deadlock() {
    constexpr std::size_t max_shown = 4;
    std::vector<Edge> cycle = find_cycle();
    if (cycle.empty()) return false;
    // A rank that only has a request pending can still end the circle, and so is merely late.
    if (const Edge* const edge =
            find_in(cycle, [this](const Edge& one) { return !rank(one.to).report->is_blocked; })) {
      blame_awaited(*edge);
      return true;
    }
    std::ranges::rotate(cycle, std::ranges::min_element(cycle, {}, [this](const Edge& edge) {
                          return count_in_same_call(edge);
                        }));
    culprit = cycle.front().from;
    sentence = text("{} holds the job up in a deadlock: it", name_of(*culprit));
    for (std::size_t hop = 0; hop < std::min(cycle.size(), max_shown); ++hop) {
      if (hop > 0) sentence += ", which";
      sentence += text(" waits in {} for rank {}", cycle[hop].wait->in.to_string(), cycle[hop].to);
    }
    sentence += cycle.size() > max_shown ? ", and so on in a circle." : ".";
    return true;
  }

  /// Such a rank is at fault before anyone waits for it. One that has left may just be done.
  bool find_absent_rank() {
    const Rank* absent =
        find_in(job_.ranks, [](const Rank& one) { return one.state() == "stopped"; });
    if (absent == nullptr)
      absent = find_in(job_.ranks, [](const Rank& one) { return one.state() == "silent"; });
    if (absent == nullptr) return false;
    culprit = absent->member.rank;
    sentence = text("{} holds the job up: {}{}.", name_of(*culprit), condition_of(*culprit),
                    job_.name.empty() ? ", and no rank on this host can ask the others" : "");
    return true;
  }

  static double median(std::vector<double> values) {
    std::ranges::sort(values);
    return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
  }

  /// In a ring or a tree, most ranks wait for a neighbour that only passes the delay on. So the
  /// straggler is the rank that is waited for, and that itself waits much less than the others do.
  std::string find_straggler() {
    std::vector<const Rank*> ranks;
    for (const Rank& one : job_.ranks) {
      if (one.report) ranks.push_back(&one);
    }
    if (ranks.size() < 2) return {};
    std::ranges::sort(ranks, {}, &Rank::waited);
    std::vector<double> others;
    for (const Rank* other : std::span{ranks}.subspan(1)) others.push_back(other->waited.count());
    const double usual = median(others);
    for (double& waited : others) waited = std::abs(waited - usual);
    const Seconds needed =
        std::max({min_lead, min_share * job_.span, Seconds{min_deviations * median(others)}});
    for (const Rank* candidate : ranks) {
      const Seconds lead = Seconds{usual} - candidate->waited;
      if (lead < needed) break;
      // A rank that takes no part waits little too.
      if (candidate->waited_for < lead / 4) continue;
      straggler = candidate->member.rank;
      return text(
          "{} is a straggler: the others have waited {} longer than it has, which is {:.1f}% of "
          "the time, and {}.",
          name_of(*straggler), seconds_text(lead), 100 * (lead / std::max(job_.span, lead)),
          latest_call_of(*straggler));
    }
    return {};
  }

  const Job& job_;
  /// For each rank, the waits for it, and its own longest wait for a rank of this job.
  std::vector<std::vector<Edge>> waiters_;
  std::vector<Edge> longest_ = std::vector<Edge>(job_.ranks.size());
};

}  // namespace status
