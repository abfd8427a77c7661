#pragma once

#include <sys/mman.h>
#include <sys/resource.h>

#include <ccl/detail/os/identity.hpp>
#include <ccl/detail/os/mapping.hpp>
#include <ccl/detail/settings/settings.hpp>
#include <ccl/version.hpp>
#include <map>

#include "../job_plan.hpp"

namespace info {

/// Something that should be the same on all ranks, such as a setting.
struct Trait {
  std::string name{};
  std::string value{};
  std::string source{};

  void serialize(Archive& archive) { archive(name, value, source); }
};

/// What a rank knows about itself and its host without using the network.
struct RankFacts {
  /// This much locked memory is enough for 16 RDMA links.
  static constexpr std::size_t wanted_locked_bytes = 64 << 20;

  std::string host_name{};
  std::vector<Trait> traits{};
  /// The limit on locked memory in bytes, if it keeps the rank from locking the wanted amount.
  std::optional<std::uint64_t> low_lock_limit{};
  bool has_rdma = false;
  /// The warnings about the host's topology. Only its leader has them.
  std::vector<std::string> warnings{};

  void serialize(Archive& archive) {
    archive(host_name, traits, low_lock_limit, has_rdma);
    serialize_long_list(archive, warnings);
  }

  static RankFacts of(const Settings& settings, bool is_leader) {
    const ccl::Config& config = settings.config;
    RankFacts facts{.host_name = config.hostid.value_or(own_host_name()),
                    .traits = {{"the version of ccl", std::string{ccl::version}}},
                    .low_lock_limit = find_low_lock_limit()};
    for (const SettingOrigin& origin : settings.origins) {
      if (!is_per_rank(origin.name))
        facts.traits.push_back({origin.name, origin.value, origin.source});
    }
    facts.add_rdma_ports(config);
    try {
      if (is_leader) facts.warnings = JobPlan{{}, config}.warnings();
    } catch (const UsageError& error) {
      facts.warnings.emplace_back(error.what());
    }
    return facts;
  }

 private:
  static bool is_per_rank(std::string_view name) {
    constexpr std::array names{"CCL_RANK",  "CCL_LOCAL_RANK", "CCL_COMM_ID",        "CCL_HOSTID",
                               "CCL_DEBUG", "CCL_DEBUG_FILE", "CCL_TOPO_DUMP_FILE", "CCL_SIZE"};
    return index_of(names, name) >= 0;
  }

  /// A process with CAP_IPC_LOCK is not bound by its limit, so this tries it out.
  static std::optional<std::uint64_t> find_low_lock_limit() {
    rlimit limit{};
    if (::getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur >= wanted_locked_bytes)
      return {};
    const ccl::Result<Mapping> trial = Mapping::anonymous(wanted_locked_bytes);
    if (trial && ::mlock2(trial->data(), wanted_locked_bytes, MLOCK_ONFAULT) == 0) return {};
    return limit.rlim_cur;
  }

  void add_rdma_ports(const ccl::Config& config) {
    const Sysfs sysfs{config.sysfs_root.value_or("/sys")};
    std::map<std::string, int> by_rate;
    for (const std::string& device : sysfs.list("class/infiniband")) {
      const std::string ports = text("class/infiniband/{}/ports", device);
      for (const std::string& port : sysfs.list(ports)) {
        if (sysfs.read(ports, port, "state").find("ACTIVE") != port.npos &&
            hca_matches(config.ib_hca.value_or(""), device))
          ++by_rate[sysfs.read(ports, port, "rate")];
      }
    }
    std::string list;
    for (const auto& [rate, count] : by_rate) append_listed(list, text("{} at {}", count, rate));
    traits.push_back({"the number of active RDMA ports", list.empty() ? "0" : list});
    has_rdma = !list.empty() && !config.ib_disable.value_or(false);
  }
};

}  // namespace info
