#pragma once

#include <sys/file.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "../util/function.hpp"
#include "../util/lists.hpp"
#include "file.hpp"

namespace ccl::inline v1::detail {

/// Runs `action` unless this process has already run one under `key`. Other callers wait until it
/// is done. A second copy of the library has its own list of keys, which at worst repeats a line.
inline void once_per_process(const std::string& key, const Function<void()>& action) {
  static std::mutex mutex;
  static std::vector<std::string> done;
  const std::scoped_lock lock{mutex};
  if (index_of(done, key) >= 0) return;
  done.push_back(key);
  action();
}

/// Replaces `%h` with the host, `%p` with the process ID and `%%` with a percent sign.
inline std::string expand_log_path(std::string_view pattern, std::string_view host, int pid) {
  std::string path;
  while (!pattern.empty()) {
    std::size_t used = 2;
    if (pattern.starts_with("%h")) {
      path += host;
    } else if (pattern.starts_with("%p")) {
      path += text("{}", pid);
    } else {
      path += pattern.front();
      if (!pattern.starts_with("%%")) used = 1;
    }
    pattern.remove_prefix(used);
  }
  return path;
}

/// The destination of log lines. Warnings go to standard error and other lines to standard output,
/// unless `open` names a file.
class LogSink {
 public:
  MaybeError open(const std::string& path, Clock::time_point deadline) {
    if (path.empty()) return std::nullopt;
    // Reopening these would truncate the file to which the shell has redirected them.
    if (path == "/dev/stdout" || path == "/dev/stderr") {
      warning_fd_ = other_fd_ = path == "/dev/stdout" ? STDOUT_FILENO : STDERR_FILENO;
      return std::nullopt;
    }
    file_ = open_for_writing(path, O_APPEND, deadline);
    if (const int cause = errno; !file_)
      return file_error(cause, text("cannot open the log file {} (CCL_DEBUG_FILE)", path));
    const int fd = warning_fd_ = other_fd_ = file_.get();
    // Every writer holds a shared lock, so a rank that starts late erases no other rank's lines.
    once_per_process(path, [fd] {
      if (::flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return;
      [[maybe_unused]] const int fails_on_pipes = ::ftruncate(fd, 0);
    });
    (void)::flock(fd, LOCK_SH | LOCK_NB);
    return std::nullopt;
  }

  /// Writes the line in one system call, so that lines of different threads and processes do not
  /// mix. A line that cannot be written is dropped, because logging must never fail a job.
  void write(std::string_view line, bool is_warning) const {
    const int fd = is_warning ? warning_fd_ : other_fd_;
    // A program that has closed a standard stream may have some other file under its number.
    if (!file_ && (::fcntl(fd, F_GETFD) & FD_CLOEXEC) != 0) return;
    // Relaxed: the flag only saves later lines from waiting for a reader that has stopped.
    const std::chrono::seconds timeout{stalled_.load(std::memory_order_relaxed) ? 0 : 2};
    const int failure = write_all(fd, line, Clock::now() + timeout);
    stalled_.store(failure == ETIMEDOUT, std::memory_order_relaxed);
  }

 private:
  Descriptor file_;
  int warning_fd_ = STDERR_FILENO;
  int other_fd_ = STDOUT_FILENO;
  mutable std::atomic<bool> stalled_{false};
};

}  // namespace ccl::inline v1::detail
