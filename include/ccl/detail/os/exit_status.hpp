#pragma once

#include <cxxabi.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>

#include "module.hpp"

namespace ccl::inline v1::detail {

/// Stands for this executable or shared library in the C library's list of exit handlers.
[[gnu::visibility("hidden")]] extern char own_module_handle __asm__("__dso_handle");

/// Turns an exit status of 0 into 1. Other exit handlers still run, and files are flushed. It rests
/// on glibc, which passes a handler the status, and lets it call `exit` again.
class __attribute__((visibility("hidden"))) ExitStatus {
 public:
  /// Before the exit begins: a handler that is added late is not told the status.
  static void watch() {
    if (watched.exchange(true)) return;
    // `on_exit` would outlive a library that is unloaded. ThreadSanitizer passes the status only to
    // it.
    if (Module::own().is_executable()) {
      ::on_exit([](int status, void* unused) { note(unused, status); }, nullptr);
    } else {
      abi::__cxa_atexit(as_handler(&note), nullptr, &own_module_handle);
    }
  }

  /// Also during the exit.
  [[gnu::cold]] static void deny_success() {
    failed_process = ::getpid();
    replace_if_due();
  }

 private:
  using Handler = void (*)(void*);

  template <class Pointer>
  static Handler as_handler(Pointer function) {
    return reinterpret_cast<Handler>(reinterpret_cast<void (*)()>(function));
  }

  static void note(void* /*unused*/, int status) {
    succeeds = (status & 0xff) == 0;
    replace_if_due();
  }

  /// `note` also runs if this library is unloaded, so the work is left to glibc's own code.
  static void replace_if_due() {
    if (failed_process != ::getpid() || !succeeds.exchange(false)) return;
    // The last argument names no module. It is not null, or ThreadSanitizer would drop the status.
    abi::__cxa_atexit(as_handler(&::exit), reinterpret_cast<void*>(std::intptr_t{EXIT_FAILURE}),
                      &succeeds);
  }

  // Sequentially consistent: they are cold.
  static inline std::atomic<bool> watched{false};
  static inline std::atomic<bool> succeeds{false};
  /// A forked child inherits the handler, but not the failure.
  static inline std::atomic<pid_t> failed_process{0};
};

}  // namespace ccl::inline v1::detail
