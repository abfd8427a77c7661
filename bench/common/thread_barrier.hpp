#pragma once

#include <pthread.h>

#include <system_error>

namespace bench {

/// A barrier that never spins, so a rank that waits takes no core from one that is being timed.
/// In shared memory, it serves the threads of several processes.
class ThreadBarrier {
 public:
  explicit ThreadBarrier(int threads) {
    pthread_barrierattr_t shared{};
    ::pthread_barrierattr_init(&shared);
    ::pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    const int error = ::pthread_barrier_init(&barrier_, &shared, static_cast<unsigned>(threads));
    ::pthread_barrierattr_destroy(&shared);
    if (error != 0) throw std::system_error{error, std::generic_category(), "pthread_barrier_init"};
  }
  ThreadBarrier(const ThreadBarrier&) = delete;
  ThreadBarrier& operator=(const ThreadBarrier&) = delete;
  ~ThreadBarrier() { ::pthread_barrier_destroy(&barrier_); }

  void arrive_and_wait() noexcept { ::pthread_barrier_wait(&barrier_); }

 private:
  pthread_barrier_t barrier_{};
};

}  // namespace bench
