#pragma once

#include <cstddef>
#include <new>
#include <utility>

namespace ccl::inline v1::detail {

/// The part of a Function that does not depend on its signature.
class CallableStorage {
 public:
  CallableStorage() = default;
  CallableStorage(const CallableStorage& other) : buffer{other.buffer}, manager{other.manager} {
    if (manager != nullptr) buffer.on_heap = manager(buffer.on_heap, Action::copy);
  }
  CallableStorage(CallableStorage&& other) noexcept : buffer{other.buffer}, manager{other.manager} {
    other.manager = nullptr;
  }
  CallableStorage& operator=(const CallableStorage&) = delete;
  ~CallableStorage() {
    if (manager != nullptr) manager(buffer.on_heap, Action::destroy);
  }

 protected:
  enum class Action { copy, destroy };
  union Buffer {
    void* on_heap;
    std::byte in_place[3 * sizeof(void*)];
  };

  template <class Callable>
  static constexpr bool fits_in_place =
      sizeof(Callable) <= sizeof(Buffer) && alignof(Callable) <= alignof(Buffer) &&
      __is_trivially_copyable(Callable);

  template <class Callable>
  static void* manage(void* on_heap, Action action) {
    if (action == Action::copy) return new Callable{*static_cast<const Callable*>(on_heap)};
    delete static_cast<Callable*>(on_heap);
    return nullptr;
  }

  Buffer buffer{};
  /// Copies or destroys a callable on the heap. It is null if the callable is stored in place.
  void* (*manager)(void*, Action) = nullptr;
};

template <class Signature>
class Function;

/// Like std::function, for callables with a const call operator. Each lambda compiles to one
/// function here but to a dozen with std::function, which adds seconds to every user's build.
template <class Returned, class... Arguments>
class Function<Returned(Arguments...)> : CallableStorage {
 public:
  Function() = default;
  template <class Callable>
    requires(!__is_same(Callable, Function))
  Function(Callable callable) {
    if constexpr (fits_in_place<Callable>) {
      ::new (static_cast<void*>(&buffer)) Callable{callable};
    } else {
      buffer.on_heap = new Callable{static_cast<Callable&&>(callable)};
      manager = &manage<Callable>;
    }
    call_ = &call<Callable>;
  }
  Function(const Function&) = default;
  Function(Function&& other) noexcept
      : CallableStorage{static_cast<CallableStorage&&>(other)}, call_{other.call_} {
    other.call_ = nullptr;
  }
  Function& operator=(Function other) noexcept {
    swap(other);
    return *this;
  }
  ~Function() = default;

  explicit operator bool() const noexcept { return call_ != nullptr; }
  Returned operator()(Arguments... arguments) const {
    return call_(buffer, static_cast<Arguments&&>(arguments)...);
  }

  void swap(Function& other) noexcept {
    std::swap(buffer, other.buffer);
    std::swap(manager, other.manager);
    std::swap(call_, other.call_);
  }

 private:
  template <class Callable>
  static Returned call(const Buffer& storage, Arguments&&... arguments) {
    const void* const callable = fits_in_place<Callable> ? &storage : storage.on_heap;
    return (*static_cast<const Callable*>(callable))(static_cast<Arguments&&>(arguments)...);
  }

  Returned (*call_)(const Buffer&, Arguments&&...) = nullptr;
};

/// Calls `release` at the end of the scope. It owns a resource of a C library without adding a type
/// of std::unique_ptr to every user's build.
template <class Release>
class ScopeExit {
 public:
  explicit ScopeExit(Release release) : release_{release} {}
  ScopeExit(const ScopeExit&) = delete;
  ScopeExit& operator=(const ScopeExit&) = delete;
  ~ScopeExit() { release_(); }

 private:
  Release release_;
};

}  // namespace ccl::inline v1::detail
