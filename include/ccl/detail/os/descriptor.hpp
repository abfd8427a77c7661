#pragma once

#include <unistd.h>

#include <utility>

// This folder wraps Linux: descriptors, sockets, memory, threads, the event loop and /proc. It
// knows nothing of ranks or collectives. Every resource has an owner that releases it, and a call
// that can fail returns an error value. The owners stay safe in a forked child, where they must
// leave the parent's sockets and threads alone.

namespace ccl::inline v1::detail {

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) noexcept : fd_{fd} {}
  Descriptor(Descriptor&& other) noexcept
      : fd_{std::exchange(other.fd_, -1)}, generation_{other.generation_}, close_{other.close_} {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    Descriptor old{std::move(other)};
    std::swap(fd_, old.fd_);
    std::swap(generation_, old.generation_);
    std::swap(close_, old.close_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) close_ != nullptr ? close_(fd_, generation_) : void(::close(fd_));
  }

  explicit operator bool() const noexcept { return fd_ >= 0; }
  [[nodiscard]] int get() const noexcept { return fd_; }

 private:
  friend class ForkWatch;

  int fd_ = -1;
  // These two are set only for a descriptor that a forked child closes at once.
  unsigned generation_ = 0;
  void (*close_)(int fd, unsigned generation) noexcept = nullptr;
};

}  // namespace ccl::inline v1::detail
