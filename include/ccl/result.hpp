#pragma once

#include <optional>
#include <utility>
#include <variant>

#include "error.hpp"

namespace ccl::inline v1 {

/// Empty on success. Bootstraps and transports return errors, so they work without exceptions.
using MaybeError = std::optional<Error>;

/// A value, or the reason why there is none.
template <class T>
class [[nodiscard]] Result {
 public:
  Result(T&& value) : state_{std::in_place_index<0>, std::move(value)} {}
  Result(const T& value) : state_{std::in_place_index<0>, value} {}
  Result(Error error) : state_{std::in_place_index<1>, std::move(error)} {}

  explicit operator bool() const noexcept { return state_.index() == 0; }

  T& operator*() noexcept { return *operator->(); }
  const T& operator*() const noexcept { return *operator->(); }
  T* operator->() noexcept { return held<0>(state_); }
  const T* operator->() const noexcept { return held<0>(state_); }

  [[nodiscard]] const Error& error() const noexcept { return *held<1>(state_); }

 private:
  template <std::size_t Index, class State>
  static auto* held(State& state) noexcept {
    auto* alternative = std::get_if<Index>(&state);
    if (alternative == nullptr) __builtin_trap();
    return alternative;
  }

  std::variant<T, Error> state_;
};

}  // namespace ccl::inline v1
