#pragma once

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../../config.hpp"
#include "../../result.hpp"
#include "../settings/environment.hpp"
#include "../util/text.hpp"
#include "../util/words.hpp"
#include "launcher_variables.hpp"  // IWYU pragma: export
#include "parent_process.hpp"

// Which launcher started this process, where several have left their variables.

namespace ccl::inline v1::detail {

/// A launcher whose variables this process has.
struct Candidate {
  RankVariables names;
  /// How the names of the programs that start its ranks begin. Empty if people set the variables.
  std::string_view programs;
  Result<Placement> placement;
  Lineage lineage;
  int depth = lineage.depth();

  [[nodiscard]] bool was_started_by_own_program() const {
    for (std::string_view rest = programs; !rest.empty();) {
      if (lineage.program().starts_with(take_until(rest, ' '))) return true;
    }
    return false;
  }

  [[nodiscard]] bool agrees_with(const Candidate& other, bool on_rank = true) const {
    return placement && other.placement && placement->launch.size == other.placement->launch.size &&
           (!on_rank || placement->launch.rank == other.placement->launch.rank);
  }

  [[nodiscard]] std::string to_string() const {
    const std::string both = text("{} and {}", names.rank, names.size);
    if (!placement) return both + " are set";
    return text("{} say rank {} of {}", both, placement->launch.rank, placement->launch.size);
  }
};

[[gnu::cold]] inline std::vector<Candidate> find_candidates(const Config& given,
                                                            const Config& resolved,
                                                            const Variables& environment) {
  const auto has = [&](std::string_view name) { return environment.find(name) != nullptr; };
  std::vector<Candidate> found;
  const auto add = [&](RankVariables names, std::string_view programs, Result<Placement> place) {
    found.push_back({names, programs, std::move(place), Lineage{names, environment}});
  };
  if (given.rank || given.size) {
    add({}, "", place_by_settings(resolved));
    return found;
  }
  if (resolved.rank || resolved.size)
    add({"CCL_RANK", "CCL_SIZE"}, "", place_by_settings(resolved));
  if (has("TORCHELASTIC_RUN_ID") || (has("RANK") && has("WORLD_SIZE"))) {
    add({"RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"},
        has("TORCHELASTIC_RUN_ID") ? "torchrun pt_elastic" : "", place_by_torchrun(environment));
  }
  if (has("OMPI_COMM_WORLD_RANK") || has("OMPI_COMM_WORLD_SIZE")) {
    add({"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"},
        "mpirun mpiexec orte prte", place_by_open_mpi(environment));
  }
  if (has("MPI_LOCALNRANKS")) {
    add({"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"}, "hydra",
        place_by_mpich(environment, resolved.comm_id.has_value()));
  }
  if (in_srun_step(environment)) {
    add({"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"}, "slurmstepd",
        place_by_srun(environment));
  }
  if (found.size() > 1 && resolved.rank && !has("CCL_RANK")) {
    // A settings file is no older and no newer than the last launcher.
    found[0].depth = INT_MAX;
    for (const Candidate& other : found) found[0].depth = std::min(found[0].depth, other.depth);
  }
  return found;
}

/// The one whose variables were set last. Of several that were set together, the first, if they
/// agree.
[[gnu::cold]] inline Result<const Candidate*> innermost(const std::vector<Candidate>& candidates) {
  int least = INT_MAX;
  for (const Candidate& one : candidates) least = std::min(least, one.depth);
  // srun, and mpirun on other hosts, bring the variables of the launchers above them along.
  const bool named = std::any_of(candidates.begin(), candidates.end(), [&](const Candidate& one) {
    return one.depth == least && one.was_started_by_own_program();
  });
  const Candidate* first = nullptr;
  for (const Candidate& one : candidates) {
    if (one.depth != least) continue;
    if (named && !one.programs.empty() && !one.was_started_by_own_program()) continue;
    if (first == nullptr) {
      first = &one;
    } else if (!first->agrees_with(one)) {
      return invalid_argument(
          "cannot tell which launcher started this process: {}, but {}; unset the pair that is not "
          "meant",
          first->to_string(), one.to_string());
    }
  }
  return first;
}

/// Adds to variables that two jobs may well share whatever else tells those apart.
[[gnu::cold]] inline void identify_job(Placement& placement, const Candidate& chosen,
                                       const std::vector<Candidate>& candidates, bool has_secret) {
  Launch& launch = placement.launch;
  // The next launcher above, whose rank a wrapper script may only have renamed.
  const Candidate* outer = nullptr;
  for (const Candidate& one : candidates) {
    if (&one != &chosen && (outer == nullptr || one.depth < outer->depth)) outer = &one;
  }
  if (!launch.comm_id.empty()) {
    if (outer != nullptr && outer->agrees_with(chosen, false) &&
        outer->placement->identity == Placement::Identity::unique) {
      launch.job += " " + outer->placement->launch.job;
    }
    return;
  }

  ParentProcess starter = chosen.lineage.starter(launch.size);
  if (starter.label.empty() || starter.has_one_rank) {
    if (outer != nullptr && outer->agrees_with(chosen) && outer->placement->obstacle.empty() &&
        outer->placement->identity != Placement::Identity::none) {
      launch.job += " " + outer->placement->launch.job;
      return;
    }
    if (has_secret || placement.identity == Placement::Identity::weak) return;
  }
  // Ranks that are given in code may be threads of this process.
  if (starter.label.empty() && chosen.names.rank.empty())
    starter = {process_label(::getpid()), ::getpid()};
  if (starter.label.empty()) {
    placement.obstacle =
        "no process is in sight that started its other ranks too, so it cannot be told from "
        "other jobs";
    return;
  }
  launch.job += " " + starter.label;
  launch.advice = text(
      "; only ranks that process {} started meet here, and others need a CCL_COMM_ID on every rank",
      starter.pid);
}

inline Result<Placement> place_by_launcher(const Config& given, const Config& resolved,
                                           const Variables& environment) {
  const std::vector<Candidate> candidates = find_candidates(given, resolved, environment);
  if (candidates.empty()) {
    // Half of a launcher's variables is an error only now: srun can set PMI_RANK, and batch scripts
    // often export WORLD_SIZE. Running alone instead would give wrong sums in silence.
    const auto has = [&](std::string_view name) { return environment.find(name) != nullptr; };
    if (has("RANK") || has("WORLD_SIZE")) return place_by_torchrun(environment);
    if (has("PMI_RANK") || has("PMI_SIZE")) return place_by_mpich(environment, true);
    return Placement{{.launcher = "no launcher", .job = process_label(::getpid())}};
  }
  const Result<const Candidate*> chosen = innermost(candidates);
  if (!chosen) return chosen.error();
  Result<Placement> placement = (*chosen)->placement;
  if (placement && placement->launch.size > 1 && !resolved.comm_id && placement->obstacle.empty() &&
      placement->identity != Placement::Identity::unique) {
    // Or else the lack of a descriptor would pass for the lack of an ancestor.
    if (!open_file("/proc/self/stat", O_RDONLY) && errno == EMFILE) {
      const int rank = placement->launch.rank;
      return Error{Errc::system, system_error(EMFILE, "rank {} cannot read /proc", rank).what(),
                   rank};
    }
    identify_job(*placement, **chosen, candidates, resolved.secret.has_value());
  }
  return placement;
}

/// What the launcher says, overridden by the settings. `resolved` is `given`, completed.
inline Result<Placement> find_placement(const Config& given, const Config& resolved,
                                        const Variables& environment) {
  Result<Placement> placement = place_by_launcher(given, resolved, environment);
  if (!placement) return placement;
  if (resolved.local_rank) placement->launch.local_rank = *resolved.local_rank;
  if (resolved.comm_id) {
    placement->launch.comm_id = *resolved.comm_id;
    placement->obstacle.clear();
  }
  return placement;
}

inline Result<Launch> detect_launch(const Config& given, const Config& resolved,
                                    const Variables& environment) {
  Result<Placement> placement = find_placement(given, resolved, environment);
  if (!placement) return placement.error();
  if (!placement->obstacle.empty()) {
    return invalid_argument(
        "this job was started by {}, but {}; set CCL_COMM_ID on every rank to rank 0's host and a "
        "free port, as in CCL_COMM_ID=node1:23456",
        placement->launch.launcher, placement->obstacle);
  }
  return std::move(placement->launch);
}

}  // namespace ccl::inline v1::detail
