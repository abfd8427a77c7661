#pragma once

#include <set>

#include "finding.hpp"
#include "survey.hpp"

namespace info {

/// Finds what is wrong with ranks and hosts themselves: settings that differ, and low limits.
class RankFindings {
 public:
  static std::vector<Finding> of(const Survey& survey) {
    RankFindings finder{survey};
    std::set<std::string> names;
    for (const RankFacts& rank : survey.ranks) {
      for (const Trait& trait : rank.traits) names.insert(trait.name);
    }
    for (const std::string& name : names) finder.compare(name);
    finder.check_lock_limits();
    finder.add_topology_warnings();
    return std::move(finder.findings_);
  }

 private:
  using RanksByValue = std::map<std::string, std::vector<int>>;

  explicit RankFindings(const Survey& survey) : survey_{survey} {}

  /// These name a host's own devices and files, so they may have to differ.
  static bool is_per_host(std::string_view name) {
    constexpr std::array names{"CCL_SOCKET_IFNAME", "CCL_IB_HCA",     "CCL_IB_GID_INDEX",
                               "CCL_TOPO_FILE",     "CCL_SYSFS_ROOT", "CCL_PORT_RANGE"};
    return index_of(names, name) >= 0;
  }

  [[nodiscard]] Trait trait_of(int rank, const std::string& name) const {
    const std::vector<Trait>& traits = item(survey_.ranks, rank).traits;
    const auto found = std::ranges::find(traits, name, &Trait::name);
    return found != traits.end() ? *found : Trait{name, "unset"};
  }

  void compare(const std::string& name) {
    RanksByValue groups;
    for (int rank = 0; rank < count_of(survey_.ranks); ++rank)
      groups[trait_of(rank, name).value].push_back(rank);
    // Of equally common values, the one of the lowest rank counts as usual.
    const auto& [usual, majority] = *std::ranges::max_element(groups, {}, [](const auto& group) {
      return std::pair{group.second.size(), -group.second.front()};
    });
    const bool is_setting = name.starts_with("CCL_");
    for (const auto& [value, ranks] : groups) {
      if (value == usual) continue;
      const std::string odd = trait_of(ranks.front(), name).source;
      const std::string source = odd.empty() ? trait_of(majority.front(), name).source : odd;
      add(is_setting ? "setting" : "host", ranks,
          text("{} is {} on {}, but {} on {}", name, value, places(ranks), usual, places(majority)),
          is_setting ? text("Settings differ. It is set by {}.", source)
                     : "The hosts are not installed alike, or a port is down or slow.",
          !is_per_host(name));
    }
  }

  /// A low limit harms only RDMA. Where it is lower than on other ranks, it is a mistake anyway.
  void check_lock_limits() {
    std::uint64_t highest = 0;
    std::map<std::uint64_t, std::vector<int>> groups;
    for (const RankFacts& rank : survey_.ranks)
      highest = std::max(highest, rank.low_lock_limit.value_or(UINT64_MAX));
    for (int rank = 0; rank < count_of(survey_.ranks); ++rank) {
      const RankFacts& facts = item(survey_.ranks, rank);
      if (facts.low_lock_limit && (facts.has_rdma || *facts.low_lock_limit < highest))
        groups[*facts.low_lock_limit].push_back(rank);
    }
    for (const auto& [limit, ranks] : groups) {
      add("locked_memory", ranks,
          text("`ulimit -l` is only {} KiB on {}", limit / 1024, places(ranks)),
          "The limit on locked memory is too low for RDMA, which locks 4 MiB for each link. Make "
          "it unlimited for the launcher's daemon, or start containers with --ulimit memlock=-1.");
    }
  }

  void add_topology_warnings() {
    RanksByValue groups;
    for (const Survey::Host& host : survey_.hosts) {
      for (const std::string& warning : item(survey_.ranks, host.ranks.front()).warnings)
        groups[warning].insert(groups[warning].end(), host.ranks.begin(), host.ranks.end());
    }
    for (const auto& [warning, ranks] : groups)
      add("topology", ranks, text("on {}, {}", places(ranks), warning), "", false);
  }

  /// Names each host, with the ranks if they are not all of its own.
  [[nodiscard]] std::string places(const std::vector<int>& ranks) const {
    std::vector<std::string> names;
    for (const auto& [index, own] : by_host(ranks)) {
      const Survey::Host& host = item(survey_.hosts, index);
      names.push_back(own.size() == host.ranks.size()
                          ? host.name
                          : fmt::format("{} (rank{} {})", host.name, own.size() > 1 ? "s" : "",
                                        fmt::join(own, " ")));
    }
    return short_list(names);
  }

  [[nodiscard]] std::map<int, std::vector<int>> by_host(const std::vector<int>& ranks) const {
    std::map<int, std::vector<int>> groups;
    for (const int rank : ranks) groups[item(survey_.host_of, rank)].push_back(rank);
    return groups;
  }

  void add(const char* kind, const std::vector<int>& ranks, std::string what, std::string cause,
           bool is_problem = true) {
    std::vector<int> hosts;
    for (const auto& [host, own] : by_host(ranks)) hosts.push_back(host);
    findings_.push_back({kind, hosts, std::move(what), std::move(cause), is_problem});
  }

  const Survey& survey_;
  std::vector<Finding> findings_;
};

}  // namespace info
