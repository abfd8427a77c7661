#pragma once

#include <new>
#include <optional>
#include <type_traits>
#include <utility>

#include "detail/util/nodiscard.hpp"
#include "error.hpp"

namespace ccl::inline v1 {

/// This is empty on success. Bootstraps and transports return errors, so they work without
/// exceptions.
using MaybeError = std::optional<Error>;

/// A value, or the reason why there is none. It converts to true if it has the value. Asking for
/// the one that it does not have traps.
template <class T>
class CCL_NODISCARD_CLASS Result {
 public:
  Result(T&& value) : held(std::move(value)), has_value_{true} {}
  Result(const T& value) : held(value), has_value_{true} {}
  Result(const Error& error) noexcept : failure{error}, has_value_{false} {}
  Result(const Result& other)
    requires std::is_copy_constructible_v<T>
  {
    take(other);
  }
  Result(Result&& other) noexcept { take(std::move(other)); }
  Result& operator=(Result other) noexcept {
    destroy();
    take(std::move(other));
    return *this;
  }
  ~Result() { destroy(); }

  explicit operator bool() const noexcept { return has_value_; }

  T& operator*() noexcept {
    expect(true);
    return held;
  }
  const T& operator*() const noexcept {
    expect(true);
    return held;
  }
  T* operator->() noexcept { return __builtin_addressof(**this); }
  const T* operator->() const noexcept { return __builtin_addressof(**this); }
  [[nodiscard]] const Error& error() const noexcept {
    expect(false);
    return failure;
  }

 private:
  void expect(bool value) const noexcept {
    if (has_value_ != value) __builtin_trap();
  }

  template <class Other>
  void take(Other&& other) {
    has_value_ = other.has_value_;
    if (has_value_) {
      ::new (static_cast<void*>(__builtin_addressof(held))) T(std::forward<Other>(other).held);
    } else {
      ::new (static_cast<void*>(&failure)) Error{other.failure};
    }
  }

  void destroy() noexcept { has_value_ ? held.~T() : failure.~Error(); }

  // Not a std::variant, of which each kind adds 40 functions to every user's build.
  union {
    T held;
    Error failure;
  };
  bool has_value_;
};

}  // namespace ccl::inline v1
