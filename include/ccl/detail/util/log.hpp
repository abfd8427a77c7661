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

#include "../os/identity.hpp"
#include "../os/log_sink.hpp"
#include "text.hpp"

#endif

namespace ccl::inline v1::detail {

#if defined(CCL_NO_LOG)

class Log {
 public:
  static Result<Log> open(const Config& /*config*/, int /*rank*/) { return Log{}; }

  [[nodiscard]] constexpr bool enabled(LogLevel /*level*/) const noexcept { return false; }
  void version(const auto&... /*unused*/) const noexcept {}
  void warn(const auto&... /*unused*/) const noexcept {}
  void info(const auto&... /*unused*/) const noexcept {}
  void trace(const auto&... /*unused*/) const noexcept {}
  void warn_once(const std::string& /*message*/) const noexcept {}
};

#else

/// Writes lines such as `node3:4711 [2] ccl WARN message`. Copies share one destination, and any
/// thread may write. A default-constructed log writes nothing.
class Log {
 public:
  /// `rank` is -1 if the caller has no rank yet.
  static Result<Log> open(const Config& config, int rank) {
    Log log;
    if (config.debug == LogLevel::none) return log;
    // Container images often set the level VERSION, which must not hide warnings.
    log.level_ = config.debug > LogLevel::warn ? *config.debug : LogLevel::warn;
    log.level_set_ = config.debug.has_value();
    auto shared = std::make_shared<Shared>();
    shared->host = short_host_name();
    shared->rank = rank < 0 ? "-" : text("{}", rank);
    if (log.level_set_ && config.debug_file) {
      const std::string path = expand_log_path(*config.debug_file, shared->host, ::getpid());
      if (MaybeError error = shared->sink.open(path, deadline_after(timeout_of(config)))) {
        return *error;
      }
    }
    log.shared_ = std::move(shared);
    return log;
  }

  [[nodiscard]] bool enabled(LogLevel level) const noexcept {
    return level == LogLevel::version ? level_set_ : level <= level_;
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

  /// Warns of a condition of the whole process, which every communicator would otherwise repeat.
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
    shared_->sink.write(text("{}:{} [{}] ccl {} {}\n", shared_->host, ::getpid(), shared_->rank,
                             label, vtext(format, args)),
                        label == "WARN");
    errno = saved_errno;
  }

  LogLevel level_ = LogLevel::none;
  /// True if the user set a level. Otherwise there are only warnings, on standard error.
  bool level_set_ = false;
  std::shared_ptr<const Shared> shared_;
};

#endif

}  // namespace ccl::inline v1::detail
