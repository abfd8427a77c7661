#pragma once

#include <sys/stat.h>

#include <array>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "../util/stream.hpp"
#include "../util/text.hpp"
#include "../util/words.hpp"

// What /proc tells of processes. Their IDs are /proc's own, which in a PID namespace need not be
// those of getpid().

namespace ccl::inline v1::detail {

/// False if the process is gone or hidden.
struct ProcessStatus {
  int pid = 0;
  int parent = 0;
  int group = 0;
  int session = 0;
  int threads = 0;
  bool has_terminal = false;
  /// Whether it still runs the program of the process that it was forked from.
  bool forked = false;
  bool running = false;
  std::string name{};

  explicit operator bool() const { return pid != 0; }
};

/// Empty if it cannot be read. Process 0 is the calling one.
[[gnu::cold]] inline std::string process_file(int pid, std::string_view name) {
  std::string contents;
  read_file_start(text("/proc/{}/{}", pid == 0 ? "self" : text("{}", pid), name), 16U << 20U,
                  contents);
  return contents;
}

[[gnu::cold]] inline ProcessStatus process_status(int pid) {
  const std::string line = process_file(pid, "stat");
  const std::size_t open = line.find(" (");
  const std::size_t close = line.rfind(") ");
  if (open == std::string::npos || close == std::string::npos) return {};
  std::string_view rest = std::string_view{line}.substr(close + 2);
  const std::string_view state = take_until(rest, ' ');
  // Numbered as in proc_pid_stat(5).
  std::array<int, 21> field{};
  for (std::size_t index = 4; index < field.size(); ++index) {
    field[index] = static_cast<int>(parse_digits(take_until(rest, ' ')).value_or(0));
  }
  constexpr int forked_without_exec = 0x40;
  return {.pid = static_cast<int>(parse_digits(line.substr(0, open)).value_or(0)),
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

/// Those of its first thread.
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

[[gnu::cold]] inline bool runs_this_program(int pid) {
  struct stat own{};
  struct stat other{};
  return ::stat("/proc/self/exe", &own) == 0 &&
         ::stat(text("/proc/{}/exe", pid).c_str(), &other) == 0 && own.st_dev == other.st_dev &&
         own.st_ino == other.st_ino;
}

enum class Waiting { not_yet, for_children, for_other };

/// A process that has only just gone to sleep may still be on a run queue, and shows no function.
/// Some programs wait for the signal that a child has ended.
[[gnu::cold]] inline Waiting waiting_of(int pid) {
  const std::string function = process_file(pid, "wchan");
  if (function.starts_with("do_wait") || function.find("sigsuspend") != std::string::npos) {
    return Waiting::for_children;
  }
  return function == "0" ? Waiting::not_yet : Waiting::for_other;
}

/// Whether its input is a pipe that its parent has made for it, as in `... | tee`.
[[gnu::cold]] inline bool ends_a_pipe(int pid, int parent) {
  struct stat own{};
  struct stat inherited{};
  if (::stat(text("/proc/{}/fd/0", pid).c_str(), &own) != 0 || !S_ISFIFO(own.st_mode)) return false;
  return ::stat(text("/proc/{}/fd/0", parent).c_str(), &inherited) != 0 ||
         inherited.st_ino != own.st_ino;
}

/// Containers that share the host's network repeat process IDs, so the PID namespace counts too.
[[gnu::cold]] inline std::string process_label(int pid, std::string_view beside = "self") {
  struct stat status{};
  const bool known = ::stat(text("/proc/{}/ns/pid", beside).c_str(), &status) == 0 ||
                     ::stat("/proc/self/ns/pid", &status) == 0;
  return text("process {}:{}", known ? status.st_ino : 0, pid);
}

}  // namespace ccl::inline v1::detail
