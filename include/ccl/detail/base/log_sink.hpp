#pragma once

#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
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
      path += text(pid);
    } else {
      path += pattern.front();
      if (!pattern.starts_with("%%")) used = 1;
    }
    pattern.remove_prefix(used);
  }
  return path;
}

/// Where log lines go: standard output, until `open` says otherwise.
class LogSink {
 public:
  MaybeError open(const std::string& path) {
    // Opening these anew would empty the file that the shell has sent them to.
    if (path.empty() || path == "/dev/stdout") return std::nullopt;
    if (path == "/dev/stderr") {
      descriptor_ = STDERR_FILENO;
      return std::nullopt;
    }
    file_.reset(std::fopen(path.c_str(), "ae"));
    if (!file_) return system_error(errno, "cannot open the log file ", path, " (CCL_DEBUG_FILE)");
    descriptor_ = ::fileno(file_.get());
    // Every writer holds a shared lock, so a rank that starts late erases no other rank's lines.
    once_per_process(path, [this] {
      if (::flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return;
      [[maybe_unused]] const int fails_on_pipes = ::ftruncate(descriptor_, 0);
    });
    (void)::flock(descriptor_, LOCK_SH | LOCK_NB);
    return std::nullopt;
  }

  /// One system call, so lines of different threads and processes do not mix. A line that cannot
  /// be written is lost: logging never fails a job.
  void write(std::string_view line) const {
    while (!line.empty()) {
      const ssize_t written = ::write(descriptor_, line.data(), line.size());
      if (written < 0 && errno == EINTR) continue;
      if (written <= 0) return;
      line.remove_prefix(static_cast<std::size_t>(written));
    }
  }

 private:
  OwnedFile file_;
  int descriptor_ = STDOUT_FILENO;
};

}  // namespace ccl::inline v1::detail
