#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "../../result.hpp"
#include "stream.hpp"
#include "text.hpp"

namespace ccl::inline v1::detail {

/// Runs `action` unless this process has run one under `key`; others wait until it is done. A
/// second copy of the library remembers separately, which at worst repeats a line.
template <class Action>
void once_per_process(const std::string& key, Action action) {
  static std::mutex mutex;
  static std::vector<std::string> done;
  const std::scoped_lock lock{mutex};
  for (const std::string& earlier : done) {
    if (earlier == key) return;
  }
  done.push_back(key);
  action();
}

/// Replaces `%h`, `%p` and `%%`.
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

/// Where log lines go: warnings to standard error and the rest to standard output, until `open`
/// says otherwise.
class LogSink {
 public:
  MaybeError open(const std::string& path, Clock::time_point deadline) {
    if (path.empty()) return std::nullopt;
    // Opening these anew would empty the file that the shell has sent them to.
    if (path == "/dev/stdout" || path == "/dev/stderr") {
      warnings_ = others_ = path == "/dev/stdout" ? STDOUT_FILENO : STDERR_FILENO;
      return std::nullopt;
    }
    file_ = open_for_writing(path, O_APPEND, deadline);
    if (!file_) return file_error(errno, "cannot open the log file {} (CCL_DEBUG_FILE)", path);
    const int descriptor = warnings_ = others_ = ::fileno(file_.get());
    // Every writer holds a shared lock, so a rank that starts late erases no other rank's lines.
    once_per_process(path, [descriptor] {
      if (::flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return;
      [[maybe_unused]] const int fails_on_pipes = ::ftruncate(descriptor, 0);
    });
    (void)::flock(descriptor, LOCK_SH | LOCK_NB);
    return std::nullopt;
  }

  /// One system call, so lines of different threads and processes do not mix. A line that cannot
  /// be written is lost: logging never fails a job.
  void write(std::string_view line, bool is_warning) const {
    const int descriptor = is_warning ? warnings_ : others_;
    // A program that has closed a standard stream may have some other file under its number.
    if (!file_ && (::fcntl(descriptor, F_GETFD) & FD_CLOEXEC) != 0) return;
    // Relaxed: it only spares later lines the wait for a reader that has stopped.
    const std::chrono::seconds patience{stalled_.load(std::memory_order_relaxed) ? 0 : 2};
    const int failure = write_all(descriptor, line, Clock::now() + patience);
    stalled_.store(failure == ETIMEDOUT, std::memory_order_relaxed);
  }

 private:
  OwnedFile file_;
  int warnings_ = STDERR_FILENO;
  int others_ = STDOUT_FILENO;
  mutable std::atomic<bool> stalled_{false};
};

}  // namespace ccl::inline v1::detail
