#pragma once

#include <unistd.h>

#include <utility>

#include "fork_watch.hpp"

namespace ccl::inline v1::detail {

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) noexcept : number_{number} {}
  Descriptor(Descriptor&& other) noexcept { swap(other); }
  Descriptor& operator=(Descriptor&& other) noexcept {
    Descriptor{std::move(other)}.swap(*this);
    return *this;
  }
  ~Descriptor() {
    if (number_ < 0) return;
    if (watch_ == nullptr) {
      ::close(number_);
    } else if (watch_->generation() == generation_) {
      const auto no_fork = watch_->hold();
      watch_->mark(number_, false);
      ::close(number_);
    }
  }

  explicit operator bool() const noexcept { return number_ >= 0; }
  [[nodiscard]] int get() const noexcept { return number_; }

 private:
  template <class Open>
  friend Descriptor open_uninherited(const Open& open);

  void swap(Descriptor& other) noexcept {
    std::swap(number_, other.number_);
    std::swap(generation_, other.generation_);
    std::swap(watch_, other.watch_);
  }

  int number_ = -1;
  unsigned generation_ = 0;
  ForkWatch* watch_ = nullptr;
};

/// What `open()` returns, as a descriptor that no forked child inherits. Keeps its errno.
template <class Open>
Descriptor open_uninherited(const Open& open) {
  ForkWatch& watch = ForkWatch::get();
  const auto no_fork = watch.hold();
  Descriptor made{open()};
  if (!made) return made;
  watch.mark(made.number_, true);
  made.watch_ = &watch;
  made.generation_ = watch.generation();
  return made;
}

}  // namespace ccl::inline v1::detail
