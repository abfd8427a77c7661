#pragma once

#include <cstdarg>
#include <cstdio>

#include "../../os/log.hpp"
#include "../../util/strings.hpp"

namespace ccl::inline v1::detail {

/// Receives what plugins log. Their callback has no context, so it serves the whole process.
class PluginLog {
 public:
  /// Passes later messages on to `log`, if that has the level INFO.
  static void forward_to(const Log& log) {
    if (!log.enabled(LogLevel::info)) return;
    const std::lock_guard lock{shared().mutex};
    shared().log = log;
  }

  /// A call that fails logs the cause and returns only a code. This returns what it has logged.
  static std::string_view warnings() { return recent_warnings().data(); }
  static void forget_warnings() { recent_warnings().front() = '\0'; }

  [[gnu::format(printf, 5, 6)]] static void write(int level, unsigned long /*flags*/,
                                                  const char* /*file*/, int /*line*/,
                                                  const char* format, ...) {
    constexpr int warning = 2;
    constexpr int info = 3;
    if (level != warning && level != info) return;
    Line line{};
    va_list arguments;
    va_start(arguments, format);
    (void)std::vsnprintf(line.data(), line.size(), format, arguments);
    va_end(arguments);
    if (level == warning) {
      // The first warning is the cause, and later ones only pass the failure on.
      const std::string_view before = warnings();
      const std::string all =
          text("{}{}{}", before, before.empty() ? "" : "; ", trimmed(line.data()));
      recent_warnings()[all.copy(recent_warnings().data(), line.size() - 1)] = '\0';
    }
    const std::lock_guard lock{shared().mutex};
    shared().log.info("plugin: {}", trimmed(line.data()));
  }

 private:
  using Line = std::array<char, 512>;

  struct Shared {
    std::mutex mutex;
    Log log;
  };

  /// It is never destroyed, since plugins log from their exit handlers.
  static Shared& shared() {
    static Shared& only = *new Shared;
    return only;
  }

  static Line& recent_warnings() {
    thread_local Line message{};
    return message;
  }
};

}  // namespace ccl::inline v1::detail
