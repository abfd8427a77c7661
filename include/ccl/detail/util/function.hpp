#pragma once

#include <cstddef>
#include <new>
#include <type_traits>
#include <utility>

namespace ccl::inline v1::detail {

/// The part of a Function that does not depend on its signature.
class CallableStorage {
 public:
  CallableStorage() = default;
  CallableStorage(const CallableStorage& other) : room{other.room}, manager{other.manager} {
    if (manager != nullptr) room.boxed = manager(room.boxed, Order::copy);
  }
  CallableStorage(CallableStorage&& other) noexcept : room{other.room}, manager{other.manager} {
    other.manager = nullptr;
  }
  CallableStorage& operator=(const CallableStorage&) = delete;
  ~CallableStorage() {
    if (manager != nullptr) manager(room.boxed, Order::destroy);
  }

 protected:
  enum class Order { copy, destroy };
  union Room {
    void* boxed;
    std::byte in_place[3 * sizeof(void*)];
  };

  template <class Callable>
  static constexpr bool fits =
      sizeof(Callable) <= sizeof(Room) && alignof(Callable) <= alignof(Room) &&
      __is_trivially_copyable(Callable);

  template <class Callable>
  static void* manage(void* boxed, Order order) {
    if (order == Order::copy) return new Callable{*static_cast<const Callable*>(boxed)};
    delete static_cast<Callable*>(boxed);
    return nullptr;
  }

  Room room{};
  /// Null unless the callable is boxed.
  void* (*manager)(void*, Order) = nullptr;
};

template <class Signature>
class Function;

/// Like std::function, for callables that do not change themselves. Each lambda compiles to one
/// function here and to a dozen there, which in every user's build adds up to seconds.
template <class Returned, class... Arguments>
class Function<Returned(Arguments...)> : CallableStorage {
 public:
  Function() = default;
  template <class Callable>
    requires(!__is_same(Callable, Function))
  Function(Callable callable) {
    if constexpr (fits<Callable>) {
      ::new (static_cast<void*>(&room)) Callable{callable};
    } else {
      room.boxed = new Callable{static_cast<Callable&&>(callable)};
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
    return call_(room, static_cast<Arguments&&>(arguments)...);
  }

  void swap(Function& other) noexcept {
    std::swap(room, other.room);
    std::swap(manager, other.manager);
    const auto own = call_;
    call_ = other.call_;
    other.call_ = own;
  }

 private:
  template <class Callable>
  static Returned call(const Room& own, Arguments&&... arguments) {
    const void* const place = fits<Callable> ? &own : own.boxed;
    return (*static_cast<const Callable*>(place))(static_cast<Arguments&&>(arguments)...);
  }

  Returned (*call_)(const Room&, Arguments&&...) = nullptr;
};

}  // namespace ccl::inline v1::detail
