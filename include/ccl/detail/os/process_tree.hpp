#pragma once

#include <vector>

#include "../util/strings.hpp"
#include "file.hpp"

// These functions read other processes' state from /proc. They use the process IDs of /proc, which
// in a PID namespace may differ from those of getpid().

namespace ccl::inline v1::detail {

/// The contents of /proc/PID/stat. It converts to false if the process is gone or hidden.
struct ProcessStatus {
  int pid = 0;
  int parent = 0;
  int group = 0;
  int session = 0;
  int threads = 0;
  bool has_terminal = false;
  /// True if the process has not called exec since it was forked.
  bool forked = false;
  bool running = false;
  std::string name{};

  explicit operator bool() const { return pid != 0; }
};

/// Reads a file in /proc/PID, or returns nothing. A `pid` of 0 means the calling process.
[[gnu::cold]] inline std::string process_file(int pid, std::string_view name) {
  return read_or_empty(pid == 0 ? text("/proc/self/{}", name) : text("/proc/{}/{}", pid, name),
                       16U << 20U);
}

[[gnu::cold]] inline ProcessStatus process_status(int pid) {
  const std::string line = process_file(pid, "stat");
  const std::size_t open = line.find(" (");
  const std::size_t close = line.rfind(") ");
  if (open == std::string::npos || close == std::string::npos) return {};
  std::string_view rest = std::string_view{line}.substr(close + 2);
  const std::string_view state = take_until(rest, ' ');
  // The fields are numbered as in proc_pid_stat(5).
  std::array<int, 21> field{};
  for (std::size_t index = 4; index < field.size(); ++index) {
    field[index] = static_cast<int>(parse_digits(take_until(rest, ' ')).value_or(0));
  }
  constexpr int forked_without_exec = 0x40;
  return {.pid = static_cast<int>(parse_digits(std::string_view{line}.substr(0, open)).value_or(0)),
          .parent = field[4],
          .group = field[5],
          .session = field[6],
          .threads = field[20],
          .has_terminal = field[7] != 0,
          .forked = (field[9] & forked_without_exec) != 0,
          .running = state == "R" || state == "D",
          .name = line.substr(open + 2, close - open - 2)};
}

inline ProcessStatus parent_of(const ProcessStatus& process) {
  return process.parent == 0 ? ProcessStatus{} : process_status(process.parent);
}

/// Returns the children of the process's main thread.
[[gnu::cold]] inline std::vector<int> children_of(int pid) {
  const std::string list = process_file(pid, text("task/{}/children", pid));
  std::vector<int> children;
  for (std::string_view rest = list; !rest.empty();) {
    if (const auto child = parse_digits(take_until(rest, ' '))) {
      children.push_back(static_cast<int>(*child));
    }
  }
  return children;
}

/// Returns the status of an entry in /proc/PID, or zeros.
[[gnu::cold]] inline struct stat process_stat(int pid, const char* name) {
  struct stat status{};
  (void)::stat(text("/proc/{}/{}", pid, name).c_str(), &status);
  return status;
}

[[gnu::cold]] inline bool runs_this_program(int pid) {
  struct stat own{};
  const struct stat other = process_stat(pid, "exe");
  return ::stat("/proc/self/exe", &own) == 0 && own.st_dev == other.st_dev &&
         own.st_ino == other.st_ino;
}

enum class Waiting { not_yet, for_children, for_other };

/// Tells from its wait channel what a process waits for. One that has only just gone to sleep may
/// still be on a run queue, and has no wait channel yet. Some programs wait for their children by
/// waiting for SIGCHLD.
[[gnu::cold]] inline Waiting wait_state_of(int pid) {
  const std::string function = process_file(pid, "wchan");
  if (function.starts_with("do_wait") || function.find("sigsuspend") != std::string::npos) {
    return Waiting::for_children;
  }
  return function == "0" ? Waiting::not_yet : Waiting::for_other;
}

/// Returns whether the process's input is a pipe that its parent made for it, as in `... | tee`.
[[gnu::cold]] inline bool reads_pipe_from_parent(int pid, int parent) {
  const struct stat input = process_stat(pid, "fd/0");
  return S_ISFIFO(input.st_mode) && process_stat(parent, "fd/0").st_ino != input.st_ino;
}

/// Names a process uniquely on its host. Containers that share the host's network repeat process
/// IDs, so the name includes the PID namespace of the process `namespace_of`.
[[gnu::cold]] inline std::string process_label(int pid, std::string_view namespace_of = "self") {
  struct stat status{};
  const bool known = ::stat(text("/proc/{}/ns/pid", namespace_of).c_str(), &status) == 0 ||
                     ::stat("/proc/self/ns/pid", &status) == 0;
  return text("process {}:{}", known ? status.st_ino : 0, pid);
}

}  // namespace ccl::inline v1::detail
