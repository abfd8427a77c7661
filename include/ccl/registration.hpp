#pragma once

#include <memory>
#include <utility>

#include "detail/base/nodiscard.hpp"

namespace ccl::inline v1 {

namespace detail {
struct RegistrationAccess;
}  // namespace detail

/// Keeps a buffer registered with a communicator. Destroy it before the buffer is freed, and after
/// the last replay of any graph that was captured with it.
class CCL_NODISCARD_CLASS Registration {
 public:
  Registration() = default;

  Registration(Registration&&) noexcept = default;
  Registration& operator=(Registration&&) noexcept = default;
  ~Registration() = default;

  /// False if default-made or moved from.
  explicit operator bool() const noexcept { return state_ != nullptr; }

 private:
  friend detail::RegistrationAccess;

  std::shared_ptr<void> state_;
};

struct detail::RegistrationAccess {
  static Registration make(std::shared_ptr<void> state) {
    Registration made;
    made.state_ = std::move(state);
    return made;
  }
};

}  // namespace ccl::inline v1
