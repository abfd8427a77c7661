#pragma once

#include "launcher_variables.hpp"

// Environment variables are inherited, so they do not say which process set them. This file finds
// that out by walking up the process tree.

namespace ccl::inline v1::detail {

/// The process that started all the ranks of a job on this host.
struct ParentProcess {
  /// Empty if the process is unknown.
  std::string label{};
  int pid = 0;
  /// Whether the process only waits for this rank, and so has started no other.
  bool has_one_rank = false;
};

/// The chain of ancestors through which this process inherited one launcher's variables.
class Ancestry {
 public:
  [[gnu::cold]] Ancestry(const Launcher& launcher, const Variables& environment)
      : launcher_{launcher}, environment_{&environment}, topmost_{process_status(0)} {
    inherited_ = topmost_ && is_in_job(topmost_.pid);
    parent_ = parent_of(topmost_);
    while (parent_ && is_in_job(parent_.pid)) {
      ++ancestors_;
      topmost_ = std::exchange(parent_, parent_of(parent_));
    }
  }

  /// The launcher with the smallest depth ran last. This process weighs less than an ancestor,
  /// since a program that sets its title overwrites the environment that /proc shows.
  [[nodiscard]] int depth() const { return (2 * ancestors_) + (inherited_ ? 1 : 0); }

  /// Returns the program name of the nearest ancestor without the variables.
  [[nodiscard]] const std::string& program() const { return parent_.name; }

  /// Returns that ancestor, or a higher one if it is only a wrapper around this rank.
  [[nodiscard, gnu::cold]] ParentProcess common_parent(int size) const {
    if (!topmost_) return {};
    if (depth() == 0 && has_forked_the_other_ranks(size)) return identify(topmost_.pid);
    // A script may start the other ranks and then exec one, as `sh -c` does with its last command.
    if (is_in_job(0, true) && subtree_has_another_rank(topmost_.pid)) return identify(topmost_.pid);
    ProcessStatus child = topmost_;
    for (ProcessStatus parent = parent_; parent; parent = parent_of(child)) {
      if (was_reparented(child, parent)) {
        // A script that a shell starts leads a process group, whose number outlives it.
        return child.group == 0 || process_status(child.group) ? ParentProcess{}
                                                               : identify(child.group);
      }
      if (!only_waits_for(parent, child.pid)) return identify(parent.pid);
      if (parent.has_terminal && parent.session == parent.pid) return {};
      if (!parent.forked && parent.name != "timeout" && parent.name != "time") {
        return identify(parent.pid, true);
      }
      child = std::move(parent);
    }
    return {};
  }

 private:
  static ParentProcess identify(int pid, bool has_one_rank = false) {
    return {process_label(pid, text("{}", pid)), pid, has_one_rank};
  }

  /// Bounds the wait for processes that are in the middle of starting a child.
  static Clock::time_point startup_deadline() { return deadline_after(std::chrono::seconds{1}); }

  static Variables environment_of(int pid) {
    Variables environment;
    const std::string all = process_file(pid, "environ");
    for (std::string_view rest = all; !rest.empty();) environment.add(take_until(rest, '\0'));
    return environment;
  }

  /// Returns whether the process was started with this job's variables. A rank may start the
  /// others, so by default any rank counts.
  [[nodiscard, gnu::cold]] bool is_in_job(int pid, bool as_this_rank = false) const {
    if (launcher_.rank == nullptr) return false;
    const Variables other = environment_of(pid);
    const auto same = [&](const char* name) {
      return other.value_of(name) == environment_->value_of(name);
    };
    return other.find(launcher_.rank) != nullptr && same(launcher_.size) && same(launcher_.job) &&
           (!as_this_rank || same(launcher_.rank));
  }

  [[nodiscard]] bool is_another_rank(int pid) const {
    return is_in_job(pid) && !is_in_job(pid, true);
  }

  [[nodiscard]] bool has_forked_the_other_ranks(int size) const {
    int forks = 0;
    for (const int child : children_of(topmost_.pid)) forks += runs_this_program(child) ? 1 : 0;
    return !topmost_.forked && forks == size - 1;
  }

  /// A child is in its parent's session unless it has made its own.
  static bool was_reparented(const ProcessStatus& child, const ProcessStatus& parent) {
    return child.session != parent.session && (child.session != child.pid || parent.pid == 1);
  }

  /// Returns whether the process is between its fork and its exec.
  static bool is_starting(int pid) {
    const ProcessStatus status = process_status(pid);
    return status.running && (status.forked || process_file(pid, "environ").empty());
  }

  /// Returns whether the process or a descendant was started as another rank of this job.
  [[nodiscard]] bool subtree_has_another_rank(
      int pid, Clock::time_point deadline = startup_deadline()) const {
    while (!is_in_job(pid) && is_starting(pid) && Clock::now() < deadline)
      (void)::poll(nullptr, 0, 1);
    if (is_another_rank(pid)) return true;
    for (const int child : children_of(pid)) {
      if (subtree_has_another_rank(child, deadline)) return true;
    }
    return false;
  }

  /// Returns whether `parent` does nothing but wait for `child` and the rest of its pipeline.
  [[nodiscard, gnu::cold]] bool only_waits_for(const ProcessStatus& parent, int child) const {
    if (parent.threads != 1) return false;
    const Clock::time_point deadline = startup_deadline();
    do {
      const std::vector<int> children = children_of(parent.pid);
      // A parent that is running is about to wait, or to start another rank.
      const bool running = process_status(parent.pid).running;
      const Waiting waiting = running ? Waiting::not_yet : wait_state_of(parent.pid);
      bool settled = waiting != Waiting::not_yet;
      for (const int other : children) {
        if (other == child) continue;
        const bool starting = inherited_ && is_starting(other);
        if (!starting && (!reads_pipe_from_parent(other, parent.pid) || is_another_rank(other)))
          return false;
        settled = settled && !starting;
      }
      if (settled && children == children_of(parent.pid)) {
        return waiting == Waiting::for_children && !children.empty();
      }
      (void)::poll(nullptr, 0, 1);
    } while (Clock::now() < deadline);
    return false;
  }

  const Launcher& launcher_;
  const Variables* environment_;
  /// The highest ancestor that has the variables, or else this process.
  ProcessStatus topmost_;
  ProcessStatus parent_;
  bool inherited_ = false;
  int ancestors_ = 0;
};

}  // namespace ccl::inline v1::detail
