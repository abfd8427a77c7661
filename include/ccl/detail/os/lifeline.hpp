#pragma once

#include <pthread.h>

#include <cerrno>
#include <utility>

#include "mapping.hpp"

namespace ccl::inline v1::detail {

// A dying process closes its sockets only after its memory is torn down, which can take seconds.
// The kernel marks the robust mutexes that it holds before that.

/// A mutex in shared memory, held by the thread that makes this, which must also destroy it.
class Lifeline {
 public:
  Lifeline() {
    Result<Descriptor> file = create_shared_memory(sizeof(pthread_mutex_t));
    Result<Mapping> page = file ? Mapping::shared(*file, sizeof(pthread_mutex_t)) : file.error();
    if (!page) return;
    page_ = std::move(*page);
    pthread_mutexattr_t kind;
    ::pthread_mutexattr_init(&kind);
    ::pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    ::pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    if (::pthread_mutex_init(mutex(), &kind) == 0 && ::pthread_mutex_trylock(mutex()) == 0) {
      file_ = std::move(*file);
    }
    ::pthread_mutexattr_destroy(&kind);
  }
  Lifeline(const Lifeline&) = delete;
  Lifeline& operator=(const Lifeline&) = delete;
  ~Lifeline() {
    if (file_) ::pthread_mutex_unlock(mutex());
  }

  /// Empty where the system has no such mutexes.
  [[nodiscard]] const Descriptor& file() const { return file_; }

 private:
  [[nodiscard]] pthread_mutex_t* mutex() const {
    return reinterpret_cast<pthread_mutex_t*>(page_.data());
  }

  Mapping page_;
  Descriptor file_;
};

/// Another process's lifeline. A default-made one is never cut.
class LifelineEnd {
 public:
  LifelineEnd() = default;
  explicit LifelineEnd(const Descriptor& file) {
    Result<Mapping> page = Mapping::shared(file, sizeof(pthread_mutex_t));
    if (page) page_ = std::move(*page);
  }

  [[nodiscard]] bool is_cut() const {
    auto* const mutex = reinterpret_cast<pthread_mutex_t*>(page_.data());
    if (mutex == nullptr) return false;
    const int outcome = ::pthread_mutex_trylock(mutex);
    if (outcome == 0 || outcome == EOWNERDEAD) ::pthread_mutex_unlock(mutex);
    return outcome == EOWNERDEAD || outcome == ENOTRECOVERABLE;
  }

 private:
  Mapping page_;
};

}  // namespace ccl::inline v1::detail
