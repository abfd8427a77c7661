#pragma once

#include "../os/exit_hook.hpp"
#include "../os/library.hpp"
#include "../os/module.hpp"

namespace ccl::inline v1::detail {

/// The part of mpirun that MPI_Publish_name and MPI_Lookup_name use. Unlike its key-value store, it
/// needs no barrier, so it does not matter when or whether the program starts MPI.
class NameService {
 public:
  NameService() = default;
  NameService(const NameService&) = delete;
  NameService& operator=(const NameService&) = delete;
  virtual ~NameService() = default;

  /// Makes `word` the job's one entry.
  virtual MaybeError publish(const std::string& word) = 0;

  /// Returns the job's entry, or an empty string if there is none yet.
  virtual Result<std::string> look_up() = 0;

 protected:
  /// mpirun takes a rank for crashed if it has used the channel and ends without saying so. It is
  /// too early to say so before the exit, because MPI_Init cannot use the channel afterwards. A
  /// rank that exits with an error says nothing, so that mpirun still ends an MPI program's other
  /// ranks.
  [[gnu::cold, gnu::visibility("hidden")]] static void on_clean_exit(Function<void()> sign_off) {
    static ForkGuard guard;
    static Function<void()>* action = nullptr;
    if (action != nullptr) return;
    action = new Function<void()>{std::move(sign_off)};
    // The handler's library must stay loaded.
    if (!Module::own().is_executable()) (void)Library::open(Module::own().path);
#if defined(__GLIBC__)
    ::on_exit(
        [](int status, void*) {
          if (status == 0 && guard.original()) (*action)();
        },
        nullptr);
#else
    std::atexit([] {
      if (guard.original()) (*action)();
    });
#endif
  }
};

}  // namespace ccl::inline v1::detail
