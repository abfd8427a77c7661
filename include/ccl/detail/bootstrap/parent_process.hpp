#pragma once

#include <poll.h>

#include <chrono>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../os/process_tree.hpp"
#include "../settings/environment.hpp"
#include "../util/deadline.hpp"

// Variables are inherited, so they do not say who set them. This process's ancestors do.

namespace ccl::inline v1::detail {

/// The names of a launcher's variables. Empty for ranks that are given in code.
struct RankVariables {
  std::string_view rank{};
  std::string_view size{};
  /// A further one that is equal on all ranks of a job.
  std::string_view job{};
};

/// The process that started all the ranks of a job on this host.
struct ParentProcess {
  /// Empty if it is not known.
  std::string label{};
  int pid = 0;
  /// Whether it only waits for this rank, and so has started no other.
  bool has_one_rank = false;
};

/// How one launcher's variables came down to this process.
class Lineage {
 public:
  [[gnu::cold]] Lineage(const RankVariables& names, const Variables& environment)
      : names_{names}, own_{&environment}, eldest_{process_status(0)} {
    inherited_ = eldest_ && is_in_job(eldest_.pid);
    parent_ = parent_of(eldest_);
    while (parent_ && is_in_job(parent_.pid)) {
      ++ancestors_;
      eldest_ = std::exchange(parent_, parent_of(parent_));
    }
  }

  /// The launcher with the least came last. This process counts for less than an ancestor, since
  /// a program that sets its title overwrites the record of its variables.
  [[nodiscard]] int depth() const { return (2 * ancestors_) + (inherited_ ? 1 : 0); }

  /// The program of the nearest ancestor without the variables.
  [[nodiscard]] const std::string& program() const { return parent_.name; }

  /// That ancestor, or the one above it if it only wraps this rank.
  [[nodiscard, gnu::cold]] ParentProcess starter(int size) const {
    if (!eldest_) return {};
    if (depth() == 0 && has_forked_the_other_ranks(size)) return known(eldest_.pid);
    // A script may start the other ranks and then become one, as `sh -c` does with its last
    // command.
    if (is_in_job(0, true) && holds_another_rank(eldest_.pid)) return known(eldest_.pid);
    ProcessStatus child = eldest_;
    for (ProcessStatus parent = parent_; parent; parent = parent_of(child)) {
      if (was_adopted(child, parent)) {
        // A script that a shell starts leads a process group, whose number outlives it.
        return child.group == 0 || process_status(child.group) ? ParentProcess{}
                                                               : known(child.group);
      }
      if (!only_waits_for(parent, child.pid)) return known(parent.pid);
      if (parent.has_terminal && parent.session == parent.pid) return {};
      if (!parent.forked && parent.name != "timeout" && parent.name != "time") {
        return known(parent.pid, true);
      }
      child = std::move(parent);
    }
    return {};
  }

 private:
  static ParentProcess known(int pid, bool has_one_rank = false) {
    return {process_label(pid, text("{}", pid)), pid, has_one_rank};
  }

  /// How long to wait for processes that are in the middle of starting one.
  static Clock::time_point settling_deadline() { return deadline_after(std::chrono::seconds{1}); }

  static Variables environment_of(int pid) {
    Variables environment;
    const std::string all = process_file(pid, "environ");
    for (std::string_view rest = all; !rest.empty();) environment.add(take_until(rest, '\0'));
    return environment;
  }

  /// As it was started. A rank may start the others, so by default any rank counts.
  [[nodiscard]] bool is_in_job(int pid, bool as_this_rank = false) const {
    if (names_.rank.empty()) return false;
    const Variables other = environment_of(pid);
    const auto same = [&](std::string_view name) {
      return other.value_of(name) == own_->value_of(name);
    };
    return other.find(names_.rank) != nullptr && same(names_.size) && same(names_.job) &&
           (!as_this_rank || same(names_.rank));
  }

  [[nodiscard]] bool is_another_rank(int pid) const {
    return is_in_job(pid) && !is_in_job(pid, true);
  }

  [[nodiscard]] bool has_forked_the_other_ranks(int size) const {
    int forks = 0;
    for (const int child : children_of(eldest_.pid)) forks += runs_this_program(child) ? 1 : 0;
    return !eldest_.forked && forks == size - 1;
  }

  /// A child is in its parent's session unless it has made its own.
  static bool was_adopted(const ProcessStatus& child, const ProcessStatus& parent) {
    return child.session != parent.session && (child.session != child.pid || parent.pid == 1);
  }

  /// Whether it has yet to become the program that it was forked for.
  static bool is_starting(int pid) {
    const ProcessStatus status = process_status(pid);
    return status.running && (status.forked || process_file(pid, "environ").empty());
  }

  /// Whether the process or a descendant was started as another rank of this job.
  [[nodiscard]] bool holds_another_rank(int pid,
                                        Clock::time_point deadline = settling_deadline()) const {
    while (!is_in_job(pid) && is_starting(pid) && Clock::now() < deadline)
      (void)::poll(nullptr, 0, 1);
    if (is_another_rank(pid)) return true;
    for (const int child : children_of(pid)) {
      if (holds_another_rank(child, deadline)) return true;
    }
    return false;
  }

  /// Or for the rest of its pipeline too.
  [[nodiscard]] bool only_waits_for(const ProcessStatus& parent, int child) const {
    if (parent.threads != 1) return false;
    const Clock::time_point deadline = settling_deadline();
    do {
      const std::vector<int> children = children_of(parent.pid);
      // A parent that is running is about to wait, or to start another rank.
      const bool running = process_status(parent.pid).running;
      const Waiting waiting = running ? Waiting::not_yet : waiting_of(parent.pid);
      bool settled = waiting != Waiting::not_yet;
      for (const int other : children) {
        if (other == child) continue;
        const bool starting = inherited_ && is_starting(other);
        if (!starting && (!ends_a_pipe(other, parent.pid) || is_another_rank(other))) return false;
        settled = settled && !starting;
      }
      if (settled && children == children_of(parent.pid)) {
        return waiting == Waiting::for_children && !children.empty();
      }
      (void)::poll(nullptr, 0, 1);
    } while (Clock::now() < deadline);
    return false;
  }

  RankVariables names_;
  const Variables* own_;
  /// The furthest process that has the variables, or else this one.
  ProcessStatus eldest_;
  ProcessStatus parent_;
  bool inherited_ = false;
  int ancestors_ = 0;
};

}  // namespace ccl::inline v1::detail
