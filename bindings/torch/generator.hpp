#pragma once

#include <coroutine>
#include <memory>
#include <optional>
#include <utility>

namespace ccl_torch {

/// A coroutine that yields values one at a time. `co_yield` returns the value as the caller left
/// it.
template <class T>
class Generator {
  struct Yield : std::suspend_always {
    explicit Yield(T& yielded) : value{yielded} {}
    T& await_resume() const noexcept { return value; }
    T& value;
  };

 public:
  struct promise_type {  // NOLINT(readability-identifier-naming): the language sets this name.
    Generator get_return_object() { return Generator{Handle::from_promise(*this)}; }
    std::suspend_always initial_suspend() noexcept { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    Yield yield_value(T&& next) { return Yield{value.emplace(std::move(next))}; }
    void return_void() {}
    void unhandled_exception() { throw; }

    std::optional<T> value;
  };

  Generator() = default;

  /// Runs the coroutine up to its next value, and throws what it throws. Returns null when the
  /// coroutine ends, after which it must not be called again.
  T* next() {
    const Handle handle = Handle::from_address(frame_.get());
    handle.resume();
    return handle.done() ? nullptr : &*handle.promise().value;
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;

  struct Destroy {
    void operator()(void* frame) const { Handle::from_address(frame).destroy(); }
  };

  explicit Generator(Handle handle) : frame_{handle.address()} {}

  std::unique_ptr<void, Destroy> frame_;
};

}  // namespace ccl_torch
