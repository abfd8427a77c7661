#pragma once

#include <string>

#include "../../config.hpp"
#include "../../result.hpp"

#if !defined(CCL_NO_LOG)

#include <unistd.h>

#include <cerrno>
#include <memory>
#include <string_view>
#include <utility>

#include "host_name.hpp"
#include "log_sink.hpp"
#include "text.hpp"

#endif

namespace ccl::inline v1::detail {

#if defined(CCL_NO_LOG)

class Log {
 public:
  static Result<Log> open(const Config& /*resolved*/, int /*rank*/) { return Log{}; }

  [[nodiscard]] constexpr bool enabled(LogLevel /*level*/) const noexcept { return false; }
  void version(const auto&... /*unused*/) const noexcept {}
  void warn(const auto&... /*unused*/) const noexcept {}
  void info(const auto&... /*unused*/) const noexcept {}
  void trace(const auto&... /*unused*/) const noexcept {}
  void warn_once(const std::string& /*message*/) const noexcept {}
};

#else

/// Writes lines such as `node3:4711 [2] ccl WARN message`. Copies share one destination, and any
/// thread may write. A default-made one is silent.
class Log {
 public:
  /// `rank` is -1 where there is none yet.
  static Result<Log> open(const Config& resolved, int rank) {
    Log log;
    if (resolved.debug == LogLevel::none) return log;
    // Container images often ask for the version, which must not cost their users the warnings.
    log.level_ = resolved.debug > LogLevel::warn ? *resolved.debug : LogLevel::warn;
    log.asked_for_ = resolved.debug.has_value();
    auto shared = std::make_shared<Shared>();
    shared->host = short_host_name();
    shared->rank = rank < 0 ? "-" : text("{}", rank);
    if (log.asked_for_ && resolved.debug_file) {
      const std::string path = expand_log_path(*resolved.debug_file, shared->host, ::getpid());
      if (MaybeError error = shared->sink.open(path, deadline_after(timeout_of(resolved)))) {
        return *error;
      }
    }
    log.shared_ = std::move(shared);
    return log;
  }

  [[nodiscard]] bool enabled(LogLevel level) const noexcept {
    return level == LogLevel::version ? asked_for_ : level <= level_;
  }

  template <class... Args>
  void version(Format<Args...> format, const Args&... args) const {
    if (enabled(LogLevel::version))
      write("VERSION", view_of(format), fmt::make_format_args(args...));
  }
  template <class... Args>
  void warn(Format<Args...> format, const Args&... args) const {
    if (enabled(LogLevel::warn)) write("WARN", view_of(format), fmt::make_format_args(args...));
  }
  template <class... Args>
  void info(Format<Args...> format, const Args&... args) const {
    if (enabled(LogLevel::info)) write("INFO", view_of(format), fmt::make_format_args(args...));
  }
  template <class... Args>
  void trace(Format<Args...> format, const Args&... args) const {
    if (enabled(LogLevel::trace)) write("TRACE", view_of(format), fmt::make_format_args(args...));
  }

  /// For what is true of the process, and so would be repeated by every communicator.
  void warn_once(const std::string& message) const {
    if (enabled(LogLevel::warn)) once_per_process(message, [&] { warn("{}", message); });
  }

 private:
  struct Shared {
    LogSink sink;
    std::string host;
    std::string rank;
  };

  [[gnu::cold, gnu::noinline]] void write(std::string_view label, fmt::string_view format,
                                          fmt::format_args args) const {
    if (!shared_) return;
    // The caller may be about to report errno.
    const int saved_errno = errno;
    std::string line = text("{}:{} [{}] ccl {} ", shared_->host, ::getpid(), shared_->rank, label);
    line += vtext(format, args);
    line += '\n';
    shared_->sink.write(line, label == "WARN");
    errno = saved_errno;
  }

  LogLevel level_ = LogLevel::none;
  /// Whether a level was set. Otherwise there are only warnings, on standard error.
  bool asked_for_ = false;
  std::shared_ptr<const Shared> shared_;
};

#endif

}  // namespace ccl::inline v1::detail
