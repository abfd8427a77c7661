#pragma once

#include <thread>

#include "../fault/call_record.hpp"

namespace ccl::inline v1::detail {

/// The call that is using a communicator, if any.
struct CurrentCall {
  /// A string literal. It is acquired and released like a lock, since threads may take turns.
  std::atomic<const char*> name{nullptr};
  /// These are for the error message. `file` is stored last, with release, and so publishes `line`.
  std::atomic<const char*> file{nullptr};
  std::atomic<std::uint32_t> line{0};
};

/// Keeps other threads' calls out of a communicator while it lives.
class CallGuard {
 public:
  CallGuard() = default;
  CallGuard(CallGuard&& other) noexcept : held_{std::exchange(other.held_, nullptr)} {}
  CallGuard& operator=(CallGuard&&) = delete;
  ~CallGuard() {
    if (held_ == nullptr) return;
    held_->file.store(nullptr, std::memory_order_relaxed);
    held_->name.store(nullptr, std::memory_order_release);
  }

  /// Returns false if another call is using the communicator.
  [[nodiscard]] bool enter(CurrentCall& current, const char* name,
                           const std::source_location& where) {
    const char* other = nullptr;
    if (!current.name.compare_exchange_strong(other, name, std::memory_order_acquire,
                                              std::memory_order_relaxed))
      return false;
    current.line.store(where.line(), std::memory_order_relaxed);
    current.file.store(where.file_name(), std::memory_order_release);
    held_ = &current;
    return true;
  }

  /// Call this after `enter` has failed. It returns an error that names the other call, or enters
  /// if that call ends first.
  [[gnu::cold]] MaybeError retry(CurrentCall& current, const char* name,
                                 const std::source_location& where) {
    do {
      const char* const file = current.file.load(std::memory_order_acquire);
      const char* const other = current.name.load(std::memory_order_relaxed);
      if (file != nullptr && other != nullptr) {
        const std::string place =
            call_site_text(file, current.line.load(std::memory_order_relaxed));
        return invalid_argument(
            "{}: a communicator takes calls from one thread at a time, and another thread is in "
            "{}{}{}",
            name, other, place.empty() ? "" : " at ", place);
      }
      std::this_thread::yield();
    } while (!enter(current, name, where));
    return {};
  }

 private:
  CurrentCall* held_ = nullptr;
};

}  // namespace ccl::inline v1::detail
