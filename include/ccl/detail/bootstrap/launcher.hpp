#pragma once

#include <list>

#include "launcher_variables.hpp"  // IWYU pragma: export
#include "parent_process.hpp"

// Finds the launcher that started this process. Launchers nest, as when srun starts torchrun, so
// the environment may hold the variables of several.

namespace ccl::inline v1::detail {

/// A launcher whose variables this process has.
struct Candidate {
  Candidate(const Launcher& kind, Result<Launch>&& found, const Variables& environment)
      : launcher{kind}, launch{std::move(found)}, ancestry{kind, environment} {}

  const Launcher& launcher;
  Result<Launch> launch;
  Ancestry ancestry;
  int depth = ancestry.depth();

  [[nodiscard]] bool was_started_by_own_program() const {
    for (std::string_view rest = launcher.programs; !rest.empty();) {
      if (ancestry.program().starts_with(take_until(rest, ' '))) return true;
    }
    return false;
  }

  [[nodiscard]] bool agrees_with(const Candidate& other, bool on_rank = true) const {
    return launch && other.launch && launch->size == other.launch->size &&
           (!on_rank || launch->rank == other.launch->rank);
  }

  [[nodiscard]] std::string to_string() const {
    if (!launch) return text("{} and {} are set", launcher.rank, launcher.size);
    return text("{} and {} say rank {} of {}", launcher.rank, launcher.size, launch->rank,
                launch->size);
  }
};

inline int min_depth(const std::list<Candidate>& candidates) {
  int least = INT_MAX;
  for (const Candidate& one : candidates) least = std::min(least, one.depth);
  return least;
}

[[gnu::cold]] inline std::list<Candidate> find_candidates(const Config& given,
                                                          const Config& resolved,
                                                          const Variables& environment) {
  const auto has = [&](const char* name) { return environment.find(name) != nullptr; };
  std::list<Candidate> found;
  const auto add = [&](const Launcher& launcher, Result<Launch>&& launch) {
    found.emplace_back(launcher, std::move(launch), environment);
  };
  if (given.rank || given.size) {
    add(launchers::code, read_rank_settings(resolved));
    return found;
  }
  if (resolved.rank || resolved.size) add(launchers::settings, read_rank_settings(resolved));
  if (has("TORCHELASTIC_RUN_ID") || (has("RANK") && has("WORLD_SIZE"))) {
    add(has("TORCHELASTIC_RUN_ID") ? launchers::torchrun : launchers::like_torchrun,
        read_torchrun(environment, resolved));
  }
  if (has("OMPI_COMM_WORLD_RANK") || has("OMPI_COMM_WORLD_SIZE")) {
    add(launchers::open_mpi, read_open_mpi(environment));
  }
  if (has("MPI_LOCALNRANKS"))
    add(launchers::mpich, read_mpich(environment, resolved.comm_id.has_value()));
  if (in_srun_step(environment)) add(launchers::srun, read_srun(environment, resolved));
  if (found.size() > 1 && resolved.rank && !has("CCL_RANK")) {
    // A rank from a settings file counts as set at the same time as the innermost launcher's.
    found.front().depth = INT_MAX;
    found.front().depth = min_depth(found);
  }
  return found;
}

/// Returns the launcher whose variables were set last. If several were set together they must
/// agree, and the first is returned.
[[gnu::cold]] inline Result<Candidate*> innermost(std::list<Candidate>& candidates) {
  const int least = min_depth(candidates);
  // srun, and mpirun on other hosts, pass on the variables of the launchers above them.
  bool named = false;
  for (const Candidate& one : candidates) {
    named = named || (one.depth == least && one.was_started_by_own_program());
  }
  Candidate* first = nullptr;
  for (Candidate& one : candidates) {
    if (one.depth != least) continue;
    if (named && *one.launcher.programs != '\0' && !one.was_started_by_own_program()) continue;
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

/// Two jobs can have the same variables. This adds to the job's identity whatever else tells them
/// apart: the identity of an outer launcher, or the process that started the ranks.
[[gnu::cold]] inline void identify_job(Candidate& chosen, std::list<Candidate>& candidates,
                                       bool has_secret) {
  Launch& launch = *chosen.launch;
  // A wrapper script may only have copied the next outer launcher's rank into other variables.
  Candidate* outer = nullptr;
  for (Candidate& one : candidates) {
    if (&one != &chosen && (outer == nullptr || one.depth < outer->depth)) outer = &one;
  }
  if (!launch.comm_id.empty()) {
    if (outer != nullptr && outer->agrees_with(chosen, false) &&
        outer->launch->identity == Launch::Identity::unique) {
      launch.add_to_job(outer->launch->job);
    }
    return;
  }

  ParentProcess parent = chosen.ancestry.common_parent(launch.size);
  // The outer launcher's daemon is the parent of only those ranks that are on its host.
  const bool is_daemon = outer != nullptr && outer->agrees_with(chosen) &&
                         outer->launch->hosts == Hosts::several &&
                         outer->ancestry.common_parent(launch.size).pid == parent.pid;
  if (parent.label.empty() || parent.has_one_rank || is_daemon) {
    if (outer != nullptr && outer->agrees_with(chosen) && outer->launch->problem.empty() &&
        outer->launch->identity != Launch::Identity::none) {
      launch.add_to_job(outer->launch->job);
      launch.hosts = outer->launch->hosts;
      launch.channel = outer->launch->channel;
      launch.comm_id = outer->launch->comm_id;
      return;
    }
    if (has_secret || launch.identity == Launch::Identity::weak) return;
  }
  // Ranks that are given in code may be threads of this process.
  if (parent.label.empty() && chosen.launcher.rank == nullptr)
    parent = {process_label(::getpid()), ::getpid()};
  if (parent.label.empty()) {
    launch.problem =
        "no process is in sight that started its other ranks too, so it cannot be told from "
        "other jobs";
    return;
  }
  launch.add_to_job(parent.label);
  launch.advice = text(
      "; only ranks that process {} started meet here, and others need a CCL_COMM_ID on every rank",
      parent.pid);
}

[[gnu::cold]] inline Result<Launch> read_launcher(const Config& given, const Config& resolved,
                                                  const Variables& environment) {
  std::list<Candidate> candidates = find_candidates(given, resolved, environment);
  if (candidates.empty()) {
    // An incomplete set of variables is an error only if no launcher was found, because srun can
    // set PMI_RANK and batch scripts often export WORLD_SIZE. Running alone would give wrong sums.
    const auto has = [&](const char* name) { return environment.find(name) != nullptr; };
    if (has("RANK") || has("WORLD_SIZE")) return read_torchrun(environment, resolved);
    if (has("PMI_RANK") || has("PMI_SIZE")) return read_mpich(environment, true);
    return Launch{.launcher = "no launcher", .job = process_label(::getpid())};
  }
  const Result<Candidate*> chosen = innermost(candidates);
  if (!chosen) return chosen.error();
  Result<Launch>& launch = (*chosen)->launch;
  if (launch && launch->size > 1 && !resolved.comm_id && launch->problem.empty() &&
      launch->identity != Launch::Identity::unique) {
    // Without this check, a lack of descriptors would look like a lack of ancestors.
    if (!open_path("/proc/self/stat", O_RDONLY) && errno == EMFILE) {
      const int rank = launch->rank;
      return Error{Errc::system, system_error(EMFILE, "rank {} cannot read /proc", rank).what(),
                   rank};
    }
    identify_job(**chosen, candidates, resolved.secret.has_value());
  }
  return std::move(launch);
}

/// Returns the launcher's values, overridden by the settings. `resolved` is `given` completed
/// from the environment.
[[gnu::cold]] inline Result<Launch> find_launch(const Config& given, const Config& resolved,
                                                const Variables& environment) {
  Result<Launch> launch = read_launcher(given, resolved, environment);
  if (!launch) return launch;
  if (resolved.local_rank) launch->local_rank = *resolved.local_rank;
  if (resolved.comm_id) {
    launch->comm_id = *resolved.comm_id;
    launch->channel = LauncherChannel::none;
    launch->problem.clear();
  }
  return launch;
}

[[gnu::cold]] inline Error needs_address_error(const Launch& launch, std::string_view problem) {
  return invalid_argument(
      "this job was started by {}, but {}; set CCL_COMM_ID on every rank to rank 0's host and a "
      "free port, as in CCL_COMM_ID=node1:23456",
      launch.launcher, problem);
}

/// Like `find_launch`, but fails if the ranks cannot find each other.
[[gnu::cold]] inline Result<Launch> detect_launch(const Config& given, const Config& resolved,
                                                  const Variables& environment) {
  Result<Launch> launch = find_launch(given, resolved, environment);
  if (launch && !launch->problem.empty()) return needs_address_error(*launch, launch->problem);
  return launch;
}

}  // namespace ccl::inline v1::detail
