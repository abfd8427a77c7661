#pragma once

#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "module.hpp"

namespace ccl::inline v1::detail {

/// Identifies this executable or shared library in the C library's list of exit handlers.
[[gnu::visibility("hidden")]] extern char dso_handle __asm__("__dso_handle");

/// The <cxxabi.h> of libc++ does not declare this function.
[[gnu::visibility("default")]] int add_exit_handler(void (*handler)(void*), void* argument,
                                                    void* dso) noexcept __asm__("__cxa_atexit");

/// Changes an exit status of 0 to 1. Other exit handlers still run, and files are flushed. This
/// needs glibc, which passes the status to a handler and lets it call `exit` again. With another C
/// library the status stays as it is.
class __attribute__((visibility("hidden"))) ExitStatus {
 public:
  /// Must be called before the exit begins, since a handler added later does not get the status.
  static void watch() {
#if defined(__GLIBC__)
    if (watched.exchange(true)) return;
    // ThreadSanitizer passes the status only to an `on_exit` handler. A shared library cannot use
    // one, because it would stay registered after the library is unloaded.
    if (Module::own().is_executable()) {
      ::on_exit([](int status, void* unused) { record_status(unused, status); }, nullptr);
    } else {
      add_exit_handler(as_handler(&record_status), nullptr, &dso_handle);
    }
#endif
  }

  /// Makes the process fail when it exits. It may also be called during the exit.
  [[gnu::cold]] static void force_failure() {
    failed_process = ::getpid();
    override_status();
  }

 private:
  using Handler = void (*)(void*);

  template <class Pointer>
  static Handler as_handler(Pointer function) {
    return reinterpret_cast<Handler>(reinterpret_cast<void (*)()>(function));
  }

  static void record_status(void* /*unused*/, int status) {
    exits_with_zero = (status & 0xff) == 0;
    override_status();
  }

  /// `record_status` also runs when this library is unloaded, so the new handler must be glibc's
  /// own `exit`.
  static void override_status() {
    if (failed_process != ::getpid() || !exits_with_zero.exchange(false)) return;
    // The last argument names no module. It is not null, or ThreadSanitizer would drop the status.
    add_exit_handler(as_handler(&::exit), reinterpret_cast<void*>(std::intptr_t{EXIT_FAILURE}),
                     &exits_with_zero);
  }

  // These are sequentially consistent, since they are rarely used.
  static inline std::atomic<bool> watched{false};
  static inline std::atomic<bool> exits_with_zero{false};
  /// A forked child inherits the handler, but not the failure.
  static inline std::atomic<pid_t> failed_process{0};
};

}  // namespace ccl::inline v1::detail
