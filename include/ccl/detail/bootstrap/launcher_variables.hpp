#pragma once

#include <sys/socket.h>

#include <climits>

#include "../../config.hpp"
#include "../os/process_tree.hpp"
#include "../settings/environment.hpp"

// Reads the rank, the size and the job's identity from the variables of each supported launcher.

namespace ccl::inline v1::detail {

/// A launcher's name, and the names of its variables.
struct Launcher {
  const char* name = "";
  const char* rank = nullptr;  ///< Null for ranks that are given in code.
  const char* size = "";
  const char* job = "";  ///< A variable that is equal on all ranks of a job.
  /// Prefixes of the names of the launcher's programs. It is empty if users set the variables.
  const char* programs = "";
};

namespace launchers {
inline constexpr Launcher code{};
inline constexpr Launcher settings{"", "CCL_RANK", "CCL_SIZE"};
inline constexpr Launcher torchrun{"torchrun", "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID",
                                   "torchrun pt_elastic"};
inline constexpr Launcher like_torchrun{torchrun.name, torchrun.rank, torchrun.size, torchrun.job};
inline constexpr Launcher open_mpi{"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                   "PMIX_NAMESPACE", "mpirun mpiexec orte prte"};
inline constexpr Launcher mpich{"MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "hydra"};
inline constexpr Launcher srun{"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID",
                               "slurmstepd"};
}  // namespace launchers

/// What the launcher says about the number of the job's hosts.
enum class Hosts : std::uint8_t { unknown, one, several };

/// The launcher's own channel to its ranks.
enum class LauncherChannel : std::uint8_t { none, pmi, pmix };

/// This process's place in its job.
struct Launch {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  /// The launcher's name, for messages.
  std::string launcher{};
  /// The root's address. It is empty if the ranks meet on this host, or if `channel` is set.
  std::string comm_id{};
  /// Equal on all ranks of this job, and different between concurrent jobs. It can hold a secret of
  /// the launcher, so it must not be logged.
  std::string job{};
  /// Appended to a message about a rank that is refused or missing.
  std::string advice{};
  /// Why the ranks need CCL_COMM_ID to find each other. It is empty if they do not.
  std::string problem{};
  /// How well the variables tell this job from the others on a host.
  enum class Identity { none, weak, unique } identity = Identity::unique;
  Hosts hosts = Hosts::unknown;
  /// Set if rank 0 must tell the others its address through the launcher.
  LauncherChannel channel = LauncherChannel::none;
  /// If ranks that meet on this host may have others elsewhere: the port and the job of those.
  std::uint16_t remote_port = 0;
  std::string remote_job{};

  [[gnu::cold]] void add_to_job(std::string_view part) { (job += ' ') += part; }
};

/// Fills a Launch from one launcher's variables. After a bad variable it returns harmless values
/// and keeps the first error, so a caller checks only once, with `finish`.
class LaunchReader : public Launch {
 public:
  [[gnu::cold]] LaunchReader(const Variables& environment, const Launcher& kind)
      : Launch{.launcher = kind.name}, environment_{&environment} {
    size = count(kind.size);
    rank = index(kind.rank, size);
    job = text("{} {}", kind.name, size);
  }

  [[nodiscard]] bool has(const char* name) const { return !(*this)[name].empty(); }

  [[gnu::noinline]] std::string_view operator[](const char* name) const {
    return environment_->value_of(name);
  }

  [[gnu::cold]] std::int64_t number(const char* name, std::int64_t min, std::int64_t max) {
    const std::optional<std::int64_t> value = parse_digits((*this)[name]);
    if (value && *value >= min && *value <= max) return *value;
    if (!error_) {
      error_ = invalid_argument(
          "the environment looks like {}'s, but {} is {}; expected a whole number from {} to {}",
          launcher, name, has(name) ? excerpt((*this)[name]) : "not set", min, max);
    }
    return min;
  }
  int count(const char* name, int max = INT_MAX) { return static_cast<int>(number(name, 1, max)); }
  int index(const char* name, int bound) { return static_cast<int>(number(name, 0, bound - 1)); }

  void set_local_size(int local_size) { hosts = local_size < size ? Hosts::several : Hosts::one; }

  [[gnu::cold]] Result<Launch> finish() {
    if (error_) return *error_;
    return std::move(static_cast<Launch&>(*this));
  }

 private:
  const Variables* environment_;
  MaybeError error_;
};

/// Returns a port from 20000 to 28999, which is below Linux's ephemeral ports, Kubernetes' node
/// ports and torchrun's usual ones. It never equals `seed`, since 20000 is no multiple of 9000.
/// With CCL_PORT_RANGE it is in that range's last quarter, since ranks take theirs from the start.
constexpr std::uint16_t derived_port(std::int64_t seed,
                                     const std::optional<PortRange>& range = {}) {
  if (!range) return static_cast<std::uint16_t>(20000 + (seed % 9000));
  const std::int64_t port = range->last - seed % std::max((range->last - range->first + 1) / 4, 1);
  return static_cast<std::uint16_t>(port == seed && port > range->first ? port - 1 : port);
}

inline std::string derived_root(std::string_view host, std::uint16_t port) {
  const bool bare_ipv6 = host.find(':') != std::string_view::npos && !host.starts_with('[');
  return text("{}{}{}{}", bare_ipv6 ? "[" : "", host, bare_ipv6 ? "]:" : ":", port);
}

/// Returns the first host of a Slurm list such as `rack[1-2]n[07-09,12],login`, or an empty string
/// if the list is malformed.
[[gnu::cold]] inline std::string first_slurm_host(std::string_view list) {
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

/// Returns the process at the other end of a unix socket, or 0 if this PID namespace has none.
inline int socket_peer_process(int descriptor) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer.pid : 0;
}

[[gnu::cold]] inline Result<Launch> read_rank_settings(const Config& config) {
  if (!config.rank || !config.size) {
    return invalid_argument(
        "{} is not; set both (or Config::rank and Config::size), or neither",
        config.rank ? "CCL_RANK is set but CCL_SIZE" : "CCL_SIZE is set but CCL_RANK");
  }
  if (*config.rank >= *config.size) {
    return invalid_argument("CCL_RANK is {}; expected less than CCL_SIZE, which is {}",
                            *config.rank, *config.size);
  }
  return Launch{.rank = *config.rank,
                .size = *config.size,
                .local_rank = *config.rank,
                .launcher = "CCL_RANK and CCL_SIZE",
                .job = text("{}", *config.size),
                .identity = Launch::Identity::none};
}

[[gnu::cold]] inline Result<Launch> read_torchrun(const Variables& environment,
                                                  const Config& config) {
  LaunchReader launch{environment, launchers::torchrun};
  // Launchers that imitate torchrun often leave out the local variables.
  const bool knows_hosts = launch.has("LOCAL_WORLD_SIZE");
  const int local_size = knows_hosts ? launch.count("LOCAL_WORLD_SIZE", launch.size) : launch.size;
  launch.local_rank =
      launch.has("LOCAL_RANK") ? launch.index("LOCAL_RANK", local_size) : launch.rank % local_size;
  if (knows_hosts) launch.set_local_size(local_size);
  const std::string_view master = launch["MASTER_ADDR"];
  const int port = launch.has("MASTER_PORT") ? launch.count("MASTER_PORT", 65535) : 0;
  const std::string_view run = launch["TORCHELASTIC_RUN_ID"];
  launch.add_to_job(text("{} {}", port, run));

  const bool local_master =
      master.empty() || master == "localhost" || master == "127.0.0.1" || master == "::1";
  if (launch.size == 1 || (knows_hosts ? local_size == launch.size : local_master)) {
    if (!knows_hosts && !master.empty() && port != 0) {
      launch.remote_port = derived_port(port, config.port_range);
      launch.remote_job = launch.job;
    }
    // These two can differ between the hosts of one job, so they count only on a single host.
    launch.add_to_job(master);
    launch.add_to_job(launch["TORCHELASTIC_RESTART_COUNT"]);
  } else if (master.empty() || port == 0) {
    launch.problem = text("its ranks may be on several hosts, and {} is not set",
                          master.empty() ? "MASTER_ADDR" : "MASTER_PORT");
  } else {
    // torchrun's own store listens on MASTER_PORT, and the next job's often on the port after it.
    launch.comm_id = derived_root(master, derived_port(port, config.port_range));
  }
  // Without --rdzv-id or --standalone, every run has the ID "none".
  if (run.empty() || run == "none") {
    launch.identity = port == 0 ? Launch::Identity::none : Launch::Identity::weak;
  }
  return launch.finish();
}

[[gnu::cold]] inline Result<Launch> read_open_mpi(const Variables& environment) {
  LaunchReader launch{environment, launchers::open_mpi};
  const int local_size = launch.count("OMPI_COMM_WORLD_LOCAL_SIZE", launch.size);
  launch.local_rank = launch.index("OMPI_COMM_WORLD_LOCAL_RANK", local_size);
  // Version 4 has only 16 bits to tell jobs apart in the namespace, but also gives a random key.
  launch.add_to_job(launch["PMIX_NAMESPACE"]);
  launch.add_to_job(launch["OMPI_MCA_orte_precondition_transports"]);
  // Version 5's is a host name and a process ID, which containers repeat. Its server's URI differs.
  if (local_size == launch.size) launch.add_to_job(launch["PMIX_SERVER_URI2"]);
  launch.set_local_size(local_size);
  if (local_size < launch.size) launch.channel = LauncherChannel::pmix;
  return launch.finish();
}

[[gnu::cold]] inline Result<Launch> read_mpich(const Variables& environment, bool has_root) {
  LaunchReader launch{environment, launchers::mpich};
  const int local_size = launch.count("MPI_LOCALNRANKS", launch.size);
  launch.local_rank = launch.index("MPI_LOCALRANKID", local_size);
  launch.set_local_size(local_size);

  if (local_size < launch.size) {
    launch.channel = LauncherChannel::pmi;
  } else if (!has_root) {
    // No variable names the job. Its proxy process does, and PMI_FD leads there even through a
    // wrapper script, which the parent's process ID would not.
    const int proxy =
        launch.has("PMI_FD") ? socket_peer_process(launch.index("PMI_FD", INT_MAX)) : 0;
    if (proxy != 0) launch.add_to_job(process_label(proxy));
    if (proxy == 0 && launch.size > 1) {
      launch.problem = "PMI_FD does not lead to mpirun, so this job cannot be told from others";
    }
  }
  return launch.finish();
}

/// sbatch sets SLURM_PROCID and SLURM_NTASKS too, and salloc's shell can be a step with a reserved
/// number, printed signed or unsigned. Both run one process, whatever the allocation's size.
inline bool in_srun_step(const Variables& environment) {
  constexpr std::int64_t last_ordinary_step = 0xFFFFFFF0;
  const std::string_view step = environment.value_of("SLURM_STEP_ID");
  if (step.empty()) return environment.find("SLURM_STEP_NUM_TASKS") != nullptr;
  return !step.starts_with('-') && parse_digits(step).value_or(0) <= last_ordinary_step;
}

[[gnu::cold]] inline Result<Launch> read_srun(const Variables& environment, const Config& config) {
  LaunchReader launch{environment, launchers::srun};
  launch.local_rank = launch.index("SLURM_LOCALID", launch.size);
  const std::int64_t job = launch.number("SLURM_JOB_ID", 0, UINT32_MAX);
  const std::int64_t step = launch.number("SLURM_STEP_ID", 0, UINT32_MAX);
  launch.add_to_job(text("{}.{} {}", job, step, launch["SLURM_RESTART_COUNT"]));

  launch.hosts = launch.count("SLURM_STEP_NUM_NODES") > 1 ? Hosts::several : Hosts::one;
  if (launch.hosts == Hosts::several) {
    const std::string_view nodes = launch["SLURM_STEP_NODELIST"];
    const std::string host = first_slurm_host(nodes);
    if (host.empty()) {
      launch.problem = text("SLURM_STEP_NODELIST is {}, which is no list of hosts", excerpt(nodes));
    } else {
      // Neighbouring jobs, which often share a node, get 101 steps each before their ports collide.
      launch.comm_id = derived_root(host, derived_port((job * 101) + step, config.port_range));
    }
  }
  return launch.finish();
}

}  // namespace ccl::inline v1::detail
