#pragma once

#include <sys/socket.h>

#include <climits>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "../../config.hpp"
#include "../../result.hpp"
#include "../os/process_tree.hpp"
#include "../settings/environment.hpp"
#include "../util/text.hpp"
#include "../util/words.hpp"

// What each launcher's variables say.

namespace ccl::inline v1::detail {

/// This process's place in its job.
struct Launch {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  /// For messages.
  std::string launcher{};
  /// The root's address, or empty when all ranks are on this host.
  std::string comm_id{};
  /// Equal on all ranks of this job, different between concurrent jobs. It can hold a key of the
  /// launcher's, so it is not for logs.
  std::string job{};
  /// Ends a message about a rank that is refused or missing.
  std::string advice{};
};

/// A launch whose ranks are known, though perhaps not how they meet.
struct Placement {
  Launch launch;
  /// Why only CCL_COMM_ID can bring the ranks together. Empty if they can meet without it.
  std::string obstacle{};
  /// How well the variables tell this job from the others on a host.
  enum class Identity { none, weak, unique } identity = Identity::unique;
};

/// Reads one launcher's variables. After a bad one it yields harmless values and keeps the first
/// error, so a caller checks once, with `finish`.
class LauncherVariables {
 public:
  LauncherVariables(const Variables& environment, std::string_view launcher)
      : environment_{&environment}, launcher_{launcher} {}

  [[nodiscard]] bool has(std::string_view name) const { return !(*this)[name].empty(); }

  std::string_view operator[](std::string_view name) const { return environment_->value_of(name); }

  std::int64_t number(std::string_view name, std::int64_t lowest, std::int64_t highest) {
    const std::optional<std::int64_t> value = parse_digits((*this)[name]);
    if (value && *value >= lowest && *value <= highest) return *value;
    if (!error_) {
      error_ = invalid_argument(
          "the environment looks like {}'s, but {} is {}; expected a whole number from {} to {}",
          launcher_, name, has(name) ? excerpt((*this)[name]) : "not set", lowest, highest);
    }
    return lowest;
  }
  int count(std::string_view name, int most = INT_MAX) {
    return static_cast<int>(number(name, 1, most));
  }
  int index(std::string_view name, int bound) {
    return static_cast<int>(number(name, 0, bound - 1));
  }

  Launch ranks(std::string_view rank_name, std::string_view size_name) {
    const int size = count(size_name);
    return {.rank = index(rank_name, size),
            .size = size,
            .launcher = std::string{launcher_},
            .job = text("{} {}", launcher_, size)};
  }

  Result<Placement> finish(Launch& launch, std::string obstacle) const {
    if (error_) return *error_;
    return Placement{std::move(launch), std::move(obstacle)};
  }

 private:
  const Variables* environment_;
  std::string_view launcher_;
  MaybeError error_;
};

/// A port from 20000 to 28999: below Linux's ephemeral ports, Kubernetes' node ports and torchrun's
/// usual ones. It never equals `seed`, since 20000 is no multiple of 9000.
constexpr std::int64_t derived_port(std::int64_t seed) { return 20000 + (seed % 9000); }

inline std::string derived_root(std::string_view host, std::int64_t seed) {
  const bool bare_ipv6 = host.find(':') != std::string_view::npos && !host.starts_with('[');
  return text("{}{}{}{}", bare_ipv6 ? "[" : "", host, bare_ipv6 ? "]:" : ":", derived_port(seed));
}

/// The first host of a Slurm list such as `rack[1-2]n[07-09,12],login`. Empty if it is malformed.
inline std::string first_slurm_host(std::string_view list) {
  std::string host;
  while (!list.empty() && list.front() != ',') {
    std::size_t used = 1;
    if (list.front() == '[') {
      const std::size_t close = list.find(']');
      const std::string_view first = list.substr(1, list.find_first_of(",-]") - 1);
      if (close == std::string_view::npos || !parse_digits(first)) return {};
      host += first;
      used = close + 1;
    } else {
      host += list.front();
    }
    list.remove_prefix(used);
  }
  return host;
}

/// The process at the other end of a Unix socket. 0 if it is none, or in another PID namespace.
inline int socket_peer_process(int descriptor) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer.pid : 0;
}

inline Result<Placement> place_by_settings(const Config& config) {
  if (!config.rank || !config.size) {
    return invalid_argument(
        "{} is not; set both (or Config::rank and Config::size), or neither",
        config.rank ? "CCL_RANK is set but CCL_SIZE" : "CCL_SIZE is set but CCL_RANK");
  }
  if (*config.rank >= *config.size) {
    return invalid_argument("CCL_RANK is {}; expected less than CCL_SIZE, which is {}",
                            *config.rank, *config.size);
  }
  return Placement{{.rank = *config.rank,
                    .size = *config.size,
                    .local_rank = *config.rank,
                    .launcher = "CCL_RANK and CCL_SIZE",
                    .job = text("{}", *config.size)},
                   {},
                   Placement::Identity::none};
}

inline Result<Placement> place_by_torchrun(const Variables& environment) {
  LauncherVariables variables{environment, "torchrun"};
  Launch launch = variables.ranks("RANK", "WORLD_SIZE");
  // Launchers that imitate torchrun often leave out the local variables.
  const bool knows_hosts = variables.has("LOCAL_WORLD_SIZE");
  const int local_size =
      knows_hosts ? variables.count("LOCAL_WORLD_SIZE", launch.size) : launch.size;
  launch.local_rank = variables.has("LOCAL_RANK") ? variables.index("LOCAL_RANK", local_size)
                                                  : launch.rank % local_size;
  const std::string_view master = variables["MASTER_ADDR"];
  const int port = variables.has("MASTER_PORT") ? variables.count("MASTER_PORT", 65535) : 0;
  launch.job += text(" {} {}", port, variables["TORCHELASTIC_RUN_ID"]);

  std::string obstacle;
  const bool local_master =
      master.empty() || master == "localhost" || master == "127.0.0.1" || master == "::1";
  if (launch.size == 1 || (knows_hosts ? local_size == launch.size : local_master)) {
    // These two can differ between the hosts of one job.
    launch.job += text(" {} {}", master, variables["TORCHELASTIC_RESTART_COUNT"]);
  } else if (master.empty() || port == 0) {
    obstacle = text("its ranks may be on several hosts, and {} is not set",
                    master.empty() ? "MASTER_ADDR" : "MASTER_PORT");
  } else {
    // torchrun's own store listens on MASTER_PORT, and the next job's often on the port after it.
    launch.comm_id = derived_root(master, port);
  }
  Result<Placement> placement = variables.finish(launch, obstacle);
  // Without --rdzv-id or --standalone, every run has the ID "none".
  const std::string_view run = variables["TORCHELASTIC_RUN_ID"];
  if (placement && (run.empty() || run == "none")) {
    placement->identity = port == 0 ? Placement::Identity::none : Placement::Identity::weak;
  }
  return placement;
}

inline constexpr std::string_view mpirun_names_no_host =
    "its ranks are on several hosts, and mpirun does not say which has rank 0";

inline Result<Placement> place_by_open_mpi(const Variables& environment) {
  LauncherVariables variables{environment, "Open MPI"};
  Launch launch = variables.ranks("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  const int local_size = variables.count("OMPI_COMM_WORLD_LOCAL_SIZE", launch.size);
  launch.local_rank = variables.index("OMPI_COMM_WORLD_LOCAL_RANK", local_size);
  // Version 4 has only 16 bits to tell jobs apart in the namespace, but also gives a random key.
  launch.job += text(" {} {}", variables["PMIX_NAMESPACE"],
                     variables["OMPI_MCA_orte_precondition_transports"]);
  // Version 5's is a host name and a process ID, which containers repeat; its server's port is not.
  if (local_size == launch.size) launch.job += text(" {}", variables["PMIX_SERVER_URI2"]);
  return variables.finish(launch, text("{}", local_size < launch.size ? mpirun_names_no_host : ""));
}

inline Result<Placement> place_by_mpich(const Variables& environment, bool has_root) {
  LauncherVariables variables{environment, "MPICH"};
  Launch launch = variables.ranks("PMI_RANK", "PMI_SIZE");
  const int local_size = variables.count("MPI_LOCALNRANKS", launch.size);
  launch.local_rank = variables.index("MPI_LOCALRANKID", local_size);

  std::string obstacle;
  if (local_size < launch.size) {
    obstacle = mpirun_names_no_host;
  } else if (!has_root) {
    // No variable names the job. Its proxy process does, and PMI_FD leads there even through a
    // wrapper script, which the parent's process ID would not.
    const int proxy =
        variables.has("PMI_FD") ? socket_peer_process(variables.index("PMI_FD", INT_MAX)) : 0;
    if (proxy != 0) launch.job += text(" {}", process_label(proxy));
    if (proxy == 0 && launch.size > 1) {
      obstacle = "PMI_FD does not lead to mpirun, so this job cannot be told from others";
    }
  }
  return variables.finish(launch, obstacle);
}

/// sbatch sets SLURM_PROCID and SLURM_NTASKS too, and salloc's shell can be a step with a reserved
/// number, printed signed or unsigned. Both run one process, whatever the allocation's size.
inline bool in_srun_step(const Variables& environment) {
  constexpr std::int64_t last_ordinary_step = 0xFFFFFFF0;
  const std::string_view step = environment.value_of("SLURM_STEP_ID");
  if (step.empty()) return environment.find("SLURM_STEP_NUM_TASKS") != nullptr;
  return !step.starts_with('-') && parse_digits(step).value_or(0) <= last_ordinary_step;
}

inline Result<Placement> place_by_srun(const Variables& environment) {
  LauncherVariables variables{environment, "srun"};
  Launch launch = variables.ranks("SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  launch.local_rank = variables.index("SLURM_LOCALID", launch.size);
  const std::int64_t job = variables.number("SLURM_JOB_ID", 0, UINT32_MAX);
  const std::int64_t step = variables.number("SLURM_STEP_ID", 0, UINT32_MAX);
  launch.job += text(" {}.{} {}", job, step, variables["SLURM_RESTART_COUNT"]);

  std::string obstacle;
  if (variables.count("SLURM_STEP_NUM_NODES") > 1) {
    const std::string_view nodes = variables["SLURM_STEP_NODELIST"];
    const std::string host = first_slurm_host(nodes);
    if (host.empty()) {
      obstacle = text("SLURM_STEP_NODELIST is {}, which is no list of hosts", excerpt(nodes));
    } else if (launch.rank == 0 && parse_digits(variables["SLURM_NODEID"]).value_or(0) != 0) {
      obstacle = "rank 0 is not on the step's first node, where the others look for it";
    } else {
      // Neighbouring jobs, which often share a node, get 101 steps each before their ports meet.
      launch.comm_id = derived_root(host, (job * 101) + step);
    }
  }
  return variables.finish(launch, obstacle);
}

}  // namespace ccl::inline v1::detail
