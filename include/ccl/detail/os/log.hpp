#pragma once

#include <sys/file.h>

#include <memory>
#include <mutex>

#include "../util/function.hpp"
#include "../util/lists.hpp"
#include "identity.hpp"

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

/// Replaces `%h` with the host, `%p` with the process ID and `%%` with a percent sign. It
/// replaces `%r` only if it is given a rank.
inline std::string expand_log_path(std::string_view pattern, std::string_view host, int pid,
                                   int rank = -1) {
  std::string path;
  while (!pattern.empty()) {
    std::size_t used = 2;
    if (pattern.starts_with("%h")) {
      path += host;
    } else if (pattern.starts_with("%p")) {
      path += text("{}", pid);
    } else if (pattern.starts_with("%r") && rank >= 0) {
      path += text("{}", rank);
    } else {
      path += pattern.front();
      if (!pattern.starts_with("%%")) used = 1;
    }
    pattern.remove_prefix(used);
  }
  return path;
}

/// The destination of one rank's log lines. Warnings go to standard error and other lines to
/// standard output, unless `open` names a file.
class LogSink {
 public:
  explicit LogSink(int rank) : rank_{rank < 0 ? "-" : text("{}", rank)} {}
  /// Writes where `other` does.
  LogSink(const LogSink& other, int rank)
      : host_{other.host_},
        rank_{text("{}", rank)},
        file_{other.file_},
        warning_fd_{other.warning_fd_},
        other_fd_{other.other_fd_} {}

  MaybeError open(std::string_view pattern, Clock::time_point deadline) {
    const std::string path = expand_log_path(pattern, host_, ::getpid());
    if (path.empty()) return std::nullopt;
    // Reopening these would truncate the file to which the shell has redirected them.
    if (path == "/dev/stdout" || path == "/dev/stderr") {
      warning_fd_ = other_fd_ = path == "/dev/stdout" ? STDOUT_FILENO : STDERR_FILENO;
      return std::nullopt;
    }
    Descriptor file = open_for_writing(path, O_APPEND, deadline);
    if (const int cause = errno; !file)
      return file_error(cause, text("cannot open the log file {} (CCL_DEBUG_FILE)", path));
    const int fd = warning_fd_ = other_fd_ = file.get();
    file_ = std::make_shared<Descriptor>(std::move(file));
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
  [[gnu::cold, gnu::noinline]] void write(std::string_view label, FormatView format,
                                          FormatArgs args) {
    // The caller may be about to report errno.
    const ScopeExit restore_errno{[saved = errno] { errno = saved; }};
    const int fd = label == "WARN" ? warning_fd_ : other_fd_;
    // A program that has closed a standard stream may have some other file under its number.
    if (!file_ && (::fcntl(fd, F_GETFD) & FD_CLOEXEC) != 0) return;
    const std::string line =
        text("{}:{} [{}] ccl {} {}\n", host_, ::getpid(), rank_, label, vtext(format, args));
    // Relaxed: the flag only saves later lines from waiting for a reader that has stopped.
    const std::chrono::seconds timeout{stalled_.load(std::memory_order_relaxed) ? 0 : 2};
    stalled_.store(write_all(fd, line, Clock::now() + timeout) == ETIMEDOUT,
                   std::memory_order_relaxed);
  }

 private:
  std::string host_ = short_host_name();
  std::string rank_;
  std::shared_ptr<Descriptor> file_;
  int warning_fd_ = STDERR_FILENO;
  int other_fd_ = STDOUT_FILENO;
  std::atomic<bool> stalled_{false};
};

/// Writes lines such as `node3:4711 [2] ccl WARN message`. Copies share one destination, and any
/// thread may write. A default-constructed log writes nothing.
class Log {
 public:
  /// `rank` is -1 if the caller has no rank yet.
  static Result<Log> open(const Config& config, int rank) {
    Log log;
    if (!compiled_in || config.debug == LogLevel::none) return log;
    // Container images often set the level VERSION, which must not hide warnings.
    log.level_ = config.debug > LogLevel::warn ? *config.debug : LogLevel::warn;
    log.level_set_ = config.debug.has_value();
    log.sink_ = std::make_shared<LogSink>(rank);
    if (!log.level_set_ || !config.debug_file) return log;
    if (MaybeError error = log.sink_->open(*config.debug_file, deadline_after(timeout_of(config))))
      return *error;
    return log;
  }

  /// Returns a log with the same destination and level.
  [[nodiscard]] Log for_rank(int rank) const {
    Log log = *this;
    if (compiled_in && sink_) log.sink_ = std::make_shared<LogSink>(*sink_, rank);
    return log;
  }

  [[nodiscard]] bool enabled(LogLevel level) const noexcept {
    return compiled_in && (level == LogLevel::version ? level_set_ : level <= level_) && sink_;
  }

  template <class... Args>
  void version(Format<Args...> format, const Args&... args) const {
    if (enabled(LogLevel::version))
      sink_->write("VERSION", view_of(format), detail::make_format_args(args...));
  }
  template <class... Args>
  void warn(Format<Args...> format, const Args&... args) const {
    if (enabled(LogLevel::warn))
      sink_->write("WARN", view_of(format), detail::make_format_args(args...));
  }
  template <class... Args>
  void info(Format<Args...> format, const Args&... args) const {
    if (enabled(LogLevel::info))
      sink_->write("INFO", view_of(format), detail::make_format_args(args...));
  }
  template <class... Args>
  void trace(Format<Args...> format, const Args&... args) const {
    if (enabled(LogLevel::trace))
      sink_->write("TRACE", view_of(format), detail::make_format_args(args...));
  }

  /// Warns of a condition of the whole process, which every communicator would otherwise repeat.
  void warn_once(const std::string& message) const {
    if (enabled(LogLevel::warn)) once_per_process(message, [&] { warn("{}", message); });
  }

 private:
#if defined(CCL_NO_LOG)
  static constexpr bool compiled_in = false;
#else
  static constexpr bool compiled_in = true;
#endif

  LogLevel level_ = LogLevel::none;
  /// True if the user set a level. Otherwise there are only warnings, on standard error.
  bool level_set_ = false;
  std::shared_ptr<LogSink> sink_;
};

}  // namespace ccl::inline v1::detail
