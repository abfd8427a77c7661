#pragma once

#include <list>

#include "thread.hpp"

namespace ccl::inline v1::detail {

/// Runs `body(0)` to `body(count - 1)` on a thread each, with the caller's signal mask. They may
/// wait for each other, so if one thread cannot be started, none runs.
inline MaybeError run_in_parallel(int count, const Function<void(int)>& body) {
  sigset_t mask;
  ::pthread_sigmask(SIG_SETMASK, nullptr, &mask);
  MaybeError error;
  Latch all_started;
  std::list<Thread> threads;
  for (int index = 0; index < count && !error; ++index) {
    Result<Thread> thread = Thread::start("ccl-rank", [&, index] {
      ::pthread_sigmask(SIG_SETMASK, &mask, nullptr);
      all_started.wait();
      if (!error) body(index);
    });
    if (thread) {
      threads.push_back(std::move(*thread));
    } else {
      error = thread.error();
    }
  }
  all_started.open();
  threads.clear();
  return error;
}

}  // namespace ccl::inline v1::detail
