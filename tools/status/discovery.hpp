#pragma once

#include <ccl/detail/os/process_tree.hpp>
#include <filesystem>
#include <system_error>

#include "job.hpp"

// Finds this user's ranks in /proc. Any process may end meanwhile, so errors only hide it.

namespace status {

struct LocalRank {
  int pid = 0;
  StatusMarker marker;
  bool is_stopped = false;
};

struct Discovery {
  std::vector<LocalRank> ranks;
  /// Says which processes have ranks that cannot be asked, and why.
  std::vector<std::string> notes;
};

inline std::string link_target(const std::filesystem::path& link) {
  std::error_code ignored;
  return std::filesystem::read_symlink(link, ignored);
}

inline std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator at{folder, error}, end; !error && at != end;
       at.increment(error))
    entries.push_back(at->path());
  return entries;
}

/// Even root looks only at its own.
inline bool is_own(const std::string& path) {
  struct stat found{};
  return ::stat(path.c_str(), &found) == 0 && found.st_uid == ::geteuid();
}

/// Returns the state's letter in proc_pid_stat(5). A process that is gone counts as a zombie.
inline char state_of(int pid) {
  const std::string line = process_file(pid, "stat");
  const std::size_t name_end = line.rfind(") ");
  return name_end != std::string::npos ? line[name_end + 2] : 'Z';
}

inline bool is_stopped(int pid) {
  return std::string_view{"Tt"}.find(state_of(pid)) != std::string_view::npos;
}

/// Returns why the process's ranks cannot be asked, if that is so.
inline std::optional<std::string> add_ranks_of(int pid, std::vector<LocalRank>& ranks) {
  const std::string prefix = text("/memfd:{}", StatusMarker::prefix);
  for (const std::filesystem::path& descriptor : entries_of(text("/proc/{}/fd", pid))) {
    const std::string target = link_target(descriptor);
    if (!target.starts_with(prefix) || !is_own(descriptor)) continue;
    const StatusMarker marker = StatusMarker::parse(std::string_view{target}.substr(prefix.size()));
    if (marker.version != StatusMarker::current_version) return "uses another version of ccl";
    if (link_target(text("/proc/{}/ns/net", pid)) != link_target("/proc/self/ns/net"))
      return "is in another network namespace; run ccl-status in its container";
    // A child that has not yet closed its parent's descriptors has the same marker.
    const auto is_same = [&](const LocalRank& other) {
      return other.marker.family == marker.family && other.marker.rank == marker.rank;
    };
    if (marker.rank >= 0 && marker.rank < marker.size && find_in(ranks, is_same) == nullptr)
      ranks.push_back({pid, marker, is_stopped(pid)});
  }
  return std::nullopt;
}

/// Returns whether `pid` is `ancestor`, or was started by it.
inline bool descends_from(int pid, int ancestor) {
  ProcessStatus process = process_status(pid);
  while (process && process.pid != ancestor) process = parent_of(process);
  return static_cast<bool>(process);
}

/// Unless `wanted` is 0, it leaves out the jobs that have no rank in that process or its children.
inline Discovery discover(int wanted) {
  Discovery found;
  std::vector<std::int64_t> families;
  for (const std::filesystem::path& process : entries_of("/proc")) {
    const auto pid = static_cast<int>(parse_digits(process.filename().native()).value_or(0));
    if (pid == 0 || !is_own(process)) continue;
    const std::size_t ranks = found.ranks.size();
    const std::optional<std::string> obstacle = add_ranks_of(pid, found.ranks);
    if (!obstacle && found.ranks.size() == ranks) continue;
    if (wanted != 0 && !descends_from(pid, wanted)) continue;
    if (obstacle) found.notes.push_back(text("process {} {}", pid, *obstacle));
    for (const LocalRank& rank : std::span{found.ranks}.subspan(ranks))
      families.push_back(rank.marker.family);
  }
  std::erase_if(found.ranks,
                [&](const LocalRank& rank) { return index_of(families, rank.marker.family) < 0; });
  return found;
}

/// Asks the rank to connect to the tool's socket. Returns false if the rank is no longer there.
inline bool ring(const LocalRank& rank, std::uint64_t socket_number) {
  // The descriptor's number may belong to another file by now, which must not even be opened.
  const Descriptor path = open_path(text("/proc/{}/fd/{}", rank.pid, rank.marker.pipe), O_PATH);
  struct stat found{};
  if (!path || ::fstat(path.get(), &found) != 0 || !S_ISFIFO(found.st_mode) ||
      static_cast<std::int64_t>(found.st_ino) != rank.marker.pipe_inode)
    return false;
  // With a reader of its own, the write raises no signal. A stopped rank's pipe may be full.
  const Descriptor pipe = open_path(text("/proc/self/fd/{}", path.get()), O_RDWR);
  return pipe && (::write(pipe.get(), &socket_number, sizeof socket_number) > 0 || errno == EAGAIN);
}

}  // namespace status
