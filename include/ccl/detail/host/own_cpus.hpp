#pragma once

#include "../membership/membership.hpp"
#include "../tuning/host_costs.hpp"

namespace ccl::inline v1::detail {

/// Returns how many CPUs' worth of time the tightest quota of a process's cgroups allows. `cgroups`
/// is the text of its /proc/PID/cgroup.
[[gnu::cold]] inline int cpu_quota(std::string_view cgroups, const std::string& sysfs_root) {
  std::int64_t cpus = INT_MAX;
  while (!cgroups.empty()) {
    std::string_view path = take_until(cgroups, '\n');
    take_until(path, ':');
    const std::string_view controllers = take_until(path, ':');
    const bool is_v1 = !controllers.empty();
    if (is_v1 && text(",{},", controllers).find(",cpu,") == std::string::npos) continue;
    // A container may see only its own cgroup, at the top, under whatever path it is listed.
    for (;; path = path.substr(0, path.rfind('/'))) {
      const auto read = [&](const char* name) {
        return read_or_empty(
            text("{}/fs/cgroup{}{}/{}", sysfs_root, is_v1 ? "/cpu" : "", path, name), 64);
      };
      const std::string limit =
          is_v1 ? text("{} {}", read("cpu.cfs_quota_us"), read("cpu.cfs_period_us"))
                : read("cpu.max");
      std::string_view rest = limit;
      const auto quota = parse_digits(trimmed(take_until(rest, ' ')));
      const auto period = parse_digits(trimmed(rest));
      if (quota && period > 0) cpus = min(cpus, *quota / *period);
      if (path.find('/') == std::string_view::npos) break;
    }
  }
  return static_cast<int>(cpus);
}

/// Counts the CPUs of ranks that are all on one host. Larger jobs have no use for the result.
[[gnu::cold]] inline HostCpus count_cpus(const std::vector<PeerInfo>& ranks) {
  if (ranks.size() < 2 || ranks.size() > max_direct_host_ranks) return {};
  Bytes taken;
  Bytes shared;
  for (const PeerInfo& rank : ranks) {
    taken.resize(max(taken.size(), rank.cpus.size()));
    shared.resize(taken.size());
    for (std::size_t i = 0; i < rank.cpus.size(); ++i) {
      shared[i] |= taken[i] & rank.cpus[i];
      taken[i] |= rank.cpus[i];
    }
  }
  const auto count = [](const Bytes& mask, const Bytes& without) {
    int cpus = 0;
    for (std::size_t i = 0; i < mask.size(); ++i)
      cpus += std::popcount(
          std::to_integer<unsigned>(without.empty() ? mask[i] : mask[i] & ~without[i]));
    return cpus;
  };
  HostCpus cpus{.own = INT_MAX, .suffice = count(taken, {}) >= count_of(ranks)};
  for (const PeerInfo& rank : ranks) cpus.own = min(cpus.own, count(rank.cpus, shared));
  return cpus;
}

/// Remembers which CPUs more than one rank may run on. It covers the whole process, since a
/// communicator may have only some of the ranks that another has met.
class SharedCpus {
 public:
  static SharedCpus& get() {
    static constinit SharedCpus instance;
    return instance;
  }

  /// Adds the ranks of a communicator that are on the machine with this name.
  [[gnu::cold]] void add(const std::vector<PeerInfo>& ranks, const std::string& host_name) {
    std::array<std::uint8_t, max_mask_bytes> taken{};
    int count = 0;
    for (const PeerInfo& rank : ranks) {
      if (rank.peer.host_name != host_name) continue;
      ++count;
      for (std::size_t i = 0; i < min(rank.cpus.size(), max_mask_bytes); ++i) {
        const auto cpus = std::to_integer<std::uint8_t>(rank.cpus[i]);
        shared_[i].fetch_or(taken[i] & cpus, std::memory_order_relaxed);
        taken[i] |= cpus;
      }
    }
    for (int most = 0; most < count;)
      if (most_ranks_.compare_exchange_weak(most, count, std::memory_order_relaxed)) break;
  }

  /// Removes the shared CPUs from an affinity mask, and returns how many threads a rank with that
  /// mask may run. The machine's ranks are taken to share the quota.
  [[gnu::cold]] int narrow(Bytes& mask, int quota) const {
    int count = 0;
    for (std::size_t i = 0; i < min(mask.size(), max_mask_bytes); ++i) {
      mask[i] &= ~std::byte{shared_[i].load(std::memory_order_relaxed)};
      count += std::popcount(std::to_integer<unsigned>(mask[i]));
    }
    return max(min(count, quota / max(most_ranks_.load(std::memory_order_relaxed), 1)), 1);
  }

 private:
  static constexpr std::size_t max_mask_bytes = 1024;

  // These are relaxed, since they guard no data.
  std::array<std::atomic<std::uint8_t>, max_mask_bytes> shared_{};
  std::atomic<int> most_ranks_{0};
};

}  // namespace ccl::inline v1::detail
