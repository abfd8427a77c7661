#pragma once

#include <pthread.h>

#include "mapping.hpp"

namespace ccl::inline v1::detail {

/// A robust mutex in shared memory, by which other processes see at once that this one has died.
/// The kernel marks a dying process's robust mutexes first, but closes its sockets only after its
/// memory is torn down, which can take seconds. The constructing thread must also destroy it.
class LivenessLock {
 public:
  LivenessLock() {
    Result<Descriptor> file = create_shared_memory(sizeof(pthread_mutex_t));
    Result<Mapping> page = Mapping::shared(file, sizeof(pthread_mutex_t));
    if (!page) return;
    page_ = std::move(*page);
    pthread_mutexattr_t attributes;
    ::pthread_mutexattr_init(&attributes);
    ::pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    ::pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    if (::pthread_mutex_init(mutex(), &attributes) == 0 && ::pthread_mutex_trylock(mutex()) == 0) {
      file_ = std::move(*file);
    }
    ::pthread_mutexattr_destroy(&attributes);
  }
  LivenessLock(const LivenessLock&) = delete;
  LivenessLock& operator=(const LivenessLock&) = delete;
  ~LivenessLock() {
    if (file_) ::pthread_mutex_unlock(mutex());
  }

  /// Returns the memory to pass to a peer. It is empty if the system has no robust mutexes.
  [[nodiscard]] const Descriptor& file() const { return file_; }

 private:
  [[nodiscard]] pthread_mutex_t* mutex() const {
    return reinterpret_cast<pthread_mutex_t*>(page_.data());
  }

  Mapping page_;
  Descriptor file_;
};

/// Watches the mutex of another process. A default-constructed one never reports a death.
class LivenessProbe {
 public:
  LivenessProbe() = default;
  explicit LivenessProbe(const Descriptor& file) {
    Result<Mapping> page = Mapping::shared(file, sizeof(pthread_mutex_t));
    if (page) page_ = std::move(*page);
  }

  [[nodiscard]] bool owner_died() const {
    auto* const mutex = reinterpret_cast<pthread_mutex_t*>(page_.data());
    if (mutex == nullptr) return false;
    const int result = ::pthread_mutex_trylock(mutex);
    if (result == 0 || result == EOWNERDEAD) ::pthread_mutex_unlock(mutex);
    return result == EOWNERDEAD || result == ENOTRECOVERABLE;
  }

 private:
  Mapping page_;
};

}  // namespace ccl::inline v1::detail
